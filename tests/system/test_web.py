"""The page, in a real browser, against a real cluster."""

import contextlib
import os
import re
import signal
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

from podyard import Client
from podyard_proto.subjects import SERVICES
from support import podyard, write_files
from support.cluster import Cluster
from support.paths import PROGRAMS
from support.secured import Secured
from support.tools import tool
from support.toy import Toys
from support.waiting import wait_until
from support.web import CHROMIUM_FLAGS, serving

pytestmark = pytest.mark.slow
expect.set_options(timeout=60_000)

MARKUP = "<img src=x onerror=alert(1)>{{ 1 + 1 }}</script>"
REPORT = f"""
import base64, pathlib
for n in range(5000):
    print("line", n)
print({MARKUP!r})
pathlib.Path("<b>page.html").write_text({MARKUP!r})
pathlib.Path("dot.gif").write_bytes(
    base64.b64decode("R0lGODlhAQABAIAAAAAAAP///yH5BAEAAAAALAAAAAABAAEAAAIBRAA7")
)
"""


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=tool("chromium"), args=CHROMIUM_FLAGS)


@pytest.fixture(scope="module")
def cluster(browser, tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("cluster"), hosts=2) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def web(cluster):
    with serving(cluster.url) as served:
        yield served


@pytest.fixture
def page(browser, cluster, web):
    """A tab that may raise no error, run no job's script and ask nothing of another host."""
    page, faults = browser.new_page(viewport={"width": 1024, "height": 768}), []
    page.on("pageerror", faults.append)
    page.on("dialog", faults.append)
    page.on("request", lambda r: r.url.startswith(web.origin) or faults.append(r.url))
    yield page
    overflow = page.evaluate("document.documentElement.scrollWidth - innerWidth")
    page.close()
    cluster.cancel_all()
    assert not faults
    assert overflow <= 0


def press(page, name):
    page.get_by_role("button", name=name, exact=True).click()


def follow(page, name):
    page.get_by_role("link", name=name, exact=True).click()


def series(page):
    script = "charts => charts[0] && getElement(charts[0])?.chart?.getOption()?.series"
    return page.locator(".chart").evaluate_all(script) or []


def sleeper(cluster, name, **spec):
    return cluster.submit({"name": name, "command": ["sleep", "600"]} | spec)


def test_a_job_is_followed_through_a_kill_and_then_scaled(page, web, cluster, tmp_path):
    page.goto(web.url())
    toys = Toys(cluster, tmp_path)
    job = toys.submit(name="followed", elastic={"min_workers": 1, "max_workers": 2})
    follow(page, "followed")
    os.kill(toys.stepping(job, workers=2, steps=10).workers[1].pid, signal.SIGKILL)
    expect(page.get_by_text("generation 2")).to_be_visible()

    def marks():
        return [mark["name"] for one in series(page) for mark in one["markLine"]["data"]]

    wait_until(lambda: "restart: 2 workers" in marks())
    expect(page.get_by_role("cell", name="Recovery")).to_be_visible()
    toys.stepping(job, workers=2, after=1)
    press(page, "Scale")
    page.get_by_role("spinbutton", name="Workers").fill("1")
    page.keyboard.press("Enter")
    wait_until(lambda: "resize: 1 worker" in marks())

    follow(page, "Events")
    expect(page.get_by_text("Was interrupted")).to_be_visible()
    expect(page).to_have_url(re.compile("tab=events"))  # The URL changes just after the view.
    page.reload()
    expect(page.get_by_text("Starts generation 2 on 2 workers")).to_be_visible()
    toys.stepping(job, workers=1, after=2)
    follow(page, "Stacks")
    expect(page.locator(".thread").first).to_contain_text("rank 0")


def test_a_sweep_is_folded_and_compared(page, web, cluster):
    spec = {"name": "widths", "program": "toy:program", "workdir": str(PROGRAMS), "steps": 20}
    made = cluster.client.sweep(spec | {"params": {"pace": 0}}, {"params.width": [4, 32]})
    page.goto(web.url())
    row = page.get_by_role("row").filter(has_text="sweep of 2")
    expect(row).to_contain_text("2 completed")
    row.get_by_role("link", name="Compare").click()

    def drawn():
        return {one["name"]: [value for _, value in one["data"]] for one in series(page)}

    losses = [[r["metrics"]["loss"] for r in cluster.client.history(j)] for j in made.job_ids]
    wait_until(lambda: drawn() == dict(zip(["width=4", "width=32"], losses, strict=True)))
    expect(page.get_by_role("columnheader", name="width")).to_be_visible()
    expect(page.get_by_role("columnheader", name="pace")).to_have_count(0)

    page.get_by_label(f"Draw {made.job_ids[0]}").uncheck()
    wait_until(lambda: list(drawn()) == ["width=32"])
    box = page.locator(".chart").bounding_box()
    page.mouse.move(box["x"] + 300, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + 600, box["y"] + 100, steps=5)
    page.mouse.up()
    expect(page).to_have_url(re.compile(r"from=\d+&to=\d+"))
    page.reload()
    wait_until(lambda: [0 < len(values) < 20 for values in drawn().values()] == [True])


def test_jobs_are_cancelled_by_keyboard_and_only_once_confirmed(page, web, cluster):
    doomed = [sleeper(cluster, f"doomed-{n}") for n in range(2)]
    spared = sleeper(cluster, "spared")
    page.goto(web.url())
    reason = cluster.until(spared, lambda status: status.reason).reason
    expect(page.get_by_role("row").filter(has_text=spared)).to_contain_text(reason[:10])

    page.keyboard.press("/")
    page.keyboard.type("doomed")
    expect(page.locator("tr.item")).to_have_count(2)
    for key in ("Escape", "j", "x", "j", "x"):
        page.keyboard.press(key)
    expect(page.get_by_text("2 selected")).to_be_visible()
    expect(page.get_by_role("searchbox")).to_have_value("doomed")
    press(page, "Cancel")
    expect(page.get_by_role("dialog")).to_contain_text(doomed[0])
    page.keyboard.press("Enter")  # The way out has the focus.
    expect(page.locator("dialog")).to_have_count(0)
    assert [cluster.client.status(job).state for job in doomed] == ["running"] * 2

    press(page, "Cancel")
    press(page, "Cancel these jobs")
    expect(page.locator(".pill.cancelled")).to_have_count(2)
    assert cluster.client.status(spared).ended_at is None


def test_logs_and_outputs_outlast_the_job_and_stay_text(page, web, cluster):
    spec = {"command": [sys.executable, "report.py"], "params": {MARKUP: MARKUP}}
    cluster.completed(job := cluster.submit(spec, {"report.py": REPORT}))
    page.goto(web.url(f"/jobs/{job}?tab=logs"))
    lines = page.locator(".line.stdout")
    expect(lines.last).to_have_text(MARKUP)
    shown = lines.count()
    press(page, "Earlier lines")
    expect(lines).to_have_count(shown + 200)
    page.get_by_label("Search the whole log").fill("LINE 123")
    expect(lines).to_have_text(["line 123", *(f"line 123{n}" for n in range(10))])

    follow(page, "Spec")
    expect(page.locator("pre.text")).to_contain_text(MARKUP)
    follow(page, "Outputs")
    expect(page.get_by_alt_text("dot.gif")).to_have_js_property("naturalWidth", 1)
    with page.expect_download() as download:
        follow(page, "<b>page.html")
    assert download.value.path().read_text() == MARKUP
    reply = page.request.get(download.value.url)
    assert reply.headers["content-type"] == "application/octet-stream"

    press(page, "Rerun")
    page.get_by_label("Changes").fill("name=again")
    press(page, "Submit")
    expect(page.get_by_role("heading", name="again", exact=True)).to_be_visible()


def test_a_host_shows_its_job_and_can_be_cordoned_and_drained(page, web, cluster):
    job = sleeper(cluster, "tenant")
    host = cluster.until(job, lambda status: status.workers).workers[0].host
    page.goto(web.url("/pods"))
    page.get_by_role("link", name=re.compile(f"{host}.*tenant")).click()
    press(page, "Cordon")
    expect(page.locator(".pill.cordoned")).to_be_visible()
    press(page, "Drain")
    press(page, "Drain the host")
    expect(page.locator(".pill.draining")).to_be_visible()
    press(page, "Undrain")
    expect(page.locator(".pill.ready")).to_be_visible()
    follow(page, "Queues")
    expect(page.get_by_role("cell", name="default fifo")).to_be_visible()
    page.goto(web.url("/jobs/nothing"))
    expect(page.get_by_text("Nothing to show")).to_be_visible()


def test_another_user_sees_none_of_a_job(page, cluster):
    job = sleeper(cluster, "private")
    cluster.until(job, lambda status: status.workers)
    with serving(cluster.url, PODYARD_USER="other-team") as theirs:
        other = page.context.browser.new_page()
        other.goto(theirs.url())
        expect(other.get_by_text("No jobs yet")).to_be_visible()
        other.goto(theirs.url("/pods"))
        expect(other.get_by_text("another user's job")).to_be_visible()
        assert "private" not in other.content()
        for path in ("log", "output?path=a"):
            assert other.request.get(theirs.url(f"/jobs/{job}/{path}")).status == 404
        other.close()


def test_on_a_secured_cluster_each_key_gets_what_it_may_until_it_is_revoked(browser, tmp_path):
    with contextlib.ExitStack() as stack:
        secured = stack.enter_context(Secured(tmp_path, user=["alice"], host=["h0"]))
        secured.start(*SERVICES, "h0")
        secured.start_gatekeepers()
        client = stack.enter_context(Client(secured.url("alice")))
        page = stack.enter_context(browser.new_page())
        spec = {"command": ["sh", "-c", "echo hello; sleep 600"], "env": {"MINE": "alice-only"}}
        job = client.submit(spec | {"workdir": write_files(tmp_path / "code", {"empty": ""})})

        with serving(secured.url("admin")) as admins:
            page.goto(admins.url(f"/jobs/{job}?tab=spec"))
            expect(page.get_by_text("Only its owner, alice, is shown its spec")).to_be_visible()
            expect(page.get_by_role("button", name="Rerun")).to_have_count(0)
            expect(page.get_by_role("alert")).to_have_count(0)

        alices = stack.enter_context(serving(secured.url("alice")))
        page.goto(alices.url(f"/jobs/{job}?tab=spec"))
        expect(page.locator("pre.text")).to_contain_text("alice-only")
        follow(page, "Logs")
        expect(page.locator(".line.stdout")).to_have_text(["hello"])
        page.goto(alices.url("/pods?host=h0"))
        press(page, "Cordon")
        expect(page.get_by_text("only an admin may cordon a host")).to_be_visible()

        assert podyard("access", "revoke", "alice", "--dir", secured.access.path).returncode == 0
        expect(page.get_by_role("alert")).to_contain_text("the credentials are wrong or revoked")
        expect(page.get_by_text("will recover by itself")).to_have_count(0)


def test_the_page_sits_out_a_restart_of_nats(page, web, cluster):
    sleeper(cluster, "before")
    page.goto(web.url())
    expect(page.get_by_role("link", name="before")).to_be_visible()
    page.evaluate("window.isSamePage = true")
    cluster.signal("supervisor", signal.SIGSTOP)  # Or it would end the outage at once.
    try:
        cluster.kill("nats")
        expect(page.get_by_role("alert")).to_contain_text("Stale")
        expect(page.get_by_role("link", name="before")).to_be_visible()
    finally:
        cluster.signal("supervisor", signal.SIGCONT)
    sleeper(cluster, "after")
    expect(page.get_by_role("link", name="after")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    assert page.evaluate("window.isSamePage")
