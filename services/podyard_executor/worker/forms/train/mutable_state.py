"""A model's mutable state, such as batch statistics, as floats that join the gradient's sum.

Floats are averaged over the partitions. What is sent is their change, so that a value that no
partition changed stays the same to the bit. Counters and keys have no average: partition 0's count.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podyard_proto.parsing import InvalidInput


def size(leaf: Any) -> int:
    """How many floats stand for an array."""
    return int(leaf.size * (1 if _is_float(leaf) else leaf.dtype.itemsize))


def encode(old: Any, new: Any, is_first: Any, dtype: Any) -> Any:
    new = jnp.asarray(new)
    if _is_float(old):
        return (new.astype(dtype) - _base(old, dtype)).reshape(-1)
    as_bytes = jax.lax.bitcast_convert_type(new.astype(_storage(old)), np.uint8)
    return jnp.where(is_first, as_bytes, 0).astype(dtype).reshape(-1)


def decode(old: Any, total: Any, partitions: int) -> Any:
    if _is_float(old):
        return (_base(old, total.dtype) + total.reshape(old.shape) / partitions).astype(old.dtype)
    width = old.dtype.itemsize
    as_bytes = total.astype(np.uint8).reshape(*old.shape, *([width] if width > 1 else []))
    return jax.lax.bitcast_convert_type(as_bytes, _storage(old)).astype(old.dtype)


def check_unchanged(before: Any, after: Any) -> None:
    old, new = (
        {jax.tree_util.keystr(path): jnp.shape(x) for path, x in jax.tree.leaves_with_path(tree)}
        for tree in (before, after)
    )
    for name in old | new:
        if old.get(name) != new.get(name):
            was, now = (
                f"has shape {side[name]}" if name in side else "is missing" for side in (old, new)
            )
            raise InvalidInput(
                f"the loss changes the structure of the state: state{name} {was} in what init "
                f"returns, but {now} in what the loss returns"
            )


def _is_float(leaf: Any) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _storage(leaf: Any) -> Any:
    return np.uint8 if leaf.dtype == bool else leaf.dtype


def _base(old: Any, dtype: Any) -> Any:
    return jnp.where(jnp.isfinite(old), old, 0).astype(dtype)
