"""Aggregating a `Map`'s rows on the host, in 64 bits.

Each partition's rows become one record. Every worker adds all records in the order of the
partitions, so the result does not depend on which device computed which.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.state.arrays import HostArray, PyTree
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.programs import Mean

KINDS = "sum", "average", "max", "min", "gather"
_COMBINE: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Column:
    """One leaf of `fn`'s output, and how its rows are aggregated."""

    name: str
    #: One of `KINDS`, or "mean" for a `Mean`, whatever aggregate the user chose for it.
    kind: str
    #: The shape of one row.
    shape: tuple[int, ...]
    dtype: np.dtype[np.generic]

    @property
    def accumulator_dtype(self) -> np.dtype[np.generic]:
        """The 64-bit type in which rows are aggregated."""
        if self.is_complex:
            return np.dtype(np.complex128)
        is_integral = self.dtype.kind in "biu" and self.kind != "mean"
        return np.dtype(np.int64) if is_integral else np.dtype(np.float64)

    @property
    def accumulator_shape(self) -> tuple[int, ...]:
        """A `Mean` has two accumulators, for its total and its weight. Other columns have one."""
        return 2 if self.kind == "mean" else 1, *self.shape

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


def is_mean(node: PyTree) -> bool:
    return isinstance(node, Mean)


def per_row(outputs: PyTree, rows: int) -> PyTree:
    """Check what `fn` returned, and give each `Mean` a weight for every element of its total."""

    def check(path: tuple[object, ...], node: PyTree) -> PyTree:
        first = jnp.asarray(node.total if is_mean(node) else node)
        if first.shape[:1] != (rows,):
            raise InvalidInput(
                f"fn must return one row for each sample, but for {rows} samples its output"
                f"{jax.tree_util.keystr(path)} has shape {first.shape}; leave it to `aggregate` "
                "to reduce over the samples"
            )
        if not is_mean(node):
            return first
        weight = jnp.asarray(node.weight)
        if weight.shape != first.shape[: weight.ndim]:
            raise InvalidInput(
                f"the Mean in fn's output{jax.tree_util.keystr(path)} has a total of shape "
                f"{first.shape} but a weight of shape {weight.shape}"
            )
        weight = jnp.expand_dims(weight, range(weight.ndim, first.ndim))
        return Mean(first, jnp.broadcast_to(weight, first.shape))

    return jax.tree.map_with_path(check, outputs, is_leaf=is_mean)


def columns_of(outputs: PyTree, aggregate: PyTree) -> list[Column]:
    """Match `aggregate` with `outputs`, the shapes of what `per_row` returned."""
    named = jax.tree.leaves_with_path(outputs, is_leaf=is_mean)
    if not named:
        raise InvalidInput("fn returned no arrays")
    try:
        kinds = jax.tree.leaves(
            jax.tree.map(
                lambda kind, part: [kind] * len(jax.tree.leaves(part, is_leaf=is_mean)),
                aggregate,
                outputs,
            )
        )
    except ValueError:
        kinds = []
    if len(kinds) != len(named):
        shape = jax.tree.map(lambda _: "...", outputs, is_leaf=is_mean)
        raise InvalidInput(f"aggregate is {aggregate!r}, which does not match fn's {shape!r}")
    columns = []
    for (path, node), kind in zip(named, kinds, strict=True):
        if kind not in KINDS:
            raise InvalidInput(f"there is no aggregate {kind!r}; {suggest(str(kind), KINDS)}")
        name = jax.tree_util.keystr(path, simple=True, separator="/")
        first = node.total if is_mean(node) else node
        columns.append(
            Column(name, "mean" if is_mean(node) else kind, first.shape[1:], np.dtype(first.dtype))
        )
    return columns


class RecordFormat:
    """Makes records: NumPy structured arrays of length 1, whose bytes cross the network.

    A record has the partition's number of rows, whether it failed, and a field for each column.
    """

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self._columns = columns
        fields: list[tuple[object, ...]] = [("rows", np.int64), ("failed", np.int64)]
        for index, column in enumerate(columns):
            if column.kind == "gather":
                fields.append((str(index), np.uint8, (rows, column.row_bytes)))
            else:
                fields.append((str(index), column.accumulator_dtype, column.accumulator_shape))
        self.dtype = np.dtype(fields, align=True)

    def blank(self, rows: int, *, failed: bool = False) -> HostArray:
        """The record of a partition that has no outputs, because it failed or is empty."""
        record = np.zeros(1, self.dtype)
        record["rows"], record["failed"] = rows, failed
        return record

    def from_outputs(self, arrays: Sequence[jax.Array | HostArray], rows: range) -> HostArray:
        """The record of some rows of the leaves of `fn`'s output. Other rows may be padding."""
        record = self.blank(len(rows))
        parts = (np.asarray(array)[rows.start : rows.stop] for array in arrays)
        for index, column in enumerate(self._columns if rows else ()):
            field = record[str(index)][0]
            if column.kind == "gather":
                raw = np.ascontiguousarray(next(parts)).reshape(-1).view(np.uint8)
                field[: len(rows)] = raw.reshape(len(rows), column.row_bytes)
                continue
            for at in range(len(field)):
                part = next(parts)
                _check_range(column, part)
                wide = part.astype(column.accumulator_dtype)
                field[at] = _COMBINE.get(column.kind, np.add).reduce(wide, axis=0)
        return record


class Totals:
    """The running aggregates of the columns that are not gathered. `arrays` is its state."""

    def __init__(
        self, columns: Sequence[Column], arrays: Sequence[HostArray] | None = None
    ) -> None:
        self.columns = {i: column for i, column in enumerate(columns) if column.kind != "gather"}
        zeros = [
            np.zeros(column.accumulator_shape, column.accumulator_dtype)
            for column in self.columns.values()
        ]
        #: First the numbers of succeeded and of skipped samples, then each column's accumulators.
        self.arrays = [np.array(a) for a in arrays or [np.zeros(2, np.int64), *zeros]]

    @property
    def succeeded(self) -> int:
        return int(self.arrays[0][0])

    @property
    def skipped(self) -> int:
        return int(self.arrays[0][1])

    def add(self, record: np.void) -> None:
        if record["rows"] and not record["failed"]:
            for (index, column), total in zip(self.columns.items(), self.arrays[1:], strict=True):
                part, combine = record[str(index)], _COMBINE.get(column.kind, np.add)
                _check_range(column, total, part)
                with np.errstate(all="ignore"):
                    total[...] = combine(total, part) if self.succeeded else part
        counts = self.arrays[0]
        counts[1 if record["failed"] else 0] += record["rows"]

    def results(self) -> list[HostArray]:
        """Each column's aggregate of the rows so far."""
        results = []
        for column, total in zip(self.columns.values(), self.arrays[1:], strict=True):
            with np.errstate(all="ignore"):
                if column.kind in ("mean", "average"):
                    total = total / (total[1] if column.kind == "mean" else self.succeeded)
            results.append(np.array(total[0]))
        return results

    def metrics(self, prefix: str = "") -> dict[str, float | None]:
        """The results that are scalars, or few enough to name one by one."""
        metrics = {}
        for column, result in zip(self.columns.values(), self.results(), strict=True):
            for at in np.ndindex(result.shape) if is_metric(column) else ():
                name = "/".join(filter(None, [prefix, column.name, *map(str, at)])) or "result"
                metrics[name] = (
                    float(result[at]) if self.succeeded and np.isfinite(result[at]) else None
                )
        return metrics


def _check_range(column: Column, *parts: HostArray) -> None:
    """Raises `InvalidInput` if aggregating these rows of integers would wrap around in 64 bits."""
    if column.accumulator_dtype.kind != "i" or parts[0].itemsize < 8:
        return
    rows = np.concatenate(parts)
    # A sum in floats is inexact, but a sum that has wrapped is 2**64 away from it.
    error = rows.sum(axis=0, dtype=np.float64) - rows.sum(axis=0, dtype=np.int64)
    wraps = column.kind not in _COMBINE and np.any(np.abs(error) > 2.0**63)
    if wraps or np.any(rows > np.iinfo(np.int64).max):
        raise InvalidInput(
            f"the {column.kind} of fn's output {column.name!r} does not fit int64; "
            "return it as floats, or gather it"
        )


def is_metric(column: Column) -> bool:
    """Whether a column's aggregate is few enough real numbers to be reported as metrics."""
    return column.kind != "gather" and not column.is_complex and bool(np.prod(column.shape) <= 16)
