import os
import runpy
import signal

import jax
import numpy as np
import pytest

import podyard
from support.paths import ROOT

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.slow


def test_gpt2_gives_the_logits_that_transformers_gives():
    """Recorded with transformers 5.27.1 for "Hello, my dog is cute": see compare.py."""
    gpt2 = runpy.run_path(str(EXAMPLES / "gpt2-finetune" / "gpt2.py"))
    file = gpt2["load_weights"]()
    params = gpt2["init"](None, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    logits = jax.jit(gpt2["logits"])(params, np.array([[15496, 11, 616, 3290, 318, 13779]]))
    expected = [
        [-30.2274, -31.0006, -33.9273],
        [-67.0578, -60.6040, -66.4876],
        [-53.3794, -54.7753, -57.2608],
        [-50.6317, -54.7176, -55.8494],
        [-62.8266, -59.4924, -67.4290],
        [-46.3657, -52.8280, -52.1583],
    ]
    np.testing.assert_allclose(np.asarray(logits)[0][:, [13, 262, 50256]], expected, atol=2e-3)


@pytest.mark.timeout(600)
def test_gpt2_is_fine_tuned_through_a_resize_and_a_kill(cluster):
    small = (
        "params.layers=1", "params.context=8", "params.batch_size=4", "params.learning_rate=1e-3",
        "steps=1000000", "elastic.initial_workers=1", "elastic.checkpoint_on_scale=false",
    )  # fmt: skip
    options = (word for setting in small for word in ("--set", setting))
    job = cluster.json("submit", EXAMPLES / "gpt2-finetune" / "job.toml", *options)["job_id"]

    def stepping(generation):
        return cluster.until(
            job, lambda s: s.generation == generation and {w.state for w in s.workers} == {"active"}
        )

    stepping(1)
    cluster.client.scale(job, 2)
    os.kill(stepping(2).workers[0].pid, signal.SIGKILL)
    first = stepping(3)
    cluster.until(job, lambda status: status.step >= first.step + 2)
    cluster.client.pause(job)
    checkpoint = cluster.until(job, lambda status: status.state == "paused", 300).checkpoint

    history = cluster.client.history(job)
    steps = [row["step"] for row in history]
    assert steps == sorted(set(steps)) and steps[-1] >= first.step + 2
    assert steps[-1] - len(steps) <= 1, "the kill can take one step's row with it, and no more"
    losses = [row["metrics"]["loss"] for row in history]
    assert np.mean(losses[-3:]) < np.mean(losses[:2])
    state = podyard.load(checkpoint)["state"]
    assert state["params"]["tokens"].shape == (50257, 768)
    assert state["opt_state"][1][0]["count"] >= first.step + 2


def test_the_pipeline_learns(cluster):
    done = cluster.cli("run", EXAMPLES / "pipeline" / "job.toml", "--set", "steps=30")
    assert done.returncode == 0, done.stderr
    job = max(cluster.client.jobs(), key=lambda job: job.submitted_at)
    first, *_, last = (row["metrics"] for row in cluster.client.history(job.job_id))
    assert last["loss"] < first["loss"] - 1
    assert last["bubble"] == pytest.approx(2 / 10) and 0 < last["bubble_time"] < 1
