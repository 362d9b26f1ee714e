"""Pretrained arrays, read only when `init` needs them, and then only the shards that are wanted.

A program's `weights` are a pytree of arrays, memory maps or safetensors slices; or an open
safetensors file, or the path of one.
"""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from podyard_executor.worker.state.arrays import HostArray, PyTree
from podyard_proto.parsing import InvalidInput

#: A program's `weights`, in any of the forms above.
Weights: TypeAlias = Any
#: One leaf of them: an array, a memory map or a safetensors slice.
_Sliceable: TypeAlias = Any

_SAFETENSORS_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip


def shapes(weights: Weights) -> PyTree:
    return jax.tree.map_with_path(_shape, _tree(weights))


def read(weights: Weights) -> PyTree:
    """All of the weights, as NumPy arrays."""
    tree = _tree(weights)
    return jax.tree.map(lambda x, s: _read_slice(x, s, (slice(None),) * s.ndim), tree, shapes(tree))


def read_shards(
    weights: Weights, shardings: Sequence[Sharding | None]
) -> list[jax.Array | HostArray]:
    """The leaves as global arrays, of which this host reads only its own shards.

    A leaf whose sharding is `None` is not used by `init`. Zeros that take no memory stand for it.
    """
    tree = _tree(weights)
    leaves, leaf_shapes = jax.tree.leaves(tree), jax.tree.leaves(shapes(tree))
    return [
        np.broadcast_to(np.zeros((), shape.dtype), shape.shape)
        if sharding is None
        else _read_global(leaf, shape, sharding)
        for leaf, shape, sharding in zip(leaves, leaf_shapes, shardings, strict=True)
    ]


def _read_global(leaf: _Sliceable, shape: jax.ShapeDtypeStruct, sharding: Sharding) -> jax.Array:
    return jax.make_array_from_callback(
        shape.shape, sharding, lambda index: _read_slice(leaf, shape, index or ())
    )


def _tree(weights: Weights) -> PyTree:
    """The weights as a pytree of leaves that can be sliced. A file is opened, but not read."""
    if isinstance(weights, str | os.PathLike):
        try:
            from safetensors import safe_open
        except ImportError:
            raise InvalidInput(
                "weights is a path, and reading it needs `safetensors`; add that to `requirements`"
            ) from None
        try:
            weights = safe_open(os.fspath(weights), "numpy")
        except Exception as error:  # safetensors' own error has no narrower base class.
            raise InvalidInput(f"cannot read the weights in {weights}: {error}") from None
    if hasattr(weights, "get_slice"):
        return {name: weights.get_slice(name) for name in weights.keys()}  # noqa: SIM118
    return dict(weights) if isinstance(weights, np.lib.npyio.NpzFile) else weights


def _shape(path: tuple[object, ...], leaf: _Sliceable) -> jax.ShapeDtypeStruct:
    if hasattr(leaf, "get_shape") and leaf.get_dtype() in _SAFETENSORS_TYPES:
        shape, dtype = leaf.get_shape(), _SAFETENSORS_TYPES[leaf.get_dtype()]
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        shape, dtype = leaf.shape, leaf.dtype
    else:
        name = jax.tree_util.keystr(path)
        raise InvalidInput(f"weights{name} must be an array, not a {type(leaf).__name__}")
    return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))


def _read_slice(
    leaf: _Sliceable, shape: jax.ShapeDtypeStruct, index: tuple[slice, ...]
) -> HostArray:
    return np.asarray(leaf[index], shape.dtype)
