"""One disturbed run on a real cluster, seen by a real Prometheus, and all that is told of it.

The job starts on one host, waits for late data, grows to two, loses both, and goes on from its
checkpoint on a third. Only that host's chip readings are made up.
"""

import asyncio
import contextlib
import csv
import json
import os
import pty
import re
import select
import signal
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace
from urllib.parse import urlsplit
from xml.etree import ElementTree

import pytest
import yaml
from msgspec.structs import astuple

from podyard.local import processes
from podyard_proto import subjects
from podyard_proto.telemetry import ZoneReading
from podyard_shared import bus
from support import PODYARD, Cluster, wait_until
from support.paths import PROGRAMS, ROOT
from support.prometheus import Prometheus, fetch, program

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]

STALL_STEP, STALL_S, PRICE = 10, 2.0, 3600
CONFIG = """
heartbeat_interval = "0.1s"
queues.research.quota = 2
[[layout.pods]]
name = "default"
hosts = [{ name = "spare", tflops = 1e-6 }, { name = "host-0", zone = "west" }]
# One zone has no capacity, and in the other a pod is made whose hosts never join.
[provision.slow]
provider = "command"
accelerator = "h100"
zones = ["full", "open"]
min_pods = 1
create = ["sh", "-c", '''
[ $PODYARD_ZONE = open ] || exit 10
printf '[{"name":"%s","owner":"%s"}]' $PODYARD_POD $PODYARD_OWNER >FOLDER/$PODYARD_ZONE''']
list = ["sh", "-c", "cat FOLDER/$PODYARD_ZONE || echo []"]
delete = ["true"]
"""
WITH_CHIPS = """
import sys
from podyard.cli import main
from podyard_executor.hardware.base import Hardware
from podyard_proto.telemetry import ChipReading

async def read(self):
    return [ChipReading(0, 70, 4, 16, 61, 0.1, 200, 0, 0)]

Hardware._read_chips = read
sys.exit(main())
"""


def configure(folder, cluster):
    """The shipped configuration, with this cluster's addresses and a faster pace."""
    config = yaml.safe_load((ROOT / "deploy/prometheus/prometheus.yml").read_text())
    addresses = {name: urlsplit(cluster.metrics[name]).netloc for name in subjects.ALL_SERVICES}
    services, executors = config["scrape_configs"]
    services["static_configs"][0]["targets"] = list(addresses.values())
    discovery = executors["http_sd_configs"][0]
    discovery["url"] = discovery["url"].replace("membership:9403", addresses["membership"])
    discovery["refresh_interval"] = "1s"
    config["global"] = {"scrape_interval": "1s", "evaluation_interval": "1s"}
    config["rule_files"] = [str(ROOT / "deploy/prometheus" / name) for name in config["rule_files"]]
    (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
    return folder / "prometheus.yml"


@contextlib.contextmanager
def spare_host(cluster, folder):
    flags = f"executor --name spare --devices 1 --zone east --price-per-hour {PRICE} --dir"
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", WITH_CHIPS, *flags.split(), folder / "spare"],
        env=os.environ | {"PODYARD_URL": cluster.url},
    )
    try:
        wait_until(lambda: len(cluster.client.hosts()) == 3)
        yield
    finally:
        process.send_signal(signal.SIGINT)
        process.wait()


async def overheat(url, zone):
    client = await bus.connect(url, name="sensor")
    await bus.send(client, subjects.thermal(zone), ZoneReading(celsius=95))
    await bus.flush(client)
    await bus.close(client)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("operate")
    program("prometheus")
    with contextlib.ExitStack() as stack:
        config = CONFIG.replace("FOLDER", str(folder))
        cluster = Cluster(folder / "cluster", hosts=2, devices_per_host=1, config=config)
        client = stack.enter_context(cluster).client
        prometheus = stack.enter_context(Prometheus(configure(folder, cluster)))
        wait_until(lambda: len(prometheus.now("up == 1", "instance")) == 6, interval=0.3)
        began = time.time()
        spec = {
            "name": "paced",
            "program": "paced:program",
            "workdir": str(PROGRAMS),
            "steps": 10**6,
            "queue": "research",
            "elastic": {"initial_workers": 1, "max_workers": 2},
            "params": {"stall_step": STALL_STEP, "stall_s": STALL_S},
        }
        job = client.submit(spec, ship=False)
        cluster.until(job, lambda status: status.step > 2 * STALL_STEP)
        client.scale(job, 2)
        saved = cluster.until(job, lambda status: status.generation == 2 and status.checkpoint)
        stack.enter_context(spare_host(cluster, folder))
        cluster.until(job, lambda status: status.step > saved.step + 60)
        before = client.history(job)
        family = cluster.family("host-0") + cluster.family("host-1")
        for number in (signal.SIGSTOP, signal.SIGKILL):
            processes.send(family, number)
            if number == signal.SIGSTOP:
                failed_at = time.time()
                time.sleep(1)  # The fault: a second in which nobody knows of the loss.
                reached = client.status(job).step
        cluster.until(job, lambda s: s.generation > 2 and s.step > reached + 20)
        waiting = client.submit({"command": ["true"], "resources": {"workers": 3}}, ship=False)
        asyncio.run(overheat(cluster.url, "west"))
        busy = "rate(podyard_cache_hits_total{host='spare'}[5s]) > 0"
        wait_until(lambda: prometheus.now(busy, "host"), interval=0.3)
        wait_until(lambda: prometheus.now("podyard_zone_celsius > 90", "zone"), interval=0.3)
        status, after, ended = client.status(job), client.history(job), time.time()
        yield SimpleNamespace(**locals())


def test_each_part_of_the_goodput_is_within_a_hundredth_of_what_the_faults_cost(run):
    status = run.cluster.client.status(run.job)
    wall_s = time.time() - status.started_at
    goodput, near = status.goodput, lambda seconds: pytest.approx(seconds, abs=wall_s / 100)
    assert sum(astuple(goodput)) == near(wall_s)

    def times(rows, chosen):
        return {row["step"]: row["time"] for row in rows if chosen(row["generation"])}

    first, second = times(run.before, lambda n: n == 1), times(run.before, lambda n: n == 2)
    last = times(run.after, lambda n: n > 2)
    step_s = statistics.median(first[n + 1] - first[n] for n in first if n + 1 in first)
    late_s = first[STALL_STEP + 1] - first[STALL_STEP] - step_s
    assert late_s > STALL_S / 4 and goodput.data_s == near(late_s)
    assert min(last) < run.reached - 40
    assert goodput.repeated_s == near(last[run.reached] - last[min(last)] + step_s)
    # From outside, compiling cannot be told from the rest of a start.
    starts_s = first[1] - status.started_at + second[min(second)] - first[max(first)] - 2 * step_s
    down_s = last[min(last)] - run.failed_at - step_s
    assert goodput.startup_s + goodput.compile_s + goodput.recovery_s == near(starts_s + down_s)
    assert goodput.compile_s > 0 and goodput.saving_s > 0
    assert max(1, down_s - goodput.compile_s - wall_s / 100) < goodput.recovery_s < down_s + step_s

    print(f"{goodput}; seen from outside: {wall_s=}, {late_s=}, {starts_s=}, {down_s=}")

    told = run.cluster.cli("status", run.job).stdout
    assert re.search(r"goodput +\d+%  productive.*repeated steps.*recovery", told, re.S)


def test_usage_charges_the_priced_host(run):
    row, starting = csv.DictReader(run.cluster.cli("usage", "--csv").stdout.splitlines())
    assert (starting["user"], starting["queue"]) == ("provisioner", "slow-starting")
    assert (row["user"], row["queue"]) == ("admin", "research")
    priced_s = 3600 * (float(row["device_hours"]) - float(row["unpriced_device_hours"]))
    assert float(row["cost"]) == pytest.approx(priced_s * PRICE / 3600, abs=0.01)
    assert run.ended - run.failed_at - 5 < priced_s < time.time() - run.failed_at


def test_prometheus_finds_executors_as_they_come_and_go(run):
    def found():
        return run.prometheus.now('up{job="podyard-executors"}', "instance") == {"spare": 1}

    wait_until(found, interval=0.3)


def queries(board):
    for panel in board["panels"]:
        for target in panel["targets"]:
            yield panel["title"], panel["fieldConfig"]["defaults"]["unit"], target["expr"]
    for mark in board["annotations"]["list"]:
        yield mark["name"], "none", mark["expr"]


def test_every_query_of_every_dashboard_returns_sensible_data(run):
    chosen = {"$job_id": run.job, "$queue": ".*", "$pod": ".*", "$__rate_interval": "4s"}
    peaks, lasts = {}, {}
    for path in sorted((ROOT / "deploy/grafana/dashboards").glob("*.json")):
        board = json.loads(path.read_text())
        for variable in board["templating"]["list"][1:]:
            metric, label = re.fullmatch(r"label_values\((.*), (.*)\)", variable["query"]).groups()
            assert run.prometheus.ask(f"label/{label}/values", **{"match[]": metric})
        for title, unit, query in queries(board):
            for name, value in chosen.items():
                query = query.replace(name, value)
            span = {"start": run.began, "end": time.time(), "step": 1}
            found = run.prometheus.ask("query_range", query=query, **span)["result"]
            values = [float(v) for series in found for _, v in series["values"] if v != "NaN"]
            where = board["uid"].removeprefix("podyard-"), title
            assert values and min(values) >= 0, where
            assert max(values) <= {"percentunit": 1, "celsius": 120}.get(unit, 1e6), where
            peaks[where], lasts[where] = max(*values, peaks.get(where, 0)), values[-1]

    # The job started at once and was not preempted, no chip has a fault, and there is no grid.
    calm = {"Mean wait", "Preemptions and moves", "Faults", "Fragmentation"}
    assert {title for (_, title), peak in peaks.items() if not peak} <= calm
    exact = {
        ("cluster", "Ready hosts"): 1,
        ("cluster", "Services with a leader"): 4,
        ("cluster", "Blocked zones"): 1,
        ("cluster", "Waiting jobs"): 1,
        ("queues", "Quota used"): 0.5,
        ("job", "Workers"): 1,
        ("hardware", "Hottest chips"): 61,
        ("hardware", "Fullest chip memory"): 0.25,
    }
    assert {where: lasts[where] for where in exact} == exact
    assert peaks["job", "Workers over time"] == 2
    assert peaks["hardware", "Zone temperature"] == 95
    assert lasts["job", "Loss"] < peaks["job", "Loss"]
    # A step has 4 samples, takes 20 ms or more, and multiplies 4x8 numbers twice, at 1 MFLOP/s.
    assert peaks["job", "Samples per second"] <= 4 / 0.02
    assert peaks["job", "Model FLOP utilisation"] <= 2 * 2 * 4 * 8 / 0.04 / 1e6


def test_the_alerts_for_what_happened_are_raised_and_no_others(run):
    def raised():
        alerts = run.prometheus.ask("alerts")["alerts"]
        return {alert["annotations"]["summary"].split()[0] for alert in alerts}

    assert run.prometheus.now('count(ALERTS{alertname="PodyardHostLost"})', None) == {None: 2}
    hot = 'max_over_time(ALERTS{alertname="PodyardZoneHot"}[1h])'
    assert wait_until(lambda: run.prometheus.now(hot, "zone"), interval=0.3) == {"west": 1}
    assert raised() - {"west"} == {"host-0", "host-1"}


def test_what_is_served_follows_the_conventions_and_is_in_the_reference(run):
    targets = json.loads(fetch(run.cluster.metrics["membership"].replace("metrics", "targets")))
    urls = [run.cluster.metrics[name] for name in subjects.SERVICES]
    reference = (ROOT / "docs/metrics.md").read_text()
    for text in map(fetch, [*urls, f"http://{targets[0]['targets'][0]}/metrics"]):
        subprocess.run([program("promtool"), "check", "metrics"], input=text.encode(), check=True)
        names = re.findall(r"^# TYPE (\w+)", text, re.M)
        assert [name for name in names if f"`{name}`" not in reference] == []


def test_top_in_a_pipe_prints_plain_lines_once(run):
    text = run.cluster.cli("top").stdout
    assert text.isascii() and "\x1b" not in text
    for expected in (run.job, run.waiting, "at first", "research", "POD", "host-0", "generation"):
        assert expected in text


def test_top_in_a_terminal_redraws_until_it_is_interrupted(run):
    ours, theirs = pty.openpty()
    size = {"COLUMNS": "80", "LINES": "24", "TERM": "xterm", "PYTHONUTF8": "1"}
    process = subprocess.Popen(
        [*PODYARD, "top", "--interval", "0.2"],
        env=os.environ | size | {"PODYARD_URL": run.cluster.url},
        stdout=theirs,
        # A test run in the background of a shell inherits an ignored SIGINT.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    seen = bytearray()

    def read():
        while select.select([ours], [], [], 0)[0]:
            seen.extend(os.read(ours, 65536))
        return seen.decode(errors="ignore")

    try:
        wait_until(lambda: len(set(re.findall(r"(\d+)/1000000", read()))) > 1)
        process.send_signal(signal.SIGINT)
        wait_until(lambda: read() and process.poll() is not None)
    finally:
        process.kill()
    assert process.wait() == 130
    assert "█" in read() and "\x1b[?1049l" in read()
    os.close(ours), os.close(theirs)


def test_top_draws_itself_as_svg(run, tmp_path):
    assert run.cluster.cli("top", "--svg", tmp_path / "top.svg").returncode == 0
    assert run.job in "".join(ElementTree.parse(tmp_path / "top.svg").getroot().itertext())
