import threading
from types import SimpleNamespace

import numpy as np
import pytest

from podyard_executor.common.protocol import Pinned
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.worker.snapshots import interval
from podyard_executor.worker.snapshots.formats import new_snapshotter, read_pinned
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe
from podyard_proto.hosts import Generation
from support.solo import MEMBERS, Inbox, SoloGang


def state_at(step):
    arrays = [np.full(3, step, np.float32)]
    return ProgramState(step, Manifest(describe(arrays), {}), arrays)


class Worker:
    def __init__(self, context, gang=None):
        self.context, self.inbox = context, Inbox()
        self.pinned = PinnedSlots(self.inbox)
        self.snapshotter = new_snapshotter(
            context, gang or SoloGang(), Generation(1, MEMBERS, 0), self.pinned, sharded=False
        )

    def snapshot(self, step, **options):
        """Returns the steps that the slots then hold."""
        self.snapshotter.begin(state_at(step), **options)
        self.snapshotter.wait_until_sealed()
        return [found for fd in self.context.slots if (found := Slot(fd).step) >= 0]


@pytest.fixture
def worker(new_context):
    return Worker(new_context("a"))


def test_a_snapshot_overwrites_the_older_of_two_slots(worker):
    assert [worker.snapshot(step) for step in (1, 2, 3, 4)] == [[1], [1, 2], [3, 2], [3, 4]]
    assert read_pinned(worker.context, 0, None).arrays[0].tolist() == [3, 3, 3]
    assert worker.inbox.messages == []


def test_a_pinned_slot_is_left_alone_and_the_next_checkpoint_waits_for_it(worker):
    worker.snapshot(1, checkpoint=True)
    assert worker.inbox.messages == [Pinned(0)] and worker.snapshotter.is_checkpointing
    assert [worker.snapshot(step) for step in (2, 3)] == [[1, 2], [1, 3]]

    waiting = threading.Thread(target=lambda: worker.snapshot(4, checkpoint=True), daemon=True)
    waiting.start()
    waiting.join(0.1)
    assert waiting.is_alive()
    worker.pinned.unpin(0)
    waiting.join()
    assert worker.inbox.messages == [Pinned(0)] * 2 and Slot(worker.context.slots[0]).step == 4


def test_a_wait_for_the_copy_is_announced_and_does_not_last_until_the_seal(worker, monkeypatch):
    may_copy, may_seal, overwrite = threading.Event(), threading.Event(), Slot.overwrite
    monkeypatch.setattr(Slot, "overwrite", lambda *args: may_copy.wait(30) and overwrite(*args))
    monkeypatch.setattr(Slot, "seal", lambda *_: may_seal.wait(30))
    worker.snapshotter.begin(state_at(1))
    assert worker.snapshotter.wait_until_copied(on_stall=may_copy.set)
    assert not worker.snapshotter.wait_until_copied() and not worker.snapshotter.is_due
    may_seal.set()
    worker.snapshotter.wait_until_sealed()


def test_ensure_takes_no_second_snapshot_of_a_step(worker):
    for _ in range(2):
        worker.snapshotter.ensure(state_at(1))
    assert [Slot(fd).step for fd in worker.context.slots[:2]] == [1, -1]


def test_the_next_snapshot_is_due_only_once_its_interval_has_passed(worker, monkeypatch):
    assert worker.snapshotter.is_due
    monkeypatch.setattr(interval, "_ASSUMED_RUN_S", 1e12)
    worker.snapshot(1)
    assert not worker.snapshotter.is_due


def test_only_rank_0_makes_the_first_state_and_the_others_fetch_it_down_a_tree(
    new_context, serve_slots
):
    contexts = [new_context(f"h{rank}") for rank in range(5)]
    peers = [serve_slots(context) for context in contexts]
    store, awaited, started, made = {}, [], [], []
    for rank, context in enumerate(contexts):
        gang = SimpleNamespace(rank=rank, size=5, peers=peers, set_key=store.__setitem__)
        gang.wait_for_key = lambda key: awaited.append(key) or store[key]
        Worker(context, gang).snapshotter.restore(
            started.append, lambda rank=rank: made.append(rank) or state_at(7)
        )
    assert made == [0] and awaited == [f"restored/{parent}" for parent in (0, 0, 1, 1)]
    assert [(state.step, state.arrays[0].tolist()) for state in started] == [(7, [7, 7, 7])] * 5
