"""A step that is over in about a millisecond, with a state of 300 arrays."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard

ARRAYS, WIDTH, BATCH = 300, 64, 8
DATA = np.random.default_rng(0).normal(size=(4096, WIDTH)).astype(np.float32)


def init(key):
    return [jnp.full(WIDTH, float(number)) for number in range(ARRAYS)]


def step(state, batch, key):
    mean = batch.mean(axis=0)
    return [0.99 * array + mean for array in state], {"loss": jnp.sum(mean * state[0])}


def program():
    return podyard.Step(init=init, step=step, data=DATA, batch_size=BATCH)


def plain(saved=None):
    """Reads nothing back: JAX alone limits how far ahead of the devices it is."""
    mesh = Mesh(np.array(jax.devices()), ("data",))
    whole, split = NamedSharding(mesh, PartitionSpec()), NamedSharding(mesh, PartitionSpec("data"))
    take = jax.jit(step, donate_argnums=0, out_shardings=whole)
    state = jax.jit(init, out_shardings=whole)(None)
    rng = np.random.default_rng(jax.process_index())
    for number in itertools.count():
        local = DATA[rng.integers(len(DATA), size=BATCH // jax.process_count())]
        state, _ = take(state, jax.make_array_from_process_local_data(split, local), None)
        yield number + 1, lambda state=state: jax.device_get(state)
