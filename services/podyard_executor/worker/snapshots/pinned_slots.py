"""The slots from which checkpoints are being written."""

import threading
from collections.abc import Iterable

from podyard_executor.common.protocol import Pinned
from podyard_executor.worker.reporting.channel import Channel
from podyard_proto.hosts import Cut


class PinnedSlots:
    """The set of slots that this worker must not overwrite. Any thread may use it.

    The worker pins a slot to ask the executor for a checkpoint of it. The executor orders it
    unpinned when the write has ended.
    """

    def __init__(self, channel: Channel, already: Iterable[int] = ()) -> None:
        """`already` are the slots that an earlier generation pinned."""
        self._channel = channel
        self._indices = frozenset(already)
        self._changed = threading.Condition()

    @property
    def indices(self) -> frozenset[int]:
        return self._indices

    def pin(self, index: int, cut: Cut | None = None) -> None:
        """`cut` says where the rest of the snapshot is, if the slot holds only a part."""
        self.hold(index)
        self._channel.send(Pinned(index, cut))

    def hold(self, index: int) -> None:
        """Leave a slot alone because the executor says so."""
        with self._changed:
            self._indices |= {index}

    def unpin(self, index: int) -> None:
        with self._changed:
            self._indices -= {index}
            self._changed.notify_all()

    def wait_until_at_most(self, count: int, timeout_s: float | None = None) -> bool:
        """Returns whether no more than `count` slots are pinned within the time."""
        with self._changed:
            return self._changed.wait_for(lambda: len(self._indices) <= count, timeout_s)
