"""Snapshots of a sharded state, which all workers take together.

In one round each worker writes its own part, and then copies those that it is to keep for others.
A round never overwrites the one before, and does not begin until every worker has finished that.
So whichever host is lost, and whenever, the others hold all the parts of one step.
"""

import json
import sys
import time
from collections.abc import Iterable
from concurrent.futures import Future

from podyard_executor.common import peers, slots
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged, Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.link import Link
from podyard_executor.worker.snapshots import replication, sharded_format
from podyard_executor.worker.snapshots.replicated import Snapshotter
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Cut, Generation, Part

#: Of a snapshot in parts: its step, and the generation that cut it.
Name = tuple[int, int]

_HOLDERS_NAMED = 4


class ShardedSnapshotter(Snapshotter):
    def __init__(self, context: Context, gang: Gang, link: Link, generation: Generation) -> None:
        super().__init__([Slot(fd) for fd in context.slots], link)
        self._context, self._gang, self._generation = context, gang, generation
        self._ranks = gang.ranks
        source = generation.source
        self._last = (source.step, source.cut.generation) if source and source.cut else None
        self._numbers: list[int] = []
        self._copies: list[list[int]] = []
        self._spare: list[Slot] = []
        self._told: list[Name] = []
        self._warned = False

    def begin(self, state: ProgramState, *, checkpoint: bool = False) -> None:
        self.finish()
        self._await_room(alone=checkpoint)
        if not self._numbers:
            self._numbers = sharded_format.numbers(state.arrays, self._ranks)
            self._copies = replication.assign(self._generation.members, self._numbers)
        began = time.monotonic()
        self._copied = self._thread.submit(self._fill, sharded_format.pack(state))
        self._sealed = self._thread.submit(self._round, state.step, self._copied, began, checkpoint)

    def ensure(self, state: ProgramState) -> None:
        self.finish()
        if self._last is None or self._last[0] != state.step:
            self.begin(state)
            self.finish()

    def _fill(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Chooses the round's slots, and writes this host's part into the first."""
        kept = {self._last, *self._pinned_anywhere()}
        spare = [
            slot
            for index, slot in enumerate(self._slots)
            if index not in self._link.pinned and _name(slot) not in kept
        ]
        # Those that have their pages already come first.
        self._spare = sorted(spare, key=lambda slot: slot.is_empty)
        return self._spare[0].fill(pieces)

    def _pinned_anywhere(self) -> list[Name]:
        """A checkpoint's writer reads the other hosts' parts too, so they must leave them be."""
        gang = self._gang
        with self._link.unpinned:
            mine = sorted(_name(self._slots[index]) for index in self._link.pinned)
        if gang.size == 1:
            return mine
        if mine != self._told:
            gang.tell(f"pinned/{gang.rank}", json.dumps(mine))
            self._told = mine
        gang.barrier("pinned")
        names = {(step, by) for told in gang.told("pinned") for step, by in json.loads(told)}
        return sorted(names)[-slots.MOST_PINNED :]

    def _round(self, step: int, size: Future[int], began: float, checkpoint: bool) -> None:
        filled = size.result()
        gang, number, count = self._gang, self._generation.number, max(self._numbers) + 1
        own = next(spare := iter(self._spare))
        own.seal(step, filled, part=Part(step, number, self._numbers[gang.rank], count))
        if any(self._copies):
            gang.barrier("sealed")
        for index in self._copies[gang.rank]:
            home = gang.peers[self._numbers.index(index)]
            try:
                peers.fetch_part(self._context, home, next(spare), Part(step, number, index, count))
            except Damaged as error:
                if not self._warned:
                    print(f"podyard: cannot keep a copy for {home.host}: {error}", file=sys.stderr)
                self._warned = True
        for slot in spare:
            slot.free()
        gang.barrier("copied")
        self._last = step, number
        self._done(own, began, checkpoint, self._cut() if checkpoint else None)

    def _cut(self) -> Cut:
        holders: list[list[int]] = [[] for _ in set(self._numbers)]
        for rank, own in enumerate(self._numbers):
            for index in (own, *self._copies[rank]):
                holders[index].append(rank)
        named = (tuple(self._gang.peers[r] for r in ranks[:_HOLDERS_NAMED]) for ranks in holders)
        return Cut(self._generation.number, tuple(named))


def _name(slot: Slot) -> Name:
    part = slot.part
    return (part.step, part.generation) if part else (-1, 0)
