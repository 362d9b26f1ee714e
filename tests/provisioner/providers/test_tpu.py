"""The `tpu` provider against a fake of the API, and its hosts' start-up script."""

import asyncio
import hashlib
import http.server
import os
import subprocess
import tarfile
import threading

import google.auth
import pytest

from podyard.cli import build_app
from podyard_proto.parsing import parse
from podyard_provisioner.joining import Admission, JoinDetails
from podyard_provisioner.order_runner import OrderRunner
from podyard_provisioner.orders import Create, Delete, Site, Survey
from podyard_shared.settings.provision import PodSource
from support import write_files
from support.provisioning import ProvisionedYard
from support.tools import tool
from support.tpu_api import STOCK_OUT, FakeTpuApi, Refusal, check

ZONES = ["us-west4-a", "us-east5-b"]


class Gatekeeper(Admission):
    async def ticket(self, _, order):
        return JoinDetails(f"token-for-{order.pod}")


class Provider:
    """Gives orders to the real runner."""

    def __init__(self, api):
        self.api, self._runner = api, OrderRunner(Gatekeeper(""))

    def fields(self, **changes):
        return {
            "provider": "tpu",
            "accelerator": "v5e-16",
            "zones": ZONES,
            "project": "research",
            "endpoint": self.api.endpoint,
            "release": "gs://releases/podyard.tar",
            "release_sha256": "0" * 64,
        } | changes

    def site(self, **changes):
        return Site("Spot", parse(PodSource, self.fields(**changes)), ZONES[0])

    def answer(self, order):
        return asyncio.run(self._runner.answer(None, order))

    def states(self, site):
        answer = self.answer(Survey(site))
        assert answer.failure is None, answer.detail
        return {found.name: found.failure or found.state for found in answer.found}


@pytest.fixture
def provider(monkeypatch):
    """Google's library looks for credentials at the metadata address, so it is never asked."""
    monkeypatch.setattr(google.auth, "default", lambda *_: pytest.fail("it looked for credentials"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with FakeTpuApi() as api:
        yield Provider(api)


@pytest.mark.parametrize("node", [{"spot": True}, {"state": "READY"}, {"labels": {"a": 1}}])
def test_the_fake_refuses_what_the_discovery_document_does_not_allow(node):
    with pytest.raises(ValueError):
        check(node, {"$ref": "Node"}, "node", is_request=True)


@pytest.mark.parametrize(
    ("changes", "tier"),
    [
        ({"spot": True}, {"spot": {}}),
        ({"accelerator": "v6e-8", "network": "net", "service_account": "a@example.org"}, {}),
        ({"reserved": True, "accelerator": "v4-64"}, {"guaranteed": {}}),
        ({"reservation": "r"}, {"guaranteed": {}, "reservationName": "r"}),
        ({"queued": False, "spot": True}, {"schedulingConfig": {"spot": True, "reserved": False}}),
    ],
)
def test_a_pod_is_made_once_and_leaves_nothing_when_it_is_deleted(provider, changes, tier):
    api, site = provider.api, provider.site(**changes)
    for _ in range(2):
        assert provider.answer(Create(site, "pod-1", "ours")).failure is None
    tiers = "spot", "guaranteed", "reservationName", "schedulingConfig"
    assert {key: value for key, value in api.requests[0][3].items() if key in tiers} == tier
    assert provider.states(site) == {"pod-1": "waiting" if site.settings.queued else "running"}
    api.advance()
    api.advance()
    (found,) = provider.answer(Survey(site)).found
    assert (found.owner, found.source, found.state) == ("ours", "Spot", "running")
    api.preempt("pod-1")
    assert provider.states(site) == {"pod-1": "dead"}
    assert provider.answer(Delete(site, "pod-1")).failure is None
    assert provider.states(site) == {"pod-1": "deleting"}
    api.advance()
    assert provider.states(site) == api.resources == {}
    assert provider.answer(Delete(site, "pod-1")).failure is None


@pytest.mark.parametrize("queued", [True, False])
@pytest.mark.parametrize(
    ("error", "failure"),
    [
        (STOCK_OUT, "stock_out"),
        ({"code": 13}, "stock_out"),
        ({"code": 9, "message": "Insufficient reserved capacity"}, "stock_out"),
        ({"code": 3, "message": "update is not supported while in state PREEMPTED"}, "stock_out"),
        ({"code": 8, "message": "Quota limit exceeded. Limit: 16 in region x"}, "regional_quota"),
    ],
)
def test_a_failure_that_comes_after_the_request_was_taken_is_seen(provider, queued, error, failure):
    site, provider.api.errors[ZONES[0]] = provider.site(queued=queued), error
    assert provider.answer(Create(site, "pod-1", "ours")).failure is None
    provider.api.advance()
    assert provider.states(site) == {"pod-1": failure}
    provider.answer(Delete(site, "pod-1"))
    provider.api.advance()
    assert provider.states(site) == provider.api.resources == {}


@pytest.mark.parametrize(
    ("status", "message", "failure"),
    [
        (429, "Quota limit 'TPUV5sLitepodPerProjectPerZone' exceeded. Limit: 0 in zone x", "quota"),
        (429, "Quota exceeded for limit 'Requests per minute'", "passing"),
        (403, "Permission denied on 'locations/us-west4-a'", "refused"),
        (503, "The service is currently unavailable", "passing"),
    ],
)
def test_a_refusal_is_sorted_and_keeps_its_words(provider, status, message, failure):
    provider.api.refusals.append(Refusal(status, message))
    answer = provider.answer(Create(provider.site(), "pod-1", "ours"))
    assert (answer.failure, answer.detail) == (failure, f"HTTP {status}: {message}")


def test_a_list_has_every_page_and_no_stranger_and_is_never_partial(provider):
    api, site = provider.api, provider.site(queued=False)
    for n in range(5):
        provider.answer(Create(site, f"pod-{n}", "ours"))
    del api.named("nodes")["pod-0"]["labels"]
    api.advance()
    assert list(provider.states(site)) == ["pod-1", "pod-2", "pod-3", "pod-4"]
    api.unreachable = [ZONES[0]]
    assert provider.answer(Survey(site)).failure == "passing"


def test_the_core_moves_on_from_a_stock_out_replaces_a_preempted_pod_and_frees_all_quota(provider):
    api, yard = provider.api, ProvisionedYard(Spot_1=provider.fields(spot=True, idle_for=10))
    yard.cloud.answer, api.errors[ZONES[0]] = provider.answer, STOCK_OUT
    job = yard.submit(resources={"accelerator": "v5e", "topology": "4x4"}, resumable=True)

    def run_until(condition):
        for _ in range(60):
            yard.run(2)
            api.advance()
            if condition():
                return
        pytest.fail(f"{yard.pods()}, {api.resources}")

    def join():
        run_until(lambda: any(node["state"] == "READY" for node in api.named("nodes").values()))
        (pod,) = (name for name, node in api.named("nodes").items() if node["state"] == "READY")
        yard.boot(pod)
        run_until(lambda: [one.name for one in yard.pods()] == [pod])
        assert yard.pod_of(job) == pod
        return yard.pods()[0]

    first = join()
    assert first.zone == ZONES[1]
    api.preempt(first.name)
    for host in yard.hosts(job):
        yard.set_host(host, "lost")
    assert join().name != first.name
    yard.finish(job)
    run_until(lambda: not yard.pods())
    assert api.resources == {}


@pytest.fixture
def served():
    """A stand-in for the metadata server, which also serves the release."""
    files = {}

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            found = files.get(self.path.rpartition("/")[2])
            self.send_response(404 if found is None else 200)
            self.end_headers()
            self.wfile.write(found or b"")

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"127.0.0.1:{server.server_port}", files
        server.shutdown()


def test_a_host_installs_a_release_once_and_only_if_it_has_its_checksum(provider, served, tmp_path):
    tool("curl")
    address, files = served
    with tarfile.open(tmp_path / "release.tar", "w") as tar:
        tar.addfile(tarfile.TarInfo("podyard-0.1.0.whl"))
    release = (tmp_path / "release.tar").read_bytes()
    site = provider.site(
        queued=False,
        price_per_hour=8,
        release=f"http://{address}/release.tar",
        release_sha256=hashlib.sha256(release).hexdigest(),
    )
    provider.answer(Create(site, "north", "ours"))
    metadata = provider.api.named("nodes")["north"]["metadata"]
    files |= {key: value.encode() for key, value in metadata.items()}
    files |= {"instance-id": b"north", "agent-worker-number": b"3", "ip": b"192.0.2.7"}

    effects = {
        "python3": "true",
        "uv": 'install -D "$DESTDIR/bin/podyard" "$DESTDIR/opt/podyard/bin/podyard"',
        "podyard": 'echo "$PODYARD_TOKEN" >"$DESTDIR/token"',
    }
    for name, effect in effects.items():
        script = f'#!/bin/sh\necho "{name} $*" >>"$DESTDIR/calls"\n{effect}\n'
        (write_files(tmp_path / "bin", {name: script}) / name).chmod(0o755)
    path = f"{tmp_path}/bin:{os.environ['PATH']}"
    environment = {"PATH": path, "DESTDIR": str(tmp_path), "GCE_METADATA_IP": address}

    def boot():
        words = ["bash", "-c", metadata["startup-script"]]
        return subprocess.run(words, env=environment, capture_output=True, text=True)

    files["release.tar"] = release + b"changed by a job"
    refused = boot()
    assert refused.returncode == 1 and "does not have the checksum" in refused.stderr
    assert not (tmp_path / "calls").exists()

    files["release.tar"] = release
    without = boot()
    assert without.returncode == 0 and "cannot turn on transparent huge pages" in without.stderr
    del files["podyard-flags"]
    pages = write_files(tmp_path / "sys/kernel/mm/transparent_hugepage", {"enabled": "never"})
    assert boot().returncode == 0
    assert (pages / "enabled").read_text() == "always\n"
    calls = (tmp_path / "calls").read_text()
    assert (calls.count("podyard-0.1.0.whl[tpu]"), calls.count("podyard join")) == (1, 2)
    assert (tmp_path / "token").read_text() == "token-for-north\n"
    words = next(line for line in calls.splitlines() if line.startswith("podyard ")).split()
    flags = build_app(["join"]).parse_args(words[1:], exit_on_error=False)[1].arguments["flags"]
    assert (flags.name, flags.address, flags.pod) == ("north-3", "192.0.2.7", "north")
    assert flags.price_per_hour == 2
