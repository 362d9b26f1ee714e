"""How *twins*, the workers whose snapshots have the very same body, share the work of taking one.

Each copies only its *portion* off its devices, which is all that the devices wait for. It then
fetches the other portions from its twins' memory while the job goes on. So every one of them still
ends up with the whole body, and can restore from it alone.
"""

import json
import sys
from collections.abc import Sequence
from typing import NamedTuple

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Damaged, checksum_of
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.snapshots.body import Body, PlacedArray

#: A smaller state is copied faster than the workers could agree on its portions.
LEAST_SHARED_BYTES = 2**26


class _Offer(NamedTuple):
    """Where a worker has put its portion."""

    rank: int
    slot: int
    start: int
    stop: int
    checksum: int


def portion(body: Body, twins: Sequence[int], rank: int) -> list[PlacedArray]:
    """One twin's run of pieces. No array is divided, since that would take a program on a device.

    A piece goes to the twin in whose even share of the bytes its middle lies.
    """
    index, scale = twins.index(rank), 2 * body.size + 1
    return [p for p in body.pieces if (p.start + p.stop) * len(twins) // scale == index]


def exchange(
    context: Context, gang: Gang, twins: Sequence[int], slot: int, body: Body, buffer: memoryview
) -> bool:
    """Complete `buffer`, the body of the slot that has this worker's portion, from its twins.

    All the gang's workers call this together, and all get the same answer: whether every one of
    them now has its whole body.
    """
    own = portion(body, twins, gang.rank)
    start, stop = (own[0].start, own[-1].stop) if own else (0, 0)
    offer = _Offer(gang.rank, slot, start, stop, checksum_of(buffer[start:stop]))
    gang.set_key(f"portions/{gang.rank}", json.dumps(offer))
    gang.barrier("offered")
    offers = [_Offer(*json.loads(value)) for value in gang.values_under("portions")]
    others = [other for other in offers if other.rank in twins and other.rank != gang.rank]
    try:
        # Each starts with the twin after it, so that they do not all ask the same host at once.
        for other in sorted(others, key=lambda other: (other.rank - gang.rank) % gang.size):
            _fetch(context, gang, other, buffer[other.start : other.stop])
    except Damaged as error:
        print(f"podyard: each host will copy all of its snapshots: {error}", file=sys.stderr)
        gang.set_key(f"unshared/{gang.rank}")
    gang.barrier("exchanged")
    return not gang.values_under("unshared")


def _fetch(context: Context, gang: Gang, offer: _Offer, buffer: memoryview) -> None:
    peer = gang.peers[offer.rank]
    peers.fetch_unsealed(context, peer, offer.slot, buffer, offer.start)
    if checksum_of(buffer) != offer.checksum:
        raise Damaged(f"what {peer.host} sent fails its checksum")
