"""Snapshots in parts: where they go, which one counts, and reading them back at another size."""

import asyncio
import os
import tracemalloc
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from hypothesis import given
from hypothesis import strategies as st

import podyard
from podyard_executor.common import peers
from podyard_executor.common import slots as snapshots
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged, Slot
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.forms.pipeline.schedule import Schedule
from podyard_executor.worker.snapshots import replication, sharded_format
from podyard_executor.worker.state import checkpoints, lazy_arrays
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe
from podyard_proto.hosts import Cut, Member, Part, Peer
from podyard_proto.inventory import Share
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
    monkeypatch.setattr(lazy_arrays, "PIECE_BYTES", 2**16)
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
    return reader.asked


async def test_a_host_asks_only_for_what_it_lacks(hosts):
    assert await read(hosts, slice(None), slice(0, 128)) == set()
    assert await read(hosts, slice(100, 900), slice(100, 200)) == {"h1"}
    assert await read(hosts, slice(None), slice(None)) == {"h1", "h2"}


async def test_a_damaged_or_lost_part_is_read_from_its_copy(hosts):
    os.pwrite(hosts.contexts[0].slots[0], b"rot", snapshots.HEADER_BYTES + 1000)
    assert await read(hosts, slice(None), slice(0, 128)) == {"h1"}
    hosts.servers[2].close()
    assert await read(hosts, slice(None), slice(256, 384)) == {"h1", "h3"}
    hosts.servers[3].close()
    with pytest.raises(
        Damaged, match="part 2 of the snapshot of step 7 cannot be read on h2 or h3"
    ):
        await read(hosts, slice(None), slice(256, 384))


async def test_a_checkpoint_is_written_and_read_a_tile_at_a_time(hosts, tmp_path, monkeypatch):
    path, largest, really = str(tmp_path / "checkpoint"), [], lazy_arrays.LazyArray.read
    monkeypatch.setattr(
        lazy_arrays.LazyArray,
        "read",
        lambda *args: largest.append((tile := really(*args)).nbytes) or tile,
    )
    state = sharded_format.PartReader(hosts.contexts[0], 7, hosts.cut).state
    await asyncio.to_thread(checkpoints.write, path, state)
    assert max(largest) <= lazy_arrays.PIECE_BYTES

    def reread():
        matrix = checkpoints.read(path, lazily=True).arrays[1]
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
            checkpoints.parameters(other, path, lazily=True)

    await asyncio.to_thread(reread)


def members(places):
    return [
        Member(Share(f"h{i}", (0,), slice=number), Peer(f"h{i}", "", 0), rack)
        for i, (rack, number) in enumerate(places)
    ]


@pytest.mark.parametrize(
    ("places", "held", "copied"),
    [
        ([(None, 0)], [0], [[]]),
        ([(None, 0)] * 3, [0, 1, 2], [[2], [0], [1]]),
        ([(None, 0)] * 3, [0, 0, 0], [[], [], []]),
        ([("a", 0), ("a", 0), ("b", 0), ("b", 0)], [0, 1, 2, 3], [[2], [3], [0], [1]]),
        ([("a", 0), ("a", 0), ("a", 0), ("b", 0)], [0, 1, 2, 3], [[3], [], [], [0, 1, 2]]),
        ([(None, 0), (None, 0), (None, 1), (None, 1)], [0, 1, 0, 1], [[], [], [], []]),
        ([(None, 0), (None, 0), (None, 1), (None, 1)], [0, 0, 1, 1], [[1], [], [0], []]),
    ],
)
def test_a_copy_goes_to_another_rack_or_slice(places, held, copied):
    assert replication.assign(members(places), held) == copied


@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 2)), min_size=2, max_size=24))
def test_no_part_is_on_one_host_alone(places):
    copied = replication.assign(members(places), range(len(places)))
    assert sorted(part for own in copied for part in own) == list(range(len(places)))
    assert all(rank not in own and len(own) <= 3 for rank, own in enumerate(copied))


@pytest.mark.parametrize(
    ("shape", "order", "slices"),
    [
        ((2, 4), (0, 1), [[0] * 4, [1] * 4]),
        ((4, 2), (1, 0), [[0, 1]] * 4),
        ((1, 8), (0, 1), [[0] * 4 + [1] * 4]),
    ],
)
def test_only_the_batch_s_axis_crosses_slices_where_it_can(shape, order, slices):
    devices = [SimpleNamespace(platform="cpu", id=i, slice=i % 2) for i in range(8)]
    grid = sharding._grid(shape, devices, [device.slice for device in devices], order)
    assert [[device.slice for device in row] for row in grid] == slices
    assert len({device.id for device in grid.flat}) == 8


@pytest.mark.parametrize(("groups", "partitions"), [(1, 1), (2, 4), (4, 1), (4, 8), (7, 3)])
def test_the_schedule_keeps_its_dependencies_in_the_fewest_slots(groups, partitions):
    schedule = Schedule(groups, partitions)
    slots = {task: number for number, slot in enumerate(schedule.slots) for task in slot}
    assert sorted(map(schedule.number, slots)) == list(range(2 * groups * partitions))
    assert len(schedule.slots) == 2 * (partitions + groups - 1)
    for task, number in slots.items():
        if before := schedule.before(task):
            assert slots[before] < number and schedule.after(before) == task
