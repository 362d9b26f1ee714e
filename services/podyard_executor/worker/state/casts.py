"""Casting a user's arrays to the types that JAX computes in, without changing values in silence.

Unless 64 bits are turned on, JAX holds 64-bit numbers in 32, and neither it nor NumPy objects to a
value that does not fit.
"""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from podyard_executor.worker.state.arrays import HostArray, Leaf
from podyard_proto.parsing import InvalidInput

_ADVICE = 'scale it, cast it yourself, or set JAX_ENABLE_X64 = "1" under [env]'


def jax_dtype(dtype: DTypeLike) -> np.dtype[np.generic]:
    """The type in which JAX holds an array of this type."""
    return np.dtype(jax.dtypes.canonicalize_dtype(np.dtype(dtype).newbyteorder("=")))


def is_numeric(dtype: np.dtype[np.generic]) -> bool:
    """Whether JAX can compute with this type. NumPy counts a time span among the integers."""
    return dtype.kind == "b" or (dtype.kind != "m" and bool(jnp.issubdtype(dtype, jnp.number)))


def narrow(array: HostArray, name: str) -> HostArray:
    """The array in JAX's type. Raises `InvalidInput` if a value is out of that type's range."""
    dtype = jax_dtype(array.dtype)
    if dtype == array.dtype:
        return array
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    lost = np.isinf(narrowed) & np.isfinite(array) if dtype.kind in "fc" else narrowed != array
    if lost.any():
        raise InvalidInput(
            f"{name} holds {array[lost][0]}, which does not fit JAX's {dtype}; {_ADVICE}"
        )
    return narrowed


def narrow_aloud(array: HostArray, name: str) -> HostArray:
    """As `narrow`, and any `rounding_warning` goes to the job's log."""
    narrowed = narrow(array, name)
    if message := rounding_warning(array, narrowed, name):
        warnings.warn(message, stacklevel=1)
    return narrowed


def check_fits(new: ArrayLike, leaf: Leaf) -> None:
    """Raises `InvalidInput` if a cast to a leaf's type could truncate or wrap its next value.

    Only types are compared, so the value may be traced. A float may be rounded.
    """
    found, dtype = jnp.asarray(new), jnp.dtype(leaf.dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        fits = jnp.issubdtype(dtype, jnp.complexfloating) or not jnp.iscomplexobj(found)
    elif jnp.issubdtype(dtype, jnp.integer) and jnp.issubdtype(found.dtype, jnp.integer):
        # A weak type is that of a plain number, which JAX itself gives the type of its context.
        wanted, given = jnp.iinfo(dtype), jnp.iinfo(found.dtype)
        fits = jax.typeof(found).weak_type or wanted.min <= given.min <= given.max <= wanted.max
    else:
        fits = found.dtype == bool
    if not fits:
        raise InvalidInput(
            f"{leaf.name} starts as {dtype} but becomes {found.dtype}, which that cannot "
            "hold; start it in the wider type, or cast it back yourself"
        )


def rounding_warning(array: HostArray, narrowed: HostArray, name: str) -> str:
    """What to tell the user if `narrow` did more than drop digits of a fraction, or else "".

    Whole numbers are often ids or times, of which the last digits matter most.
    """
    if array.dtype.kind != "f" or array.itemsize == narrowed.itemsize:
        return ""
    # Past 2**53 every float64 is whole, so that says nothing of what it stands for.
    is_whole = (array == np.trunc(array)) & (np.abs(array) <= 2**53)
    lost = (narrowed != array) & (is_whole | (narrowed == 0))
    if not lost.any():
        return ""
    return (
        f"{name} holds {array[lost][0]}, which becomes {float(narrowed[lost][0])} in JAX's "
        f"{narrowed.dtype}; {_ADVICE}"
    )
