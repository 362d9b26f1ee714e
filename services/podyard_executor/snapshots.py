"""Snapshots: a job's state in host memory.

A job has two slots on each host, so that one whole snapshot always survives the writing of the
next. They are anonymous files that the executor holds open: they outlive any worker, and vanish
with the executor however it ends. A slot is a header, then a body; the header is written last.
"""

import mmap
import os
import struct
import tempfile
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import xxhash

FORMAT = 1
SLOTS = 2

_MAGIC = b"podyard\0"
_HEADER = struct.Struct("<8sQQQQ")
HEADER_BYTES = _HEADER.size


class Damaged(Exception):
    """A snapshot or a checkpoint is not what was written, or is not there."""


@dataclass(frozen=True)
class Header:
    step: int
    size: int
    checksum: int

    def pack(self) -> bytes:
        return _HEADER.pack(_MAGIC, FORMAT, self.step, self.size, self.checksum)

    @classmethod
    def unpack(cls, data: bytes) -> "Header | None":
        if len(data) < HEADER_BYTES or not data.startswith(_MAGIC):
            return None
        _, found, *fields = _HEADER.unpack(data)
        if found != FORMAT:
            raise Damaged(f"the snapshot has format {found}; this Podyard reads {FORMAT}")
        return cls(*fields)


def anonymous_file(name: str) -> int:
    if hasattr(os, "memfd_create"):
        return os.memfd_create(name)
    with tempfile.TemporaryFile() as file:
        return os.dup(file.fileno())


@dataclass(frozen=True)
class Slot:
    fd: int

    @classmethod
    def create(cls) -> "Slot":
        return cls(anonymous_file("podyard-snapshot"))

    def header(self) -> Header | None:
        return Header.unpack(os.pread(self.fd, HEADER_BYTES, 0))

    @property
    def step(self) -> int:
        """-1 while the slot holds no whole snapshot."""
        header = self.header()
        return header.step if header else -1

    def clear(self) -> None:
        os.pwrite(self.fd, bytes(HEADER_BYTES), 0)

    def fill(self, pieces: Iterable[bytes | memoryview]) -> int:
        """Replace the body, and return its size. The slot is empty until it is sealed."""
        self.clear()
        offset = HEADER_BYTES
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                written = os.pwrite(self.fd, rest, offset)
                offset, rest = offset + written, rest[written:]
        return offset - HEADER_BYTES

    def seal(self, step: int, size: int, checksum: int | None = None) -> None:
        if checksum is None:
            checksum = xxhash.xxh3_64_intdigest(self._map(size))
        os.pwrite(self.fd, Header(step, size, checksum).pack(), 0)

    def body(self) -> memoryview:
        """The checked body, with no copy. A slot that fails the check is cleared."""
        if (header := self.header()) is None:
            raise Damaged("the snapshot is gone")
        body = self._map(header.size)
        if xxhash.xxh3_64_intdigest(body) != header.checksum:
            self.clear()
            raise Damaged(f"the snapshot of step {header.step} fails its checksum")
        return body

    def _map(self, size: int) -> memoryview:
        flags = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)
        mapped = mmap.mmap(self.fd, HEADER_BYTES + size, flags, mmap.PROT_READ)
        return memoryview(mapped)[HEADER_BYTES:]


def holding(slots: Sequence[Slot], step: int) -> int | None:
    return next((index for index, slot in enumerate(slots) if slot.step == step), None)


def spare(slots: Sequence[Slot], pinned: Collection[int] = ()) -> int | None:
    """The slot that is best overwritten."""
    free = [index for index in range(len(slots)) if index not in pinned]
    return min(free, key=lambda index: slots[index].step, default=None)
