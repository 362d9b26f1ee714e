"""What `Train` takes from the JAX ecosystem, each against the same thing written by hand."""

import math
import time

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file

import podyard
from podyard_executor.worker.data import straggler_balancing
from support.solo import Solo

X = np.random.default_rng(0).normal(size=(48, 4)).astype(np.float32) + 1
DATA = [{"x": x, "y": x.sum()} for x in X]


def errors(params, batch):
    return (batch["x"] @ params["w"] - batch["y"]) ** 2


def linear(**options):
    usual = {
        "init": lambda key: {"w": jax.random.normal(key, (4,))},
        "loss": lambda params, batch, key: errors(params, batch).mean(),
        "optimizer": optax.sgd(0.01),
        "data": DATA,
        "batch_size": 12,
        "partitions": 3,
    }
    return podyard.Train(**usual | options)


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=False, momentum=0.5)(nn.Dense(5, use_bias=False)(x))
        return nn.Dense(1)(nn.relu(x))[:, 0]


def test_linen_batch_statistics_with_a_schedule_and_clipping_match_a_plain_loop(tmp_path):
    def init(key):
        variables = Net().init(key, X[:1])
        return variables["params"], variables["batch_stats"]

    def loss(params, stats, batch, key):
        variables = {"params": params, "batch_stats": stats}
        out, new = Net().apply(variables, batch["x"], mutable=["batch_stats"])
        return jnp.mean((out - batch["y"]) ** 2), {}, new["batch_stats"]

    schedule = optax.warmup_cosine_decay_schedule(0.01, 0.1, 2, 4)
    optimizer = optax.chain(optax.clip_by_global_norm(0.5), optax.sgd(schedule))
    program = linear(init=init, loss=loss, optimizer=optimizer, mutable=True, shuffle=False)
    loaded = podyard.load(Solo(program, tmp_path, steps=4).run().save())

    @jax.jit
    def step(params, stats, opt_state, x):
        def mean_loss(params):
            value, _, new = jax.vmap(lambda x: loss(params, stats, {"x": x, "y": x.sum(1)}, 0))(x)
            return value.mean(), jax.tree.map(lambda s: s.mean(0), new)

        gradients, stats = jax.grad(mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state)
        return optax.apply_updates(params, updates), stats, opt_state

    params, stats = jax.jit(init)(jax.random.key(0))
    opt_state = optimizer.init(params)
    for x in X.reshape(4, 3, 4, 4):
        params, stats, opt_state = step(params, stats, opt_state, x)
    for got, expected in (loaded["params"], params), (loaded["state"], stats):
        jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), got, expected)


def test_keys_counters_and_bfloat16_keep_their_bits_at_any_size(tmp_path):
    def init(key):
        state = {
            "key": key,
            "count": jnp.int32(2**30 + 1),
            "seen": jnp.array(False),
            "frozen": jnp.array([0.1, 1 / 3, 1e-8]),
            "least": jnp.array(jnp.inf),
        }
        return {"w": jnp.zeros(4, jnp.bfloat16)}, state

    def loss(params, state, batch, key):
        carried, noise = jax.random.split(state["key"])
        changes = {"key": carried, "count": state["count"] + 1, "seen": True, "least": 2.0}
        value = errors(params, batch).mean() * jax.random.uniform(noise)
        return value, {}, state | changes

    program = linear(init=init, loss=loss, mutable=True, optimizer=optax.adam(0.1))
    whole = Solo(program, tmp_path, steps=4).run()
    assert Solo(program, tmp_path, steps=4, devices=3).run(2).recover(2).run().bits == whole.bits

    like = dict(zip(("params", "state"), init(key := jax.random.key(0)), strict=True))
    loaded = podyard.load(whole.save(), like=like)
    for _ in range(4):
        key = jax.random.split(key)[0]
    state = loaded["state"]
    assert state["key"] == key
    assert (state["count"], state["seen"], state["least"]) == (2**30 + 5, True, 2.0)
    np.testing.assert_array_equal(state["frozen"], like["state"]["frozen"])
    assert loaded["params"]["w"].dtype == jnp.bfloat16 and (loaded["params"]["w"] > 0.3).all()


@pytest.mark.parametrize("kind", ["safetensors", "memory map"])
def test_weights_are_arguments_of_init(tmp_path, kind):
    stored = np.arange(4, dtype=np.float32)
    if kind == "safetensors":
        arrays = {"w": stored.astype(jnp.bfloat16), "one": np.array(1, np.float32)}
        save_file(arrays, weights := tmp_path / "w.safetensors")
    else:
        np.save(tmp_path / "w.npy", stored)
        weights = {"w": np.load(tmp_path / "w.npy", mmap_mode="r"), "one": np.array(1.0)}
    given = []

    def init(key, weights):
        given.append(weights["w"])
        return {"w": weights["w"].astype(jnp.float32) + weights["one"]}

    job = Solo(linear(init=init, weights=weights), tmp_path, steps=1)
    np.testing.assert_array_equal(job.state.arrays[0], stored + 1)
    assert all(isinstance(array, jax.core.Tracer) for array in given)


def test_evaluation_sees_the_live_parameters_and_changes_nothing(tmp_path):
    held_out = podyard.Map(
        fn=lambda params, batch: {"loss": errors(params, batch)},
        data=DATA[:11],
        batch_size=4,
        partitions=2,
    )
    job = Solo(linear(evaluate={"val": held_out}, eval_every=2), tmp_path, 5, devices=3).run()
    assert ["val/loss" in metrics for metrics in job.history] == [False, True, False, True, True]
    expected = errors({"w": job.state.arrays[0]}, {"x": X[:11], "y": X[:11].sum(1)}).mean()
    assert job.history[-1]["val/loss"] == pytest.approx(expected, rel=1e-5)
    assert job.bits == Solo(linear(), tmp_path, 5).run().bits


def test_a_slow_device_is_given_fewer_partitions_and_the_bits_stay(tmp_path, monkeypatch):
    monkeypatch.setattr(straggler_balancing, "_FIRST_PATIENCE_S", 0)
    program = linear(partitions=6)
    job = Solo(program, tmp_path, steps=12, devices=2)
    slow = job.runner._replicas[1]
    gradient = slow.gradient
    slow.gradient = lambda *arguments: time.sleep(0.05) or gradient(*arguments)
    assert job.run(8).result.shares == [3, 3]
    assert job.run().result.shares == [5, 1]
    assert job.bits == Solo(program, tmp_path, steps=12).run().bits


def test_partitions_are_tracked_with_their_samples_devices_and_times(tmp_path):
    job = Solo(linear(shuffle=False), tmp_path, steps=3, devices=2).run()
    tracked = job.runner.tracker.report()
    assert [(p.step, p.index, p.state, p.device, p.samples[0]) for p in tracked] == [
        (step, index, "complete", f"solo/{index // 2}", 12 * (step - 1) + 4 * index)
        for step in (2, 3)
        for index in range(3)
    ]
    assert all(p.ready_at <= p.started_at <= p.ended_at and len(p.samples) == 4 for p in tracked)


def test_a_transform_that_works_in_place_leaves_the_data_alone(tmp_path):
    def transform(sample, rng):
        sample["x"] += 1
        return sample

    before = X.copy()
    Solo(linear(transform=transform), tmp_path, steps=1).run()
    np.testing.assert_array_equal(X, before)


def test_an_inexact_job_is_close_to_the_exact_one(tmp_path):
    exact = Solo(linear(partitions=6), tmp_path, steps=3).run()
    inexact = Solo(linear(partitions=6, exact=False), tmp_path, steps=3, devices=4).run()
    np.testing.assert_allclose(inexact.state.arrays[0], exact.state.arrays[0], rtol=1e-5)
    with pytest.raises(ValueError, match="verify_every compares the bits"):
        Solo(linear(exact=False), tmp_path, steps=1, verify_every=2)


def test_a_step_is_launched_before_the_one_before_it_is_read(tmp_path):
    job = Solo(linear(), tmp_path, steps=8, devices=2).run(1)
    job.snapshotter._next_at = math.inf
    for _ in range(3):
        job.loop.take_step()
    assert (job.loop.launched, job.loop.finished) == (4, 3)
    job.loop.settle()
    assert job.bits == Solo(linear(), tmp_path, steps=4).run().bits
