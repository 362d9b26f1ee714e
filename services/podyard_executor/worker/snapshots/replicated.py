"""Snapshots of a state that every worker has in full."""

import dataclasses
import sys
from collections.abc import Callable, Sequence

import numpy as np

from podyard_executor.common import peers, snapshot_slots
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.common.threads import map_in_threads
from podyard_executor.worker.snapshots import replicated_format, shared_portions
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.snapshots.body import Body
from podyard_executor.worker.state.arrays import ProgramState, StateArray
from podyard_executor.worker.state.lazy_arrays import LazyArray
from podyard_proto.hosts import Peer, Source
from podyard_shared import storage


class ReplicatedSnapshotter(Snapshotter):
    """A snapshotter that writes the whole state to this host's two slots in turn.

    Restoring also leaves a snapshot here, wherever the state came from, so that peers can fetch it.
    """

    restores_lazily = False

    #: The size of the first piece of the latest snapshot, and the slots that this worker has filled
    #: with one of that size. Once both are, frozen arrays are in place, and are not copied again.
    _head_bytes = 0
    _filled: frozenset[int] = frozenset()

    def _pack(self, state: ProgramState) -> Body:
        all_filled = len(self._filled) == snapshot_slots.WHOLE_SLOTS
        body = replicated_format.pack(state, self._head_bytes if all_filled else None)
        if body.pieces[0].stop != self._head_bytes:
            self._head_bytes, self._filled = body.pieces[0].stop, frozenset()
        return body

    def _part_of_each_rank(self, state: ProgramState) -> Sequence[int]:
        # Twins would fetch each other's frozen arrays each time, so such workers have none.
        size = self._gang.size
        return range(size) if replicated_format.has_frozen(state) else [0] * size

    def _seal(self, index: int, step: int, size: int, *, checkpoint: bool) -> None:
        self._slots[index].seal(step, size)
        self._filled |= {index}
        if checkpoint:
            self._pinned.pin(index)

    def _has_snapshot(self, step: int) -> bool:
        return snapshot_slots.holding(self._slots, step) is not None

    def _choose_slot(self) -> int:
        """The slot to overwrite next. Waits if all are pinned."""
        self._pinned.wait_until_at_most(snapshot_slots.WHOLE_SLOTS - 1)
        index = snapshot_slots.spare(self._slots, self._pinned.indices)
        assert index is not None
        return index

    def _restore(
        self, start: Callable[[ProgramState], None], from_storage: Callable[[], ProgramState]
    ) -> None:
        def from_storage_by_way_of_a_slot() -> ProgramState:
            state = from_storage()
            state = _having_read(state, state.arrays)
            self._begin(state, checkpoint=False, alone=True)
            self.wait_until_sealed()
            return state

        source, elastic = self._generation.source, self._context.spec.elastic
        if source and (source.peers or (elastic and not elastic.redistribute_state)):
            start(self._from_any_holder(source) or from_storage_by_way_of_a_slot())
        elif state := self._read_together(from_storage):
            start(state)
        else:
            start(self._broadcast(from_storage_by_way_of_a_slot))

    def _read_together(self, from_storage: Callable[[], ProgramState]) -> ProgramState | None:
        """Read a portion of a large checkpoint each, and fetch the rest from the other workers.

        It gives `None` on all workers or on none. A folder is left to rank 0, since the others
        may not share it.
        """
        gang, source = self._gang, self._generation.source
        if not (source and storage.is_url(source.checkpoint or "") and gang.size > 1):
            return None
        state = from_storage()
        is_large = sum(array.nbytes for array in state.arrays) >= shared_portions.LEAST_SHARED_BYTES
        if not (self._may_share and is_large) or replicated_format.has_frozen(state):
            return None
        portion = shared_portions.portion(
            replicated_format.pack(state), range(gang.size), gang.rank
        )
        own = _having_read(state, [piece.array for piece in portion])
        self._begin(own, checkpoint=False, alone=False)
        self.wait_until_sealed()
        if (index := snapshot_slots.holding(self._slots, state.step)) is None:
            return None
        return replicated_format.unpack(state.step, self._slots[index].body())

    def _from_any_holder(self, source: Source) -> ProgramState | None:
        """This host's snapshot of the source's step, or else a peer's."""
        # Ranks start at different peers, so that many new workers do not all ask the same one.
        first = self._gang.rank % max(len(source.peers), 1)
        for peer in (None, *source.peers[first:], *source.peers[:first]):
            if state := self._from_host(source.step, peer):
                return state
        return None

    def _broadcast(self, from_storage: Callable[[], ProgramState]) -> ProgramState:
        """Spread a state that no host has yet down a binary tree: only rank 0 reads storage."""
        gang = self._gang
        if gang.rank == 0:
            state = from_storage()
        else:
            parent = (gang.rank - 1) // 2
            step = int(gang.wait_for_key(f"restored/{parent}"))
            state = self._from_host(step, gang.peers[parent]) or from_storage()
        gang.set_key(f"restored/{gang.rank}", str(state.step))
        return state

    def _from_host(self, step: int, peer: Peer | None) -> ProgramState | None:
        """A peer's snapshot of a step, or with no peer this host's, if it is there and intact."""
        try:
            if peer and peer.host != self._context.host:
                spare = self._slots[self._choose_slot()]
                peers.fetch_snapshot(self._context, peer, spare, step, step)
            if (index := snapshot_slots.holding(self._slots, step)) is None:
                return None
            state = replicated_format.unpack(step, self._slots[index].body())
        except Damaged as error:
            print(f"podyard: {error}", file=sys.stderr)
            self._restore_errors.append(str(error))
            return None
        if step:
            origin = f"{peer.host}'s snapshot" if peer else "this host's snapshot"
            print(f"podyard: restored step {step} from {origin}", file=sys.stderr)
        return state


def _having_read(state: ProgramState, wanted: Sequence[StateArray]) -> ProgramState:
    """The state, with the values of those of `wanted` that are lazy in their places."""
    lazy = [array for array in wanted if isinstance(array, LazyArray)]
    values = map_in_threads(np.asarray, lazy, sum(array.nbytes for array in lazy))
    read = dict(zip(map(id, lazy), values, strict=True))
    return dataclasses.replace(state, arrays=[read.get(id(a), a) for a in state.arrays])
