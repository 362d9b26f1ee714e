"""What object stores have in common: a bucket, a key, and folders that are only prefixes."""

import abc
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import PurePosixPath
from typing import ClassVar, Self

from podyard_shared.storage.location import File, Location

CONNECT_TIMEOUT_S = 10
READ_TIMEOUT_S = 60
_DELETING_THREADS = 8


class ObjectLocation(Location):
    """A key in a bucket, with the environment variables that say how to reach it."""

    scheme: ClassVar[str]
    #: The variables that the store's client is made from.
    variables: ClassVar[tuple[str, ...]]

    def __init__(self, bucket: str, key: str, environment: Mapping[str, str]) -> None:
        self.bucket, self.key = bucket, "/".join(filter(None, key.split("/")))
        self._settings = {
            name: value for name in self.variables if (value := environment.get(name))
        }

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __truediv__(self, path: str) -> Self:
        return type(self)(self.bucket, f"{self.key}/{path}", self._settings)

    @property
    def parent(self) -> Self:
        return type(self)(self.bucket, self.key.rpartition("/")[0], self._settings)

    @property
    def _prefix(self) -> str:
        return f"{self.key}/" if self.key else ""

    def read(self, start: int = 0, stop: int | None = None) -> bytes:
        return b"" if stop is not None and stop <= start else self._download(start, stop)

    def children(self) -> list[str]:
        names = {path.removesuffix("/") for path, _ in self._list(delimiter="/")}
        return sorted(names - {""})

    def files(self) -> Iterator[File]:
        # Some tools make a folder by writing an object whose key ends in a slash.
        return (file for file in self._list(delimiter="") if file.path.rpartition("/")[2])

    def remove(self) -> None:
        """Some servers keep real folders, and an empty one would refuse a file of its name.

        So each folder's key is deleted too, after everything in it.
        """
        paths = [path for path, _ in self._list(delimiter="")]
        folders = {folder for path in paths for folder in PurePosixPath(path).parents[:-1]}
        with ThreadPoolExecutor(_DELETING_THREADS) as pool:
            list(pool.map(self._delete, [self._prefix + path for path in paths]))
            for depth in sorted({len(folder.parts) for folder in folders}, reverse=True):
                keys = [f"{self._prefix}{one}" for one in folders if len(one.parts) == depth]
                list(pool.map(self._delete, keys))
        if self.key:
            self._delete(self.key)

    @abc.abstractmethod
    def _download(self, start: int, stop: int | None) -> bytes: ...

    @abc.abstractmethod
    def _list(self, delimiter: str) -> Iterator[File]:
        """The objects under this folder and, with a delimiter, the prefixes too."""

    @abc.abstractmethod
    def _delete(self, key: str) -> None:
        """Delete one object of the bucket, which need not exist."""

    def _error(self, status: int | None, cause: object) -> OSError:
        """The error for an HTTP status, or for a request that got no answer."""
        kinds: dict[int | None, type[OSError]] = {
            401: PermissionError,
            403: PermissionError,
            404: FileNotFoundError,
        }
        return kinds.get(status, OSError)(f"{self}: {' '.join(str(cause).split())[:300]}")
