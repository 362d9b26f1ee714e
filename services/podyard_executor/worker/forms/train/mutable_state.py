"""A model's mutable state, such as batch statistics, as floats that join the gradient's sum.

Floats are averaged over the partitions. What is sent is their change, so that a value that no
partition changed stays the same to the bit. Of anything else, such as counters and keys, partition
0's value is taken: it sends its bytes, one in each float, and the other partitions send zeros.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput


def size(leaf: jax.ShapeDtypeStruct) -> int:
    """How many floats stand for an array."""
    return int(leaf.size * (1 if _is_float(leaf) else leaf.dtype.itemsize))


def encode(old: jax.Array, new: ArrayLike, is_first: jax.Array, dtype: DTypeLike) -> jax.Array:
    """The floats that one partition adds to the sum. `is_first` is true in partition 0."""
    new = jnp.asarray(new)
    if _is_float(old):
        return (new.astype(dtype) - _baseline(old, dtype)).reshape(-1)
    new = new.astype(old.dtype)
    if jnp.iscomplexobj(old):
        new = jnp.stack([new.real, new.imag], axis=-1)
    as_bytes = jax.lax.bitcast_convert_type(new.astype(_bitcast_dtype(old)), np.uint8)
    return jnp.where(is_first, as_bytes, 0).astype(dtype).reshape(-1)


def decode(old: jax.Array, total: jax.Array, partitions: int) -> jax.Array:
    """An array's next value, from the sum of what all partitions encoded."""
    if _is_float(old):
        return (_baseline(old, total.dtype) + total.reshape(old.shape) / partitions).astype(
            old.dtype
        )
    carrier = _bitcast_dtype(old)
    as_bytes = total.astype(np.uint8).reshape(-1, *[carrier.itemsize] * (carrier.itemsize > 1))
    values = jax.lax.bitcast_convert_type(as_bytes, carrier)
    if jnp.iscomplexobj(old):
        values = jax.lax.complex(values[0::2], values[1::2])
    return values.astype(old.dtype).reshape(old.shape)


def check_unchanged(before: PyTree, after: PyTree) -> None:
    """Raises `InvalidInput` unless the loss returned a state of the shapes that it was given."""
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


def _is_float(leaf: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return bool(jnp.issubdtype(leaf.dtype, jnp.floating))


def _bitcast_dtype(leaf: jax.Array) -> np.dtype[np.generic]:
    """XLA cannot take a boolean, a complex number or an integer of under 8 bits for its bytes."""
    if jnp.iscomplexobj(leaf):
        return np.dtype(np.float32 if leaf.dtype == np.complex64 else np.float64)
    is_small = leaf.dtype == bool or jax.dtypes.itemsize_bits(leaf.dtype) < 8
    return np.dtype(np.int8 if is_small else leaf.dtype)


def _baseline(old: jax.Array, dtype: DTypeLike) -> jax.Array:
    """What a change is measured from: the old value, or 0 where that is not finite."""
    wide = old.astype(dtype)  # Not every small float has a zero.
    return jnp.where(jnp.isfinite(wide), wide, 0)
