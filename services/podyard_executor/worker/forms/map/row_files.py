"""Gathered rows that are too many for memory, as NumPy files in the job's folder."""

import io
import operator
import os
import secrets
from collections.abc import Iterator
from typing import Any

import numpy as np
from etils import epath

from podyard_executor.worker.state.arrays import Array
from podyard_proto.parsing import InvalidInput


def _file(folder: epath.Path, column: int, first: int) -> epath.Path:
    return folder / f"output-{column}-rows-{first:012d}.npy"


def write(folder: epath.Path, column: int, first: int, rows: Array) -> None:
    """The file appears whole. A step that is run again writes the same one."""
    folder.mkdir(parents=True, exist_ok=True)
    draft = folder / f".{secrets.token_hex(8)}.partial"
    try:
        with draft.open("wb") as file:
            np.save(file, rows)
            if isinstance(file, io.BufferedWriter):
                file.flush()
                os.fsync(file.fileno())
        draft.replace(_file(folder, column, first))
    finally:
        draft.unlink(missing_ok=True)


class RowFiles:
    """Rows in data order, read when they are asked for. `np.asarray` reads them all."""

    def __init__(self, folder: epath.Path, column: int, length: int, tail: Array) -> None:
        """`tail` is the last shard, padded to the size of the others."""
        self._folder, self._column, self._size = folder, column, len(tail)
        self._last = (length - 1) // self._size
        self._tail = tail[: length - self._last * self._size]
        self._open: tuple[int, Array] = self._last, self._tail
        self.shape, self.dtype, self.ndim = (length, *tail.shape[1:]), tail.dtype, tail.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} in {self._last + 1} shards at {self._folder}>"

    def __getitem__(self, key: Any) -> Any:
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(rows, int | np.integer):
            number, at = divmod(range(len(self))[operator.index(rows)], self._size)
            return self._shard(number)[at, *rest].copy()
        if isinstance(rows, slice):
            wanted = np.arange(*rows.indices(len(self)))
        else:
            wanted = np.arange(len(self))[rows]
        found = np.empty((*wanted.shape, *self.shape[1:]), self.dtype)
        numbers, offsets = np.divmod(wanted, self._size)
        for number in np.unique(numbers):
            found[numbers == number] = self._shard(number)[offsets[numbers == number]]
        return found[(slice(None),) * wanted.ndim + tuple(rest)]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.concatenate(list(self.shards()), dtype=dtype)

    def shards(self) -> Iterator[Array]:
        return map(self._shard, range(self._last + 1))

    def _shard(self, number: int) -> Array:
        if number == self._last:
            return self._tail
        if self._open[0] != number:
            path = _file(self._folder, self._column, number * self._size)
            try:
                with path.open("rb") as file:
                    self._open = number, np.load(file).view(self.dtype)
            except (OSError, ValueError, EOFError) as error:
                raise InvalidInput(f"cannot read the gathered rows in {path}: {error}") from None
        return self._open[1]
