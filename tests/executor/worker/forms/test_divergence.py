"""In every form, a step that the optimizer skips is no failure, and a diverged job is."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from podyard_executor.worker.forms import divergence
from support.solo import Solo

PLAIN = optax.sgd(0.1, momentum=0.5)


def data(bad_steps):
    rows = np.linspace(0, 1, 64, dtype=np.float32).reshape(16, 4, 1)
    rows[[step - 1 for step in bad_steps], 1] = np.inf
    return {"data": rows.reshape(64, 1), "batch_size": 4, "shuffle": False}


def init(key):
    return [jnp.full((1, 1), 0.5), jnp.full((1, 1), 0.7)]


def loss(params, batch, key):
    return jnp.mean((batch @ params[0] @ params[1] - 1) ** 2)


def train(optimizer, rows):
    return podyard.Train(init=init, loss=loss, optimizer=optimizer, partitions=2, **rows)


def step(optimizer, rows):
    def take(state, batch, key):
        value, gradients = jax.value_and_grad(loss)(state[0], batch, key)
        updates, opt_state = optimizer.update(gradients, state[1])
        return (optax.apply_updates(state[0], updates), opt_state), {"loss": value}

    def first(key):
        return init(key), optimizer.init(init(key))

    return podyard.Step(init=first, step=take, mesh={"data": -1}, **rows)


def pipeline(optimizer, rows):
    return podyard.Pipeline(
        init=init,
        stages=[lambda w, x, key: x @ w] * 2,
        loss=lambda output, batch: jnp.mean((output - 1) ** 2),
        optimizer=optimizer,
        partitions=2,
        **rows,
    )


def by_hand(optimizer, rows, steps):
    params = init(None)
    opt_state = optimizer.init(params)

    @jax.jit
    def take(params, opt_state, batch):
        updates, opt_state = optimizer.update(jax.grad(loss)(params, batch, None), opt_state)
        return optax.apply_updates(params, updates), opt_state

    for batch in rows["data"].reshape(16, 4, 1)[:steps]:
        params, opt_state = take(params, opt_state, batch)
    return params


@pytest.mark.parametrize("form", [train, step, pipeline])
@pytest.mark.parametrize(
    ("optimizer", "bad_steps", "kind", "last_step"),
    [
        (optax.apply_if_finite(PLAIN, 2), [2, 3, 6, 8], "finished", 8),
        (optax.apply_if_finite(PLAIN, 2), [3, 4, 5], "diverged", 4),
        (optax.apply_if_finite(PLAIN, 99), [2, 3, 4, 5], "diverged", 4),
        (PLAIN, [3], "diverged", 2),
    ],
    ids=["skips", "gives-up", "only-skips", "plain"],
)
def test_a_job_goes_as_far_as_its_state_is_good(
    tmp_path, monkeypatch, form, optimizer, bad_steps, kind, last_step
):
    monkeypatch.setattr(divergence, "MOST_SKIPS", 3)
    rows = data(bad_steps)
    job = Solo(form(optimizer, rows), tmp_path, steps=8, devices=2)
    exit = job.loop.run()
    assert (exit.kind, job.state.step) == (kind, last_step)
    assert kind == "finished" or f"of step {last_step + 1} is non-finite" in exit.detail
    np.testing.assert_allclose(job.state.arrays[:2], by_hand(optimizer, rows, last_step), rtol=1e-5)
    skipped = [number for number, row in enumerate(job.history, 1) if row["loss"] is None]
    assert skipped == [number for number in bad_steps if number <= last_step]
    assert ("skipped steps" in job.report.warnings) == bool(skipped)


@pytest.mark.parametrize(
    ("optimizer", "can_skip"),
    [
        (optax.adamw(optax.warmup_cosine_decay_schedule(0, 0.1, 2, 9)), False),
        (optax.apply_if_finite(PLAIN, 2), True),
        (optax.chain(optax.zero_nans(), PLAIN), True),
        (optax.MultiSteps(PLAIN, 2, should_skip_update_fn=optax.skip_not_finite), True),
    ],
    ids=["adamw", "apply_if_finite", "zero_nans", "skip_not_finite"],
)
def test_only_an_optimizer_that_tests_its_gradients_can_skip(optimizer, can_skip):
    params = init(None)
    jaxpr = jax.make_jaxpr(optimizer.update)(params, optimizer.init(params), params).jaxpr
    assert divergence.tests_any_of(jaxpr, jaxpr.invars[: len(params)]) == can_skip


def test_a_step_that_goes_on_whatever_its_loss_has_diverged(tmp_path):
    program = podyard.Step(
        init=lambda key: jnp.zeros(2),
        step=lambda state, batch, key: (state + 1, {"loss": batch.sum()}),
        mesh={"data": -1},
        **data([3]),
    )
    job = Solo(program, tmp_path, steps=8)
    assert (job.loop.run().kind, job.state.arrays[0].tolist()) == ("diverged", [2, 2])


@pytest.mark.parametrize("platform", ["cpu", "default"])
def test_a_skipped_step_leaves_mutable_state_alone(tmp_path, monkeypatch, platform):
    # "default" is the update that a TPU or GPU runs.
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda **branches: branches[platform]())
    program = podyard.Train(
        init=lambda key: (init(key), jnp.zeros(())),
        loss=lambda params, seen, batch, key: (loss(params, batch, key), {}, seen + batch.mean()),
        optimizer=optax.apply_if_finite(PLAIN, 2),
        partitions=2,
        mutable=True,
        **data([2]),
    )
    job = Solo(program, tmp_path, steps=8)
    assert job.run(1).state.arrays[2] == job.run(2).state.arrays[2] > 0
