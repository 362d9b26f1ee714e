"""Slots: the files in host memory that hold a job's snapshots.

Slots are anonymous files that the executor holds open, so they outlive any worker, and vanish with
the executor however it ends. A slot is a header and then a body. The header is written last, so a
slot whose writer was killed reads as empty.

The executor opens `SLOTS` of them for each program, and one that is not used costs no memory. A
replicated state uses only the first two in turn, so that one whole snapshot always survives the
writing of the next. A sharded state also keeps two snapshots, and those that are pinned; for each
it needs a slot for the host's own part, and one for each copy of another host's part.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

import msgspec
import xxhash

from podyard_executor.common.threads import map_in_threads
from podyard_proto.hosts import Part

#: In format 1 a checksum was one hash of the whole body. A peer that has not been upgraded yet
#: still sends that.
FORMAT = 2
#: How many slots a replicated state uses.
WHOLE_SLOTS = 2
#: The most copies of other hosts' parts that a host holds of one snapshot.
MOST_COPIES = 3
#: The most older sharded snapshots that stay because they are being written to storage.
MOST_PINNED = 2
SLOTS = (2 + MOST_PINNED) * (1 + MOST_COPIES)

_MAGIC = b"podyard\0"
_HEADER = struct.Struct("<8sQQQQQII")
HEADER_BYTES = _HEADER.size
_HASHED_BLOCK_BYTES = 2**23
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class Damaged(Exception):
    """A snapshot or a checkpoint is not what was written, or is not there."""


def hash_of(data: bytes | memoryview) -> int:
    # Unlike xxhash's one-call functions, `update` lets other threads run meanwhile.
    hasher = xxhash.xxh3_64()
    hasher.update(data)
    return hasher.intdigest()


def checksum_of(body: memoryview) -> int:
    """The hash of the hashes of a body's blocks, so that several threads can work it out."""
    blocks = [
        body[at : at + _HASHED_BLOCK_BYTES] for at in range(0, len(body), _HASHED_BLOCK_BYTES)
    ]
    hashes = map_in_threads(hash_of, blocks, len(body))
    return hash_of(struct.pack(f"<{len(hashes)}Q", *hashes))


@dataclass(frozen=True)
class SnapshotHeader:
    """What precedes a snapshot's body, in a slot and on the wire between peers."""

    step: int
    size: int
    checksum: int
    #: `None` for a whole state.
    part: Part | None = None
    format: int = FORMAT

    def matches(self, body: memoryview) -> bool:
        """Whether the body has this header's checksum."""
        return self.checksum == (hash_of(body) if self.format == 1 else checksum_of(body))

    def pack(self) -> bytes:
        # The first field of a `Part` is its step, which the header has already.
        part = msgspec.structs.astuple(self.part)[1:] if self.part else (0, 0, 0)
        return _HEADER.pack(_MAGIC, self.format, self.step, self.size, self.checksum, *part)

    @classmethod
    def unpack(cls, data: bytes) -> "SnapshotHeader | None":
        """`None` if `data` is no header, as in a slot that is empty or being written."""
        if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
            return None
        _, found, step, size, checksum, *part = _HEADER.unpack(data)
        if found > FORMAT:
            raise Damaged(f"the snapshot has format {found}; this Podyard reads {FORMAT}")
        return cls(step, size, checksum, Part(step, *part) if any(part) else None, found)


def anonymous_file(name: str) -> int:
    """The descriptor of a new file with no name, which is in memory on Linux."""
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@dataclass
class Slot:
    """One slot, by its descriptor. To write it, `fill` or `overwrite` it, and then `seal` it."""

    fd: int
    #: It is kept from one snapshot to the next, since mapping pages costs more than writing them.
    _mapped: memoryview = field(default=memoryview(b""), compare=False, repr=False)

    @classmethod
    def create(cls) -> "Slot":
        return cls(anonymous_file("podyard-snapshot"))

    def header(self) -> SnapshotHeader | None:
        return SnapshotHeader.unpack(os.pread(self.fd, HEADER_BYTES, 0))

    @property
    def step(self) -> int:
        """The step of the slot's snapshot; -1 if it has none, or one that is not yet sealed."""
        header = self.header()
        return header.step if header else -1

    @property
    def part(self) -> Part | None:
        header = self.header()
        return header.part if header else None

    @property
    def is_empty(self) -> bool:
        return os.fstat(self.fd).st_size == 0

    def free(self) -> None:
        """Drop the snapshot, and give its memory back."""
        os.ftruncate(self.fd, 0)

    def read_into(self, buffer: memoryview, start: int) -> None:
        """Fill `buffer` with the body's bytes from `start` on, unchecked.

        A negative `start` counts from the body's end.
        """
        if (header := self.header()) is None:
            raise Damaged("the snapshot is gone")
        start = range(header.size)[start:].start
        while buffer:
            if not (count := os.preadv(self.fd, [buffer], HEADER_BYTES + start)):
                raise Damaged("the snapshot is cut short")
            buffer, start = buffer[count:], start + count

    def view(self, start: int, stop: int) -> memoryview:
        """A range of the body, unchecked and with no copy. It changes if the slot does."""
        if (header := self.header()) is None or stop > header.size:
            raise Damaged("the snapshot is gone")
        return self._map(stop, start)

    def clear(self) -> None:
        """Drop the snapshot, but keep its memory for the next."""
        os.pwrite(self.fd, bytes(HEADER_BYTES), 0)

    def fill(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Replace the body, and return its size. The slot is empty until it is sealed."""
        self.clear()
        return self.write_end(0, pieces)

    def write_end(self, start: int, pieces: Iterable[bytes | memoryview]) -> int:
        """Replace the body from `start` on, and return its size."""
        offset = HEADER_BYTES + start
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                written = os.pwrite(self.fd, rest, offset)
                offset, rest = offset + written, rest[written:]
        os.ftruncate(self.fd, offset)  # A part shrinks when its job grows.
        return offset - HEADER_BYTES

    def overwrite(self, size: int) -> memoryview:
        """Drop the snapshot, and give a body of `size` bytes to write in place.

        Several threads can write that at once, whereas writes to the file would take turns.
        """
        self.clear()
        os.ftruncate(self.fd, HEADER_BYTES + size)
        if len(self._mapped) != HEADER_BYTES + size:
            self._mapped = memoryview(mmap.mmap(self.fd, HEADER_BYTES + size, _MAP_FLAGS))
        return self._mapped[HEADER_BYTES:]

    def seal(
        self, step: int, size: int, checksum: int | None = None, part: Part | None = None
    ) -> None:
        """Write the header, which makes the body count as a snapshot."""
        if checksum is None:
            checksum = checksum_of(self._map(size))
        self.seal_with(SnapshotHeader(step, size, checksum, part))

    def seal_with(self, header: SnapshotHeader) -> None:
        os.pwrite(self.fd, header.pack(), 0)

    def body(self) -> memoryview:
        """The checked body, with no copy. A slot that fails the check is cleared."""
        if (header := self.header()) is None:
            raise Damaged("the snapshot is gone")
        body = self._map(header.size)
        if not header.matches(body):
            self.clear()
            raise Damaged(f"the snapshot of step {header.step} fails its checksum")
        return body

    def _map(self, stop: int, start: int = 0) -> memoryview:
        page, within = divmod(HEADER_BYTES + start, mmap.ALLOCATIONGRANULARITY)
        offset, length = page * mmap.ALLOCATIONGRANULARITY, within + stop - start
        mapped = mmap.mmap(self.fd, length, _MAP_FLAGS, mmap.PROT_READ, offset=offset)
        return memoryview(mapped)[within:]


def holding(slots: Sequence[Slot], step: int) -> int | None:
    """The index of a slot with a snapshot of this step."""
    return next((index for index, slot in enumerate(slots) if slot.step == step), None)


def holding_part(slots: Sequence[Slot], part: Part) -> int | None:
    """The index of a slot with this part."""
    return next((index for index, slot in enumerate(slots) if slot.part == part), None)


def spare(slots: Sequence[Slot], pinned: Collection[int] = ()) -> int | None:
    """The index of the slot for the next whole snapshot: the oldest that is not pinned."""
    free = [index for index in range(len(slots[:WHOLE_SLOTS])) if index not in pinned]
    return min(free, key=lambda index: slots[index].step, default=None)
