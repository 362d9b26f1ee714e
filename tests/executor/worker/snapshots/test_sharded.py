"""Rounds of sharded snapshots: three workers as threads, with real slots and peer servers."""

import threading
from types import SimpleNamespace

import numpy as np
import pytest
from msgspec import structs

from podyard_executor.common.protocol import Pinned
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.worker.snapshots.formats import new_snapshotter, read_pinned
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import Leaf, Manifest, ProgramState
from podyard_proto.hosts import Generation, Member
from podyard_proto.inventory import Share
from support.gangs import ThreadGang
from support.solo import Inbox

SIZE = 3
MANIFEST = Manifest((Leaf(("w",), "int64", (SIZE,)),), {})


class Device:
    def __init__(self, process_index):
        self.process_index = process_index


class OneElementEach:
    """The sharding of a vector over a device on each host, which one process cannot have."""

    def devices_indices_map(self, shape):
        return {Device(rank): (slice(rank, rank + 1),) for rank in range(SIZE)}


def state_on(rank, step):
    shard = SimpleNamespace(index=(slice(rank, rank + 1),), data=np.array([10 * step + rank]))
    array = SimpleNamespace(shape=(SIZE,), sharding=OneElementEach(), addressable_shards=[shard])
    return ProgramState(step, MANIFEST, [array])


class Job:
    def __init__(self, contexts, peers):
        self.contexts, self.inbox = contexts, Inbox()
        members = tuple(Member(Share(peer.host, (0,)), peer) for peer in peers)
        self.pinned = [PinnedSlots(self.inbox) for _ in peers]
        barrier, store = threading.Barrier(SIZE), {}
        self.snapshotters = [
            new_snapshotter(
                contexts[rank],
                ThreadGang(rank, peers, barrier, store),
                Generation(1, members, 0),
                self.pinned[rank],
                sharded=True,
            )
            for rank in range(SIZE)
        ]

    def snapshot(self, *steps, checkpoint=False):
        for step in steps:
            for rank, snapshotter in enumerate(self.snapshotters):
                snapshotter.begin(state_on(rank, step), checkpoint=checkpoint and rank == 0)
            for snapshotter in self.snapshotters:
                snapshotter.wait_until_sealed()

    def parts_on(self, rank):
        parts = (Slot(fd).part for fd in self.contexts[rank].slots)
        return sorted((part.step, part.index) for part in parts if part)


@pytest.fixture
def contexts(new_context):
    return [new_context(f"h{rank}") for rank in range(SIZE)]


def test_each_host_keeps_its_part_and_a_neighbours_of_the_last_two_rounds(contexts, serve_slots):
    job = Job(contexts, [serve_slots(context) for context in contexts])
    job.snapshot(1, 2, 3)
    for rank, parts in enumerate([(0, 2), (0, 1), (1, 2)]):
        assert job.parts_on(rank) == [(step, part) for step in (2, 3) for part in parts]
    assert job.inbox.messages == []


def test_every_host_keeps_what_one_has_pinned_until_it_is_written(contexts, serve_slots):
    job = Job(contexts, [serve_slots(context) for context in contexts])
    job.snapshot(1, checkpoint=True)
    job.snapshot(2, 3, 4)
    (pin,) = job.inbox.of(Pinned)
    holders = [[peer.host for peer in peers] for peers in pin.cut.holders]
    assert holders == [["h0", "h1"], ["h1", "h2"], ["h0", "h2"]]
    state = read_pinned(contexts[0], pin.slot, pin.cut)
    assert (state.step, np.asarray(state.arrays[0]).tolist()) == (1, [10, 11, 12])

    job.pinned[0].unpin(pin.slot)
    job.snapshot(5)
    assert {step for rank in range(SIZE) for step, _ in job.parts_on(rank)} == {4, 5}


def test_a_copy_that_cannot_be_fetched_is_logged_once_and_stops_nothing(
    contexts, serve_slots, capsys
):
    without_slots = structs.replace(contexts[0], slots=())
    job = Job(contexts, [serve_slots(context) for context in (without_slots, *contexts[1:])])
    job.snapshot(1, 2)
    assert job.parts_on(1) == [(1, 1), (2, 1)]
    assert capsys.readouterr().err == "podyard: cannot keep a copy for h0: h0 does not have it\n"
