"""Pretrained arrays, read only when `init` needs them, and then only the shards that are wanted.

A program's `weights` are a pytree of arrays, memory maps or safetensors slices; or an open
safetensors file; or the path of one, of an index of several, or of their folder.
"""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import numpy as np
from jax.sharding import Sharding

from podyard_executor.worker.forms import safetensors_files
from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import HostArray, PyTree, is_key
from podyard_proto.parsing import InvalidInput

#: A program's `weights`, in any of the forms above.
Weights: TypeAlias = Any
#: One leaf of them: an array, a memory map or a safetensors slice.
_Sliceable: TypeAlias = Any


def shapes(weights: Weights) -> PyTree:
    return jax.tree.map_with_path(_shape, _tree(weights))


def read(weights: Weights) -> PyTree:
    """All of the weights, as NumPy arrays. NumPy has no type for keys, which stay as they are."""
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if is_key(leaf) else _read_slice(path, leaf), _tree(weights)
    )


def read_shards(
    weights: Weights, shardings: Sequence[Sharding | None]
) -> list[jax.Array | HostArray]:
    """The leaves as global arrays, of which this host reads only its own shards.

    A leaf whose sharding is `None` is not used by `init`. Zeros that take no memory stand for it.
    """
    named = jax.tree.leaves_with_path(_tree(weights))
    return [
        _read_global(path, leaf, sharding)
        for (path, leaf), sharding in zip(named, shardings, strict=True)
    ]


def _read_global(
    path: tuple[object, ...], leaf: _Sliceable, sharding: Sharding | None
) -> jax.Array | HostArray:
    shape = _shape(path, leaf)
    if is_key(leaf):
        keys: jax.Array = leaf if sharding is None else jax.device_put(leaf, sharding)
        return keys
    if sharding is None:
        return np.broadcast_to(np.zeros((), shape.dtype), shape.shape)
    return jax.make_array_from_callback(
        shape.shape, sharding, lambda index: _read_slice(path, leaf, index)
    )


def _tree(weights: Weights) -> PyTree:
    """The weights as a pytree of leaves that can be sliced. Files are opened, but not read."""
    if isinstance(weights, str | os.PathLike):
        return safetensors_files.open_tensors(weights)
    return jax.tree.map(_opened, weights)


def _opened(leaf: Weights) -> PyTree:
    """What JAX takes for a leaf may be an open file, or a kind of dict that it does not know."""
    if hasattr(leaf, "get_slice"):
        return {name: leaf.get_slice(name) for name in leaf.keys()}  # noqa: SIM118
    if isinstance(leaf, Mapping):
        return _tree(dict(leaf))
    if hasattr(leaf, "get_shape") or isinstance(getattr(leaf, "dtype", None), np.dtype):
        return leaf
    is_array = isinstance(leaf, int | float | complex) or hasattr(leaf, "__array__")
    return np.asarray(leaf) if is_array and not is_key(leaf) else leaf


def _name(path: tuple[object, ...]) -> str:
    return f"weights{jax.tree_util.keystr(path)}"


def _shape(path: tuple[object, ...], leaf: _Sliceable) -> jax.ShapeDtypeStruct:
    if is_key(leaf):
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)
    if hasattr(leaf, "get_shape"):
        shape, dtype = leaf.get_shape(), safetensors_files.dtype_of(leaf.get_dtype(), _name(path))
        if dtype.name.startswith("float8"):
            raise InvalidInput(
                f"{_name(path)} is {dtype}, which safe_open cannot read; pass the file's path"
            )
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        shape, dtype = leaf.shape, np.dtype(leaf.dtype)
    else:
        raise InvalidInput(f"{_name(path)} must be an array, not a {type(leaf).__name__}")
    if not casts.is_numeric(dtype):
        raise InvalidInput(
            f"{_name(path)} must hold numbers, not {dtype}; if NumPy saved it without its type, "
            "as it does bfloat16, give that back with .view()"
        )
    return jax.ShapeDtypeStruct(tuple(shape), casts.jax_dtype(dtype))


def _read_slice(
    path: tuple[object, ...], leaf: _Sliceable, index: tuple[slice, ...] | None = None
) -> HostArray:
    """Some of a leaf, or all of it, in JAX's type."""
    shape = _shape(path, leaf)
    index = index or (slice(None),) * shape.ndim
    if not shape.size:  # safetensors cannot slice an empty array.
        return np.zeros(shape.shape, shape.dtype)[index]
    values = leaf[index]
    # JAX may use an array's memory as it is, and a file's can be neither written nor relied on.
    array = np.array(values) if isinstance(values, np.memmap) else np.asarray(values)
    return casts.narrow_aloud(array, _name(path))
