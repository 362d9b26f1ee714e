"""Arrays that are too large for one host: stored in pieces, and read a box at a time."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from podyard_executor.common.slots import Damaged
from podyard_executor.worker.state.arrays import Array, Leaf

#: A start and a stop along each axis.
Box = tuple[tuple[int, int], ...]
#: A stored piece of an array: where it belongs, and how to get it.
Stored = tuple[Box, Callable[[], Array]]

#: A piece is read whole, to check it. This bounds what reading a corner of one costs.
PIECE_BYTES = 2**25


def box_of(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(part.indices(size)[:2] for part, size in zip(index, shape, strict=True))


def whole(shape: Sequence[int]) -> Box:
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def index_of(box: Box, within: Box | None = None) -> Any:
    origin = [start for start, _ in within] if within else [0] * len(box)
    return (*(slice(a - o, b - o) for (a, b), o in zip(box, origin, strict=True)), ...)


def tiles(box: Box, tile: Sequence[int]) -> Iterator[Box]:
    """In row-major order. The last along each axis may be smaller."""
    return itertools.product(
        *(
            [(at, min(at + size, stop)) for at in range(start, stop, size)]
            for (start, stop), size in zip(box, tile, strict=True)
        )
    )


def slabs(box: Box, itemsize: int) -> Iterator[Box]:
    """Runs of rows, of about `PIECE_BYTES` at most."""
    shape = shape_of(box)
    if not (count := math.ceil(math.prod(shape) * itemsize / PIECE_BYTES)):
        return iter(())
    return tiles(box, (math.ceil(shape[0] / count), *shape[1:]) if shape else ())


@dataclass(frozen=True)
class LazyArray:
    """Indexed by one slice for each axis. Raises `Damaged`."""

    leaf: Leaf
    #: Any two pieces are the same or do not overlap. No more are asked for than it takes.
    stored: Callable[[], Iterable[Stored]]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape

    @property
    def dtype(self) -> Any:
        return jnp.dtype(self.leaf.dtype)

    def __getitem__(self, index: Sequence[slice]) -> Array:
        return self.read(box_of(index, self.shape))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.asarray(self.read(whole(self.shape)), dtype)

    def read(self, box: Box) -> Array:
        result = np.empty(shape_of(box), self.dtype)
        missing, seen, pieces = result.size, set(), iter(self.stored())
        while missing:
            if (piece := next(pieces, None)) is None:
                raise Damaged(f"some of {self.leaf.name} is missing")
            place, get = piece
            common = tuple(
                (max(a[0], b[0]), min(a[1], b[1])) for a, b in zip(box, place, strict=True)
            )
            if place not in seen and all(start < stop for start, stop in common):
                seen.add(place)
                result[index_of(common, box)] = get()[index_of(common, place)]
                missing -= math.prod(shape_of(common))
        return result
