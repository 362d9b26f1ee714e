"""Planned changes: each happens at a step boundary, and repeats no step."""

import asyncio
import json
import signal

import pytest

from podyard import PodyardError
from podyard_shared.bus.connection import flush
from support import Cluster, is_gone, wait_until
from support.toy import Toys


def assert_no_step_was_repeated(toys, job):
    ended = toys.events(job, "GenerationEnded")
    assert {event["cause"] for event in ended} == {"stopped"}
    rows = toys.client.history(job)
    assert [row["step"] for row in rows] == list(range(1, ended[-1]["step"] + 1))
    # History keeps a step's last run, so a repeat would leave a generation short of its own end.
    last_steps = {row["generation"]: row["step"] for row in rows}
    assert last_steps == {e["number"]: e["step"] for e in ended if e["number"] in last_steps}


def test_scale_drain_sigterm_pause_and_resume(cluster, toys):
    client = cluster.client
    job = toys.submit(elastic={"initial_workers": 1}, params={"pace": 0.01})
    status = toys.stepping(job, 1)
    for workers in (2, 3):
        ahead, first = f'"devices":{workers},"outcome":"finished"', status.workers[0].host
        wait_until(lambda: ahead in cluster.log(first), what="compiling ahead")  # noqa: B023
        client.scale(job, workers)
        status = toys.stepping(job, workers, after=status.generation)
    cluster.until(job, lambda status: status.checkpoint)  # checkpoint_on_scale

    drained, preempted, _ = (worker.host for worker in status.workers)
    assert client.drain(drained).state == "draining"
    status = toys.stepping(job, 2, after=status.generation)
    wait_until(lambda: not toys.host(drained, "draining").jobs)
    executor = cluster.pids[preempted]
    cluster.signal(preempted, signal.SIGTERM)
    status = toys.stepping(job, 1, after=status.generation)
    wait_until(lambda: is_gone(executor))

    paused = toys.rest(job)
    assert all(is_gone(worker.pid) for worker in status.workers)
    client.undrain(drained)
    client.resume(job)
    toys.stepping(job, 2, after=paused.generation)
    cluster.logged(job, f"restored step {paused.step} from the checkpoint")

    status = toys.rest(job)
    assert_no_step_was_repeated(toys, job)
    toys.assert_undisturbed(status)


@pytest.mark.slow
def test_a_batch_of_64_on_four_three_and_five_workers(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=5) as cluster:
        toys = Toys(cluster, tmp_path)
        job = toys.submit(elastic={})
        status = toys.stepping(job, 4)
        for workers in (3, 5):
            cluster.client.scale(job, workers)
            status = toys.stepping(job, workers, after=status.generation)
        status = toys.rest(job)
        assert_no_step_was_repeated(toys, job)
        toys.assert_undisturbed(status)


@pytest.mark.slow
def test_a_job_keeps_within_its_partitions_and_new_workers_can_read_the_checkpoint(cluster, toys):
    elastic = {"initial_workers": 3, "redistribute_state": False, "checkpoint_on_scale": False}
    job = toys.submit(elastic=elastic, params={"partitions": 2})
    status = toys.stepping(job, 2)
    assert status.generation == 1
    with pytest.raises((PodyardError, ValueError), match="partitions"):
        cluster.client.scale(job, 3)
    cluster.client.scale(job, 1)
    status = toys.stepping(job, 1, after=status.generation)
    assert status.checkpoint is None

    cluster.client.drain(status.workers[0].host)
    toys.stepping(job, after=status.generation)
    cluster.logged(job, "from the checkpoint")
    assert "from host-" not in cluster.output(job)


def test_a_fixed_size_above_the_partitions_is_refused(cluster, toys):
    job = toys.submit(resources={"workers": 2}, params={"partitions": 1})
    failed = cluster.client.wait(job, timeout=120)
    assert (failed.state, failed.generation) == ("failed", 0)
    assert "2 devices" in failed.reason
    assert "only 1 partitions" in failed.reason


@pytest.mark.slow
def test_the_resource_policy_takes_idle_hosts_and_gives_them_back(cluster, toys):
    job = toys.submit(elastic={"initial_workers": 1, "policy": "resource", "cooldown": "1s"})
    status = toys.stepping(job, 3)
    other = cluster.submit({"command": ["sleep", "600"], "resources": {"workers": 2}})
    cluster.until(other, lambda status: status.state == "running")
    status = toys.stepping(job, 1, after=status.generation)
    cluster.client.cancel(other)
    toys.stepping(job, 3, after=status.generation)


@pytest.mark.slow
def test_the_throughput_policy_grows_while_that_pays(cluster, toys):
    elastic = {"initial_workers": 1, "policy": "throughput", "cooldown": "1s"}
    job = toys.submit(elastic=elastic, params={"partitions": 6, "batch_size": 6, "pace": 0.05})

    def has_settled():
        return [e for e in toys.events(job, "ResizeRequested") if "no other size" in e["reason"]]

    assert wait_until(has_settled, 180, interval=0.5)[0]["workers"] == 3
    toys.stepping(job, 3)


@pytest.mark.slow
async def test_progress_comes_at_once_and_then_at_most_ten_times_a_second(cluster, toys):
    import nats

    bus, seen = await nats.connect(cluster.url), []

    async def note(message):
        seen.append(json.loads(message.data))

    await bus.subscribe("podyard.v1.progress.admin.*", cb=note)
    await flush(bus)
    job = toys.submit(200, {"pace": 0.001})
    await asyncio.to_thread(cluster.completed, job)
    await bus.drain()
    assert (seen[0]["step"], seen[0]["generation"], seen[0]["partitions_completed"]) == (1, 1, 8)
    assert len(seen) <= 10 * (seen[-1]["time"] - seen[0]["time"]) + 3
