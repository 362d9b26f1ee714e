"""Checkpoints on a live cluster: retention, damage, a full disk, and starting from another job."""

import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from support import wait_until
from support.toy import digest


def names(folder):
    return sorted(path.name for path in Path(folder).glob("[!.]*"))


@pytest.mark.slow
def test_retention_and_starting_from_another_jobs_checkpoint(cluster, toys):
    fast = {"pace": 0}
    first = cluster.completed(toys.submit(10, fast, checkpoint={"every_steps": 3, "keep": 2}))
    folder = Path(first.checkpoint).parent
    assert [name[:13] for name in names(folder)] == ["step-00000009", "step-00000010"]

    resumed = toys.submit(20, fast, checkpoint={"resume_from": first.job_id})
    tuned = toys.submit(1, fast, checkpoint={"init_from": str(folder)})
    other = toys.submit(20, fast | {"width": 4}, checkpoint={"resume_from": first.checkpoint})
    assert "another model" in cluster.client.wait(other, timeout=120).reason
    resumed, tuned = cluster.completed(resumed), cluster.completed(tuned)
    assert cluster.client.history(resumed.job_id)[0]["step"] == 11
    assert tuned.metrics["loss"] < cluster.client.history(first.job_id)[0]["metrics"]["loss"]
    whole = cluster.completed(toys.submit(20, fast))
    assert digest(resumed.checkpoint) == digest(whole.checkpoint)


def test_a_kill_while_writing_and_a_truncated_checkpoint(cluster, toys):
    job = toys.submit(checkpoint={"every_steps": 5}, params={"pace": 0.005})
    status = cluster.until(job, lambda status: status.checkpoint)
    worker = psutil.Process(status.workers[0].pid)

    def kill_writer():
        for child in worker.parent().children():
            if child != worker:
                try:
                    child.kill()
                except psutil.NoSuchProcess:
                    continue
                return True
        return False

    wait_until(
        lambda: kill_writer() and "its writer was killed" in cluster.output(job), interval=0.002
    )
    os.kill(worker.pid, signal.SIGKILL)
    toys.stepping(job, after=status.generation, steps=12)
    paused = toys.rest(job)
    largest = max((p for p in Path(paused.checkpoint).rglob("d/*")), key=os.path.getsize)
    os.truncate(largest, largest.stat().st_size // 2)

    cluster.client.resume(job)
    status = toys.stepping(job, after=paused.generation)
    assert any(paused.checkpoint in warning for warning in status.warnings)
    cluster.until(job, lambda status: status.step > paused.step + 5)
    status = toys.rest(job)
    assert not any("tmp" in name for name in names(Path(status.checkpoint).parent))
    toys.assert_undisturbed(status)


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small disk takes root")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


@pytest.mark.slow
def test_a_full_disk_is_reported_and_costs_no_checkpoint(cluster, toys, small_disk):
    checkpoint = {"every": "0.5s", "keep": 1, "dir": str(small_disk)}
    job = toys.submit(checkpoint=checkpoint, params={"width": 4096})
    cluster.until(job, lambda status: status.checkpoint)

    def is_reported():
        # Pruning makes room again, so the disk is filled until a write has failed.
        with pytest.raises(OSError), (small_disk / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(4096))
        status = cluster.client.status(job)
        return any("No space left" in warning for warning in status.warnings) and status

    full = wait_until(is_reported)
    assert digest(full.checkpoint)
    assert toys.stepping(job).generation == 1
    (small_disk / "filler").unlink()
    cluster.until(job, lambda s: s.checkpoint != full.checkpoint and not s.warnings)
