"""Reading a checkpoint, and checking that it suits a program.

Reading raises `Damaged` for what is wrong with the checkpoint, and `OSError` for storage that has
kept failing for `patience_s`.
"""

import functools
import threading
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import jax.numpy as jnp
import msgspec
import numpy as np
import tensorstore

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.common.threads import map_requests
from podyard_executor.worker.checkpoints import databases, foreign, frozen, metadata, orbax_files
from podyard_executor.worker.checkpoints.metadata import Metadata
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, Leaf, ProgramState
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray
from podyard_proto.parsing import InvalidInput
from podyard_shared.storage import Location

StoredArray = TypeVar("StoredArray", bound=HostArray | LazyArray)


class StoredArrays:
    """The arrays in one database, each opened when it is first read. Any thread may use it."""

    def __init__(
        self, folder: Location, path: str, patience_s: float = 0, manifest: bytes | None = None
    ) -> None:
        """`path` is what errors call the checkpoint. `manifest` is of an unpublished database."""
        self._path, self._patience_s = path, patience_s
        self._database = functools.cache(
            lambda: databases.open_database(folder, databases.new_context(), manifest)
        )
        self._opening = threading.Lock()
        self._arrays: dict[str, tensorstore.TensorStore] = {}

    def read(self, name: str, leaf: Leaf, box: Box, checksum: str) -> HostArray:
        """One chunk, checked."""

        def attempt() -> HostArray:
            if name not in self._arrays:
                with self._opening:
                    database = self._database()
                self._arrays[name] = databases.open_array(database, name)
            chunk = np.asarray(self._arrays[name][boxes.to_slices(box)].read().result())
            return chunk.view(jnp.dtype(leaf.dtype))

        chunk = databases.read_patiently(attempt, self._path, self._patience_s)
        if metadata.checksum(chunk) != checksum:
            raise Damaged(f"{leaf.name} in the checkpoint {self._path} fails its checksum")
        return chunk


def read_metadata(checkpoint: Location) -> Metadata:
    return metadata.parse(_custom_metadata(checkpoint), str(checkpoint))


def _custom_metadata(checkpoint: Location) -> dict[str, object]:
    try:
        return orbax_files.decode_custom_metadata((checkpoint / orbax_files.CHECKPOINT_FILE).read())
    except FileNotFoundError:
        return {}


def read_checkpoint(
    path: str, only: Sequence[str] | None = None, *, lazily: bool = False, patience_s: float = 0
) -> ProgramState:
    """A checkpoint, or the newest in a job's folder. Raises `InvalidInput` if it is too new.

    `only` names the top-level trees to read. With `lazily`, each array is a `LazyArray`.
    """
    found = databases.read_patiently(
        lambda: checkpoint_paths.find_checkpoint(path), path, patience_s
    )
    state = _open(found, path, patience_s)
    if frozen.KEY in state.manifest.recipe:
        place = databases.read_patiently(lambda: frozen.find(found, state), path, patience_s)
        if place is None:
            raise Damaged(
                f"the checkpoint {path} needs the folder {frozen.FOLDER!r} that was written "
                "beside it, with the frozen parameters"
            )
        state = frozen.join(state, _open(place, str(place), patience_s))
    arrays = [array for array in state.arrays if only is None or array.leaf.path[0] in only]
    manifest = msgspec.structs.replace(state.manifest, leaves=tuple(a.leaf for a in arrays))
    return ProgramState(state.step, manifest, arrays if lazily else _read_all(arrays))


def _open(found: Location, path: str, patience_s: float) -> ProgramState:
    """What is in one checkpoint's own folder, as lazy arrays."""

    def open_checkpoint() -> tuple[Metadata, StoredArrays]:
        # Orbax took a path with brackets for a pattern, and so never joined the one share.
        is_joined = (found / databases.MANIFEST_FILE).is_file()
        folder = found if is_joined else found / orbax_files.share_folder(0)
        return read_metadata(found), StoredArrays(folder, path, patience_s)

    stored, database = databases.read_patiently(open_checkpoint, path, patience_s)
    leaves = stored.manifest.leaves
    if not len(leaves) == len(stored.chunk_shapes) == len(stored.checksums):
        raise Damaged(f"the metadata of the checkpoint {path} is damaged")
    paths = orbax_files.stored_paths(leaves)

    def chunks(index: int) -> Iterator[Chunk]:
        leaf, name = leaves[index], orbax_files.array_name(paths[index])
        regions = orbax_files.chunks_of(leaf, stored.chunk_shapes[index])
        for box, checksum in zip(regions, stored.checksums[index], strict=False):
            yield Chunk(box, functools.partial(database.read, name, leaf, box, checksum))

    arrays = [
        LazyArray(leaf, functools.partial(chunks, i), in_storage=True)
        for i, leaf in enumerate(leaves)
    ]
    return ProgramState(stored.step, stored.manifest, arrays)


def read_parameters(
    leaves: Sequence[Leaf], path: str, *, lazily: bool = False, patience_s: float = 0
) -> list[HostArray] | list[LazyArray]:
    """The arrays for these leaves alone, for `init_from`. Plain Orbax may have written them.

    `Train` keeps its parameters under `params`, and a `Step` under `state/params`. Either can
    start from the other's.
    """

    def without_state(leaf: Leaf) -> Leaf:
        is_nested = leaf.path[:2] == ("state", "params")
        return msgspec.structs.replace(leaf, path=leaf.path[1:]) if is_nested else leaf

    def is_ours() -> bool:
        return metadata.KEY in _custom_metadata(checkpoint_paths.find_checkpoint(path))

    wanted = [without_state(leaf) for leaf in leaves]
    if databases.read_patiently(is_ours, path, patience_s):
        found = read_checkpoint(path, lazily=True, patience_s=patience_s).arrays
    else:
        found = foreign.open_arrays(path, wanted, patience_s)
    roots = {leaf.path[0] for leaf in wanted}
    stored = [(leaf, a) for a in found if (leaf := without_state(a.leaf)).path[0] in roots]
    arrays = matching_arrays(wanted, stored, path)
    return arrays if lazily else _read_all(arrays)


def matching_arrays(
    leaves: Sequence[Leaf], stored: Iterable[tuple[Leaf, StoredArray]], path: str
) -> list[StoredArray]:
    """A checkpoint's arrays, each given with its leaf, in the order of a program's leaves.

    Raises `InvalidInput`, saying how the models differ, unless the two match exactly.
    """

    def mismatch(name: str, how: str) -> InvalidInput:
        if name.partition("/")[0] == "opt_state":
            return InvalidInput(
                f"the checkpoint {path} is of another model or optimizer: {how}; "
                "to take only its parameters, use init_from, or only='params' with podyard.load"
            )
        return InvalidInput(f"the checkpoint {path} is of another model: {how}")

    # Two leaves have one name if a key holds a slash. Trees are flattened in a fixed order, so the
    # first with a name matches the first.
    left: dict[str, list[StoredArray]] = {}
    for leaf, array in stored:
        left.setdefault(leaf.name, []).append(array)
    arrays = []
    for leaf in leaves:
        if not left.get(leaf.name):
            raise mismatch(leaf.name, f"it has no {leaf.name}")
        arrays.append(array := left[leaf.name].pop(0))
        if (array.shape, array.dtype.name) != (leaf.shape, leaf.dtype):
            raise mismatch(
                leaf.name,
                f"its {leaf.name} is {array.dtype.name}{list(array.shape)}, "
                f"not {leaf.dtype}{list(leaf.shape)}",
            )
    if extra := sorted(name for name, unused in left.items() if unused):
        raise mismatch(extra[0], f"it also has {extra[0]}")
    return arrays


def _read_all(arrays: Sequence[LazyArray]) -> list[HostArray]:
    return map_requests(np.asarray, arrays)
