"""Checkpoints: a state as a plain Orbax pytree, with our notes in its custom metadata."""

import contextlib
import functools
import os
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
import xxhash
from etils import epath

from podyard_executor.common import checkpoint_paths
from podyard_executor.common.slots import Damaged
from podyard_executor.worker.forms.map import result
from podyard_executor.worker.state import arrays as states
from podyard_executor.worker.state import lazy_arrays, orbax_handler
from podyard_executor.worker.state.arrays import Array, KeyPath, Leaf, Manifest, ProgramState
from podyard_executor.worker.state.lazy_arrays import Box, LazyArray, Stored
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput, suggest

FORMAT = 1
_READERS = 8


class Notes(Value, frozen=True):
    format: int
    step: int
    manifest: Manifest
    #: For each leaf, the shape of its tiles and the checksum of each, in row-major order.
    tiles: list[tuple[int, ...]]
    checksums: list[list[str]]


def write(path: str, state: ProgramState) -> None:
    """The folder gets its name only once it is whole. Lazy arrays go a tile at a time."""
    leaves = state.manifest.leaves
    checksums: dict[Leaf, list[str]] = {leaf: [] for leaf in leaves}
    tiles, arrays = [], []
    for leaf, array in zip(leaves, state.arrays, strict=True):
        tiles.append(orbax_handler.tile_of(array) if isinstance(array, LazyArray) else leaf.shape)
        if leaf.nbytes and not isinstance(array, LazyArray):
            checksums[leaf].append(_checksum(array))
        # Orbax refuses an empty array; the manifest is enough to make one again.
        arrays.append(array if leaf.nbytes else None)
    notes = msgspec.json.decode(
        msgspec.json.encode(Notes(FORMAT, state.step, state.manifest, tiles, []))
    )
    # Orbax writes the notes last, by when these lists are full.
    notes["checksums"] = list(checksums.values())
    streamed = orbax_handler.TiledArrayHandler(
        lambda leaf, tile: checksums[leaf].append(_checksum(tile))
    )
    # Nothing changes the arrays while they are written, so Orbax need not copy them.
    plain = ocp.type_handlers.NumpyHandler(deepcopy_host_arrays=False)
    _checkpointer((np.ndarray, plain), (LazyArray, streamed)).save(
        checkpoint_paths.locate(path),
        _nest(zip(leaves, arrays, strict=True)),
        custom_metadata={"podyard": notes},
    )


def read(path: str, only: Sequence[str] | None = None, *, lazily: bool = False) -> ProgramState:
    """A checkpoint, or the newest in a job's folder. Raises `Damaged` or `InvalidInput`."""
    checkpointer = _checkpointer((np.ndarray, orbax_handler.TiledArrayHandler()))
    with _reading(path):
        found = checkpoint_paths.find_checkpoint(path)
        notes = _notes(found, checkpointer.metadata(found).custom_metadata)
        wanted = [
            entry
            for entry in zip(notes.manifest.leaves, notes.tiles, notes.checksums, strict=True)
            if only is None or entry[0].path[0] in only
        ]
        stored = [(leaf, 0 if leaf.nbytes else None) for leaf, _, _ in wanted]
        item = _nest(stored)
        stores = jax.tree.leaves(item) and checkpointer.restore(
            found,
            args=ocp.args.PyTreeRestore(
                item=item,
                restore_args=jax.tree.map(lambda _: ocp.RestoreArgs(np.ndarray), item),
                partial_restore=only is not None,
            ),
        )

    def get(leaf: Leaf, box: Box, checksum: str) -> Array:
        with _reading(path):
            store = functools.reduce(lambda node, key: node[key], leaf.path, stores)
            tile = np.asarray(store[lazy_arrays.index_of(box)].read().result())
        if _checksum(tile) != checksum:
            raise Damaged(f"{leaf.name} in the checkpoint {path} fails its checksum")
        return tile

    def tiles(leaf: Leaf, tile: Sequence[int], checksums: Sequence[str]) -> Iterator[Stored]:
        boxes = lazy_arrays.tiles(lazy_arrays.whole(leaf.shape), tile)
        for box, checksum in zip(boxes, checksums, strict=False):
            yield box, functools.partial(get, leaf, box, checksum)

    arrays = [LazyArray(entry[0], functools.partial(tiles, *entry)) for entry in wanted]
    manifest = Manifest(tuple(array.leaf for array in arrays), notes.manifest.recipe)
    return ProgramState(notes.step, manifest, arrays if lazily else _all_of(arrays))


def parameters(leaves: Sequence[Leaf], path: str, *, lazily: bool = False) -> list[Any]:
    """For `init_from`. It is all one whether they are `params` or a `Step`'s `state/params`."""

    def bare(leaf: Leaf) -> Leaf:
        is_nested = leaf.path[:2] == ("state", "params")
        return msgspec.structs.replace(leaf, path=leaf.path[is_nested:])

    wanted = [bare(leaf) for leaf in leaves]
    roots = {leaf.path[0] for leaf in wanted}
    stored = read(path, lazily=True).arrays
    theirs = [array for array in stored if bare(array.leaf).path[0] in roots]
    state = ProgramState(0, Manifest(tuple(bare(array.leaf) for array in theirs), {}), theirs)
    arrays = arrays_for(wanted, state, path)
    return arrays if lazily else _all_of(arrays)


def _all_of(arrays: Sequence[Any]) -> list[Array]:
    with ThreadPoolExecutor(_READERS) as pool:
        return list(pool.map(np.asarray, arrays))


@contextlib.contextmanager
def _reading(path: str) -> Iterator[None]:
    try:
        yield
    except (InvalidInput, Damaged):
        raise
    except Exception as error:  # Orbax and TensorStore raise all kinds.
        cause = str(error).partition("\n")[0][:300]
        raise Damaged(f"cannot read the checkpoint {path}: {cause}") from error


def arrays_for(leaves: Sequence[Leaf], state: ProgramState, source: str) -> list[Array]:
    """The state's arrays for these leaves, or an error that says how the models differ."""
    stored = {leaf.name: a for leaf, a in zip(state.manifest.leaves, state.arrays, strict=True)}
    other = f"the checkpoint {source} is of another model"
    for leaf in leaves:
        if (array := stored.get(leaf.name)) is None:
            raise InvalidInput(f"{other}: it has no {leaf.name}")
        if (array.shape, array.dtype.name) != (leaf.shape, leaf.dtype):
            raise InvalidInput(
                f"{other}: its {leaf.name} is {array.dtype.name}{list(array.shape)}, "
                f"not {leaf.dtype}{list(leaf.shape)}"
            )
    if extra := sorted(stored.keys() - {leaf.name for leaf in leaves}):
        raise InvalidInput(f"{other}: it also has {extra[0]}")
    return [stored[leaf.name] for leaf in leaves]


def load(
    checkpoint: str | os.PathLike[str],
    like: dict[str, Any] | None = None,
    only: str | Iterable[str] | None = None,
) -> dict[str, Any]:
    """A checkpoint as a dict of NumPy trees: `params` and `opt_state`, or `only` some of them.

    The trees are dicts and lists. For those that `like` has too, they take its types, such as
    optax's states and typed keys. Raises `ValueError` if the checkpoint cannot be used.
    """
    path = os.fspath(checkpoint)
    names = None if only is None else [only] if isinstance(only, str) else list(only)
    try:
        if (state := read(path, result.PARTS)).arrays:
            return _only(_nest(result.present(state, path)), names, path)
        state = read(path, names)
    except Damaged as error:
        raise InvalidInput(str(error)) from error
    pairs = list(zip(state.manifest.leaves, state.arrays, strict=True))
    trees: dict[str, Any] = _nest(pairs) or {}
    if "params" in trees and names is None:
        trees.setdefault("opt_state", [])  # Plain SGD has no state.
    for name in names or ():
        if name not in trees:
            raise InvalidInput(
                f"{path} has no {name!r}; {suggest(name, ['params', 'opt_state', 'state'])}"
            )
    if like is not None and not (isinstance(like, dict) and like.keys() & trees.keys()):
        raise InvalidInput(f"`like` must be a dict with some of the keys {sorted(trees)}")
    for name in (like or {}).keys() & trees.keys():
        assert like is not None
        part = [pair for pair in pairs if pair[0].path[0] == name]
        stored = ProgramState(0, Manifest(tuple(p[0] for p in part), {}), [p[1] for p in part])
        arrays = arrays_for(states.describe({name: like[name]}), stored, path)
        trees[name] = states.from_arrays(like[name], arrays)
    return trees


def _only(trees: dict[str, Any], names: list[str] | None, path: str) -> dict[str, Any]:
    for name in names or ():
        if name not in trees:
            raise InvalidInput(f"{path} has no {name!r}; it has {', '.join(trees)}")
    return {name: trees[name] for name in names or trees}


def _checkpointer(*for_types: tuple[type, Any]) -> Any:
    # One process reads or writes alone, even where it is one of a gang.
    me = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
    handlers = ocp.type_handlers.create_type_handler_registry(
        *for_types,
        (jax.Array, ocp.type_handlers.ArrayHandler()),
    )
    handler = ocp.PyTreeCheckpointHandler(
        type_handler_registry=handlers, multiprocessing_options=alone
    )
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _notes(path: epath.Path, metadata: dict[str, Any] | None) -> Notes:
    notes = (metadata or {}).get("podyard")
    if not isinstance(notes, dict):
        raise Damaged(f"{path} is not a checkpoint that Podyard wrote")
    if notes["format"] > FORMAT:
        raise InvalidInput(
            f"{path} has format {notes['format']}; this Podyard reads up to {FORMAT}"
        )
    return msgspec.convert(notes, Notes)


def _checksum(array: Array) -> str:
    return xxhash.xxh3_64_hexdigest(states.raw_bytes(array))


def _nest(pairs: Iterable[tuple[Leaf, Any]]) -> Any:
    """Dicts and lists from paths. A place in a list that no path names holds None."""

    def insert(node: Any, path: KeyPath, value: Any) -> Any:
        if not path:
            return value
        key = path[0]
        if isinstance(key, int):
            node = node or []
            node += [None] * (key + 1 - len(node))
        else:
            node = node or {}
            node.setdefault(key, None)
        node[key] = insert(node[key], path[1:], value)
        return node

    root = None
    for leaf, value in pairs:
        root = insert(root, leaf.path, value)
    return root
