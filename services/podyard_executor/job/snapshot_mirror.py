"""A keeper's copies of the snapshots of a job's only worker, so that they outlive its host."""

import asyncio
import contextlib
import os
import time
from collections.abc import Collection, Sequence

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Damaged, Slot, spare
from podyard_proto.hosts import Peer

#: A keeper spends at most this share of its time copying snapshots, and pauses at least this long.
_MOST_BUSY = 0.05
_LEAST_PAUSE_S = 0.5


async def copy_newer(
    context: Context, peer: Peer, slots: Sequence[Slot], in_use: Collection[int]
) -> float:
    """Copy the peer's snapshot if it is newer than ours. Returns the pause before the next try."""
    began, newest = time.monotonic(), max(slot.step for slot in slots)
    if (index := spare(slots, in_use)) is not None:
        # The thread may outlive the job, so it gets a descriptor of its own.
        await asyncio.to_thread(_copy, context, peer, Slot(os.dup(slots[index].fd)), newest)
    return max(_LEAST_PAUSE_S, (time.monotonic() - began) / _MOST_BUSY)


def _copy(context: Context, peer: Peer, slot: Slot, newest: int) -> None:
    try:
        with contextlib.suppress(Damaged):
            peers.fetch_snapshot(context, peer, slot, newest + 1)
    finally:
        os.close(slot.fd)
