import importlib
import math
from pathlib import Path

import jax
import numpy as np
import pytest

import podyard
from podyard.job_file import load_job
from support.paths import ROOT
from support.solo import Solo

EXAMPLES = ROOT / "examples"

pytestmark = pytest.mark.slow


def test_the_flax_classifier_learns_with_the_same_bits_on_two_hosts_as_on_one_device(
    cluster, tmp_path, monkeypatch
):
    params = {"decay_steps": 100, "eval_every": 40}
    spec = load_job(EXAMPLES / "flax-classifier/job.toml", params, overrides=["steps=100"])
    status = cluster.completed(cluster.client.submit(spec))
    assert status.metrics["val/accuracy"] > 0.8
    assert not [warning for warning in status.warnings if "fresh process" in warning]
    history = cluster.client.history(status.job_id)
    assert [row["step"] for row in history if "val/loss" in row["metrics"]] == [40, 80, 100]
    assert np.abs(podyard.load(status.checkpoint)["state"]["first_norm"]["mean"]["value"]).max() > 0

    monkeypatch.syspath_prepend(EXAMPLES / "flax-classifier")
    program = importlib.import_module("classifier").program(**params)
    alone = Solo(program, tmp_path, steps=100).run(3)
    assert alone.history == [row["metrics"] for row in history[:3]]


def test_the_perplexity_of_distilgpt2_matches_a_plain_computation(cluster, monkeypatch):
    params = {"context": 16, "passages": 11, "batch_size": 4}
    spec = load_job(EXAMPLES / "gpt2-perplexity/job.toml", params, overrides=["requirements=[]"])
    job = cluster.client.submit(spec)
    result = podyard.load(cluster.completed(job, timeout=230).checkpoint)["result"]

    monkeypatch.syspath_prepend(EXAMPLES / "gpt2-perplexity")
    gpt2 = importlib.import_module("gpt2")
    rows, file = gpt2.load_text(16)[:11], gpt2.load_weights()
    weights = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    logits = jax.jit(gpt2.logits)(gpt2.init(None, weights), rows[:, :-1])
    losses = -np.take_along_axis(np.asarray(jax.nn.log_softmax(logits)), rows[:, 1:, None], -1)
    np.testing.assert_allclose(result["passages"], losses.mean(axis=(1, 2)), rtol=1e-4)
    assert result["loss"] == pytest.approx(losses.mean(), rel=1e-4)
    assert 20 < math.exp(result["loss"]) < 2000


@pytest.mark.timeout(400)
def test_lora_trains_only_its_adapters_and_stores_the_model_once(cluster, tmp_path):
    params = {"layers": 1, "context": 8, "batch_size": 2, "partitions": 2}
    overrides = ["requirements=[]", "steps=4", "checkpoint.every_steps=2"]
    spec = load_job(EXAMPLES / "gpt2-lora/job.toml", params, overrides=overrides)
    status = cluster.completed(cluster.client.submit(spec), timeout=380)
    checkpoint = Path(status.checkpoint)
    assert sum(path.stat().st_size for path in checkpoint.rglob("*")) < 2e6
    assert len(list(checkpoint.with_name("frozen").iterdir())) == 1

    assert cluster.cli("fetch", status.job_id, "--checkpoint", "--to", tmp_path).returncode == 0
    trained = podyard.load(tmp_path)["params"]
    assert trained["base"]["tokens"].shape == (50257, 768)
    assert np.abs(trained["lora"][0]["up"]).max() > 0
