"""Snapshots of a sharded state, which all workers take together.

In one round each worker writes its own part, and then copies those that it is to keep for others.
A round never overwrites the one before, and does not begin until every worker has finished that.
So whichever host is lost, and whenever, the others hold all the parts of one step.
"""

import json
import sys
from collections.abc import Callable, Sequence
from typing import NamedTuple

from podyard_executor.common import peers, snapshot_slots
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Damaged, Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.snapshots import sharded_copies, sharded_format
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.snapshots.body import Body
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Cut, Generation, Part

#: A cut travels in messages, so it names no more holders of one part than this.
_MOST_HOLDERS = 4
_MOST_HOSTS_LOGGED = 8


class SnapshotId(NamedTuple):
    """What all the parts of one snapshot have in common."""

    step: int
    #: The generation that took it. Another would have sharded the same step differently.
    generation: int


class ShardedSnapshotter(Snapshotter):
    """A snapshotter that writes this host's part of the state, and copies some of its peers'."""

    restores_lazily = True

    def __init__(
        self, context: Context, gang: Gang, generation: Generation, pinned: PinnedSlots
    ) -> None:
        super().__init__(context, gang, generation, pinned)
        self._ranks = gang.ranks
        #: The newest snapshot of which all the parts and copies are in place.
        self._complete: SnapshotId | None = None
        if (source := generation.source) and source.cut:
            self._complete = SnapshotId(source.step, source.cut.generation)
        #: For each rank, the index of its own part and of those that it copies. They depend on the
        #: arrays' shardings, so they are worked out at the first snapshot.
        self._own_parts: list[int] = []
        self._copied_parts: list[list[int]] = []
        #: The slots that the present round may overwrite. This host's own part goes in the first.
        self._spare_slots: list[Slot] = []
        self._published_pins: list[SnapshotId] = []
        self._has_warned = False

    def _restore(
        self, start: Callable[[ProgramState], None], from_storage: Callable[[], ProgramState]
    ) -> None:
        if (source := self._generation.source) and source.cut:
            # Parts follow the order of ranks, so this one most likely has the shards we need.
            nearest = self._gang.rank * len(source.cut.holders) // self._gang.size
            try:
                reader = sharded_format.PartReader(self._context, source.step, source.cut, nearest)
                start(reader.state)
            except Damaged as error:
                self._restore_errors.append(str(error))
            else:
                hosts = ", ".join(sorted(reader.peers_read)[:_MOST_HOSTS_LOGGED])
                origin = f"snapshots on {hosts}" if hosts else "this host's snapshot"
                print(f"podyard: restored step {source.step} from {origin}", file=sys.stderr)
                return
        start(from_storage())

    def _has_snapshot(self, step: int) -> bool:
        return self._complete is not None and self._complete.step == step

    def _pack(self, state: ProgramState) -> Body:
        return sharded_format.pack(state)

    def _part_of_each_rank(self, state: ProgramState) -> Sequence[int]:
        if not self._own_parts:
            self._own_parts = sharded_format.part_of_each_rank(state.arrays, self._ranks)
            self._copied_parts = sharded_copies.assign(self._generation.members, self._own_parts)
        return self._own_parts

    def _choose_slot(self) -> int:
        """Choose all the round's slots. This host's own part goes in the first."""
        kept = {self._complete, *self._pinned_on_any_host()}
        spare = [
            slot
            for index, slot in enumerate(self._slots)
            if index not in self._pinned.indices and _snapshot_in(slot) not in kept
        ]
        # A slot that has been used before already has its pages of memory, so it fills faster.
        self._spare_slots = sorted(spare, key=lambda slot: slot.is_empty)
        return self._slots.index(self._spare_slots[0])

    def _pinned_on_any_host(self) -> list[SnapshotId]:
        """A checkpoint's writer reads parts from every host, so all must keep what one pins."""
        gang = self._gang
        mine = sorted(_snapshot_in(self._slots[index]) for index in self._pinned.indices)
        if gang.size == 1:
            return mine
        if mine != self._published_pins:
            gang.set_key(f"pinned/{gang.rank}", json.dumps(mine))
            self._published_pins = mine
        gang.barrier("pinned")
        pinned = {
            SnapshotId(*pin) for pins in gang.values_under("pinned") for pin in json.loads(pins)
        }
        return sorted(pinned)[-snapshot_slots.MOST_PINNED :]

    def _seal(self, index: int, step: int, size: int, *, checkpoint: bool) -> None:
        """Seal this host's part, copy its peers', and wait until every worker has done so."""
        gang, own, spare = self._gang, self._slots[index], iter(self._spare_slots[1:])
        own.seal(step, size, part=self._part(step, self._own_parts[gang.rank]))
        if any(self._copied_parts):
            gang.barrier("sealed")
        for copied in self._copied_parts[gang.rank]:
            self._copy(self._part(step, copied), next(spare))
        for unused in spare:
            unused.free()
        gang.barrier("copied")
        self._complete = SnapshotId(step, self._generation.number)
        if checkpoint:
            self._pinned.pin(index, self._cut())

    def _copy(self, part: Part, slot: Slot) -> None:
        """Fetch a peer's part. The job can run without the copy, so a failure is only logged."""
        home = self._gang.peers[self._own_parts.index(part.index)]
        try:
            peers.fetch_part(self._context, home, slot, part)
        except Damaged as error:
            if not self._has_warned:
                print(f"podyard: cannot keep a copy for {home.host}: {error}", file=sys.stderr)
            self._has_warned = True

    def _part(self, step: int, index: int) -> Part:
        return Part(step, self._generation.number, index, max(self._own_parts) + 1)

    def _cut(self) -> Cut:
        holders: list[list[int]] = [[] for _ in set(self._own_parts)]
        for rank, own in enumerate(self._own_parts):
            for index in (own, *self._copied_parts[rank]):
                holders[index].append(rank)
        named = (tuple(self._gang.peers[r] for r in ranks[:_MOST_HOLDERS]) for ranks in holders)
        return Cut(self._generation.number, tuple(named))


def _snapshot_in(slot: Slot) -> SnapshotId:
    """The snapshot of which a slot holds a part. Its step is -1 if there is none."""
    part = slot.part
    return SnapshotId(part.step, part.generation) if part else SnapshotId(-1, 0)
