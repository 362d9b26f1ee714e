"""Real signals against real workers. Whatever happens, the result is an undisturbed run's."""

import os
import signal

import psutil
import pytest

from podyard.local import processes
from support import Cluster, is_gone, wait_until
from support.toy import Toys


def test_kills_of_every_rank_a_lost_host_and_its_return_change_no_bit(cluster, toys):
    job = toys.submit(elastic={"initial_workers": 3})  # 8 partitions, which 3 do not divide
    status = toys.stepping(job, 3)
    for rank in range(3):
        os.kill(status.workers[rank].pid, signal.SIGKILL)
        status = toys.stepping(job, 3, after=status.generation)
        assert status.generation == rank + 2

    lost = status.workers[0].host
    cluster.kill_host(lost)
    status = toys.stepping(job, 2, after=status.generation)
    assert lost in status.reason
    cluster.up()
    status = toys.stepping(job, 3, after=status.generation)

    template = psutil.Process(status.workers[1].pid).parent()
    template.kill()
    toys.stepping(job, 3, after=status.generation)

    status = toys.rest(job)
    causes = [event["cause"] for event in toys.events(job, "GenerationEnded")]
    assert [cause for cause in causes if cause != "stopped"] == ["killed"] * 3 + ["lost", "killed"]
    log = cluster.output(job)
    assert "from this host's snapshot" in log
    assert "from host-" in log, "the host that came back asked a peer"
    assert "from the checkpoint" not in log
    assert status.step * 64 > 5 * 200, "several epochs"
    toys.assert_undisturbed(status)


def test_several_devices_on_a_host_give_the_bits_of_one(tmp_path):
    with Cluster(tmp_path / "cluster", hosts=2, devices_per_host=3) as cluster:
        toys = Toys(cluster, tmp_path)
        job = toys.submit(elastic={"initial_workers": 2}, params={"pace": 0.01})
        status = toys.stepping(job, 2)
        os.kill(status.workers[1].pid, signal.SIGKILL)
        status = toys.stepping(job, 2, after=status.generation)
        cluster.kill_host(status.workers[0].host)
        toys.stepping(job, 1, after=status.generation, steps=8)
        toys.assert_undisturbed(toys.rest(job), spec={"resources": {"devices_per_worker": 1}})


def test_a_lone_worker_goes_on_from_the_copy_on_another_host(cluster, toys):
    job = toys.submit(params={"pace": 0.005})
    status = toys.stepping(job, 1)
    others = {host.host for host in cluster.client.hosts()} - _hosts(status)
    wait_until(lambda: any(map(cluster.snapshots, others)), what="a copy")
    toys.stepping(job, 1, steps=10)
    cluster.kill_host(status.workers[0].host)
    toys.stepping(job, 1, after=status.generation)
    cluster.logged(job, "restored step .* snapshot")
    assert cluster.client.status(job).checkpoint is None


def test_below_its_least_size_a_job_waits_and_loses_nothing(cluster, toys):
    job = toys.submit(resources={"workers": 3})
    before = toys.stepping(job, 3, steps=5)
    cluster.kill_host(before.workers[2].host)
    waiting = cluster.until(job, lambda s: s.state == "pending" and s.checkpoint)
    assert before.workers[2].host in waiting.reason
    cluster.up()
    toys.stepping(job, 3, after=before.generation)
    cluster.logged(job, "restored step")


def test_a_hung_worker_is_named_and_a_long_start_is_not(cluster, toys):
    job = toys.submit(resources={"workers": 2}, progress_timeout="2s", params={"first_step_s": 4})
    status = toys.stepping(job, 2)
    assert status.generation == 1
    hung = status.workers[1].host
    toys.switch("hang", hung)
    status = cluster.until(job, lambda s: s.generation == 2)
    assert any("hung" in warning and f" on {hung}" in warning for warning in status.warnings)
    cluster.logged(job, "in wait_for_ever")

    status = toys.stepping(job, 2, after=1)
    frozen = status.workers[0]
    os.kill(frozen.pid, signal.SIGSTOP)
    status = toys.stepping(job, 2, after=2)
    assert any(f"the worker on {frozen.host} hung" in warning for warning in status.warnings)
    assert is_gone(frozen.pid)


@pytest.mark.slow
def test_a_frozen_host_that_comes_back_is_turned_away(cluster, toys):
    cluster.config.write_text('heartbeat_interval = "0.25s"\nfailure_timeout = "4s"')
    job = toys.submit(elastic={"initial_workers": 2}, checkpoint={"every_steps": 4})
    before = toys.stepping(job, 2)
    stale = before.workers[0]
    family = cluster.family(stale.host)
    processes.send(family, signal.SIGSTOP)  # A checkpoint's writer may have ended since.
    try:
        status = toys.stepping(job, 2, after=before.generation)
        assert "silent for 4s" in toys.host(stale.host, "lost").reason
    finally:
        processes.send(family, signal.SIGCONT)
    committed = len(toys.events(job, "CheckpointCommitted"))
    wait_until(lambda: is_gone(stale.pid))
    toys.host(stale.host, "ready")
    after = toys.stepping(job, 2, steps=9)
    assert (after.generation, after.workers) == (status.generation, status.workers)
    status = toys.rest(job)
    later = toys.events(job, "CheckpointCommitted")[committed:]
    assert later
    assert not any(event["checkpoint"]["path"].endswith(stale.host) for event in later)
    toys.assert_undisturbed(status)


def test_the_users_error_fails_the_job_after_its_retries_with_its_own_traceback(cluster, toys):
    job = toys.submit(resources={"workers": 2}, retries=1)
    status = toys.stepping(job, 2)
    os.kill(status.workers[0].pid, signal.SIGKILL)  # This one uses no retry.
    status = toys.stepping(job, 2, after=1)
    toys.switch("raise", status.workers[1].host)
    failed = cluster.client.wait(job, timeout=120)
    assert (failed.state, failed.generation) == ("failed", 3)
    assert f"rank 1 on {status.workers[1].host}: ZeroDivisionError" in failed.reason
    assert "toy.py" in failed.reason
    assert "Gloo" not in failed.reason


def test_a_loss_that_is_not_finite_stops_the_job_with_its_last_good_state(cluster, toys):
    job = toys.submit(resources={"workers": 2}, retries=5)
    toys.switch("poison", toys.stepping(job, 2).workers[1].host)
    failed = cluster.client.wait(job, timeout=120)
    assert (failed.state, failed.generation) == ("failed", 1)
    assert f"the loss (nan) of step {failed.step + 1} is non-finite" in failed.reason
    toys.assert_undisturbed(failed)


@pytest.mark.slow
def test_a_third_run_names_the_host_that_computes_wrong_bits(cluster, toys):
    job = toys.submit(elastic={"initial_workers": 3}, verify_every=1)
    status = toys.stepping(job, 3, steps=6)
    assert status.generation == 1
    bad = status.workers[1].host
    toys.switch("corrupt", bad)
    assert f"shows {bad} to be wrong" in toys.host(bad, "quarantined").reason
    assert bad not in {worker.host for worker in toys.stepping(job, 2, after=1).workers}


@pytest.mark.slow
def test_one_slow_worker_is_replaced_and_none_is_when_all_are_slow(cluster, toys):
    job = toys.submit(resources={"workers": 2}, params={"pace": 0.03})
    slow = toys.stepping(job, 2).workers[1].host
    toys.switch("slow", slow)
    status = cluster.until(job, lambda s: len(s.workers) == 2 and slow not in _hosts(s))
    assert [slow in warning for warning in status.warnings if "straggler" in warning] == [True]
    cluster.logged(job, "Thread 0x")
    assert any(line.host == slow and "Thread 0x" in line.text for line in toys.client.logs(job))

    toys.switch("slow", "all")
    status = toys.stepping(job, 2)
    assert toys.stepping(job, 2, steps=25).generation == status.generation


@pytest.mark.slow
def test_a_job_that_keeps_dying_fails_with_the_cause(cluster, toys):
    toys.switch("die")
    failed = cluster.client.wait(toys.submit(), timeout=180)
    assert failed.state == "failed"
    assert "6 times in a row" in failed.reason
    assert "SIGKILL" in failed.reason


def _hosts(status):
    return {worker.host for worker in status.workers}
