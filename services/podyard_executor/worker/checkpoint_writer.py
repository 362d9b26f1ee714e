"""A writer's life: a child of the template that writes a snapshot, or a share of it, to storage.

The lead's writer asks the job's other hosts for a share each. It writes any share itself that a
host does not, so a checkpoint needs no more hosts than its snapshot does.
"""

import concurrent.futures
import sys
import time

from podyard_executor.common.protocol import Context, Scored, ShareRequest, Transferring, Write
from podyard_executor.common.share_requests import Helper
from podyard_executor.common.snapshot_slots import Damaged, Slot
from podyard_executor.worker.checkpoints import frozen
from podyard_executor.worker.checkpoints.writing import CheckpointWriter, store_frozen
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.snapshots.formats import read_pinned
from podyard_proto.hosts import Exit

#: A smaller state is written sooner than other hosts could start their writers.
_LEAST_SHARED_BYTES = 2**23
_CAUSE_CHARS = 500


def write(context: Context, order: Write, channel: Channel) -> Exit:
    try:
        _write(context, order, channel)
    except Exception as error:
        is_plain = isinstance(error, OSError | Damaged)
        cause = str(error) if is_plain else f"{type(error).__name__}: {error}"
        cause = cause.removeprefix(f"cannot write {order.path}: ")
        return Exit("error", cause.partition("\n")[0][:_CAUSE_CHARS], time.time())
    return Exit("finished", time=time.time())


def _write(context: Context, order: Write, channel: Channel) -> None:
    def announce(nbytes: int) -> None:
        channel.send(Transferring(nbytes))

    slot = Slot(context.slots[order.slot])
    if (header := slot.header()) is None:
        raise Damaged("the snapshot is gone")
    announce(header.size)
    state = read_pinned(context, order.slot, order.cut)
    if order.share:
        state = frozen.changing_part(state)
        writer = CheckpointWriter(order.path, state, order.share.hosts, announce)
        writer.write_share(order.share.hosts.index(context.host))
        # The worker may have begun to overwrite the slot before it heard of the pin.
        if not order.cut and not (slot.header() == header and order.share.is_of(header)):
            raise Damaged("the snapshot was replaced meanwhile")
        return

    state = store_frozen(order.path, state, announce)
    if (score := state.manifest.bookmark.score) is not None:
        channel.send(Scored(score))
    is_large = sum(leaf.nbytes for leaf in state.manifest.leaves) >= _LEAST_SHARED_BYTES
    peers = order.helpers if is_large else ()
    hosts = context.host, *(peer.host for peer in peers)
    writer = CheckpointWriter(order.path, state, hosts, announce)
    writer.clear()
    name, checksum = order.path.rpartition("/")[2], None if order.cut else header.checksum
    request = ShareRequest(name, header.step, hosts, order.cut, checksum)
    helpers = [Helper(context, peer, request) for peer in peers]
    writer.write_share(0)
    folders = [0]
    for index, helper in enumerate(helpers, 1):
        # A peer's own executor times its writer out.
        while concurrent.futures.wait([helper.failure], timeout=1).not_done:
            announce(0)
        cause = helper.failure.result()
        if cause or not writer.has_share(index):
            cause = cause or "its storage is not this host's"
            print(f"writing the share of {hosts[index]} on {hosts[0]}: {cause}", file=sys.stderr)
            # The peer may yet wake up and write to its own folder.
            writer.write_share(index, folder=len(hosts) + index)
            folders.append(len(hosts) + index)
        else:
            folders.append(index)
    writer.commit(folders)
