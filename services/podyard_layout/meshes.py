"""A placement's rank order and logical mesh."""

from collections.abc import Sequence
from functools import lru_cache

from podyard_proto.inventory import Geometry, Share
from podyard_shared.fleet import Fleet
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS, Sides, Tpu
from podyard_shared.topology.geometry import host_grid


def arrange(
    fleet: Fleet, shares: Sequence[Share], before: Sequence[Share] = ()
) -> tuple[tuple[Share, ...], Geometry]:
    """The shares in rank order, and how they are joined. `before` is the job's last order."""
    if not shares:
        return (), Geometry()
    by_name = fleet.host_index.by_name
    if tpu := TPUS.get(fleet.kind(shares)):
        ranked = tuple(
            sorted(shares, key=lambda share: (share.slice, by_name[share.host].bit_index))
        )
        return ranked, _slices(fleet, tpu, ranked)
    if len(shares) == 1:
        return tuple(shares), _ring(1)
    # Survivors keep their order. Newcomers follow rack by rack, so the ring seldom leaves one.
    ranks = {share.host: rank for rank, share in enumerate(before)}

    def order(share: Share) -> tuple[int, str, int]:
        indexed = by_name[share.host]
        return ranks.get(share.host, len(ranks)), indexed.info.rack or "", indexed.bit_index

    return tuple(sorted(shares, key=order)), _ring(len(shares))


@lru_cache(maxsize=1024)
def _ring(workers: int) -> Geometry:
    return Geometry("ring", (workers,), mean_hops((workers,), (True,)))


def _slices(fleet: Fleet, tpu: Tpu, shares: Sequence[Share]) -> Geometry:
    firsts = {share.slice: share for share in reversed(shares)}
    one = [fleet.info(share.host) for share in shares if share.slice == shares[0].slice]
    low, high = one[0].coordinates or (0, 0, 0), one[-1].coordinates or (0, 0, 0)
    hosts = high[0] - low[0] + 1, high[1] - low[1] + 1, high[2] - low[2] + 1
    unplaced = [info.name for info in one if info.coordinates is None]
    if one[1:] and unplaced and (pod := fleet.host_index.by_name[unplaced[0]].host_type.pod.shape):
        hosts = host_grid(pod)  # With no coordinates, the only box is the whole pod.
    block = CHIP_BOUNDS.get(len(shares[0].chips), (1, len(shares[0].chips), 1))
    shape = hosts[0] * block[0], hosts[1] * block[1], hosts[2] * block[2]
    pods = {fleet.host_index.by_name[share.host].host_type.pod.shape for share in firsts.values()}
    x, y, z = (all(_wraps(tpu, shape, pod, axis) for pod in pods) for axis in range(3))
    axes = 3 if tpu.cubes else 2
    return Geometry(
        mesh="torus" if x or y or z else "mesh",
        shape=shape[:axes],
        hop_cost=mean_hops(shape, (x, y, z)),
        slices=len(firsts),
        accelerator_type=tpu.accelerator_type(shape),
        host_bounds=hosts,
        chip_bounds=block,
        wrap=(x, y, z),
    )


def _wraps(tpu: Tpu, shape: Sides, pod: Sides | None, axis: int) -> bool:
    """Whether a slice is a ring along an axis. Only one that spans its pod has the closing link."""
    if pod is None or shape[axis] != pod[axis]:
        return False
    return tpu.wrap(pod)[axis] and tpu.wrap(shape)[axis]


def mean_hops(sides: Sequence[int], wrap: Sequence[bool]) -> float:
    """The mean length of the shortest path between two different points of a grid."""
    points, hops = 1, 0.0
    for side, closed in zip(sides, wrap, strict=True):
        points *= side
        hops += side * side // 4 / side if closed else (side * side - 1) / (3 * side)
    return round(hops * points / (points - 1), 3) if points > 1 else 0.0
