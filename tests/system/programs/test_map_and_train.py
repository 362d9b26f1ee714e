import collections
import os
import re
import signal
import urllib.request
from pathlib import Path

import msgspec
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.record_writer import masked_crc32c

import podyard
from podyard_proto import subjects
from podyard_proto.output import Progress
from programs import workloads
from support.paths import PROGRAMS
from support.solo import Solo
from support.waiting import wait_until


@pytest.fixture
def hold(tmp_path):
    (tmp_path / "hold").touch()
    return tmp_path / "hold"


def stepping(cluster, job, workers, after=0):
    """The status once a generation later than `after` has taken a step at that size."""
    return cluster.until(
        job,
        lambda s: s.generation > after and [w.state for w in s.workers] == ["active"] * workers,
    )


@pytest.mark.parametrize(
    "options", [{}, pytest.param({"mesh": {"data": -1}}, marks=pytest.mark.slow)], ids=str
)
def test_a_map_counts_each_sample_once_through_a_kill_and_a_resize(cluster, hold, options):
    job = cluster.submit(
        {
            "program": "workloads:scores",
            "workdir": PROGRAMS,
            "params": {"hold": str(hold), **options},
            "elastic": {"initial_workers": 2, "max_workers": 3, "checkpoint_on_scale": False},
        }
    )
    stepping(cluster, job, 2)
    status = cluster.until(job, lambda status: status.step > 2)
    os.kill(status.workers[0].pid, signal.SIGKILL)
    status = stepping(cluster, job, 2, status.generation)
    cluster.client.scale(job, 3)
    stepping(cluster, job, 3, status.generation)
    hold.unlink()
    status = cluster.completed(job)

    skipped = [1000, 1001, 1002, 1003]
    assert (status.step, status.steps) == (167, 167)
    assert status.metrics == {"total": sum(range(3995)) - sum(skipped), "failed_samples": 4}
    assert any("the result is partial" in warning for warning in status.warnings)
    with pytest.warns(UserWarning, match="partial result"):
        loaded = podyard.load(status.checkpoint)
    expected = workloads.ROWS[:3995] * np.arange(1, 5, dtype=np.float32)
    expected[skipped] = np.nan
    np.testing.assert_array_equal(loaded["result"]["rows"], expected)
    assert loaded["failed_samples"].tolist() == skipped
    history = cluster.client.history(job)
    assert {row["step"]: row["outcome"] for row in history if row["outcome"] != "success"} == {
        42: "partial_success"
    }


async def next_progress(cluster, job):
    async with podyard.AsyncClient(cluster.url) as client:
        subscription = await (await client.bus()).subscribe(subjects.progress(client.user, job))
        return msgspec.json.decode((await subscription.next_msg(60)).data, type=Progress)


def scalars(folder):
    """Reads event files as TensorBoard does: a restart forgets the steps that it runs again."""
    found = {}
    for file in sorted(folder.iterdir()):
        data = file.read_bytes()
        while data:
            end = 12 + int.from_bytes(data[:8], "little")
            assert int.from_bytes(data[end : end + 4], "little") == masked_crc32c(data[12:end])
            event, data = Event.FromString(data[12:end]), data[end + 4 :]
            if event.HasField("session_log"):
                found = {key: value for key, value in found.items() if key[0] < event.step}
            for value in event.summary.value:
                assert (event.step, value.tag) not in found
                found[event.step, value.tag] = value.simple_value
    return found


@pytest.mark.slow
async def test_training_with_a_slow_host_a_cache_and_evaluation(cluster, hold, tmp_path):
    job = cluster.submit(
        {
            "program": "workloads:regression",
            "workdir": PROGRAMS,
            "steps": 600,
            "params": {"hold": str(hold), "slow_host": "host-1", "log": str(tmp_path / "reads")},
            "resources": {"workers": 3},
            "verify_every": 7,
            "tensorboard": True,
        }
    )
    news = re.compile(r"dealt the partitions again after step (\d+)")
    last_even = int(wait_until(lambda: news.search(cluster.output(job)), 120, interval=0.2)[1])
    progress = await next_progress(cluster, job)

    def dealt_anew():
        """The news is of a step that is still ahead, and a report also has the step before."""
        found = cluster.client.partitions(job)
        return len({p.device for p in found if p.step > last_even}) == 3 and found

    tracked = [partition for partition in wait_until(dealt_anew) if partition.step > last_even]
    status = cluster.client.status(job)
    os.kill(status.workers[1].pid, signal.SIGKILL)
    stepping(cluster, job, 3, status.generation)
    with urllib.request.urlopen(cluster.metrics["host-1"]) as page:
        hits = re.search(rf'podyard_cache_hits_total{{.*"{job}"}} (.*)', page.read().decode())
    hold.unlink()
    status = cluster.completed(job)

    by_device = progress.partitions_by_device
    assert sum(by_device.values()) == progress.partitions_completed == 12 * progress.step
    assert progress.partitions_total == 12 * 600 and progress.mean_step_s > 0
    assert 0 < progress.cache_hit_rate < 1 and float(hits[1]) > 0
    dealt = collections.Counter((p.device, p.step) for p in tracked)
    assert {device for device, _ in dealt} == by_device.keys() == {f"host-{n}/0" for n in range(3)}
    assert all(count < 4 for (device, _), count in dealt.items() if device == "host-1/0")

    reads = (tmp_path / "reads").read_text().splitlines()
    # A host reads a sample once, in whichever generation; the kill may fall within one read.
    assert 48 < len(set(reads)) >= len(reads) - 3

    alone = Solo(workloads.regression(), tmp_path, steps=600).run()
    assert podyard.load(status.checkpoint)["params"]["w"].tobytes() == alone.bits[0]
    assert status.metrics == alone.history[-1] and "val" in status.metrics
    rows = cluster.client.history(job)
    assert len(rows) > 500 and all(row["metrics"] == alone.history[row["step"] - 1] for row in rows)
    board = scalars(Path(status.checkpoint).parent / "tensorboard")
    assert len(board) > 500 and (600, "val") in board
    assert all(value == np.float32(alone.history[s - 1][tag]) for (s, tag), value in board.items())
