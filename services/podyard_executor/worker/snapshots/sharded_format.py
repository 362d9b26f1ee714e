"""The snapshot of a sharded state. Each host holds a part of it: the shards on its own devices.

A part's body is its pieces, then their index, then the index's length and checksum. So a peer can
read the few pieces that it needs, and check each.
"""

import functools
import struct
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import jax.numpy as jnp
import msgspec
import numpy as np
import xxhash

from podyard_executor.common import peers
from podyard_executor.common import slots as snapshots
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged, Slot
from podyard_executor.worker.state import lazy_arrays as pieces
from podyard_executor.worker.state.arrays import Array, Manifest, ProgramState, raw_bytes
from podyard_executor.worker.state.lazy_arrays import Box, LazyArray, Stored
from podyard_proto.base import Value
from podyard_proto.hosts import Cut, Part

T = TypeVar("T")
#: From one offset in a part's body to another, as in a slice.
_Read = Callable[[int, int | None], memoryview]

_TRAILER = struct.Struct("<QQ")


class _Piece(Value, frozen=True, array_like=True):
    box: Box
    start: int
    stop: int
    checksum: int


class _Index(Value, frozen=True):
    manifest: Manifest
    #: For each leaf.
    pieces: list[list[_Piece]]


def pack(state: ProgramState) -> Iterator[bytes | memoryview]:
    """This host's part. A NumPy array is whole on every host, and a mere shape is elsewhere."""
    index, at = _Index(state.manifest, []), 0
    for array in state.arrays:
        index.pieces.append([])
        for box, shard in _shards(array).items():
            values = np.asarray(shard)
            for slab in pieces.slabs(box, values.itemsize):
                data = raw_bytes(values[pieces.index_of(slab, box)])
                checksum = xxhash.xxh3_64_intdigest(data)
                index.pieces[-1].append(_Piece(slab, at, at + len(data), checksum))
                at += len(data)
                yield data
    encoded = msgspec.json.encode(index)
    yield encoded + _TRAILER.pack(len(encoded), xxhash.xxh3_64_intdigest(encoded))


def _shards(array: Any) -> dict[Box, Any]:
    if not hasattr(array, "sharding"):
        return {pieces.whole(np.shape(array)): array}
    shards = getattr(array, "addressable_shards", ())
    return {pieces.box_of(shard.index, array.shape): shard.data for shard in shards}


class PartReader:
    """A state whose arrays are read on demand, from this host's slots or else from its peers."""

    def __init__(self, context: Context, step: int, cut: Cut, likely: int = 0) -> None:
        """The part `likely` is the first of those elsewhere to be looked at."""
        self._context, self._cut = context, cut
        count, slots = len(cut.holders), [Slot(fd) for fd in context.slots]
        self._parts = [Part(step, cut.generation, index, count) for index in range(count)]
        self._here = {
            part.index: slots[found]
            for part in self._parts
            if (found := snapshots.holding_part(slots, part)) is not None
        }
        self._order = sorted(
            range(count), key=lambda i: (i not in self._here, (i - likely) % count)
        )
        self._indexes: dict[int, _Index] = {}
        self._failed: set[tuple[int, str]] = set()
        #: The other hosts that have been read from.
        self.asked: set[str] = set()
        manifest = self._index(self._order[0]).manifest
        arrays = [
            LazyArray(leaf, functools.partial(self._stored, number))
            for number, leaf in enumerate(manifest.leaves)
        ]
        self.state = ProgramState(step, manifest, arrays)

    def _stored(self, leaf: int) -> Iterator[Stored]:
        for part in self._order:
            for piece in self._index(part).pieces[leaf]:
                yield piece.box, functools.partial(self._piece, part, leaf, piece)

    def _index(self, part: int) -> _Index:
        def decode(read: _Read) -> _Index:
            length, checksum = _TRAILER.unpack(read(-_TRAILER.size, None))
            data = _checked(read(-_TRAILER.size - length, -_TRAILER.size), checksum)
            return msgspec.json.decode(data, type=_Index)

        if part not in self._indexes:
            self._indexes[part] = self._from_any_holder(part, decode)
        return self._indexes[part]

    def _piece(self, part: int, leaf: int, piece: _Piece) -> Array:
        data = self._from_any_holder(
            part, lambda read: _checked(read(piece.start, piece.stop), piece.checksum)
        )
        dtype = jnp.dtype(self.state.manifest.leaves[leaf].dtype)
        return np.frombuffer(data, dtype).reshape(pieces.shape_of(piece.box))

    def _from_any_holder(self, part: int, use: Callable[[_Read], T]) -> T:
        context, named = self._context, self._parts[part]
        reads: dict[str, _Read] = {}
        if part in self._here:
            reads[context.host] = self._here[part].read
        for peer in self._cut.holders[part]:
            reads.setdefault(peer.host, functools.partial(peers.fetch_span, context, peer, named))
        for host, read in reads.items():
            if (part, host) not in self._failed:
                try:
                    result = use(read)
                except Damaged as error:
                    self._failed.add((part, host))
                    print(f"podyard: part {part} on {host}: {error}", file=sys.stderr)
                    continue
                self.asked |= {host} - {context.host}
                return result
        raise Damaged(
            f"part {part} of the snapshot of step {named.step} cannot be read on "
            + " or ".join(reads)
        )


def _checked(data: memoryview, checksum: int) -> memoryview:
    if xxhash.xxh3_64_intdigest(data) != checksum:
        raise Damaged("the snapshot fails its checksum")
    return data


def numbers(arrays: Sequence[Any], ranks: dict[int, int]) -> list[int]:
    """The part that each rank holds. Ranks with the very same shards share a number."""
    held: list[set[tuple[int, Box]]] = [set() for _ in ranks]
    kinds = {(a.sharding, a.shape) for a in arrays if hasattr(a, "sharding")}
    for kind, (sharding, shape) in enumerate(kinds):
        for device, index in sharding.devices_indices_map(shape).items():
            held[ranks[device.process_index]].add((kind, pieces.box_of(index, shape)))
    seen: dict[frozenset[tuple[int, Box]], int] = {}
    return [seen.setdefault(frozenset(boxes), len(seen)) for boxes in held]
