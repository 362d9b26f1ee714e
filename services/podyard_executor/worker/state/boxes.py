"""Boxes: rectangular regions of an array."""

import itertools
from collections.abc import Iterator, Sequence
from types import EllipsisType

#: A start and a stop along each axis.
Box = tuple[tuple[int, int], ...]


def from_slices(index: Sequence[slice], shape: Sequence[int]) -> Box:
    return tuple(axis.indices(size)[:2] for axis, size in zip(index, shape, strict=True))


def covering(shape: Sequence[int]) -> Box:
    """The box that is all of an array."""
    return tuple((0, size) for size in shape)


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(stop - start for start, stop in box)


def to_slices(box: Box, within: Box | None = None) -> tuple[slice | EllipsisType, ...]:
    """The index of `box` in the full array, or in one that holds only the region `within`."""
    origin = [start for start, _ in within] if within else [0] * len(box)
    slices = (slice(start - at, stop - at) for (start, stop), at in zip(box, origin, strict=True))
    # The ellipsis makes NumPy give an array, not a scalar, when there are no axes.
    return (*slices, ...)


def intersection(one: Box, other: Box) -> Box | None:
    common = tuple(
        (max(start, other_start), min(stop, other_stop))
        for (start, stop), (other_start, other_stop) in zip(one, other, strict=True)
    )
    return common if all(start < stop for start, stop in common) else None


def split(box: Box, shape: Sequence[int]) -> Iterator[Box]:
    """Boxes of `shape` that fill `box`, in row-major order. The last on an axis may be smaller."""
    return itertools.product(
        *(
            [(at, min(at + size, stop)) for at in range(start, stop, size)]
            for (start, stop), size in zip(box, shape, strict=True)
        )
    )
