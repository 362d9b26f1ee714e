"""Streams and hooks in real gangs, through real kills, and the examples that use them."""

import importlib
import json
import os
import signal
import struct
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import podyard
from podyard.job_file import load_job
from support import wait_until
from support.paths import PROGRAMS, ROOT
from support.toy import Toys, digest

pytestmark = pytest.mark.slow


def submit(cluster, params, **spec):
    spec = {"program": "streamed:program", "workdir": PROGRAMS, "params": params} | spec
    return cluster.submit(spec)


def calls(folder):
    return [json.loads(line) for line in (folder / "calls").read_text().splitlines()]


@pytest.mark.parametrize("form", ["train", "step"])
def test_no_sample_or_row_is_lost_or_repeated_through_a_kill_a_resize_and_resume_from(
    cluster, tmp_path, form
):
    toys, params = Toys(cluster, tmp_path), {"form": form, "folder": str(tmp_path), "pace": 0.01}
    elastic = {"initial_workers": 3 if form == "train" else 2}  # 3 do not divide the 4 shards.
    job = submit(cluster, params, name="numbers", elastic=elastic, progress_timeout=3)
    status = toys.stepping(job, steps=9)
    os.kill(status.workers[0].pid, signal.SIGKILL)
    status = toys.stepping(job, after=status.generation, steps=9)
    if form == "train":
        (tmp_path / "slow").touch()
        wait_until(lambda: not (tmp_path / "slow").exists(), what="the slow hook to return")
        assert cluster.client.status(job).generation == status.generation
    else:
        cluster.client.scale(job, 1)
        toys.stepping(job, 1, after=status.generation)

    # The follower reads on until the stream ends, 10 steps and a bit later.
    cluster.client.scale(job, 2)
    toys.stepping(job, 2, after=status.generation)
    (tmp_path / "stop").touch()
    status = cluster.completed(job)
    given = {call["step"]: call for call in calls(tmp_path)}
    assert status.step == max(given) and f"step-{status.step:08d}" in status.checkpoint
    assert [row for call in given.values() for row in call["rows"]] == [*range(1, status.step + 1)]
    for step, call in given.items():
        assert (call["job"], call["is_here"]) == ([job, "numbers", None, form, None, 0], True)
        assert call["seen"] == (8 * step if form == "step" else None)

    steps = status.step + 10
    params = {"form": form, "length": 8 * steps + 5}
    origin = {"checkpoint": {"resume_from": job}, "after": [job], "resources": {"workers": 2}}
    follower = cluster.completed(submit(cluster, params, **origin))
    rows = [*cluster.client.history(job), *cluster.client.history(follower.job_id)]
    expected = {n + 1: sum(range(8 * n, 8 * n + 8)) for n in range(steps)}
    assert {row["step"]: row["metrics"]["sum"] for row in rows} == expected
    if form == "train":
        calm = cluster.completed(submit(cluster, params))
        assert digest(follower.checkpoint) == digest(calm.checkpoint)
    else:
        seen = podyard.load(follower.checkpoint)["state"]["seen"]
        assert seen.tolist() == [1] * 8 * steps + [0] * (len(seen) - 8 * steps)


def test_a_hooks_error_fails_the_job_with_its_traceback_and_a_stop_starts_followers(
    cluster, tmp_path
):
    jobs = {}
    for order, workers in ("raise", 2), ("stop", 1):
        (tmp_path / order).mkdir()
        (tmp_path / order / order).touch()
        params = {"form": "train", "folder": str(tmp_path / order)}
        jobs[order] = submit(cluster, params, steps=100, resources={"workers": workers})
    script = "import podyard; j = podyard.job(); print(j.id, j.name, j.params, j.rank, j.steps)"
    spec = {"command": [sys.executable, "-c", script], "name": "next", "params": {"a": "é"}}
    follower = cluster.submit(spec | {"after": [jobs["stop"]]})

    failed = cluster.until(jobs["raise"], lambda status: status.state == "failed")
    assert "the hook's own mistake" in failed.reason and 'streamed.py", line' in failed.reason
    assert (failed.step, failed.generation) == (7, 1)
    cluster.completed(follower)
    assert f"{follower} next {{'a': 'é'}} 0 None" in cluster.output(follower)
    assert cluster.completed(jobs["stop"]).step == 7


def test_the_equinox_example_stops_early_and_keeps_its_best_checkpoint(cluster, monkeypatch):
    folder = ROOT / "examples/equinox-classifier"
    # The worst accuracy is the first, so that checkpoint must outlive all the later ones.
    overrides = ["requirements=[]", "checkpoint.keep_best.metric=val/accuracy"]
    spec = load_job(folder / "job.toml", overrides=[*overrides, "checkpoint.every_steps=32"])
    status = cluster.completed(cluster.client.submit(spec))
    assert status.step < status.steps == 100 * 2048 // 128
    assert not [warning for warning in status.warnings if "fresh process" in warning]
    history = [row for row in cluster.client.history(status.job_id) if row["step"] % 32 == 0]
    worst = min(history, key=lambda row: row["metrics"]["val/accuracy"])
    assert worst["step"] < status.step and f"step-{worst['step']:08d}" in status.best_checkpoint
    kept = {str(path) for path in Path(status.checkpoint).parent.glob("step-*")}
    assert kept == {status.checkpoint, status.best_checkpoint}
    best = podyard.load(status.job_id, best=True, url=cluster.url)
    np.testing.assert_equal(best, podyard.load(status.best_checkpoint))
    with pytest.raises(podyard.InvalidInput, match=f"the checkpoint of {status.job_id} has no 'x'"):
        podyard.load(status.job_id, only="x", url=cluster.url)
    with pytest.raises(podyard.InvalidInput, match="needs a job's id"):
        podyard.load(status.checkpoint, best=True)

    monkeypatch.syspath_prepend(folder)
    example = importlib.import_module("spirals")
    like = {"params": example.Classifier(jax.random.key(1))}
    model = podyard.load(status.checkpoint, like=like)["params"]
    assert np.mean(example.score(model, example.spirals(512, seed=2))["accuracy"]) > 0.95


def wandb_records(file):
    """An offline run is a LevelDB log after a header: fragments in blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, record = file.read_bytes(), 7, b""
    while at < len(data):
        _, length, kind = struct.unpack_from("<IHB", data, at)
        record += data[at + 7 : at + 7 + length]
        at += 7 + length
        at += room if (room := -at % 2**15) < 7 else 0
        if kind in (1, 4):  # It is whole, or the last fragment.
            yield Record.FromString(record)
            record = b""


def test_the_pretraining_example_is_one_wandb_run_through_a_restart(cluster, tmp_path):
    # The job's own folder goes with the job, so this one runs in a folder of the test's.
    folder = ROOT / "examples/streaming-pretrain"
    (tmp_path / "pretrain.py").write_text((folder / "pretrain.py").read_text())
    overrides = ["requirements=[]", "steps=60", "elastic.max_workers=2", f"workdir={tmp_path}"]
    overrides += ["env.WANDB_ERROR_REPORTING='false'", f"env.WANDB_CACHE_DIR={tmp_path}"]
    spec = load_job(folder / "job.toml", {"sample_every": 20}, overrides=overrides)
    job = cluster.client.submit(spec, ship=False)
    status = cluster.until(job, lambda status: status.step >= 20)
    os.kill(status.workers[0].pid, signal.SIGKILL)
    status = cluster.completed(job)
    assert status.generation > 1 and status.metrics["loss"] < 3.3
    assert {file.name for file in tmp_path.glob("sample-*")} == {f"sample-{n}0.txt" for n in "246"}
    assert (tmp_path / "sample-60.txt").read_text().startswith("The ")

    files = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert [file.name for file in files] == [f"run-{job}.wandb"] * 2
    rows = [record.history for record in wandb_records(files[1]) if record.HasField("history")]
    steps = [row.step.num for row in rows]
    assert steps == list(range(steps[0], 61)) and steps[0] % 10 == 1
