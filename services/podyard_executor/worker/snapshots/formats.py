"""The one place that chooses between the two formats of snapshot."""

from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.snapshots import replicated_format, sharded_format
from podyard_executor.worker.snapshots.base import Snapshotter
from podyard_executor.worker.snapshots.pinned_slots import PinnedSlots
from podyard_executor.worker.snapshots.replicated import ReplicatedSnapshotter
from podyard_executor.worker.snapshots.sharded import ShardedSnapshotter
from podyard_executor.worker.state.arrays import ProgramState
from podyard_proto.hosts import Cut, Generation


def new_snapshotter(
    context: Context, gang: Gang, generation: Generation, pinned: PinnedSlots, *, sharded: bool
) -> Snapshotter:
    kind = ShardedSnapshotter if sharded else ReplicatedSnapshotter
    return kind(context, gang, generation, pinned)


def read_pinned(context: Context, index: int, cut: Cut | None) -> ProgramState:
    """The snapshot that was pinned with this slot and cut, for a process outside the gang.

    Raises `Damaged`, now or when an array is read.
    """
    slot = Slot(context.slots[index])
    if cut:
        return sharded_format.PartReader(context, slot.step, cut).state
    return replicated_format.unpack(slot.step, slot.body())
