"""Arrays that are too large for one host: stored in chunks, and read a box at a time."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from numpy.typing import DTypeLike

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.common.threads import map_in_threads
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, Leaf, raw_bytes
from podyard_executor.worker.state.boxes import Box

#: A chunk must be read in full to be checked, so its size bounds the cost of a small read.
CHUNK_BYTES = 2**25


class Chunk(NamedTuple):
    """A stored region of an array, which has not been read yet."""

    box: Box
    read: Callable[[], HostArray]
    #: If given, reads the chunk's bytes straight into a buffer, which saves a copy.
    read_into: Callable[[memoryview], None] | None = None
    #: For a chunk of a snapshot, the hosts that have it.
    holders: tuple[str, ...] = ()
    #: For a chunk of a snapshot, `hash_of` its bytes. `read` may then give a view of the slot.
    checksum: int | None = None


def chunk_boxes(box: Box, itemsize: int) -> Iterator[Box]:
    """Divides a box along its first axis, into chunks of about `CHUNK_BYTES` at most."""
    shape = boxes.shape_of(box)
    if not (count := math.ceil(math.prod(shape) * itemsize / CHUNK_BYTES)):
        return iter(())
    if not shape:
        return boxes.split(box, ())
    # Chunks of one size line up with a checkpoint's, whose grid runs across all the shards.
    count = next((even for even in range(count, 4 * count) if shape[0] % even == 0), count)
    return boxes.split(box, (math.ceil(shape[0] / count), *shape[1:]))


@dataclass(frozen=True)
class LazyArray:
    """An array in a snapshot or a checkpoint, of which only what is asked for is read.

    Index it with one slice for each axis. Reading raises `Damaged` if a chunk is lost or corrupt.
    """

    leaf: Leaf
    #: Lists the chunks, any two of which have the same box or do not overlap. Listing may itself
    #: cost a request to a peer, so a read stops as soon as it has all that it needs. Several
    #: threads may then read the chunks at once.
    chunks: Callable[[], Iterable[Chunk]]
    #: Every read of a checkpoint waits for storage, so several of its arrays are best read at once.
    #: A snapshot's are read one after another, since its reader keeps chunks of only one array.
    in_storage: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return self.leaf.shape

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def dtype(self) -> np.dtype[np.generic]:
        return jnp.dtype(self.leaf.dtype)

    @property
    def nbytes(self) -> int:
        return self.leaf.nbytes

    def __getitem__(self, index: Sequence[slice]) -> HostArray:
        return self.read(boxes.from_slices(index, self.shape))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.asarray(self.read(boxes.covering(self.shape)), dtype)

    def read(self, box: Box) -> HostArray:
        result: HostArray = np.empty(boxes.shape_of(box), self.dtype)

        def copy(chunk: Chunk) -> None:
            common = boxes.intersection(box, chunk.box)
            assert common is not None
            target = result[boxes.to_slices(common, within=box)]
            if chunk.read_into and common == chunk.box and target.flags.c_contiguous:
                chunk.read_into(raw_bytes(target))
            else:
                target[...] = chunk.read()[boxes.to_slices(common, within=chunk.box)]

        map_in_threads(copy, self._chunks_over(box), result.nbytes)
        return result

    def chunk_at(self, box: Box) -> Chunk | None:
        """The chunk that holds just this box, if there is one."""
        return next((chunk for chunk in self._chunks_over(box) if chunk.box == box), None)

    def _chunks_over(self, box: Box) -> list[Chunk]:
        """Chunks that between them hold all of a box, each part of it once."""
        found: dict[Box, Chunk] = {}
        missing, chunks = math.prod(boxes.shape_of(box)), iter(self.chunks())
        while missing:
            if (chunk := next(chunks, None)) is None:
                raise Damaged(f"some of {self.leaf.name} is missing")
            common = boxes.intersection(box, chunk.box)
            if common is not None and chunk.box not in found:
                found[chunk.box] = chunk
                missing -= math.prod(boxes.shape_of(common))
        return list(found.values())
