"""Made-up TPU pods, for a local cluster's CPU devices and for the simulator."""

from math import prod

from podyard_proto.inventory import HostInfo
from podyard_proto.job import Resources
from podyard_shared.topology.accelerators import parse_slice
from podyard_shared.topology.geometry import all_coordinates, host_grid, legal_boxes

#: A rack of a real pod holds 64 chips. A small pod is given two racks all the same, and every
#: rack its own zone, so that spreading and heat can be tried on it.
_RACK_HOSTS = 16


def emulate(name: str, pods: int = 1) -> list[HostInfo]:
    """The hosts of `pods` pods such as "v5e-16". Raises `InvalidInput` for an unknown one."""
    tpu, shape = parse_slice(name)
    chips = prod(shape) if prod(shape) in tpu.host_chips else 4
    grid = host_grid(shape) if chips < prod(shape) else (1, 1, 1)
    rack_sides = (2, 2, 4) if tpu.cubes else (4, 4, 1)
    if prod(grid) <= _RACK_HOSTS:
        halved = (grid[0], grid[1], grid[2] // 2) if tpu.cubes else (grid[0], grid[1] // 2, 1)
        rack_sides = max(halved[0], 1), max(halved[1], 1), max(halved[2], 1)
    racks: dict[tuple[int, ...], int] = {}
    hosts: list[HostInfo] = []
    for pod in range(pods):
        for at in all_coordinates(grid):
            corner = pod, *(n // side for n, side in zip(at, rack_sides, strict=True))
            rack = racks.setdefault(corner, len(racks))
            hosts.append(
                HostInfo(
                    name=f"host-{len(hosts)}",
                    chips=chips,
                    kind=tpu.kind,
                    emulated=True,
                    devices_per_chip=tpu.devices_per_chip,
                    pod=f"pod-{pod}",
                    rack=f"rack-{rack}",
                    zone=f"zone-{rack}",
                    pod_topology=tpu.format(shape),
                    coordinates=at,
                )
            )
    return hosts


def round_up(name: str, devices: int) -> tuple[Resources, int]:
    """The smallest legal request for that many devices on such pods, and how many it holds.

    It leaves the shape open where one pod will do, and otherwise takes several whole pods.
    """
    tpu, shape = parse_slice(name)
    chips, each = -(-devices // tpu.devices_per_chip), tpu.devices_per_chip
    host = prod(shape) if prod(shape) in tpu.host_chips else 4
    if chips <= host:
        chips = min(n for n in (*tpu.parts, host) if n >= chips)
        return Resources(1, chips * each, tpu.kind), chips * each
    if chips <= prod(shape):
        hosts = min(box.size for box in legal_boxes(tpu.kind, shape, True) if box.size * 4 >= chips)
        return Resources(hosts, None, tpu.kind), hosts * host * each
    chips = -(-chips // prod(shape)) * prod(shape)
    return Resources(chips // host, None, tpu.kind, tpu.format(shape)), chips * each
