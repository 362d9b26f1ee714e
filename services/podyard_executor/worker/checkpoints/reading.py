"""Reading a checkpoint, and checking that it suits a program."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.slots import Damaged
from podyard_executor.worker.checkpoints import metadata, orbax_io
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import (
    HostArray,
    Leaf,
    ProgramState,
    PyTree,
    nest,
)
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray
from podyard_proto.parsing import InvalidInput

StoredArray = TypeVar("StoredArray", bound=HostArray | LazyArray)

_READER_THREADS = 8


def read_checkpoint(
    path: str, only: Sequence[str] | None = None, *, lazily: bool = False
) -> ProgramState:
    """A checkpoint, or the newest in a job's folder. Raises `Damaged` or `InvalidInput`.

    `only` names the top-level trees to read. With `lazily`, each array is a `LazyArray`.
    """
    checkpointer = orbax_io.checkpointer({np.ndarray: orbax_io.ChunkedArrayHandler()})
    with _errors_as_damage(path):
        found = checkpoint_paths.find_checkpoint(path)
        stored = metadata.parse(checkpointer.metadata(found).custom_metadata, str(found))
        chunk_shapes = dict(zip(stored.manifest.leaves, stored.chunk_shapes, strict=True))
        checksums = dict(zip(stored.manifest.leaves, stored.checksums, strict=True))
        leaves = [leaf for leaf in stored.manifest.leaves if only is None or leaf.path[0] in only]
        stores = _open_stores(checkpointer, found, leaves, partial=only is not None)

    def read_chunk(leaf: Leaf, box: Box, checksum: str) -> HostArray:
        with _errors_as_damage(path):
            store = functools.reduce(lambda node, key: node[key], leaf.path, stores)
            chunk = np.asarray(store[boxes.to_slices(box)].read().result())
        if metadata.checksum(chunk) != checksum:
            raise Damaged(f"{leaf.name} in the checkpoint {path} fails its checksum")
        return chunk

    def chunks(leaf: Leaf) -> Iterator[Chunk]:
        regions = boxes.split(boxes.covering(leaf.shape), chunk_shapes[leaf])
        for box, checksum in zip(regions, checksums[leaf], strict=False):
            yield Chunk(box, functools.partial(read_chunk, leaf, box, checksum))

    arrays = [LazyArray(leaf, functools.partial(chunks, leaf)) for leaf in leaves]
    manifest = msgspec.structs.replace(stored.manifest, leaves=tuple(leaves))
    return ProgramState(stored.step, manifest, arrays if lazily else _read_all(arrays))


def read_parameters(
    leaves: Sequence[Leaf], path: str, *, lazily: bool = False
) -> list[HostArray] | list[LazyArray]:
    """A checkpoint's arrays for these leaves alone, for `init_from`.

    `Train` keeps its parameters under `params`, and a `Step` under `state/params`. Either can
    start from the other's.
    """

    def without_state(leaf: Leaf) -> Leaf:
        is_nested = leaf.path[:2] == ("state", "params")
        return msgspec.structs.replace(leaf, path=leaf.path[1:]) if is_nested else leaf

    wanted = [without_state(leaf) for leaf in leaves]
    roots = {leaf.path[0] for leaf in wanted}
    stored: dict[str, LazyArray] = {
        leaf.name: array
        for array in read_checkpoint(path, lazily=True).arrays
        if (leaf := without_state(array.leaf)).path[0] in roots
    }
    arrays = matching_arrays(wanted, stored, path)
    return arrays if lazily else _read_all(arrays)


def matching_arrays(
    leaves: Sequence[Leaf], stored: Mapping[str, StoredArray], path: str
) -> list[StoredArray]:
    """A checkpoint's arrays, given by name, in the order of a program's leaves.

    Raises `InvalidInput`, saying how the models differ, unless the two match exactly.
    """
    mismatch = f"the checkpoint {path} is of another model"
    for leaf in leaves:
        if (array := stored.get(leaf.name)) is None:
            raise InvalidInput(f"{mismatch}: it has no {leaf.name}")
        if (array.shape, array.dtype.name) != (leaf.shape, leaf.dtype):
            raise InvalidInput(
                f"{mismatch}: its {leaf.name} is {array.dtype.name}{list(array.shape)}, "
                f"not {leaf.dtype}{list(leaf.shape)}"
            )
    if extra := sorted(stored.keys() - {leaf.name for leaf in leaves}):
        raise InvalidInput(f"{mismatch}: it also has {extra[0]}")
    return [stored[leaf.name] for leaf in leaves]


def _open_stores(
    checkpointer: ocp.Checkpointer, folder: epath.Path, leaves: Sequence[Leaf], *, partial: bool
) -> PyTree:
    """A pytree with the TensorStore of each leaf. An empty array was never written, so has none."""
    placeholders = nest((leaf, 0 if leaf.nbytes else None) for leaf in leaves)
    if not jax.tree.leaves(placeholders):
        return None
    arguments = ocp.args.PyTreeRestore(
        item=placeholders,
        restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), placeholders),
        partial_restore=partial,
    )
    return checkpointer.restore(folder, args=arguments)


def _read_all(arrays: Sequence[LazyArray]) -> list[HostArray]:
    with ThreadPoolExecutor(_READER_THREADS) as pool:
        return list(pool.map(np.asarray, arrays))


@contextlib.contextmanager
def _errors_as_damage(path: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, Damaged):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds.
        cause = str(error).partition("\n")[0][:300]
        raise Damaged(f"cannot read the checkpoint {path}: {cause}") from error
