"""The body of a replicated snapshot: the manifest's length, the manifest, then each array."""

import struct

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from podyard_executor.worker.snapshots.body import Body, PlacedArray
from podyard_executor.worker.state.arrays import Manifest, ProgramState, StateArray
from podyard_executor.worker.state.lazy_arrays import LazyArray

_LENGTH = struct.Struct("<Q")
#: Each array starts at a multiple of this. After a slot's header of 56 bytes, that is 8 bytes off
#: XLA's alignment, on purpose: JAX on CPU would use an aligned array in place, whatever `may_alias`
#: says, and the slot will be overwritten.
_PADDING = 16


def pack(state: ProgramState, frozen_after: int | None = None) -> Body:
    """The body of a state's snapshot. This copies no array.

    `frozen_after` says that the slot has the frozen arrays already, after a first piece of so many
    bytes. If they would be in the same places again, the body has gaps there.
    """
    manifest = msgspec.json.encode(state.manifest)
    if has_frozen(state):
        # Spaces keep the arrays in their places while the manifest's bookmark varies in length.
        manifest = manifest.ljust(1 << len(manifest).bit_length())
    head = np.frombuffer(_LENGTH.pack(len(manifest)) + manifest, np.uint8)
    may_skip = head.nbytes == frozen_after
    skips = [False, *(may_skip and leaf.is_frozen for leaf in state.manifest.leaves)]
    pieces, at = [], 0
    for array, skip in zip((head, *map(_one_replica, state.arrays)), skips, strict=True):
        if not skip:
            pieces.append(PlacedArray(at, array))
        at += array.nbytes
        if (gap := -at % _PADDING) or skip:
            pieces.append(PlacedArray(at, np.zeros(gap, np.uint8)))
            at += gap
    return Body(pieces)


def has_frozen(state: ProgramState) -> bool:
    return any(leaf.is_frozen for leaf in state.manifest.leaves)


def _one_replica(array: StateArray) -> StateArray:
    if isinstance(array, LazyArray):
        return array
    return array.addressable_data(0) if isinstance(array, jax.Array) else np.asarray(array)


def unpack(step: int, body: memoryview) -> ProgramState:
    """The state in a body. Its arrays are views of `body`, not copies."""
    (length,) = _LENGTH.unpack_from(body)
    manifest = msgspec.json.decode(body[_LENGTH.size : _LENGTH.size + length], type=Manifest)
    at, arrays = _LENGTH.size + length, []
    for leaf in manifest.leaves:
        at += -at % _PADDING
        array = np.frombuffer(body[at : at + leaf.nbytes], jnp.dtype(leaf.dtype))
        arrays.append(array.reshape(leaf.shape))
        at += leaf.nbytes
    return ProgramState(step, manifest, arrays)
