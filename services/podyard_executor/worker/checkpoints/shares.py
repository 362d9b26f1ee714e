"""Which host writes which chunk of a checkpoint. Every host works out the same answer."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from podyard_executor.worker.checkpoints import orbax_files
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import Leaf, ProgramState, StateArray
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import LazyArray, chunk_boxes


class Piece(NamedTuple):
    """One chunk of a checkpoint."""

    #: The index of its leaf in the manifest.
    leaf: int
    box: Box
    key: str
    nbytes: int


class Division(NamedTuple):
    """A state in chunks, and those in shares."""

    #: For each leaf, its name in the database and the shape of its chunks.
    names: list[str]
    chunk_shapes: list[tuple[int, ...]]
    #: For each host.
    shares: list[list[Piece]]


def divide(state: ProgramState, hosts: Sequence[str]) -> Division:
    """Give each chunk to the least loaded of the hosts that have it."""
    leaves = state.manifest.leaves
    names = [orbax_files.array_name(path) for path in orbax_files.stored_paths(leaves)]
    division = Division(names, [], [[] for _ in hosts])
    loads, index_of = [0] * len(hosts), {host: index for index, host in enumerate(hosts)}
    for number, (leaf, array) in enumerate(zip(leaves, state.arrays, strict=True)):
        held = _holders(leaf, array)
        shape = boxes.shape_of(min(held)) if held else leaf.shape
        division.chunk_shapes.append(shape)
        for box in orbax_files.chunks_of(leaf, shape):
            holders = held[box] if box in held else _holders_of_most(held, box)
            able = [index_of[host] for host in holders if host in index_of] or range(len(hosts))
            chosen = min(able, key=lambda index: (loads[index], index))
            nbytes = math.prod(boxes.shape_of(box)) * array.dtype.itemsize
            key = orbax_files.chunk_key(names[number], box, shape)
            division.shares[chosen].append(Piece(number, box, key, nbytes))
            loads[chosen] += nbytes
    return division


def _holders(leaf: Leaf, array: StateArray) -> dict[Box, set[str]]:
    """The chunks that an array has, each with its holders. Where none is named, all hosts are."""
    if not isinstance(array, LazyArray):
        return {box: set() for box in chunk_boxes(boxes.covering(leaf.shape), array.dtype.itemsize)}
    held: dict[Box, set[str]] = {}
    for chunk in array.chunks():
        held.setdefault(chunk.box, set()).update(chunk.holders)
    return held


def _holders_of_most(held: dict[Box, set[str]], box: Box) -> set[str]:
    """For a shard that could not be cut evenly, whose chunks are off the checkpoint's grid."""

    def overlap(other: Box) -> tuple[int, Box]:
        common = boxes.intersection(box, other)
        return (0 if common is None else math.prod(boxes.shape_of(common))), other

    return held[max(held, key=overlap)]
