"""What both formats of snapshot offer, and what they share: a thread, and the steps on it."""

import functools
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import ClassVar, NamedTuple

import jax

from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import WHOLE_SLOTS, Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.snapshots import shared_portions
from podyard_executor.worker.snapshots.body import Body, copy_pieces
from podyard_executor.worker.snapshots.interval import SnapshotInterval
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Generation


class SnapshotInProgress(NamedTuple):
    """The stages of a snapshot that is being taken in the background."""

    #: The step that makes the arrays has ended, so the copy can begin.
    computed: threading.Event
    #: The arrays may be donated: they have been copied, or `sealed` has the reason why not.
    copied: threading.Event
    #: The snapshot can be restored.
    sealed: Future[None]


class Snapshotter(ABC):
    """Takes one worker's snapshots in the background, and restores a generation's first state.

    A subclass supplies the format. Only the worker's main thread calls the public methods. The
    workers of a gang wait for each other in the background, so all must `begin` at the same steps.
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
        self._interval = SnapshotInterval(generation.failures, generation.ran_s, time.monotonic())
        # A job that checks its hosts' arithmetic must not mix a suspect's bytes with the others'.
        self._may_share = not context.spec.verify_every
        #: Whether a checkpoint has been asked for, and no snapshot has been pinned for it yet.
        self._owes_checkpoint = False
        self._restore_errors: list[str] = []

    @property
    def is_due(self) -> bool:
        """Whether a snapshot could begin now, with no wait, and its interval has passed."""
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
        self._begin(state, checkpoint=checkpoint, alone=False)

    def wait_until_copied(self, on_stall: Callable[[], None] = lambda: None) -> bool:
        """Return once the latest snapshot's arrays may be donated, and say whether it stalled.

        `on_stall` is called when the devices are done, and only the copy is left to wait for.
        """
        if (latest := self._latest) is None:
            return False
        latest.computed.wait()
        if stalls := not latest.copied.is_set():
            on_stall()
            latest.copied.wait()
        if latest.sealed.done():
            latest.sealed.result()
        return stalls

    def wait_until_sealed(self) -> None:
        if self._latest:
            self._latest.sealed.result()

    def wait_until_written(self, timeout_s: float) -> bool:
        """Whether the checkpoints that need this host's slots are written within this time."""
        self.wait_until_sealed()
        return self._pinned.wait_until_at_most(0, timeout_s)

    def ensure(self, state: ProgramState) -> None:
        """Return once there is a snapshot of this state, taking one if need be."""
        self.wait_until_sealed()
        if not self._has_snapshot(state.step):
            # Nothing runs meanwhile, and a host's devices are nearer than its twins.
            self._begin(state, checkpoint=False, alone=True)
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
    def _has_snapshot(self, step: int) -> bool: ...

    @abstractmethod
    def _pack(self, state: ProgramState) -> Body: ...

    @abstractmethod
    def _part_of_each_rank(self, state: ProgramState) -> Sequence[int]:
        """A number for each rank, which is the same for twins."""

    @abstractmethod
    def _choose_slot(self) -> int:
        """The index of the slot to fill. This and `_seal` are called on the background thread."""

    @abstractmethod
    def _seal(self, index: int, step: int, size: int, *, checkpoint: bool) -> None:
        """Make a snapshot of the slot that has been filled, and with `checkpoint`, pin it."""

    def _begin(self, state: ProgramState, *, checkpoint: bool, alone: bool) -> None:
        self.wait_until_sealed()
        self._owes_checkpoint |= checkpoint
        self._pinned.wait_until_at_most(0 if self._owes_checkpoint else WHOLE_SLOTS - 1)
        parts, sharers = self._part_of_each_rank(state), []
        # All workers must decide alike whether to share, even those that have no twin.
        if self._may_share and not alone and len(set(parts)) < len(parts) and _is_large(state):
            sharers = [rank for rank, part in enumerate(parts) if part == parts[self._gang.rank]]
        computed, copied = threading.Event(), threading.Event()
        sealed = self._thread.submit(self._take, state, sharers, computed, copied)
        for event in (copied, computed):  # A snapshot that fails must not leave anybody waiting.
            sealed.add_done_callback(functools.partial(_set, event))
        self._latest = SnapshotInProgress(computed, copied, sealed)

    def _take(
        self,
        state: ProgramState,
        sharers: Sequence[int],
        computed: threading.Event,
        copied: threading.Event,
    ) -> None:
        """Take a snapshot, on the background thread. With no `sharers`, copy all of it here."""
        body = self._pack(state)
        # Choosing may take a word with the other workers, for which no accelerator should wait.
        chosen = functools.cache(self._choose_slot)
        pieces = shared_portions.portion(body, sharers, self._gang.rank) if sharers else body.pieces
        # The step that makes the arrays may still be running, and its time is no stall.
        jax.block_until_ready([piece.array for piece in pieces])
        computed.set()
        began = copied_at = time.monotonic()

        def on_copied() -> None:
            nonlocal copied_at
            copied_at = time.monotonic()
            copied.set()

        buffer = copy_pieces(pieces, lambda: self._slots[chosen()].overwrite(body.size), on_copied)
        index = chosen()
        if sharers and not shared_portions.exchange(
            self._context, self._gang, sharers, index, body, buffer
        ):
            self._may_share = False  # This snapshot is dropped, and the next is due at once.
            return
        size = self._slots[index].write_end(body.size, [body.ending(buffer)])
        self._seal(index, state.step, size, checkpoint=self._owes_checkpoint)
        self._owes_checkpoint = False
        self._next_at = self._interval.record(began, copied_at, time.monotonic())


def _set(event: threading.Event, _: Future[None]) -> None:
    event.set()


def _is_large(state: ProgramState) -> bool:
    return sum(leaf.nbytes for leaf in state.manifest.leaves) >= shared_portions.LEAST_SHARED_BYTES
