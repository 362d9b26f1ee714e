"""A state of random floats, divided among the hosts, and plain ways to copy it and to save it."""

import itertools
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import orbax.checkpoint as ocp
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import podyard

#: 16 MiB.
SHAPE = 2048, 2048


class SlowZeros:
    """Data that spaces a job's steps out, and leaves the processors idle meanwhile."""

    def __len__(self):
        return 4

    def __getitem__(self, index):
        time.sleep(0.02)
        return np.float32(0)


def program(mebibytes, sharded=True, idle=False):
    """An `idle` job leaves its state as it is, and only waits for its data."""

    def init(key):
        keys = jax.random.split(key, mebibytes // 16)
        return [jax.random.normal(one, SHAPE) for one in keys]

    return podyard.Step(
        init=init,
        step=lambda state, batch, key: (state if idle else [a + 1e-3 for a in state], {}),
        sharding=lambda shapes, mesh: PartitionSpec("data" if sharded else None),
        data=SlowZeros() if idle else np.zeros(4, np.float32),
        batch_size=4,
    )


def bare_copies(_, mebibytes):
    """Yields twice for each copy of this host's share, on two threads, into used memory."""
    count = mebibytes // 16 // jax.process_count()
    sources, targets = ([np.ones(SHAPE, np.float32) for _ in range(count)] for _ in range(2))
    with ThreadPoolExecutor(2) as pool:
        for number in itertools.count(0, 2):
            time.sleep(0.5)
            multihost_utils.sync_global_devices(f"copy {number}")
            yield number + 1, None
            list(pool.map(np.copyto, targets, sources))
            yield number + 2, None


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
