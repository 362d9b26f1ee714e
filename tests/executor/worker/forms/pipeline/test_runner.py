import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from support.solo import Solo

X = np.random.default_rng(0).normal(size=(8, 3)).astype(np.float32)
STAGES = [lambda w, x, key: jnp.tanh(x @ w)] * 2


def init(key):
    return list(jax.random.normal(key, (2, 3, 3)))


def loss(output, batch):
    return jnp.mean((output - batch) ** 2), {"activation": jnp.mean(output)}


def test_a_step_is_that_of_the_unsplit_model_and_names_its_metrics(tmp_path):
    program = podyard.Pipeline(
        init=init,
        stages=STAGES,
        loss=loss,
        optimizer=optax.sgd(0.1),
        data=X,
        batch_size=8,
        partitions=4,
        shuffle=False,
    )
    job = Solo(program, tmp_path, steps=1, devices=2).run()

    params = init(jax.random.key(0))
    (value, metrics), gradients = jax.value_and_grad(
        lambda params: loss(jnp.tanh(jnp.tanh(X @ params[0]) @ params[1]), X), has_aux=True
    )(params)
    reported = job.history[0]
    assert list(reported) == ["loss", "activation", "bubble", "bubble_time"]
    assert reported["loss"] == pytest.approx(float(value), rel=1e-5)
    assert reported["activation"] == pytest.approx(float(metrics["activation"]), abs=1e-6)
    assert reported["bubble"] == pytest.approx(1 / 5)
    for after, before, gradient in zip(job.state.arrays, params, gradients, strict=True):
        np.testing.assert_allclose(after, before - 0.1 * gradient, atol=1e-6)
