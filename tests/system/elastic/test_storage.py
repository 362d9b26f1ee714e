"""Checkpoints that all of a job's hosts write together, to folders and to object stores."""

import contextlib
import os
import re
import signal
import subprocess
import sys
import threading
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
import psutil
import pytest

import podyard
from podyard_shared import storage
from support import Cluster, wait_until
from support.cluster import is_gone
from support.paths import PROGRAMS
from support.release import export_release
from support.store_proxy import StoreProxy
from support.toy import Toys, digest

pytestmark = pytest.mark.slow

#: An executor's `--drain-grace`.
GRACE_S = 25


@pytest.fixture(scope="module")
def elastic_cluster(tmp_path_factory):
    """Its hosts have no keys to the store."""
    with Cluster(tmp_path_factory.mktemp("storage"), hosts=2) as cluster:
        yield cluster


@pytest.fixture
def proxy(s3, cluster, monkeypatch):
    with StoreProxy(s3["AWS_ENDPOINT_URL"]) as proxy:
        proxy.environment = s3 | {"AWS_ENDPOINT_URL": proxy.url}
        proxy.update_interval_s = 1.0
        yield proxy


class Gate:
    """Holds up the chunks of the second host's share, and of no other."""

    def __init__(self, proxy):
        self.reached, self.opened = threading.Event(), threading.Event()
        proxy.on_request = self._hold

    def _hold(self, method, path):
        if method == "PUT" and "ocdbt.process_1/d/" in path:
            self.path = path
            self.reached.set()
            self.opened.wait(120)


def step_of(path):
    return int(re.search(r"step-(\d+)", path)[1])


def shares_of(checkpoint, environment=None):
    return [
        name for name in storage.locate(checkpoint, environment).children() if "process" in name
    ]


def test_a_sharded_job_on_s3_outlives_all_its_hosts(cluster, toys, proxy, s3, monkeypatch):
    """One job meets both, since hosts take seconds to start."""
    spec = {"program": "heavy:program", "workdir": str(PROGRAMS), "steps": 10**6}
    spec |= {"resources": {"workers": 2}, "env": proxy.environment, "tensorboard": False}
    spec["checkpoint"] = {"dir": "s3://runs/heavy", "every": "2s", "keep": 2}
    job, hosts = cluster.client.submit(spec, ship=False), ["host-0", "host-1"]
    first = cluster.until(job, lambda status: status.checkpoint).checkpoint
    assert shares_of(first, s3) == ["ocdbt.process_0", "ocdbt.process_1"]

    # With no notice, and in the middle of a write, the job goes back to the checkpoint before.
    gate = Gate(proxy)
    assert gate.reached.wait(60)
    half = storage.locate(f"s3:/{gate.path.partition('/ocdbt')[0]}", s3)
    wait_until((half / "ocdbt.process_0/checksums.json").is_file)
    for host in hosts:
        cluster.kill_host(host)
    gate.opened.set()
    before = cluster.client.status(job)
    assert step_of(before.checkpoint) < step_of(half.name)
    cluster.up()
    cluster.logged(job, f"restored step {step_of(before.checkpoint)} from the checkpoint")
    status = toys.stepping(job, 2, after=before.generation)

    # On a notice the hosts save together, and stay for as long as that takes.
    cluster.until(job, lambda now: f"-g{status.generation}-" in now.checkpoint)
    pids, noticed_at, gate = cluster.pids, time.monotonic(), Gate(proxy)
    for host in hosts:
        cluster.signal(host, signal.SIGTERM)
    assert gate.reached.wait(60)
    wait_until(lambda: time.monotonic() > noticed_at + GRACE_S + 1)
    assert not any(is_gone(pids[host]) for host in hosts)
    gate.opened.set()
    wait_until(lambda: all(is_gone(pids[host]) for host in hosts))
    last = toys.events(job, "GenerationEnded")[-1]
    saved = cluster.client.status(job).checkpoint
    assert (last["cause"], last["step"]) == ("stopped", step_of(saved))
    assert shares_of(saved, s3) == ["ocdbt.process_0", "ocdbt.process_1"]

    # The new hosts find the store failing, which costs no checkpoint.
    def fail_until_noticed(method, path):
        is_noticed = "trying again" in cluster.output(job)
        proxy.fail(503, count=int("/d/" in path and not is_noticed))

    proxy.on_request = fail_until_noticed
    cluster.up()
    cluster.logged(job, f"restored step {last['step']} from the checkpoint")
    toys.stepping(job, 2, after=status.generation)
    proxy.on_request = lambda *_: None
    paused = toys.rest(job)
    assert "trying again" in cluster.output(job) and not toys.events(job, "SourceDiscarded")
    assert proxy.refused == 0, "an object was written twice in a second"

    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    state = podyard.load(paused.checkpoint)["state"]
    expected = np.asarray(jax.random.normal(jax.random.key(0), (2048, 1536))) + paused.step
    np.testing.assert_allclose(state["ballast"], expected, atol=0.01)
    folder = storage.locate(paused.checkpoint).parent
    left = {file.path.partition("/")[0] for file in folder.files()} - {".executables"}
    # The write that was cut short is removed only once the job has passed its step.
    assert len({name for name in left if step_of(name) <= paused.step}) == 2
    assert {name for name in left if step_of(name) > paused.step} <= {half.name}


def test_a_notice_loses_no_step_to_a_store_that_is_slow_and_then_fails(cluster, toys, proxy):
    spec = {"program": "heavy:program", "workdir": str(PROGRAMS), "steps": 10**6}
    spec |= {"resources": {"workers": 2}, "env": proxy.environment, "tensorboard": False}
    spec["checkpoint"] = {"dir": "s3://runs/troubled", "every_steps": 20}
    gate, hosts, pids = Gate(proxy), ["host-0", "host-1"], cluster.pids
    job = cluster.client.submit(spec, ship=False)
    cluster.until(job, lambda status: status.step == 40)
    for host in hosts:
        cluster.signal(host, signal.SIGTERM)
    noticed_at = time.monotonic()
    cluster.logged(job, "skipped the checkpoint of step 40")

    proxy.on_request = lambda *_: proxy.fail(403, count=1)
    gate.opened.set()
    cluster.until(job, lambda status: "cannot write the checkpoint of step 4" in str(status))
    wait_until(lambda: time.monotonic() > noticed_at + GRACE_S + 2)
    assert not any(is_gone(pids[host]) for host in hosts)
    proxy.on_request = lambda *_: None
    wait_until(lambda: all(is_gone(pids[host]) for host in hosts))
    last = toys.events(job, "GenerationEnded")[-1]
    assert step_of(cluster.client.status(job).checkpoint) == last["step"] >= 40
    assert "credentials" not in cluster.output(job), "the job's keys are the first that are tried"
    cluster.up()


def test_a_job_that_could_not_be_saved_fails_before_its_first_step(cluster, toys, proxy):
    environment = proxy.environment | {"AWS_SECRET_ACCESS_KEY": "a-wrong-key"}
    job = toys.submit(checkpoint={"dir": "s3://runs/refused"}, env=environment)
    status = cluster.client.wait(job, timeout=120)
    assert (status.state, status.step) == ("failed", 0)
    assert "cannot use the checkpoint folder s3://runs/refused" in status.reason


def test_a_job_on_googles_store_is_paused_and_goes_on(cluster, toys, gcs):
    job = toys.submit(checkpoint={"dir": "gs://runs/toy", "keep": 1}, env=gcs)
    toys.stepping(job)
    first = toys.rest(job)
    cluster.client.resume(job)
    cluster.logged(job, f"restored step {first.step} from the checkpoint")
    toys.stepping(job, after=first.generation)
    second = storage.locate(toys.rest(job).checkpoint, gcs)
    assert [name for name in second.parent.children() if name.startswith("step-")] == [second.name]


def test_hosts_share_a_replicated_state_and_the_lead_stands_in_for_one(cluster, toys, tmp_path):
    params, two = {"width": 2**17, "pace": 0, "batch_size": 8}, {"workers": 2}
    job = toys.submit(params=params, resources=two, checkpoint={"every_steps": 4})
    status = cluster.until(job, lambda status: status.checkpoint)
    worker = next(
        p for p in cluster.family(status.workers[1].host) if p.pid == status.workers[1].pid
    )

    def kill_writer_and_list_shares():
        for child in worker.parent().children():
            if child != worker and not is_gone(child.pid):
                with contextlib.suppress(psutil.NoSuchProcess):
                    child.kill()
        return shares_of(cluster.client.status(job).checkpoint)

    wait_until(lambda: "ocdbt.process_3" in kill_writer_and_list_shares(), interval=0.005)
    paused = toys.rest(job)
    assert shares_of(paused.checkpoint) == ["ocdbt.process_0", "ocdbt.process_1"]
    assert "cannot write" not in cluster.output(job)
    toys.assert_undisturbed(paused, **params)
    plain, ours = (
        ocp.PyTreeCheckpointer().restore(paused.checkpoint),
        podyard.load(paused.checkpoint),
    )
    np.testing.assert_array_equal(plain["params"]["out"], ours["params"]["out"])


def test_the_hosts_of_a_replicated_job_fetch_each_byte_once(cluster, toys, proxy, s3, monkeypatch):
    params = {"width": 600_000, "pace": 0, "batch_size": 8}
    spec = {"resources": {"workers": 2}, "checkpoint": {"dir": "s3://runs/replicated"}}
    job = toys.submit(params=params, env=proxy.environment, tensorboard=False, **spec)
    cluster.until(job, lambda status: status.step)
    paused = toys.rest(job)
    size = sum(file.size for file in storage.locate(paused.checkpoint, s3).files())
    carried = []
    proxy.carry = lambda way, nbytes: carried.append(nbytes)
    cluster.client.resume(job)
    toys.stepping(job, 2, after=paused.generation, steps=1)
    assert 0.95 < sum(carried) / size < 1.05
    wait_until(lambda: cluster.output(job).count("from the checkpoint") == 2)
    assert "snapshot" not in cluster.output(job), "no worker handed the whole state on"
    for name, value in s3.items():
        monkeypatch.setenv(name, value)
    toys.assert_undisturbed(toys.rest(job), **params)


def test_jobs_that_the_release_paused_go_on(tmp_path):
    """The released code runs a cluster, and this code then starts on its folder."""
    code = tmp_path / "release"
    released = export_release(code)
    script = PROGRAMS.parent / "formats" / "pause_jobs.py"
    paused = subprocess.run(
        [sys.executable, "-P", script, tmp_path / "cluster", PROGRAMS],
        env=os.environ | released,
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert paused.returncode == 0, paused.stderr
    source, *jobs = paused.stdout.split()
    assert source.startswith(str(code))
    with Cluster(tmp_path / "cluster") as cluster:
        toys = Toys(cluster, tmp_path)
        for job in jobs:
            before = cluster.client.status(job)
            assert before.state == "paused" and digest(before.checkpoint)
            cluster.client.resume(job)
            cluster.logged(job, f"restored step {step_of(before.checkpoint)} from the checkpoint")
            toys.stepping(job, after=before.generation)
            assert step_of(toys.rest(job).checkpoint) > step_of(before.checkpoint)
