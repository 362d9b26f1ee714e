"""Storage in a file system."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, Self

from podyard_shared import atomic
from podyard_shared.storage.location import PIECE_BYTES, File, Location


class LocalLocation(Location):
    """A path on this host, which may be on a disk that hosts share."""

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)

    def __str__(self) -> str:
        return str(self.path)

    def __truediv__(self, path: str) -> Self:
        return type(self)(f"{self.path}/{path}")

    @property
    def parent(self) -> Self:
        return type(self)(self.path.parent)

    def size(self) -> int:
        if not self.path.is_file():
            raise FileNotFoundError(f"there is no file {self}")
        return self.path.stat().st_size

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        size = self.size()
        with self.path.open("rb") as file:
            file.seek(start)
            return file.read(len(range(size)[start:stop]))

    def upload(self, source: BinaryIO) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with atomic.replacing(self.path, durable=True) as file:
            shutil.copyfileobj(source, file, PIECE_BYTES)

    def children(self) -> list[str]:
        try:
            return sorted(os.listdir(self.path))
        except (FileNotFoundError, NotADirectoryError):
            return []

    def files(self) -> Iterator[File]:
        for name in self.children():
            child = self / name
            if child.path.is_symlink():
                continue
            if child.path.is_dir():
                yield from (File(f"{name}/{path}", size) for path, size in child.files())
            else:
                with contextlib.suppress(FileNotFoundError):
                    yield File(name, child.size())

    def remove(self) -> None:
        with contextlib.suppress(FileNotFoundError):
            if self.path.is_dir() and not self.path.is_symlink():
                shutil.rmtree(self.path)
            else:
                self.path.unlink()

    def tensorstore_spec(self) -> dict[str, object]:
        return {"driver": "file", "path": f"{self.path}/"}
