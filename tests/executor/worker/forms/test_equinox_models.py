"""Equinox models go in and come out whole, with their functions and flags."""

import equinox as eqx
import jax
import numpy as np
import optax

import podyard
from support.solo import Solo

ROWS = np.random.default_rng(0).normal(size=(16, 2)).astype(np.float32)


def mlp(key):
    return eqx.nn.MLP(2, 1, 4, 1, activation=lambda x: jax.nn.tanh(2 * x), key=key)


def test_a_model_with_batch_norm_trains_and_reaches_hooks_and_load_as_itself(tmp_path):
    def layers(key):
        return eqx.nn.Sequential([eqx.nn.BatchNorm(2, "rows", mode="batch"), mlp(key)])

    def loss(model, state, batch, key):
        each = jax.vmap(model, (0, None), (0, None), axis_name="rows")
        outputs, state = each(batch, state)
        return (outputs**2).mean(), {}, state

    states, init = [], eqx.nn.make_with_state(layers)
    program = podyard.Train(
        init=init,
        loss=loss,
        mutable=True,
        optimizer=optax.adam(0.05),
        data=ROWS,
        batch_size=16,
        partitions=2,
        hooks=[podyard.Every(100, lambda run: states.append(run.state()))],
    )
    job = Solo(program, tmp_path, steps=10).run(4).recover(2).run()
    assert job.history[-1]["loss"] < job.history[0]["loss"] / 2
    loaded = podyard.load(job.save(), like={"params": init(jax.random.key(1))[0]})["params"]
    assert np.array_equal(loaded[1](ROWS[0]), states[0]["params"][1](ROWS[0]))


def test_a_step_written_with_equinoxs_filters_needs_no_change(tmp_path):
    def step(model, batch, key):
        loss, gradients = eqx.filter_value_and_grad(lambda m: (jax.vmap(m)(batch) ** 2).mean())(
            model
        )
        return eqx.apply_updates(model, jax.tree.map(lambda g: -0.1 * g, gradients)), loss

    program = podyard.Step(init=mlp, step=step, data=ROWS, batch_size=16)
    job = Solo(program, tmp_path, steps=6, devices=2).run(3).recover(1).run()
    losses = [row["loss"] for row in job.history]
    assert losses == sorted(set(losses), reverse=True)
