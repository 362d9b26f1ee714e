"""A sample's fields: finding its arrays, and stacking those of many samples into a batch."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import HostArray, PyTree
from podyard_proto.parsing import InvalidInput

_PLAIN_NUMBERS = {bool, int, float, complex}


class _Field(NamedTuple):
    """One array of the example."""

    #: Such as "['image']". It is empty if the sample is a single array.
    name: str
    shape: tuple[int, ...]
    #: The widest type that JAX holds as it does the example's. Rows are stacked in it, so that a
    #: batch's values are checked and narrowed all at once.
    wide_dtype: np.dtype[np.generic]
    dtype: np.dtype[np.generic]


class Fields:
    """The structure, shapes and types of one sample, the example, which all others must share."""

    def __init__(self, example: PyTree, index: int) -> None:
        self._example = index
        named, structure = jax.tree.flatten_with_path(with_arrays(example))
        self._structure: jax.tree_util.PyTreeDef = structure
        if not named:
            raise InvalidInput(f"sample {index} holds no arrays")
        self._fields = []
        for path, leaf in named:
            name = jax.tree_util.keystr(path)
            array = _numbers(leaf, name, index)
            dtype = casts.jax_dtype(array.dtype)
            wide_dtype = array.dtype if array.itemsize > dtype.itemsize else dtype
            self._fields.append(_Field(name, array.shape, wide_dtype, dtype))
        #: The first value that lost more than a fraction's last digits, as a message; or "".
        self.rounding_warning = ""
        self.stack([(index, example)], 1)

    def shapes(self, rows: int) -> PyTree:
        """The shapes of this many samples, stacked."""
        leaves = [jax.ShapeDtypeStruct((rows, *field.shape), field.dtype) for field in self._fields]
        return jax.tree.unflatten(self._structure, leaves)

    def stack(self, samples: Iterable[tuple[int, PyTree]], rows: int) -> PyTree:
        """Check and stack samples, each with its index. The last is repeated to make up `rows`."""
        columns = [np.empty((rows, *field.shape), field.wide_dtype) for field in self._fields]
        indices: list[int] = []
        for row, (index, sample) in enumerate(samples):
            indices.append(index)
            leaves, structure = jax.tree.flatten(sample, is_leaf=_needs_converting)
            if any(map(_needs_converting, leaves)):
                leaves, structure = jax.tree.flatten(with_arrays(sample))
            if self._structure != structure:
                self._check_gaps(sample, index)
                raise self._differs(index, f"is a {structure}", f"is a {self._structure}")
            for column, field, leaf in zip(columns, self._fields, leaves, strict=True):
                column[row] = self._checked(leaf, field, index)
        for column in columns:
            column[len(indices) :] = column[len(indices) - 1]
        narrowed = [
            self._narrow(*both, indices) for both in zip(columns, self._fields, strict=True)
        ]
        return jax.tree.unflatten(self._structure, narrowed)

    def _check_gaps(self, sample: PyTree, index: int) -> None:
        """Raises `InvalidInput` if the sample has `None` where the example has an array."""
        names = {field.name for field in self._fields}
        for path, leaf in jax.tree.leaves_with_path(with_arrays(sample), lambda x: x is None):
            if leaf is None and (name := jax.tree_util.keystr(path)) in names:
                raise InvalidInput(
                    f"sample {index}{name} is missing (None); "
                    "leave such samples out, or fill the gaps in `transform`"
                )

    def _checked(self, leaf: object, field: _Field, index: int) -> HostArray:
        array = _numbers(leaf, field.name, index)
        if array.shape != field.shape:
            raise self._differs(
                index,
                f"has an array{field.name and ' ' + field.name} of shape {array.shape}",
                f"has {field.shape}; pad the samples to one shape",
            )
        if array.dtype == field.wide_dtype:
            return array
        if casts.jax_dtype(array.dtype) == field.dtype:
            return self._narrow(array[None], field, [index])[0, ...]
        if not _holds(field.wide_dtype, array):
            raise self._differs(
                index,
                f"has {array.dtype}",
                f"has {field.dtype}{field.name and ' in ' + field.name}; cast them to one type",
            )
        return array

    def _narrow(self, column: HostArray, field: _Field, indices: list[int]) -> HostArray:
        try:
            narrowed = casts.narrow(column, "a sample")
        except InvalidInput:
            # Row by row, the error can name the sample.
            for index, row in zip(indices, column, strict=False):
                casts.narrow(np.asarray(row), f"sample {index}{field.name}")
            raise
        self.rounding_warning = self.rounding_warning or casts.rounding_warning(
            column, narrowed, f"a sample{field.name}"
        )
        return narrowed

    def _differs(self, index: int, found: str, expected: str) -> InvalidInput:
        return InvalidInput(f"sample {index} {found} where sample {self._example} {expected}")


def with_arrays(sample: PyTree) -> PyTree:
    """The sample with each list of numbers as one array, and each kind of record as a dict.

    To JAX a list is a container, so a batch of lists would be a list of batches: transposed.
    """

    def convert(node: PyTree) -> PyTree:
        if type(node) is list:
            array = _list_as_array(node)
            return [with_arrays(item) for item in node] if array is None else array
        if not _needs_converting(node):
            return node
        if isinstance(node, Mapping):
            return with_arrays(dict(node))
        if node.dtype.names:
            return with_arrays({name: node[name] for name in node.dtype.names})
        # This is how pandas holds nested lists.
        return np.array(node.tolist()) if _are_alike(node.flat) else node

    return jax.tree.map(convert, sample, is_leaf=_needs_converting)


def _needs_converting(node: PyTree) -> bool:
    if isinstance(node, np.ndarray | np.void):
        return node.dtype.names is not None or node.dtype.kind == "O"
    if isinstance(node, Mapping):
        return not jax.tree_util.is_tree_node(type(node))
    return type(node) is list


def _list_as_array(items: list[PyTree]) -> HostArray | None:
    """`None` unless the list holds only numbers, or only such lists, all of one shape."""
    kinds = set(map(type, items))
    if kinds == {list}:
        rows = [_list_as_array(item) for item in items]
        arrays = [row for row in rows if row is not None]
        return np.stack(arrays) if len(arrays) == len(rows) and _are_alike(arrays) else None
    if kinds == {type(None)}:
        return None
    # A gap among numbers is kept, to be refused. As a pytree, the list would just be shorter.
    is_plain = kinds <= _PLAIN_NUMBERS | {type(None)}
    is_of_scalars = len(kinds - _PLAIN_NUMBERS) == 1 and all(
        issubclass(kind, np.number | np.bool_) for kind in kinds - _PLAIN_NUMBERS
    )
    return np.array(items) if is_plain or is_of_scalars else None


def _are_alike(items: Iterable[PyTree]) -> bool:
    return len({np.shape(item) for item in items}) == 1


def _numbers(leaf: object, name: str, index: int) -> HostArray:
    """A field as an array. Raises `InvalidInput` if that would not be the numbers that it holds."""
    if type(leaf) is not np.ndarray:
        if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
            raise InvalidInput(f"sample {index}{name} has masked values; fill them with .filled()")
        if hasattr(leaf, "columns"):
            raise InvalidInput(f"sample {index}{name} is a table; a sample is one row, as a dict")
    array = np.asarray(leaf)
    if array.dtype.kind not in "biufc" and not casts.is_numeric(array.dtype):
        raise InvalidInput(
            f"samples must hold numbers, but sample {index} holds {array!r:.80}"
            f"{name and ' in ' + name}; leave that out, or turn it into numbers in `transform`"
        )
    return array


def _holds(dtype: np.dtype[np.generic], array: HostArray) -> bool:
    """Whether a type holds the array's values exactly, and is of a kind that is meant for them."""
    if array.dtype.kind in ("fc" if dtype.kind in "biu" else "c"):
        return dtype.kind == "c"
    with np.errstate(all="ignore"):
        cast = array.astype(dtype)
        # Comparing alone would round a large integer, and casting back alone would undo a wrap.
        is_same = (cast == array) & (cast.astype(array.dtype) == array)
    return bool((is_same | (array != array)).all())
