"""What people pass as `data`, as a dataset whose index gives one sample.

Tables are indexed by column, and so are dicts and tuples of arrays, so each gets a view by row.
Libraries are known by their classes' names, because none of them need be installed.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np

from podyard_executor.worker.state.arrays import HostArray, PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Dataset

#: Whatever a program gave as its `data`, or one column of that.
Source: TypeAlias = Any

#: A longer tuple is taken for samples, never for columns.
_MOST_COLUMNS = 8
#: Grain's steps after which an index no longer gives one sample.
_GRAIN_ADVICE = {
    "FilterMapDataset": "is filtered, so some indices have no sample; select the others instead, "
    "as in grain.MapDataset.source(kept_indices).map(source.__getitem__)",
    "BatchMapDataset": "is batched, and Podyard would batch it again; leave out .batch(), or if "
    "each batch is meant as one sample, pass grain.MapDataset.source(batched)",
}


class Columns:
    """Datasets of one length, side by side. A sample has one item of each."""

    def __init__(
        self, columns: Mapping[Any, Source], pack: Callable[[dict[Any, PyTree]], PyTree] = dict
    ) -> None:
        """`pack` makes a sample of its items, which it is given by column."""
        self._pack = pack
        self.columns = {name: _column(name, column) for name, column in columns.items()}
        lengths = {name: len(column) for name, column in self.columns.items()}
        if len(set(lengths.values())) != 1:
            raise InvalidInput(
                f"data's columns must each have a row for every sample, but have {lengths} rows"
            )
        self._length = max(lengths.values())

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> PyTree:
        return self._pack({name: column[index] for name, column in self.columns.items()})


class _Rows:
    """A table or a column of Arrow or Polars, whose rows are converted as they are read."""

    def __init__(self, table: Source, to_list: str) -> None:
        """`to_list` names the table's method that gives its rows as Python's values."""
        self._table, self._to_list = table, to_list

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> PyTree:
        return getattr(self._table.slice(index, 1), self._to_list)()[0]


def as_dataset(data: Source) -> Dataset:
    """A view of `data` by sample. Raises `InvalidInput`, with the way forward, if it has none."""
    classes = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(data).__mro__}
    if isinstance(data, jax.Array):
        return np.asarray(data)  # Indexing it would compile and run a program for every sample.
    if ("pandas", "DataFrame") in classes:
        _check_unique(data.columns)
        return Columns(dict(data.items()))
    if ("pandas", "Series") in classes:
        return _by_position(data)
    if ("polars", "DataFrame") in classes:
        return _Rows(data, "to_dicts")
    if ("polars", "Series") in classes:
        return _Rows(data, "to_list")
    if any(library == "pyarrow" for library, _ in classes) and hasattr(data, "to_pylist"):
        _check_unique(getattr(data, "column_names", ()))
        return _Rows(data, "to_pylist")
    if classes & {("datasets", "DatasetDict"), ("datasets", "IterableDatasetDict")}:
        raise InvalidInput(f"data has the splits {list(data)}; pass one, as in data['train']")
    if ("grain", "MapDataset") in classes:
        _check_grain(data)
    if isinstance(data, Mapping) and not _is_numbered(data):
        return Columns(data)
    if isinstance(data, tuple) and _is_columns(data):
        make = getattr(data, "_make", tuple)
        return Columns(dict(enumerate(data)), lambda items: make(items.values()))
    dataset: Dataset = data
    return dataset


def is_in_memory(dataset: Dataset) -> bool:
    """Whether reading a sample is known to touch no storage and to run none of the user's code."""
    if isinstance(dataset, Columns):
        return all(map(is_in_memory, dataset.columns.values()))
    return type(dataset) in (list, tuple, dict, range, np.ndarray)


def may_be_columns(data: Source, batch_size: int) -> bool:
    """Whether a list looks like `[inputs, labels]`, although a list is always read as samples."""
    if type(data) is not list or not 1 < len(data) < min(4, batch_size):
        return False
    return all(_has_rows(item) and len(item) >= batch_size for item in data)


def _check_unique(names: Iterable[object]) -> None:
    """A row is a dict, which would keep only the last of the columns that share a name."""
    for name, count in Counter(names).items():
        if count > 1:
            raise InvalidInput(f"data has more than one column named {name!r}")


def _column(name: object, column: Source) -> Dataset:
    if not (_has_rows(column) or isinstance(column, Mapping)):
        raise InvalidInput(
            f"data[{name!r}] must have a row for each sample, but is {column!r:.80}; leave it out"
        )
    return as_dataset(column)


def _has_rows(column: Source) -> bool:
    is_sized = hasattr(column, "__len__") and hasattr(column, "__getitem__")
    is_scalar = isinstance(column, str | bytes) or getattr(column, "shape", None) == ()
    return is_sized and not is_scalar and not isinstance(column, Mapping)


def _is_numbered(data: Mapping[Any, Source]) -> bool:
    """Whether a dict holds samples by their indices, rather than columns by their names."""
    return isinstance(data, dict) and 0 in data and len(data) - 1 in data


def _is_columns(data: tuple[Source, ...]) -> bool:
    """Whether a tuple is like `(inputs, labels)`, rather than a sequence of samples."""
    if hasattr(data, "_fields"):
        return True
    if len(data) > _MOST_COLUMNS:
        return False
    arrays = [item for item in data if _has_rows(item) and not isinstance(item, tuple)]
    if not arrays:
        return False
    shapes = {tuple(getattr(item, "shape", [len(item)])) for item in arrays}
    if len(shapes) > 1 or len(arrays) < len(data):
        return True  # Samples would all be alike.
    if len(arrays[0]) > len(data):
        raise InvalidInput(
            f"data is a tuple of {len(data)} arrays of one shape, which may be columns or samples; "
            'pass columns as a dict, such as {"x": x, "y": y}, and samples as a list'
        )
    return False


def _by_position(series: Source) -> HostArray:
    """A pandas column, whatever its index. Missing whole numbers would otherwise become NaN."""
    has_gaps = not isinstance(series.dtype, np.dtype) and series.hasnans
    values: HostArray = series.to_numpy(object, na_value=None) if has_gaps else series.to_numpy()
    return values


def _check_grain(dataset: Source) -> None:
    if advice := _GRAIN_ADVICE.get(type(dataset).__name__):
        raise InvalidInput(f"data {advice}")
    for parent in dataset.parents:
        _check_grain(parent)
