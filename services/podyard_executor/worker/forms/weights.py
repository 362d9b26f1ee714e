"""Pretrained arrays, read only when `init` needs them, and then only the shards that are wanted.

They are a pytree of arrays, memory maps or safetensors slices; or an open safetensors file, or
the path of one.
"""

import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from podyard_proto.parsing import InvalidInput

_SAFETENSORS_TYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
}  # fmt: skip


def shapes(weights: Any) -> Any:
    return jax.tree.map_with_path(_shape, _tree(weights))


def read(weights: Any, shardings: Any = None) -> Any:
    """NumPy arrays; or, given shardings, global arrays of which this host reads only its part."""
    tree = _tree(weights)
    like = shapes(tree)
    if shardings is None:
        return jax.tree.map(lambda x, s: _part(x, s, (slice(None),) * s.ndim), tree, like)

    def place(leaf: Any, shape: Any, sharding: Any) -> Any:
        return jax.make_array_from_callback(
            shape.shape, sharding, lambda index: _part(leaf, shape, index or ())
        )

    return jax.tree.map(place, tree, like, shardings)


def read_shards(weights: Any, shardings: list[Any]) -> list[Any]:
    """The leaves, as global arrays. One whose sharding is `None` is not wanted, and is not read."""
    tree = _tree(weights)
    return [
        np.broadcast_to(np.zeros((), shape.dtype), shape.shape)
        if sharding is None
        else read([leaf], [sharding])[0]
        for leaf, shape, sharding in zip(
            jax.tree.leaves(tree), jax.tree.leaves(shapes(tree)), shardings, strict=True
        )
    ]


def _tree(weights: Any) -> Any:
    if isinstance(weights, str | os.PathLike):
        try:
            from safetensors import safe_open
        except ImportError:
            raise InvalidInput(
                "weights is a path, and reading it needs `safetensors`; add that to `requirements`"
            ) from None
        try:
            weights = safe_open(os.fspath(weights), "numpy")
        except Exception as error:  # Its own error class derives from nothing narrower.
            raise InvalidInput(f"cannot read the weights in {weights}: {error}") from None
    if hasattr(weights, "get_slice"):
        return {name: weights.get_slice(name) for name in weights.keys()}  # noqa: SIM118
    return dict(weights) if isinstance(weights, np.lib.npyio.NpzFile) else weights


def _shape(path: Any, leaf: Any) -> jax.ShapeDtypeStruct:
    if hasattr(leaf, "get_shape") and leaf.get_dtype() in _SAFETENSORS_TYPES:
        shape, dtype = leaf.get_shape(), _SAFETENSORS_TYPES[leaf.get_dtype()]
    elif hasattr(leaf, "shape") and hasattr(leaf, "dtype"):
        shape, dtype = leaf.shape, leaf.dtype
    else:
        name = jax.tree_util.keystr(path)
        raise InvalidInput(f"weights{name} must be an array, not a {type(leaf).__name__}")
    return jax.ShapeDtypeStruct(tuple(shape), jax.dtypes.canonicalize_dtype(jnp.dtype(dtype)))


def _part(leaf: Any, shape: jax.ShapeDtypeStruct, index: tuple[slice, ...]) -> NDArray[Any]:
    return np.asarray(leaf[index], shape.dtype)
