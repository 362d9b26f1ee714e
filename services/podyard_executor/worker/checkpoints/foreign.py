"""The arrays of a checkpoint that Orbax itself wrote, for `init_from`.

The path may be one saved pytree, one step of a `CheckpointManager`, or a manager's whole folder.
"""

import functools
import re
from collections.abc import Iterator, Sequence

import numpy as np
import tensorstore

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints import databases, orbax_files
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import HostArray, KeyPath, Leaf
from podyard_executor.worker.state.boxes import Box
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray
from podyard_proto.parsing import InvalidInput
from podyard_shared import storage
from podyard_shared.storage import Location

#: A manager's name for a step, such as `1200` or `checkpoint_1200`.
_STEP = re.compile(r"(?:.*_)?(\d+)")
#: Of the several items of one step, the one that has the parameters.
_ITEMS = "params", "model", "state", "train_state", "default", "items"
#: Where people keep parameters in a saved tree. Flax's variables add a `params` of their own.
_PLACES: tuple[KeyPath, ...] = (
    ("params",),
    ("state", "params"),
    ("params", "params"),
    ("state", "params", "params"),
    ("model",),
    (),
)


def open_arrays(path: str, wanted: Sequence[Leaf], patience_s: float) -> list[LazyArray]:
    """The arrays under the top-level names that `wanted` has, with none of their values read."""

    def read(array: tensorstore.TensorStore, box: Box) -> HostArray:
        def attempt() -> HostArray:
            return np.asarray(array[boxes.to_slices(box)].read().result())

        return databases.read_patiently(attempt, path, patience_s)

    def chunks(leaf: Leaf, array: tensorstore.TensorStore) -> Iterator[Chunk]:
        shape = [size or 1 for size in array.chunk_layout.read_chunk.shape or ()]
        for box in orbax_files.chunks_of(leaf, shape):
            yield Chunk(box, functools.partial(read, array, box))

    opened = databases.read_patiently(lambda: list(_open(path, wanted)), path, patience_s)
    return [
        LazyArray(leaf, functools.partial(chunks, leaf, array), in_storage=True)
        for leaf, array in opened
    ]


def _open(path: str, wanted: Sequence[Leaf]) -> Iterator[tuple[Leaf, tensorstore.TensorStore]]:
    folder, context = _find_tree(storage.locate(path)), databases.new_context()
    tree = orbax_files.decode_tree((folder / orbax_files.TREE_FILE).read())
    if (folder / databases.MANIFEST_FILE).is_file():
        store = databases.open_database(folder, context)
    else:
        store = tensorstore.KvStore.open(folder.tensorstore_spec(), context=context).result()
    for stored, own in _as_ours(tree.paths, wanted).items():
        array = databases.open_array(
            store,
            orbax_files.array_name(stored),
            zarr3=tree.use_zarr3,
            has_gaps=not tree.stores_every_chunk,
        )
        yield Leaf(own, array.dtype.numpy_dtype.name, tuple(array.shape)), array


def _find_tree(folder: Location) -> Location:
    """The folder of the one pytree that is meant."""
    children = folder.children()
    if orbax_files.TREE_FILE in children:
        return folder
    steps = sorted((int(step[1]), child) for child in children if (step := _STEP.fullmatch(child)))
    for _, child in reversed(steps):
        if checkpoint_paths.is_whole(folder / child):
            return _find_tree(folder / child)
    items = [child for child in children if (folder / child / orbax_files.TREE_FILE).is_file()]
    items = [item for item in items if not item.startswith("step-") and "-tmp" not in item]
    if not items:
        raise Damaged(f"{folder} is not a checkpoint of Podyard's or of Orbax's")
    if not (usual := [item for item in _ITEMS if item in items]) and len(items) > 1:
        raise InvalidInput(f"{folder} holds {', '.join(items)}; add one of them to the path")
    return folder / (usual or items)[0]


def _as_ours(paths: Sequence[KeyPath], wanted: Sequence[Leaf]) -> dict[KeyPath, KeyPath]:
    """For each stored path that is of use, the path that Podyard would have given it."""
    roots = {leaf.path[0] for leaf in wanted}
    renamed = {path: path for path in paths if path and path[0] in roots}
    for root in sorted(roots & {"params", "state"})[:1]:
        first = next(tuple(map(str, leaf.path[1:])) for leaf in wanted if leaf.path[0] == root)
        for place in ((root,), *_PLACES):
            if (*place, *first) in paths:
                others = {path: own for path, own in renamed.items() if own[0] != root}
                under = (path for path in paths if path[: len(place)] == place)
                return others | {path: (root, *path[len(place) :]) for path in under}
    return renamed
