"""Taking snapshots beside the steps, as often as their measured cost allows."""

import collections
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

from podyard_executor.common import slots as snapshots
from podyard_executor.common.protocol import Pinned
from podyard_executor.common.slots import Slot
from podyard_executor.worker.reporting.link import Link
from podyard_executor.worker.state.arrays import ProgramState, pack
from podyard_proto.hosts import Cut

#: The share of one thread's time that snapshots may take.
BUDGET = 0.02
_FIRST_BUDGET = 0.2


class Snapshotter:
    def __init__(self, slots: Sequence[Slot], link: Link) -> None:
        self._slots, self._link = slots, link
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._copied: Future[int] | None = None
        self._sealed: Future[None] | None = None
        self._next_at = 0.0
        self._costs: collections.deque[float] = collections.deque(maxlen=5)

    @property
    def due(self) -> bool:
        idle = self._sealed is None or self._sealed.done()
        has_room = len(self._link.pinned) < snapshots.WHOLE_SLOTS
        return idle and has_room and time.monotonic() >= self._next_at

    def vacant(self, *, alone: bool = False) -> Slot:
        """A slot to overwrite. With `alone`, wait until no checkpoint is being written."""
        self._await_room(alone=alone)
        index = snapshots.spare(self._slots, self._link.pinned)
        assert index is not None
        return self._slots[index]

    def begin(self, state: ProgramState, *, checkpoint: bool = False) -> None:
        """Start a snapshot. Call `release` before the state's arrays are donated."""
        self.finish()
        slot = self.vacant(alone=checkpoint)
        began, step = time.monotonic(), state.step
        copied = self._copied = self._thread.submit(slot.fill, pack(state))

        def seal() -> None:
            slot.seal(step, copied.result())
            self._done(slot, began, checkpoint)

        self._sealed = self._thread.submit(seal)

    def _await_room(self, *, alone: bool) -> None:
        link, most = self._link, 0 if alone else snapshots.WHOLE_SLOTS - 1
        with link.unpinned:
            link.unpinned.wait_for(lambda: len(link.pinned) <= most)

    def _done(self, slot: Slot, began: float, checkpoint: bool, cut: Cut | None = None) -> None:
        self._costs.append(time.monotonic() - began)
        # A slot's first use also pays for its pages, and any one time may be a hiccup.
        is_measured = len(self._costs) > snapshots.WHOLE_SLOTS
        self._next_at = began + min(self._costs) / (BUDGET if is_measured else _FIRST_BUDGET)
        if checkpoint:
            index = self._slots.index(slot)
            with self._link.unpinned:
                self._link.pinned.add(index)
            self._link.channel.send(Pinned(index, cut))

    def release(self) -> None:
        if self._copied:
            self._copied.result()

    def finish(self) -> None:
        if self._sealed:
            self._sealed.result()

    def ensure(self, state: ProgramState) -> None:
        """Return once this state is in a slot."""
        self.finish()
        if snapshots.holding(self._slots, state.step) is None:
            self.begin(state)
            self.finish()
