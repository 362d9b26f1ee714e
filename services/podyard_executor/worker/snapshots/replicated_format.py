"""The body of a replicated snapshot: the manifest's length, the manifest, then each array."""

import struct

import jax
import jax.numpy as jnp
import msgspec
import numpy as np

from podyard_executor.worker.snapshots.body import Body
from podyard_executor.worker.state.arrays import Manifest, ProgramState, StateArray

_LENGTH = struct.Struct("<Q")
#: Each array starts at a multiple of this. After a slot's header of 56 bytes, that is 8 bytes off
#: XLA's alignment, on purpose: JAX on CPU would use an aligned array in place, whatever `may_alias`
#: says, and the slot will be overwritten.
_PADDING = 16


def pack(state: ProgramState) -> Body:
    """The body of a state's snapshot. This copies no array."""
    manifest = msgspec.json.encode(state.manifest)
    head = np.frombuffer(_LENGTH.pack(len(manifest)) + manifest, np.uint8)
    arrays = []
    for array in (head, *map(_one_replica, state.arrays)):
        arrays.append(array)
        if gap := -array.nbytes % _PADDING:
            arrays.append(np.zeros(gap, np.uint8))
    return Body.of(arrays)


def _one_replica(array: StateArray) -> StateArray:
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
