"""Boxes of hosts on a pod's grid.

A set of hosts is an integer with one bit for each, x fastest, then y, then z. Shifting it moves
every host at once, so all the places where a box fits are found in a dozen operations.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product
from math import prod

from podyard_shared.topology.accelerators import HOST_BLOCK, TPUS, Sides


@dataclass(frozen=True, slots=True, eq=False)
class Box:
    """One shape of slice on one shape of grid. A box's origin is its lowest host."""

    #: The slice's sides, in chips. `size` is its number of hosts.
    shape: Sides
    size: int
    #: The hosts that the box covers when its origin is the grid's first host.
    hosts: int
    #: Shifts that, each applied to the result of the last, sweep one host over the whole box.
    steps: tuple[int, ...]

    def inside(self, hosts: int) -> int:
        """The origins from which every host of the box is among `hosts`."""
        for step in self.steps:
            hosts &= hosts >> step
        return hosts

    def touching(self, hosts: int) -> int:
        """The origins from which some host of the box is among `hosts`."""
        for step in self.steps:
            hosts |= hosts >> step
        return hosts

    def cover(self, origins: int) -> int:
        """The hosts of the boxes at `origins`."""
        for step in self.steps:
            origins |= origins << step
        return origins


#: One host, on a grid or off it.
SINGLE = Box(HOST_BLOCK, 1, 1, ())

#: Boxes, each with the origins at which it could stand.
Places = dict[Box, int]

#: The most steps of backtracking that `disjoint` takes before it gives up.
_SEARCH_STEPS = 5000


def places_in(boxes: Places, hosts: int) -> Places:
    """Those of `boxes` that fit wholly among `hosts`, each with the origins where it does."""
    return {box: free for box, origins in boxes.items() if (free := origins & box.inside(hosts))}


def disjoint(boxes: Places, hosts: int, count: int) -> list[int] | None:
    """The hosts of `count` boxes among `hosts` that do not overlap; `None` if none were found.

    This is a depth-first search, which either takes the first box or rules it out.
    """
    stack: list[tuple[Places, list[int]]] = [(places_in(boxes, hosts), [])]
    for _ in range(count + _SEARCH_STEPS):
        if not stack:
            break
        places, taken = stack.pop()
        if len(taken) == count:
            return taken
        room = sum(box.cover(origins).bit_count() // box.size for box, origins in places.items())
        if len(taken) + room >= count:
            box, origins = next(iter(places.items()))
            lowest = origins & -origins
            chosen = box.hosts * lowest
            without = {b: o for b, o in {**places, box: origins ^ lowest}.items() if o}
            stack += (without, taken), (places_in(places, ~chosen), [*taken, chosen])
    return None


def each(places: Places) -> Iterator[int]:
    """The set of hosts of every box, at every one of its origins."""
    return (box.hosts << origin for box, origins in places.items() for origin in bits(origins))


def host_grid(shape: Sides) -> Sides:
    """The sides in hosts of a shape that is given in chips."""
    x, y, z = (max(1, side // block) for side, block in zip(shape, HOST_BLOCK, strict=True))
    return x, y, z


def position(coordinates: Sides, grid: Sides) -> int:
    """A host's physical rank: its number on the grid, counting x fastest, then y, then z."""
    x, y, z = coordinates
    return x + grid[0] * (y + grid[1] * z)


def all_coordinates(grid: Sides) -> Iterator[Sides]:
    """The coordinates of every host of a grid, in the order of physical ranks."""
    return ((x, y, z) for z, y, x in product(*map(range, reversed(grid))))


def bits(hosts: int) -> Iterator[int]:
    """The index of each bit that is set, from the lowest."""
    while hosts:
        lowest = hosts & -hosts
        yield lowest.bit_length() - 1
        hosts ^= lowest


@lru_cache(maxsize=256)
def legal_boxes(kind: str, pod: Sides, aligned: bool) -> Places:
    """Every box of several hosts that fits in a pod, with the origins that it may have."""
    tpu, grid = TPUS[kind], host_grid(pod)
    boxes = {}
    for listed in tpu.shapes:
        turned = {(x, y, z) for x, y, z in permutations(listed)}
        for shape in sorted(turned) if tpu.is_cubes(listed) else [listed]:
            sides = host_grid(shape)
            if prod(sides) > 1 and all(a <= b for a, b in zip(sides, grid, strict=True)):
                boxes[_box(shape, grid)] = _origins(sides, grid, aligned)
    return boxes


@lru_cache(maxsize=4096)
def _box(shape: Sides, grid: Sides) -> Box:
    steps, hosts = [], 1
    for side, stride in zip(host_grid(shape), _strides(grid), strict=True):
        swept = 1
        while swept < side:
            further = min(swept, side - swept)
            steps.append(further * stride)
            hosts |= hosts << further * stride
            swept += further
    return Box(shape, hosts.bit_count(), hosts, tuple(steps))


def _origins(sides: Sides, grid: Sides, aligned: bool) -> int:
    origins = 1
    for side, length, stride in zip(sides, grid, _strides(grid), strict=True):
        starts = range(0, length - side + 1, side if aligned else 1)
        origins = sum(origins << start * stride for start in starts)
    return origins


def _strides(grid: Sides) -> Sides:
    return 1, grid[0], grid[0] * grid[1]
