"""The demo's transformer, as a Podyard program and as a plain JAX loop."""

import dataclasses
import itertools
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import NamedSharding, PartitionSpec

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "tiny-gpt"))
import train


def program(batch_size=48, partitions=12, width=128):
    model = train.program(width=width, learning_rate=1e-3)
    return dataclasses.replace(model, batch_size=batch_size, partitions=partitions)


def parts(whole_batch=False, **params):
    """The mesh, what makes the first state, and a loop of jitted data-parallel steps.

    The loop takes a step's number and a state, and yields each later number, state and loss.
    """
    model = program(**params)
    mesh = jax.sharding.Mesh(np.array(jax.devices()), ("data",))
    micro_batches = 1 if whole_batch else model.partitions // jax.device_count()

    def device_step(state, batch, number):
        params, opt_state = state
        key = jax.random.fold_in(jax.random.key(number), jax.lax.axis_index("data"))

        def accumulate(total, inputs):
            (loss, _), grads = jax.value_and_grad(model.loss, has_aux=True)(params, *inputs)
            return jax.tree.map(jnp.add, total, (loss, grads)), None

        batches = batch.reshape(micro_batches, -1, batch.shape[-1])
        keys = jax.random.split(key, micro_batches)
        zeros = jax.tree.map(jnp.zeros_like, (0.0, params))
        total, _ = jax.lax.scan(accumulate, zeros, (batches, keys))
        loss, grads = jax.lax.pmean(jax.tree.map(lambda x: x / micro_batches, total), "data")
        updates, opt_state = model.optimizer.update(grads, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state), loss

    def first_state():
        params = model.init(jax.random.key(0))
        return params, model.optimizer.init(params)

    whole, split = PartitionSpec(), PartitionSpec("data")
    mapped = jax.shard_map(
        device_step, mesh=mesh, in_specs=(whole, split, whole), out_specs=whole, check_vma=False
    )
    step = jax.jit(mapped, donate_argnums=0)

    def loop(first, state):
        rng = np.random.default_rng([first, jax.process_index()])
        for number in itertools.count(first):
            indices = rng.integers(len(model.data), size=model.batch_size // jax.process_count())
            local = np.stack([model.data[index] for index in indices])
            batch = jax.make_array_from_process_local_data(NamedSharding(mesh, split), local)
            state, loss = step(state, batch, np.uint32(number))
            yield number + 1, state, loss

    return mesh, first_state, loop


def plain(saved=None, **params):
    """Yields each finished step's number and a way to get the state."""
    mesh, first_state, loop = parts(**params)
    first, state = saved or (0, jax.device_get(jax.jit(first_state)()))
    whole = NamedSharding(mesh, PartitionSpec())
    state = jax.tree.map(lambda x: jax.make_array_from_process_local_data(whole, x), state)
    for number, newest, loss in loop(first, state):
        float(loss)
        yield number, lambda state=newest: jax.device_get(state)
