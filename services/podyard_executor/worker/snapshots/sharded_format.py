"""The body of one part of a sharded snapshot: the shards on one host's devices.

It is the shards' chunks, then a table of contents, then that table's length and checksum. So a peer
can read only the chunks that it needs, and check each.
"""

import contextlib
import functools
import itertools
import math
import struct
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
import psutil

from podyard_executor.common import peers, snapshot_slots
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import Damaged, Slot, hash_of
from podyard_executor.common.threads import map_in_threads
from podyard_executor.worker.snapshots.body import Body
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, Manifest, ProgramState, raw_bytes
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray, chunk_boxes
from podyard_proto.base import Value
from podyard_proto.hosts import Cut, Part

T = TypeVar("T")
#: An array of a running program. A mere shape stands for one that only other hosts have.
LiveArray = jax.Array | HostArray | jax.ShapeDtypeStruct
#: Fills a buffer from a part's body, starting at an offset. A negative one counts from the end.
_ReadInto = Callable[[memoryview, int], None]

#: The length and the checksum of the table of contents.
_TRAILER = struct.Struct("<QQ")
_MOST_CONTENTS_BYTES = 2**28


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


def pack(state: ProgramState) -> Body:
    """The body of this host's part. This copies no array."""
    # Twins must lay their shards out alike, whichever of their devices has which.
    shards = [sorted(_local_shards(array).items()) for array in state.arrays]
    pieces = Body.of([shard for own in shards for _, shard in own]).pieces
    #: For each leaf, the box and the range of bytes of each chunk.
    spans: list[list[tuple[Box, int, int]]] = [[] for _ in shards]
    at = 0
    for leaf, own in enumerate(shards):
        for shard_box, shard in own:
            # A shard is divided along its first axis, so its chunks follow each other in its bytes.
            for box in chunk_boxes(shard_box, shard.dtype.itemsize):
                stop = at + math.prod(boxes.shape_of(box)) * shard.dtype.itemsize
                spans[leaf].append((box, at, stop))
                at = stop

    def table_of_contents(data: memoryview) -> bytes:
        chunks = [data[start:stop] for _, start, stop in itertools.chain(*spans)]
        checksums = iter(map_in_threads(hash_of, chunks, len(data)))
        entries = [[_ChunkEntry(*span, next(checksums)) for span in own] for own in spans]
        encoded = msgspec.json.encode(_Contents(state.manifest, entries))
        return encoded + _TRAILER.pack(len(encoded), hash_of(encoded))

    return Body(pieces, table_of_contents)


def _local_shards(array: LiveArray) -> dict[Box, LiveArray]:
    """What this host has of an array. Every host has all of a NumPy array."""
    if not hasattr(array, "sharding"):
        return {boxes.covering(np.shape(array)): np.asarray(array)}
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
    is damaged or out of reach is passed over for the next. Several threads may read chunks at once.
    """

    def __init__(self, context: Context, step: int, cut: Cut, nearest: int = 0) -> None:
        """Among the parts on other hosts, the search for a chunk starts at the index `nearest`."""
        self._context, self._cut = context, cut
        count, own_slots = len(cut.holders), [Slot(fd) for fd in context.slots]
        self._parts = [Part(step, cut.generation, index, count) for index in range(count)]
        self._local = {
            part.index: own_slots[found]
            for part in self._parts
            if (found := snapshot_slots.holding_part(own_slots, part)) is not None
        }
        self._search_order = sorted(
            range(count), key=lambda index: (index not in self._local, (index - nearest) % count)
        )
        self._contents: dict[int, _Contents] = {}
        self._failed_hosts: list[set[str]] = [set() for _ in self._parts]
        #: The chunks of the array last read of which only a region was wanted. Another of this
        #: host's devices may want the rest, and that must not cost a second transfer.
        self._kept: dict[Box, HostArray] = {}
        self._kept_leaf, self._room = 0, psutil.virtual_memory().available // 4
        #: The other hosts that have been read from.
        self.peers_read: set[str] = set()
        manifest = self._contents_of(self._search_order[0]).manifest
        arrays = [
            LazyArray(leaf, functools.partial(self._chunks, index))
            for index, leaf in enumerate(manifest.leaves)
        ]
        self.state = ProgramState(step, manifest, arrays)

    def _chunks(self, leaf: int) -> Iterator[Chunk]:
        if leaf != self._kept_leaf:
            self._kept, self._kept_leaf = {}, leaf
        for part in self._search_order:
            holders = tuple(peer.host for peer in self._cut.holders[part])
            for entry in self._contents_of(part).chunks[leaf]:
                read = functools.partial(self._read_chunk, part, leaf, entry, self._kept)
                read_into = functools.partial(self._read_into, part, entry)
                yield Chunk(entry.box, read, read_into, holders, entry.checksum)

    def _contents_of(self, part: int) -> _Contents:
        def decode(read_into: _ReadInto) -> _Contents:
            read_into(trailer := memoryview(bytearray(_TRAILER.size)), -_TRAILER.size)
            length, checksum = _TRAILER.unpack(trailer)
            if length > _MOST_CONTENTS_BYTES:
                raise Damaged("the snapshot's table of contents is damaged")
            read_into(data := memoryview(bytearray(length)), -_TRAILER.size - length)
            _check(data, checksum)
            return msgspec.json.decode(data, type=_Contents)

        if part not in self._contents:
            self._contents[part] = self._from_any_holder(part, decode)
        return self._contents[part]

    def _read_chunk(
        self, part: int, leaf: int, entry: _ChunkEntry, kept: dict[Box, HostArray]
    ) -> HostArray:
        shape, dtype = boxes.shape_of(entry.box), jnp.dtype(self.state.manifest.leaves[leaf].dtype)
        if part in self._local:
            # A copy would cost more than all else, for its fresh pages of memory.
            with contextlib.suppress(Damaged):  # Then the other holders are tried.
                _check(data := self._local[part].view(entry.start, entry.stop), entry.checksum)
                return np.frombuffer(data, dtype).reshape(shape)
        if (values := kept.get(entry.box)) is None:
            values = np.empty(shape, dtype)
            self._read_into(part, entry, raw_bytes(values))
            if part not in self._local and (len(kept) + 1) * values.nbytes <= self._room:
                kept[entry.box] = values
        return values

    def _read_into(self, part: int, entry: _ChunkEntry, buffer: memoryview) -> None:
        def read_and_check(read_into: _ReadInto) -> None:
            read_into(buffer, entry.start)
            _check(buffer, entry.checksum)

        self._from_any_holder(part, read_and_check)

    def _from_any_holder(self, index: int, attempt: Callable[[_ReadInto], T]) -> T:
        """Call `attempt` on each holder of a part in turn, until it does not raise `Damaged`."""
        context, part = self._context, self._parts[index]
        holders: dict[str, _ReadInto] = {}
        if index in self._local:
            holders[context.host] = self._local[index].read_into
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
            self.peers_read.update({host} - {context.host})
            return result
        raise Damaged(
            f"part {index} of the snapshot of step {part.step} cannot be read on "
            + " or ".join(holders)
        )


def _check(data: memoryview, checksum: int) -> None:
    if hash_of(data) != checksum:
        raise Damaged("the snapshot fails its checksum")
