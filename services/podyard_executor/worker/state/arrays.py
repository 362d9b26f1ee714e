"""A program's state as named arrays: the form that snapshots and checkpoints share."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import msgspec
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.devices.jax_internals import key_implementation
from podyard_proto.base import Value

Array = NDArray[Any]
#: From the root of a pytree to a leaf: names for dicts and attributes, numbers for sequences.
KeyPath = tuple[str | int, ...]

_LENGTH = struct.Struct("<Q")
#: After a slot's header of 56 bytes, this puts every array 8 bytes off XLA's alignment. JAX on CPU
#: would use an aligned one in place, whatever `may_alias` says, and the slot will be overwritten.
_PADDING = 16


class Leaf(Value, frozen=True):
    path: KeyPath
    dtype: str
    shape: tuple[int, ...]

    @property
    def name(self) -> str:
        return "/".join(map(str, self.path))

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape, dtype=np.int64)) * jnp.dtype(self.dtype).itemsize


class Manifest(Value, frozen=True):
    leaves: tuple[Leaf, ...]
    #: What else decides the result, such as the number of partitions.
    recipe: dict[str, int]


@dataclass(frozen=True)
class ProgramState:
    step: int
    manifest: Manifest
    arrays: Sequence[Any]


def is_key(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and bool(jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key))


def to_arrays(tree: Any) -> list[Any]:
    """The leaves, with each typed key as its bits."""
    return [jax.random.key_data(x) if is_key(x) else x for x in jax.tree.leaves(tree)]


def from_arrays(like: Any, arrays: Sequence[Any]) -> Any:
    leaves, structure = jax.tree.flatten(like)
    typed = [
        jax.random.wrap_key_data(array, impl=key_implementation(leaf.dtype))
        if is_key(leaf)
        else array
        for leaf, array in zip(leaves, arrays, strict=True)
    ]
    return jax.tree.unflatten(structure, typed)


def describe(like: Any) -> tuple[Leaf, ...]:
    paths = [path for path, _ in jax.tree.leaves_with_path(like)]
    return tuple(
        Leaf(tuple(map(_key, path)), shape.dtype.name, shape.shape)
        for path, shape in zip(paths, jax.eval_shape(to_arrays, like), strict=True)
    )


def _key(entry: Any) -> str | int:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return int(entry.idx)
    return jax.tree_util.keystr((entry,), simple=True)


def pack(state: ProgramState) -> Iterator[bytes | memoryview]:
    """A snapshot's body: the manifest, then each array."""
    manifest = msgspec.json.encode(state.manifest)
    head = memoryview(_LENGTH.pack(len(manifest)) + manifest)
    for piece in itertools.chain([head], map(raw_bytes, state.arrays)):
        yield piece
        yield bytes(-len(piece) % _PADDING)


def unpack(step: int, body: memoryview) -> ProgramState:
    """The arrays are views of `body`."""
    (length,) = _LENGTH.unpack_from(body)
    manifest = msgspec.json.decode(body[_LENGTH.size : _LENGTH.size + length], type=Manifest)
    at, arrays = _LENGTH.size + length, []
    for leaf in manifest.leaves:
        at += -at % _PADDING
        array = np.frombuffer(body[at : at + leaf.nbytes], jnp.dtype(leaf.dtype))
        arrays.append(array.reshape(leaf.shape))
        at += leaf.nbytes
    return ProgramState(step, manifest, arrays)


def raw_bytes(array: Any) -> memoryview:
    return memoryview(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
