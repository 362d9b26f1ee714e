"""Aggregating a `Map`'s rows on the host, in 64 bits.

Each partition's rows become one record. Every worker adds all records in the order of the
partitions, so the result does not depend on which device computed which.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.state.arrays import Array
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.programs import Mean

KINDS = "sum", "average", "max", "min", "gather"
_COMBINE: dict[str, np.ufunc] = {"max": np.maximum, "min": np.minimum}


@dataclass(frozen=True)
class Column:
    """One of `fn`'s outputs. Its kind is "mean" if it is a `Mean`."""

    name: str
    kind: str
    #: Of one row.
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def wide(self) -> np.dtype[Any]:
        is_whole = self.dtype.kind in "biu" and self.kind != "mean"
        return np.result_type(np.int64 if is_whole else np.float64, *[complex][: self.is_complex])

    @property
    def is_complex(self) -> bool:
        return self.dtype.kind == "c"

    @property
    def row_bytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * self.dtype.itemsize


def is_mean(node: Any) -> bool:
    return isinstance(node, Mean)


def per_row(outputs: Any, rows: int) -> Any:
    """Check what `fn` returned, and give each `Mean` a weight for every element of its total."""

    def check(path: Any, node: Any) -> Any:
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


def columns_of(outputs: Any, aggregate: Any) -> list[Column]:
    """`outputs` holds the shapes of what `per_row` returned."""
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


class Records:
    """The form in which a partition's outcome crosses the network."""

    def __init__(self, columns: Sequence[Column], rows: int) -> None:
        self._columns = columns
        fields: list[Any] = [("rows", np.int64), ("failed", np.int64)]
        for index, column in enumerate(columns):
            if column.kind == "gather":
                fields.append((str(index), np.uint8, (rows, column.row_bytes)))
            else:
                fields.append(
                    (str(index), column.wide, (1 + (column.kind == "mean"), *column.shape))
                )
        self.dtype = np.dtype(fields, align=True)

    def blank(self, rows: int, *, failed: bool = False) -> Array:
        record = np.zeros(1, self.dtype)
        record["rows"], record["failed"] = rows, failed
        return record

    def of(self, arrays: Sequence[Any], rows: range) -> Array:
        """From some rows of the leaves of `fn`'s output. The others may be padding."""
        record, parts = (
            self.blank(len(rows)),
            (np.asarray(a)[rows.start : rows.stop] for a in arrays),
        )
        for index, column in enumerate(self._columns if rows else ()):
            field = record[str(index)][0]
            if column.kind == "gather":
                raw = np.ascontiguousarray(next(parts)).reshape(-1).view(np.uint8)
                field[: len(rows)] = raw.reshape(len(rows), column.row_bytes)
                continue
            for at in range(len(field)):
                wide = next(parts).astype(column.wide)
                field[at] = _COMBINE.get(column.kind, np.add).reduce(wide, axis=0)
        return record


class Totals:
    """The aggregates so far, but for gathered rows. `arrays` is all of its state."""

    def __init__(self, columns: Sequence[Column], arrays: Sequence[Array] | None = None) -> None:
        self.columns = {i: column for i, column in enumerate(columns) if column.kind != "gather"}
        zeros = [
            np.zeros((1 + (column.kind == "mean"), *column.shape), column.wide)
            for column in self.columns.values()
        ]
        #: The numbers of good and of skipped samples, then each column's sums.
        self.arrays = [np.array(a) for a in arrays or [np.zeros(2, np.int64), *zeros]]

    @property
    def good(self) -> int:
        return int(self.arrays[0][0])

    @property
    def skipped(self) -> int:
        return int(self.arrays[0][1])

    def add(self, record: Any) -> None:
        if record["rows"] and not record["failed"]:
            for (index, column), total in zip(self.columns.items(), self.arrays[1:], strict=True):
                part, combine = record[str(index)], _COMBINE.get(column.kind, np.add)
                with np.errstate(all="ignore"):
                    total[...] = combine(total, part) if self.good else part
        self.arrays[0][record["failed"]] += record["rows"]

    def results(self) -> list[Array]:
        results = []
        for column, total in zip(self.columns.values(), self.arrays[1:], strict=True):
            with np.errstate(all="ignore"):
                if column.kind in ("mean", "average"):
                    total = total / (total[1] if column.kind == "mean" else self.good)
            results.append(np.array(total[0]))
        return results

    def metrics(self, prefix: str = "") -> dict[str, float | None]:
        """The results that are scalars, or few enough to name one by one."""
        metrics = {}
        for column, result in zip(self.columns.values(), self.results(), strict=True):
            for at in np.ndindex(result.shape) if is_metric(column) else ():
                name = "/".join(filter(None, [prefix, column.name, *map(str, at)])) or "result"
                metrics[name] = float(result[at]) if self.good and np.isfinite(result[at]) else None
        return metrics


def is_metric(column: Column) -> bool:
    return column.kind != "gather" and not column.is_complex and bool(np.prod(column.shape) <= 16)
