"""What both formats of snapshot offer, and what they share: a thread, and a budget of time."""

import collections
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar, NamedTuple

from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import WHOLE_SLOTS, Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Generation

#: The share of one thread's time that snapshots may take.
BUDGET = 0.02
#: The share until their cost is known: a slot's first use also pays for its pages of memory.
_FIRST_BUDGET = 0.2
_COSTS_REMEMBERED = 5


class SnapshotInProgress(NamedTuple):
    """The two stages of a snapshot that is being taken in the background."""

    #: The arrays have been copied into a slot. Its result is their size in bytes.
    filled: Future[int]
    #: The snapshot can be restored.
    sealed: Future[None]


class Snapshotter(ABC):
    """Takes one worker's snapshots in the background, and restores a generation's first state.

    A subclass supplies the format. Only the worker's main thread calls these methods.
    """

    #: Whether `restore` wants `LazyArray`s from storage, as the state may not fit on one host.
    restores_lazily: ClassVar[bool]

    def __init__(
        self, context: Context, gang: Gang, generation: Generation, pinned: PinnedSlots
    ) -> None:
        self._context, self._gang, self._generation = context, gang, generation
        self._pinned = pinned
        self._slots = [Slot(fd) for fd in context.slots]
        self._thread = ThreadPoolExecutor(1, "snapshot")
        self._latest: SnapshotInProgress | None = None
        self._next_at = 0.0
        self._costs_s: collections.deque[float] = collections.deque(maxlen=_COSTS_REMEMBERED)
        self._restore_errors: list[str] = []

    @property
    def is_due(self) -> bool:
        """Whether a snapshot could begin now, with no wait and within the budget."""
        is_idle = self._latest is None or self._latest.sealed.done()
        has_room = len(self._pinned.indices) < WHOLE_SLOTS
        return is_idle and has_room and time.monotonic() >= self._next_at

    @property
    def is_checkpointing(self) -> bool:
        """Whether a checkpoint is being written from one of this host's slots."""
        return bool(self._pinned.indices)

    @property
    def restore_errors(self) -> tuple[str, ...]:
        """What was wrong with each snapshot that `restore` tried and could not use."""
        return tuple(self._restore_errors)

    def begin(self, state: ProgramState, *, checkpoint: bool = False) -> None:
        """Start a snapshot. Call `wait_until_copied` before the state's arrays are donated.

        With `checkpoint`, wait until the previous checkpoint is written, and pin this snapshot's
        slot once it is sealed.
        """
        self.wait_until_sealed()
        self._pinned.wait_until_at_most(0 if checkpoint else WHOLE_SLOTS - 1)
        self._latest = self._submit(state, checkpoint)

    def wait_until_copied(self) -> None:
        if self._latest:
            self._latest.filled.result()

    def wait_until_sealed(self) -> None:
        if self._latest:
            self._latest.sealed.result()

    def ensure(self, state: ProgramState) -> None:
        """Return once there is a snapshot of this state, taking one if need be."""
        self.wait_until_sealed()
        if not self._has_snapshot(state.step):
            self.begin(state)
            self.wait_until_sealed()

    def restore(
        self, start: Callable[[ProgramState], None], from_storage: Callable[[], ProgramState]
    ) -> None:
        """Call `start` with the state of the generation's source.

        That is a snapshot if any can be read, and otherwise what `from_storage` gives. Lazy arrays
        show their damage only when `start` reads them, so it may be called a second time.
        """
        source = self._generation.source
        for slot in self._slots:
            if source is None or slot.step > source.step:
                # The job has gone back to an earlier step, and will take the later ones again.
                slot.clear()
        self._restore(start, from_storage)

    @abstractmethod
    def _restore(
        self, start: Callable[[ProgramState], None], from_storage: Callable[[], ProgramState]
    ) -> None:
        """The rest of `restore`, once no slot holds a step later than the source's."""

    @abstractmethod
    def _submit(self, state: ProgramState, checkpoint: bool) -> SnapshotInProgress:
        """Queue a snapshot on the background thread, which calls `_charge` when it is done."""

    @abstractmethod
    def _has_snapshot(self, step: int) -> bool: ...

    def _charge(self, began: float) -> None:
        """Record what a snapshot cost, and put off the next one so as to keep to the budget."""
        self._costs_s.append(time.monotonic() - began)
        budget = BUDGET if len(self._costs_s) > WHOLE_SLOTS else _FIRST_BUDGET
        # The least of the recent costs is used, since a busy host can make any one of them long.
        self._next_at = began + min(self._costs_s) / budget
