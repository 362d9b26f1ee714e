import os
import re
import signal

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

import podyard
from support import Cluster, wait_until

close = np.testing.assert_allclose


def further(cluster, job, before, steps=2):
    """The status once a later generation has taken some steps."""
    first = cluster.until(
        job,
        lambda s: s.generation > before.generation and {w.state for w in s.workers} == {"active"},
    )
    return cluster.until(job, lambda status: status.step >= first.step + steps)


def stop(cluster, job):
    """Pause a job, and give the step and path of its checkpoint."""
    cluster.client.pause(job)
    status = cluster.until(job, lambda status: status.state == "paused")
    return int(re.search(r"step-(\d+)", status.checkpoint)[1]), status.checkpoint


def assert_like_plain_jax(fsdp, steps, checkpoint):
    expected = fsdp.plainly(steps)
    state = podyard.load(checkpoint, like={"state": expected})["state"]
    assert state["seen"] == expected["seen"], "the samples, or their order, differ"
    assert state.pop("key") == expected.pop("key")
    assert state["frozen"].dtype == "bfloat16"
    for ours, theirs in zip(*map(jax.tree.leaves, (state, expected)), strict=True):
        close(np.float32(ours), np.float32(theirs), atol=1e-4)


def test_a_step_survives_a_lost_host_and_a_resize(cluster, submit, fsdp):
    job = submit(
        cluster, "fsdp:program", 10**6, params={"pace": 0.03}, elastic={"initial_workers": 3}
    )
    status = cluster.until(job, lambda status: status.step > 30)
    assert len(status.workers) == 2, "three devices do not divide its shardings"
    with pytest.raises((podyard.InvalidInput, podyard.PodyardError), match=r"1, 2, 4 or 8"):
        cluster.client.scale(job, 3)

    survivor = status.workers[1].host
    cluster.kill_host(status.workers[0].host)
    # The survivor may go on alone until the spare host is ready.
    cluster.until(
        job,
        lambda status: (
            [w.state for w in status.workers] == ["active"] * 2 and status.generation > 1
        ),
    )
    status = further(cluster, job, status)
    cluster.logged(job, f"from snapshots on {survivor}")
    sources = re.findall(r"restored step (\d+) from (.*)", cluster.output(job))
    assert all(int(step) > 0 and "snapshot" in source for step, source in sources)

    cluster.client.scale(job, 1)
    further(cluster, job, status)
    steps, checkpoint = stop(cluster, job)
    assert_like_plain_jax(fsdp, steps, checkpoint)
    alone = ocp.StandardCheckpointer().restore(checkpoint)["state"]["params"]["in"]
    assert np.array_equal(alone, podyard.load(checkpoint)["state"]["params"]["in"])
    noise = [row["metrics"]["noise"] for row in cluster.client.history(job)]
    assert len(set(noise)) > 0.9 * len(noise), "each step has a key of its own"


@pytest.mark.slow
def test_a_step_that_diverges_keeps_its_state_and_another_goes_on_from_it(cluster, submit, fsdp):
    two = {"resources": {"workers": 2}}
    every = {"checkpoint": {"every_steps": 1, "keep": 5}}
    job = submit(cluster, "fsdp:program", 9, params={"poison_at": 80}, **two, **every)
    failed = cluster.client.wait(job, timeout=180)
    assert failed.state == "failed" and "loss (nan) of step 4" in failed.reason
    assert_like_plain_jax(fsdp, 3, failed.checkpoint)

    (second,) = (cluster.folder.path / "checkpoints" / job).glob("step-00000002-*")
    resumed = submit(cluster, "fsdp:program", 6, checkpoint={"resume_from": str(second)})
    warm = submit(cluster, "fsdp:program", 1, checkpoint={"init_from": str(second)}, **two)
    assert_like_plain_jax(fsdp, 6, cluster.completed(resumed).checkpoint)
    state = podyard.load(cluster.completed(warm).checkpoint)["state"]
    assert state["opt_state"][1][0]["count"] == 1
    moved = state["params"]["in"] - podyard.load(second)["state"]["params"]["in"]
    close(np.abs(moved), 1e-2, rtol=0.05)  # Adam's first step is the learning rate.


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("pairs"), hosts=2, devices_per_host=2) as cluster:
        yield cluster


@pytest.mark.slow
def test_a_mesh_of_two_axes_grows_into_what_was_compiled_ahead(pairs, submit, fsdp):
    params = {"pace": 0.03, "mesh": {"data": -1, "model": 2}}
    elastic = {"initial_workers": 1, "max_workers": 2}
    job = submit(pairs, "fsdp:program", 10**6, params=params, elastic=elastic)
    status = pairs.until(job, lambda status: status.step > 2)
    host = status.workers[0].host
    wait_until(lambda: '"devices":4,"outcome":"finished"' in pairs.log(host), 120)
    folder = pairs.folder.hosts / host / "jobs" / job / "executables"
    before = set(folder.iterdir())

    pairs.client.scale(job, 2)
    status = further(pairs, job, status)
    assert set(folder.iterdir()) == before, "the new size compiled something"
    os.kill(status.workers[1].pid, signal.SIGKILL)
    further(pairs, job, status)
    assert_like_plain_jax(fsdp, *stop(pairs, job))


@pytest.mark.slow
@pytest.mark.parametrize(("form", "part"), [("train", "params"), ("step", "state")])
def test_every_device_sees_broadcast_and_gathered_fields_whole(
    pairs, submit, contrastive, form, part
):
    pairs.cancel_all()
    job = submit(pairs, f"contrastive:{form}", 5, resources={"workers": 2}, verify_every=2)
    result = podyard.load(pairs.completed(job).checkpoint)[part]
    close(result, contrastive.plainly(5), atol=1e-5)


@pytest.mark.slow
def test_weights_are_read_by_the_shard(pairs, submit):
    pairs.cancel_all()
    job = submit(pairs, "fsdp:pretrained", 1, resources={"workers": 2})
    state = podyard.load(pairs.completed(job).checkpoint)["state"]
    assert np.array_equal(state["turned"], np.arange(128).reshape(8, 16).T)
    assert re.findall(r"^read (.*)", pairs.output(job), re.MULTILINE) == ["used (8, 4)"] * 4


def assert_like_the_unsplit_model(cluster, job, staged):
    steps, checkpoint = stop(cluster, job)
    params, losses = staged.unsplit(steps)
    found = podyard.load(checkpoint, like={"params": params})["params"]
    jax.tree.map(lambda a, b: close(a, b, atol=1e-4), found, params)
    history = cluster.client.history(job)
    close([r["metrics"]["loss"] for r in history], [losses[r["step"] - 1] for r in history], 1e-3)
    return [row["metrics"]["bubble"] for row in history]


@pytest.mark.slow
def test_a_pipeline_matches_the_unsplit_model_and_tells_of_its_stages(pairs, submit, staged):
    pairs.cancel_all()
    job = submit(pairs, "staged:program", 10**6, params={"pace": 0.1}, elastic={"max_workers": 2})
    status = pairs.until(job, lambda status: status.step > 2)
    stages = pairs.client.stages(job)
    assert [stage.index for stage in stages] == [0, 1, 2, 3]
    assert len({stage.devices for stage in stages}) == 4
    assert {stage.state for stage in stages} <= {"idle", "running", "complete"}
    tracked = {(p.step, p.index): p for p in pairs.client.partitions(job)}
    edges = [
        (before, partition)
        for partition in tracked.values()
        for index in partition.depends_on
        if partition.started_at and (before := tracked.get((partition.step, index)))
    ]
    assert edges
    for before, partition in edges:
        assert before.samples == partition.samples
        assert before.ended_at is None or before.ended_at <= partition.started_at

    pairs.client.scale(job, 1)
    further(pairs, job, status)
    bubbles = assert_like_the_unsplit_model(pairs, job, staged)
    assert (bubbles[0], bubbles[-1]) == pytest.approx((3 / 7, 1 / 5))


@pytest.mark.slow
def test_a_pipeline_with_two_devices_a_stage_survives_a_lost_host(tmp_path, submit, staged):
    with Cluster(tmp_path, hosts=2, devices_per_host=4) as cluster:
        job = submit(
            cluster, "staged:program", 10**6, params={"pace": 0.05}, elastic={"max_workers": 2}
        )
        status = cluster.until(job, lambda status: status.step > 15)
        assert [len(stage.devices) for stage in cluster.client.stages(job)] == [2] * 4
        cluster.kill_host(status.workers[1].host)
        further(cluster, job, status)
        assert_like_the_unsplit_model(cluster, job, staged)
        cluster.logged(job, r"restored step [1-9]\d* from this host's snapshot")
