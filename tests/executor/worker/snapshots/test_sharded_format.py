"""Reading a sharded snapshot back from its parts, at another size or into a checkpoint."""

import asyncio
import os
import tracemalloc
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest

import podyard
from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import HEADER_BYTES, Damaged, Slot
from podyard_executor.worker.checkpoints.reading import read_checkpoint, read_parameters
from podyard_executor.worker.checkpoints.writing import CheckpointWriter, write_checkpoint
from podyard_executor.worker.snapshots import sharded_format
from podyard_executor.worker.state import lazy_arrays
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe
from podyard_proto.hosts import Cut, Part, Peer
from podyard_proto.job import JobSpec

MATRIX = np.random.default_rng(0).normal(size=(1001, 512)).astype(np.float32)
TREE = {"count": np.array(2**40), "matrix": MATRIX, "small": np.arange(4).astype(jnp.bfloat16)}
LEAVES = tuple(
    type(leaf)(leaf.path, array.dtype.name, leaf.shape)
    for leaf, array in zip(describe({"state": TREE}), TREE.values(), strict=True)
)


def columns(array, part):
    """As a host sees a JAX array that is split four ways along its last axis."""
    width = array.shape[-1] // 4
    index = (*[slice(None)] * (array.ndim - 1), slice(part * width, (part + 1) * width))
    shards = [SimpleNamespace(index=index, data=array[index])]
    return SimpleNamespace(shape=array.shape, sharding=None, addressable_shards=shards)


@pytest.fixture
async def hosts(monkeypatch):
    """Four real peer servers. Each has its own part of step 7, and a copy of the one before."""
    monkeypatch.setattr(lazy_arrays, "CHUNK_BYTES", 2**16)
    contexts, found, servers = [], [], []
    for rank in range(4):
        slots = [Slot.create(), Slot.create()]
        for slot, part in zip(slots, (rank, (rank - 1) % 4), strict=True):
            arrays = [TREE["count"], columns(MATRIX, part), columns(TREE["small"], part)]
            size = slot.fill(sharded_format.pack(ProgramState(7, Manifest(LEAVES, {}), arrays)))
            slot.seal(7, size, part=Part(7, 1, part, 4))
        fds = tuple(slot.fd for slot in slots)
        contexts.append(Context("j", JobSpec(program="a:b"), f"h{rank}", "token", fds, ""))
        servers.append(await peers.serve("127.0.0.1", lambda _, rank=rank: contexts[rank]))
        found.append(Peer(f"h{rank}", "127.0.0.1", servers[-1].sockets[0].getsockname()[1]))
    cut = Cut(1, tuple((found[part], found[(part + 1) % 4]) for part in range(4)))
    yield SimpleNamespace(contexts=contexts, servers=servers, cut=cut)
    for server, context in zip(servers, contexts, strict=True):
        server.close()
        for fd in context.slots:
            os.close(fd)


async def read(hosts, rows, columns):
    reader = await asyncio.to_thread(sharded_format.PartReader, hosts.contexts[0], 7, hosts.cut)
    found = await asyncio.to_thread(reader.state.arrays[1].__getitem__, (rows, columns))
    assert np.array_equal(found, MATRIX[rows, columns])
    return reader.peers_read


async def test_a_host_asks_only_for_what_it_lacks(hosts):
    assert await read(hosts, slice(None), slice(0, 128)) == set()
    assert await read(hosts, slice(100, 900), slice(100, 200)) == {"h1"}
    assert await read(hosts, slice(None), slice(None)) == {"h1", "h2"}


async def test_no_byte_is_fetched_twice_though_several_devices_want_its_chunk(hosts, monkeypatch):
    fetched, really = [], peers.fetch_span
    monkeypatch.setattr(
        peers, "fetch_span", lambda *args: fetched.append((args[2], args[4])) or really(*args)
    )

    def read_in_strips():
        matrix = sharded_format.PartReader(hosts.contexts[0], 7, hosts.cut).state.arrays[1]
        return np.hstack([matrix[slice(None), slice(at, at + 32)] for at in range(0, 512, 32)])

    assert np.array_equal(await asyncio.to_thread(read_in_strips), MATRIX)
    assert len(fetched) == len(set(fetched)) > 4


async def test_a_damaged_or_lost_part_is_read_from_its_copy(hosts):
    os.pwrite(hosts.contexts[0].slots[0], b"rot", HEADER_BYTES + 1000)
    assert await read(hosts, slice(None), slice(0, 128)) == {"h1"}
    hosts.servers[2].close()
    assert await read(hosts, slice(None), slice(256, 384)) == {"h1", "h3"}
    hosts.servers[3].close()
    with pytest.raises(
        Damaged, match="part 2 of the snapshot of step 7 cannot be read on h2 or h3"
    ):
        await read(hosts, slice(None), slice(256, 384))


async def test_a_slot_that_changes_under_its_writer_gives_no_checkpoint(
    hosts, tmp_path, monkeypatch
):
    really, fd = CheckpointWriter._values, hosts.contexts[0].slots[0]
    body = os.pread(fd, Slot(fd).header().size, HEADER_BYTES)

    def values_then_overwritten(writer, piece):
        found = really(writer, piece)
        if piece.leaf == 1 and (at := body.find(found[0].tobytes())) >= 0:
            os.pwrite(fd, bytes([body[at] ^ 1]), HEADER_BYTES + at)
        return found

    monkeypatch.setattr(CheckpointWriter, "_values", values_then_overwritten)
    state = sharded_format.PartReader(hosts.contexts[0], 7, hosts.cut).state
    with pytest.raises(Damaged, match="fails its checksum"):
        await asyncio.to_thread(write_checkpoint, str(tmp_path / "checkpoint"), state)
    assert not (tmp_path / "checkpoint").exists()


async def test_a_checkpoint_is_written_and_read_a_chunk_at_a_time(hosts, tmp_path, monkeypatch):
    path, largest, really = str(tmp_path / "checkpoint"), [], CheckpointWriter._values

    def values(*args):
        largest.append((found := really(*args))[0].nbytes)
        return found

    monkeypatch.setattr(CheckpointWriter, "_values", values)
    state = sharded_format.PartReader(hosts.contexts[0], 7, hosts.cut).state
    await asyncio.to_thread(write_checkpoint, path, state)
    assert max(largest) <= lazy_arrays.CHUNK_BYTES

    def reread():
        matrix = read_checkpoint(path, lazily=True).arrays[1]
        tracemalloc.start()
        corner = matrix[slice(990, 1001), slice(500, 512)]
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert np.array_equal(corner, MATRIX[990:, 500:]) and peak < MATRIX.nbytes / 4
        for tree in (podyard.load(path), ocp.PyTreeCheckpointer().restore(path)):
            for name, array in TREE.items():
                assert tree["state"][name].dtype == array.dtype
                assert np.array_equal(tree["state"][name], array)
        other = describe({"state": TREE | {"matrix": MATRIX.T}})[1:]
        with pytest.raises(podyard.InvalidInput, match="is of another model: its state/matrix is"):
            read_parameters(other, path, lazily=True)

    await asyncio.to_thread(reread)
