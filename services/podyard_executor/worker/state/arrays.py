"""`ProgramState` and its manifest, and the conversions between pytrees and flat lists of arrays."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, NDArray

from podyard_proto.base import Value

#: An array in host memory, of any dtype.
HostArray = NDArray[Any]
#: One array of a state, wherever it is. A live state has JAX's or NumPy's arrays, or a
#: `jax.ShapeDtypeStruct` for one that only other workers hold. A state that has been read back has
#: NumPy's or lazy arrays. Which kind it is depends on the form of program, so types cannot say.
StateArray: TypeAlias = Any
#: Nested containers with arrays at the leaves. They may be the user's own classes.
PyTree: TypeAlias = Any
#: From the root of a pytree to a leaf: names for dicts and attributes, numbers for sequences.
KeyPath = tuple[str | int, ...]


class Leaf(Value, frozen=True, omit_defaults=True):
    """The description of one array of a state."""

    path: KeyPath
    dtype: str
    shape: tuple[int, ...]
    #: Whether it is the same at every step, and so need be saved only once.
    is_frozen: bool = False

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * jnp.dtype(self.dtype).itemsize


class Bookmark(Value, frozen=True, omit_defaults=True):
    """Where a job stands after a step, in what is not an array. Its fields are a stored format."""

    #: The position of each shard of a `Stream`.
    positions: tuple[bytes, ...] = ()
    #: The rows of history that some hook has yet to be given, each in MessagePack.
    history: tuple[bytes, ...] = ()
    #: Whether a hook has stopped the job at this step.
    is_stopped: bool = False
    #: The metric of `keep_best` in this step, if it had that.
    score: float | None = None


class Manifest(Value, frozen=True, omit_defaults=True):
    """The description of a whole state. A job can go on only from a state that matches its own."""

    leaves: tuple[Leaf, ...]
    #: What decides the result besides the arrays, such as the number of partitions.
    recipe: dict[str, int]
    #: This alone changes from step to step, and need not match.
    bookmark: Bookmark = Bookmark()


@dataclass(frozen=True)
class ProgramState:
    """All that a program needs in order to go on after `step` steps."""

    step: int
    manifest: Manifest
    #: One for each leaf of the manifest.
    arrays: Sequence[StateArray]


def is_key(leaf: object) -> bool:
    """Whether this is a typed key from `jax.random.key`, or the shape of one."""
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def to_arrays(tree: PyTree) -> list[StateArray]:
    """A pytree's arrays in order: NumPy's or JAX's as they were, and typed keys as their bits."""
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def from_arrays(like: PyTree, arrays: Sequence[StateArray]) -> PyTree:
    """The inverse of `to_arrays`, for a pytree that has the structure and dtypes of `like`."""
    leaves, structure = jax.tree.flatten(like)
    typed = [
        jax.random.wrap_key_data(array, dtype=leaf.dtype) if is_key(leaf) else array
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, typed)


def describe(like: PyTree) -> tuple[Leaf, ...]:
    """A `Leaf` for each array that `to_arrays` would give. It needs only shapes, and no device."""
    paths = [path for path, _ in jax.tree.leaves_with_path(like)]
    return tuple(
        Leaf(tuple(map(_plain_key, path)), shape.dtype.name, shape.shape)
        for path, shape in zip(paths, jax.eval_shape(to_arrays, like), strict=True)
    )


def _plain_key(entry: object) -> str | int:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return int(entry.idx)
    return jax.tree_util.keystr((entry,), simple=True)


def nest(values: Iterable[tuple[Leaf, object]]) -> PyTree:
    """Dicts and lists with each value at its leaf's path. A gap in a list holds `None`."""

    def insert(node: PyTree, path: KeyPath, value: object) -> PyTree:
        if not path:
            return value
        key = path[0]
        if isinstance(key, int) and not isinstance(node, dict):
            node = node or []
            node += [None] * (key + 1 - len(node))
        else:
            # A class of the user's may have both numbered and named children.
            if isinstance(node, list):
                node = {str(index): child for index, child in enumerate(node)}
            node, key = node or {}, str(key)
            node.setdefault(key, None)
        node[key] = insert(node[key], path[1:], value)
        return node

    root = None
    for leaf, value in values:
        root = insert(root, leaf.path, value)
    return root


def raw_bytes(array: ArrayLike) -> memoryview:
    """An array's bytes in row-major order, with no copy if it is contiguous in host memory."""
    return memoryview(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
