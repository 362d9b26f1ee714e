"""What every kind of storage can do."""

import abc
import io
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple, Self

PIECE_BYTES = 2**23


class File(NamedTuple):
    #: From the folder that was listed, with slashes.
    path: str
    size: int


class Location(abc.ABC):
    """A file or a folder in durable storage. `str` gives its absolute path or its URL.

    Names are taken literally: no character is a pattern or an escape. Any method may block, for a
    bounded time on an object store. Each raises only `OSError`: `FileNotFoundError`,
    `PermissionError`, or another for what may pass, such as a 503 that outlasted the retries.
    """

    @abc.abstractmethod
    def __str__(self) -> str: ...

    @abc.abstractmethod
    def __truediv__(self, path: str) -> Self: ...

    @property
    @abc.abstractmethod
    def parent(self) -> Self: ...

    @property
    def name(self) -> str:
        return str(self).rpartition("/")[2]

    def __repr__(self) -> str:
        return f"<{self}>"

    @abc.abstractmethod
    def size(self) -> int:
        """The size of this file. A folder is not found."""

    @abc.abstractmethod
    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        """This file's bytes, or a range of them. As in a slice, the range may pass the end."""

    @abc.abstractmethod
    def upload(self, source: BinaryIO) -> None:
        """Make this file hold a stream, a piece at a time. It appears whole or not at all.

        The stream must be at its start. Missing folders are made.
        """

    @abc.abstractmethod
    def children(self) -> list[str]:
        """The sorted names of the files and folders in this folder; none if it does not exist."""

    @abc.abstractmethod
    def files(self) -> Iterator[File]:
        """Every file under this folder, at any depth. Symbolic links are left out."""

    @abc.abstractmethod
    def remove(self) -> None:
        """Remove this file, or this folder with all that is in it. It need not exist."""

    @abc.abstractmethod
    def tensorstore_spec(self) -> dict[str, object]:
        """This folder as a key-value store. TensorStore uses its own process's credentials."""

    def is_file(self) -> bool:
        try:
            self.size()
        except FileNotFoundError:
            return False
        return True

    def stream(self, start: int = 0, piece_bytes: int = PIECE_BYTES) -> Iterator[bytes]:
        """This file's bytes from `start`, in pieces. Each is a request, and is retried alone."""
        for offset in range(start, self.size(), piece_bytes):
            yield self.read(offset, offset + piece_bytes)

    def write(self, content: bytes) -> None:
        self.upload(io.BytesIO(content))
