"""A state of random floats, divided among the hosts, and Orbax's own way to save it."""

import shutil
import time

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard

#: 16 MiB.
SHAPE = 2048, 2048


def program(mebibytes):
    def init(key):
        keys = jax.random.split(key, mebibytes // 16)
        return [jax.random.normal(one, SHAPE) for one in keys]

    return podyard.Step(
        init=init,
        step=lambda state, batch, key: ([array + 1e-3 for array in state], {}),
        sharding=lambda shapes, mesh: PartitionSpec("data"),
        data=np.zeros(4, np.float32),
        batch_size=4,
    )


def orbax_saves(_, mebibytes, folder):
    """Yields twice for each save: at its start, and once it is committed."""
    sharding = NamedSharding(Mesh(np.array(jax.devices()), ("data",)), PartitionSpec("data"))
    make = jax.jit(lambda key: jax.random.normal(key, SHAPE), out_shardings=sharding)
    state = jax.block_until_ready([make(jax.random.key(n)) for n in range(mebibytes // 16)])
    checkpointer = ocp.Checkpointer(ocp.PyTreeCheckpointHandler())
    for number in range(0, 10**6, 2):
        if jax.process_index() == 0:
            shutil.rmtree(f"{folder}/{number - 2}", ignore_errors=True)
            time.sleep(1)
        multihost_utils.sync_global_devices(f"save {number}")
        yield number + 1, None
        checkpointer.save(f"{folder}/{number}", state)
        yield number + 2, None
