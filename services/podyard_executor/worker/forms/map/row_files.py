"""Gathered rows that are too many for memory, as NumPy files in the job's folder."""

import io
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from podyard_executor.worker.state.arrays import HostArray
from podyard_proto.parsing import InvalidInput
from podyard_shared.storage import Location


def _file(folder: Location, column: int, first: int) -> Location:
    return folder / f"output-{column}-rows-{first:012d}.npy"


def write(folder: Location, column: int, first: int, rows: HostArray) -> None:
    """Write a shard so that it appears whole. A step that is run again writes the same file."""
    content = io.BytesIO()
    # NumPy's files cannot name the types that JAX adds, so those are stored as bare bytes.
    is_numpys = rows.dtype.type.__module__ == "numpy"
    np.save(content, rows if is_numpys else rows.view(f"V{rows.itemsize}"))
    content.seek(0)
    _file(folder, column, first).upload(content)


class RowFiles:
    """Rows in data order, read when they are asked for. `np.asarray` reads them all."""

    def __init__(self, folder: Location, column: int, length: int, tail: HostArray) -> None:
        """`tail` is the last shard, padded to the size of the others."""
        self._folder, self._column, self._shard_rows = folder, column, len(tail)
        self._last = (length - 1) // self._shard_rows
        self._tail = tail[: length - self._last * self._shard_rows]
        #: The shard that was read last, since the next row is most often in it too.
        self._cached_number, self._cached = self._last, self._tail
        self.shape, self.dtype, self.ndim = (length, *tail.shape[1:]), tail.dtype, tail.ndim

    def __len__(self) -> int:
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<{self.dtype.name}{list(self.shape)} in {self._last + 1} shards at {self._folder}>"

    def __getitem__(self, key: Any) -> Any:
        """Index as in NumPy, reading only the shards that hold the rows."""
        rows, *rest = key if isinstance(key, tuple) else (key,)
        if isinstance(rows, int | np.integer):
            number, at = divmod(range(len(self))[operator.index(rows)], self._shard_rows)
            return self._shard(number)[at, *rest].copy()
        if isinstance(rows, slice):
            wanted = np.arange(*rows.indices(len(self)))
        else:
            wanted = np.arange(len(self))[rows]
        found = np.empty((*wanted.shape, *self.shape[1:]), self.dtype)
        numbers, offsets = np.divmod(wanted, self._shard_rows)
        for number in np.unique(numbers):
            found[numbers == number] = self._shard(number)[offsets[numbers == number]]
        return found[(slice(None),) * wanted.ndim + tuple(rest)]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> HostArray:
        return np.concatenate(list(self.shards()), dtype=dtype)

    def shards(self) -> Iterator[HostArray]:
        return map(self._shard, range(self._last + 1))

    def _shard(self, number: int) -> HostArray:
        if number == self._last:
            return self._tail
        if self._cached_number != number:
            path = _file(self._folder, self._column, number * self._shard_rows)
            try:
                rows = np.load(io.BytesIO(path.read()))
                self._cached_number, self._cached = number, rows.view(self.dtype)
            except (OSError, ValueError, EOFError) as error:
                raise InvalidInput(f"cannot read the gathered rows in {path}: {error}") from None
        return self._cached
