"""The body of a replicated snapshot: the manifest's length, the manifest, then each array."""

import itertools
import struct
from collections.abc import Iterator

import jax.numpy as jnp
import msgspec
import numpy as np

from podyard_executor.worker.state.arrays import Manifest, ProgramState, raw_bytes

_LENGTH = struct.Struct("<Q")
#: Each array starts at a multiple of this. After a slot's header of 56 bytes, that is 8 bytes off
#: XLA's alignment, on purpose: JAX on CPU would use an aligned array in place, whatever `may_alias`
#: says, and the slot will be overwritten.
_PADDING = 16


def pack(state: ProgramState) -> Iterator[bytes | memoryview]:
    """The body, a buffer at a time. An array is copied off its device only when its turn comes."""
    manifest = msgspec.json.encode(state.manifest)
    head = memoryview(_LENGTH.pack(len(manifest)) + manifest)
    for buffer in itertools.chain([head], map(raw_bytes, state.arrays)):
        yield buffer
        yield bytes(-len(buffer) % _PADDING)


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
