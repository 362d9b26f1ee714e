"""Workers that hold the same arrays: three threads, with real slots and peer servers."""

import threading

import numpy as np
import pytest
from msgspec import structs

from podyard_executor.common.protocol import Pinned
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.worker.snapshots import shared_portions
from podyard_executor.worker.snapshots.formats import new_snapshotter, read_pinned
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe
from podyard_proto.hosts import Cut, Generation, Member
from podyard_proto.inventory import Share
from support.gangs import ThreadGang
from support.solo import Inbox

SIZE = 3


def state_on(rank, step):
    """Real twins hold equal values. These differ, so as to show whose devices each came from."""
    arrays = [np.full(1000, rank, np.float32) for _ in range(2 * SIZE)]
    return ProgramState(step, Manifest(describe(arrays), {}), arrays)


class Job:
    def __init__(self, contexts, peers, sharded):
        self.contexts, self.peers, self.sharded, self.inbox = contexts, peers, sharded, Inbox()
        members = tuple(Member(Share(peer.host, (0,)), peer) for peer in peers)
        barrier, store = threading.Barrier(SIZE), {}
        self.snapshotters = [
            new_snapshotter(
                context,
                ThreadGang(rank, peers, barrier, store),
                Generation(1, members, 0),
                PinnedSlots(self.inbox),
                sharded=sharded,
            )
            for rank, context in enumerate(contexts)
        ]

    def snapshot(self, step, checkpoint=False):
        for rank, snapshotter in enumerate(self.snapshotters):
            snapshotter.begin(state_on(rank, step), checkpoint=checkpoint and rank == 0)
        for snapshotter in self.snapshotters:
            snapshotter.wait_until_sealed()

    def origins(self, rank, step):
        """For each array in a host's snapshot, which is read with no peer, who copied it."""
        context = self.contexts[rank]
        index = [Slot(fd).step for fd in context.slots].index(step)
        state = read_pinned(context, index, Cut(1, ((),)) if self.sharded else None)
        return [int(np.asarray(array)[0]) for array in state.arrays]


@pytest.fixture(params=[False, True], ids=["replicated", "sharded"])
def new_job(request, new_context, serve_slots, monkeypatch):
    monkeypatch.setattr(shared_portions, "LEAST_SHARED_BYTES", 0)

    def make(served=lambda context: context, **spec):
        contexts = [new_context(f"h{rank}") for rank in range(SIZE)]
        contexts = [structs.replace(c, spec=structs.replace(c.spec, **spec)) for c in contexts]
        return Job(contexts, [serve_slots(served(context)) for context in contexts], request.param)

    return make


def test_each_twin_copies_a_portion_and_ends_up_with_the_whole(new_job):
    job = new_job()
    for step in (1, 2, 3):
        job.snapshot(step)
        assert [job.origins(rank, step) for rank in range(SIZE)] == [[0, 0, 1, 1, 2, 2]] * SIZE


def test_if_one_cannot_be_reached_all_copy_alone_and_no_checkpoint_is_lost(new_job, capsys):
    job = new_job(lambda c: structs.replace(c, slots=()) if c.host == "h1" else c)
    job.snapshot(1, checkpoint=True)
    assert {Slot(fd).step for context in job.contexts for fd in context.slots} == {-1}
    assert all(snapshotter.is_due for snapshotter in job.snapshotters)
    assert "h1 does not have it" in capsys.readouterr().err

    job.snapshot(2)
    assert [job.origins(rank, 2) for rank in range(SIZE)] == [[rank] * 6 for rank in range(SIZE)]
    assert len(job.inbox.of(Pinned)) == 1


def test_a_job_that_checks_for_corruption_mixes_no_hosts_bytes(new_job):
    job = new_job(verify_every=10)
    job.snapshot(1)
    assert job.origins(2, 1) == [2] * 6
