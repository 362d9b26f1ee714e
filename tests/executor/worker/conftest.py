import asyncio
import os
import threading

import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import SLOTS, Slot
from podyard_proto.hosts import Peer
from podyard_proto.job import JobSpec


@pytest.fixture
def small_train():
    """Makes a tiny `Train`. In order, step n reads the rows 4n - 4 to 4n - 1."""

    def make(rows=None, width=2):
        def loss(params, batch, key):
            return ((jnp.stack([batch] * width, axis=1) @ params["w"] - 1) ** 2).mean()

        return podyard.Train(
            init=lambda key: {"w": jnp.ones(width)},
            loss=loss,
            optimizer=optax.sgd(0.1),
            data=np.linspace(0, 1, 32, dtype=np.float32) if rows is None else rows,
            batch_size=4,
            partitions=2,
            shuffle=False,
        )

    return make


@pytest.fixture
def serve_slots():
    """Starts a real peer server for a job's context, on a thread, and gives its `Peer`."""
    loop, servers = asyncio.new_event_loop(), []
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def serve(context, host=None):
        starting = peers.serve("127.0.0.1", lambda _: context)
        servers.append(asyncio.run_coroutine_threadsafe(starting, loop).result())
        return Peer(host or context.host, *servers[-1].sockets[0].getsockname())

    async def close():
        for server in servers:
            server.close()
        await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})

    yield serve
    asyncio.run_coroutine_threadsafe(close(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def new_context():
    """Makes the context of one job on a named host, with empty slots."""
    opened = []

    def make(host):
        fds = tuple(Slot.create().fd for _ in range(SLOTS))
        opened.extend(fds)
        return Context("j", JobSpec(program="a:b"), host, "token", fds, "")

    yield make
    for fd in opened:
        os.close(fd)
