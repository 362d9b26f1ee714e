"""The body of one part of a sharded snapshot: the shards on one host's devices.

It is the shards' chunks, then a table of contents, then that table's length and checksum. So a peer
can read only the chunks that it needs, and check each.
"""

import functools
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import xxhash

from podyard_executor.common import peers, slots
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import Damaged, Slot
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, Manifest, ProgramState, raw_bytes
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray, chunk_boxes
from podyard_proto.base import Value
from podyard_proto.hosts import Cut, Part

T = TypeVar("T")
#: An array of a running program. A mere shape stands for one that only other hosts have.
LiveArray = jax.Array | HostArray | jax.ShapeDtypeStruct
#: Reads a part's body from one offset to another, which count as in a slice.
_ReadBytes = Callable[[int, int | None], memoryview]

#: The length and the checksum of the table of contents.
_TRAILER = struct.Struct("<QQ")


class _ChunkEntry(Value, frozen=True, array_like=True):
    """Where a chunk belongs in its array, and where its bytes are in the body."""

    box: Box
    start: int
    stop: int
    checksum: int


class _Contents(Value, frozen=True):
    """A part's table of contents."""

    manifest: Manifest
    #: For each leaf, the chunks of it that are in this part.
    chunks: list[list[_ChunkEntry]] = msgspec.field(name="pieces")


def pack(state: ProgramState) -> Iterator[bytes | memoryview]:
    """The body of this host's part, a buffer at a time."""
    contents, at = _Contents(state.manifest, []), 0
    for array in state.arrays:
        entries = []
        for shard_box, shard in _local_shards(array).items():
            values = np.asarray(shard)
            for box in chunk_boxes(shard_box, values.itemsize):
                data = raw_bytes(values[boxes.to_slices(box, within=shard_box)])
                entries.append(_ChunkEntry(box, at, at + len(data), xxhash.xxh3_64_intdigest(data)))
                at += len(data)
                yield data
        contents.chunks.append(entries)
    encoded = msgspec.json.encode(contents)
    yield encoded + _TRAILER.pack(len(encoded), xxhash.xxh3_64_intdigest(encoded))


def _local_shards(array: LiveArray) -> dict[Box, LiveArray]:
    """What this host has of an array. Every host has all of a NumPy array."""
    if not hasattr(array, "sharding"):
        return {boxes.covering(np.shape(array)): array}
    shards = getattr(array, "addressable_shards", ())
    return {boxes.from_slices(shard.index, array.shape): shard.data for shard in shards}


def part_of_each_rank(arrays: Sequence[LiveArray], ranks: Mapping[int, int]) -> list[int]:
    """The index of the part that each rank holds. Ranks with the very same shards share one.

    `ranks` gives the rank of each of JAX's processes.
    """
    # Arrays with one sharding and shape are divided alike, so each such layout is looked at once.
    layouts = {(array.sharding, array.shape) for array in arrays if hasattr(array, "sharding")}
    shards_of_rank: list[set[tuple[int, Box]]] = [set() for _ in ranks]
    for layout, (sharding, shape) in enumerate(layouts):
        for device, index in sharding.devices_indices_map(shape).items():
            rank = ranks[device.process_index]
            shards_of_rank[rank].add((layout, boxes.from_slices(index, shape)))
    parts: dict[frozenset[tuple[int, Box]], int] = {}
    return [parts.setdefault(frozenset(shards), len(parts)) for shards in shards_of_rank]


class PartReader:
    """Presents a sharded snapshot as one `state`, whose arrays are read on demand.

    A chunk comes from this host's slots if it is there, or else from a peer. A holder whose part
    is damaged or out of reach is passed over for the next.
    """

    def __init__(self, context: Context, step: int, cut: Cut, nearest: int = 0) -> None:
        """Among the parts on other hosts, the search for a chunk starts at the index `nearest`."""
        self._context, self._cut = context, cut
        count, own_slots = len(cut.holders), [Slot(fd) for fd in context.slots]
        self._parts = [Part(step, cut.generation, index, count) for index in range(count)]
        self._local = {
            part.index: own_slots[found]
            for part in self._parts
            if (found := slots.holding_part(own_slots, part)) is not None
        }
        self._search_order = sorted(
            range(count), key=lambda index: (index not in self._local, (index - nearest) % count)
        )
        self._contents: dict[int, _Contents] = {}
        self._failed_hosts: list[set[str]] = [set() for _ in self._parts]
        #: The other hosts that have been read from.
        self.peers_read: set[str] = set()
        manifest = self._contents_of(self._search_order[0]).manifest
        arrays = [
            LazyArray(leaf, functools.partial(self._chunks, index))
            for index, leaf in enumerate(manifest.leaves)
        ]
        self.state = ProgramState(step, manifest, arrays)

    def _chunks(self, leaf: int) -> Iterator[Chunk]:
        for part in self._search_order:
            for entry in self._contents_of(part).chunks[leaf]:
                yield Chunk(entry.box, functools.partial(self._read_chunk, part, leaf, entry))

    def _contents_of(self, part: int) -> _Contents:
        def decode(read: _ReadBytes) -> _Contents:
            length, checksum = _TRAILER.unpack(read(-_TRAILER.size, None))
            data = _checked(read(-_TRAILER.size - length, -_TRAILER.size), checksum)
            return msgspec.json.decode(data, type=_Contents)

        if part not in self._contents:
            self._contents[part] = self._from_any_holder(part, decode)
        return self._contents[part]

    def _read_chunk(self, part: int, leaf: int, entry: _ChunkEntry) -> HostArray:
        data = self._from_any_holder(
            part, lambda read: _checked(read(entry.start, entry.stop), entry.checksum)
        )
        dtype = jnp.dtype(self.state.manifest.leaves[leaf].dtype)
        return np.frombuffer(data, dtype).reshape(boxes.shape_of(entry.box))

    def _from_any_holder(self, index: int, attempt: Callable[[_ReadBytes], T]) -> T:
        """Call `attempt` on each holder of a part in turn, until it does not raise `Damaged`."""
        context, part = self._context, self._parts[index]
        holders: dict[str, _ReadBytes] = {}
        if index in self._local:
            holders[context.host] = self._local[index].read
        for peer in self._cut.holders[index]:
            holders.setdefault(peer.host, functools.partial(peers.fetch_span, context, peer, part))
        for host, read in holders.items():
            if host in self._failed_hosts[index]:
                continue
            try:
                result = attempt(read)
            except Damaged as error:
                self._failed_hosts[index].add(host)
                print(f"podyard: part {index} on {host}: {error}", file=sys.stderr)
                continue
            self.peers_read |= {host} - {context.host}
            return result
        raise Damaged(
            f"part {index} of the snapshot of step {part.step} cannot be read on "
            + " or ".join(holders)
        )


def _checked(data: memoryview, checksum: int) -> memoryview:
    if xxhash.xxh3_64_intdigest(data) != checksum:
        raise Damaged("the snapshot fails its checksum")
    return data
