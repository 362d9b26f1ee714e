"""From a script's snapshot to what Orbax's `restore` would have given for that step.

The usual requests are served from memory. For any other, such as padding or transforms, or one
that does not match what was saved, this raises `Unsupported`, and leaves the answer to Orbax.
"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podyard_executor.worker.script import iterators, orbax_internals
from podyard_executor.worker.script.snapshot_format import (
    Item,
    LeafEntry,
    SnapshotContents,
    Unsupported,
    flatten,
    is_empty,
)
from podyard_executor.worker.state.arrays import (
    Leaf,
    ProgramState,
    PyTree,
    StateArray,
    is_key,
    nest,
)


class _Wish(NamedTuple):
    """How a leaf is asked for. Whatever is `None` is to be as it was saved."""

    type: Any = None
    dtype: Any = None
    shape: tuple[int, ...] | None = None
    sharding: Any = None


def stored_array(state: ProgramState, entry: LeafEntry) -> StateArray:
    """An entry's array: NumPy's if it is in the table, and else a lazy one."""
    if entry.index is not None:
        return state.arrays[entry.index]
    return np.frombuffer(entry.data, jnp.dtype(entry.dtype)).reshape(entry.shape).copy()


def nested(entries: Mapping[LeafEntry, object]) -> PyTree:
    """The dicts and lists that Orbax gives where it is not shown a tree."""
    return nest((Leaf(entry.path, "", ()), value) for entry, value in entries.items())


def restore_files(manager: Any, name: str, item: Item, args: Any) -> Any:
    """Restore an item that is no tree, by its own handler."""
    if item.is_json and (args is None or type(args) is ocp.args.JsonRestore):
        return json.loads(next(iter(item.files.values())))
    if args is None or item.is_json:
        raise Unsupported(f"{name} is restored in another way than it was saved")
    files, size = item.files, jax.process_count()
    if iterators.saved_size(files) not in (None, size):
        files = iterators.resized(name, files, item.outline, getattr(args, "item", None), size)
    with tempfile.TemporaryDirectory() as folder:
        for path, data in files.items():
            Path(folder, path).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, path).write_bytes(data)
        handler = orbax_internals.handler_of(manager, name, args)
        return handler.restore(epath.Path(folder), args=args)


class TreeRestorer:
    """Restores one tree. Making it only checks the request, and `restore` reads the arrays."""

    def __init__(
        self, state: ProgramState, contents: SnapshotContents, item: Item, args: Any
    ) -> None:
        self._state, self._contents = state, contents
        self._fallback = getattr(args, "fallback_sharding", None)
        if args is not None and type(args) not in (
            ocp.args.StandardRestore,
            ocp.args.PyTreeRestore,
        ):
            raise Unsupported(f"a tree is restored by {type(args).__name__}")
        extras = "transforms", "legacy_transform_fn", "support_layout"
        if any(getattr(args, name, None) not in (None, False) for name in extras):
            raise Unsupported("the restore transforms the tree, or chooses layouts")
        saved = {_name(entry.path): entry for entry in item.entries or ()}
        like = args and args.item
        self._structure: Any
        leaves, self._structure = flatten(like) if like is not None else ([], None)
        asked = {_name(path): leaf for path, leaf in leaves} if like is not None else saved
        is_partial = getattr(args, "partial_restore", False)
        if asked.keys() - saved.keys() or (len(asked) != len(saved) and not is_partial):
            raise Unsupported("the tree that is asked for is not the one that was saved")
        wishes: dict[tuple[str, ...], _Wish] = {}
        if type(args) is ocp.args.StandardRestore and like is not None:
            wishes = {name: _wish_like(leaf) for name, leaf in asked.items()}
        elif (restore_args := getattr(args, "restore_args", None)) is not None:
            wishes = {_name(path): _wish_of(leaf) for path, leaf in flatten(restore_args)[0]}
            if asked.keys() - wishes.keys():
                raise Unsupported("restore_args does not match the tree")
        #: In the order of the tree's leaves.
        self._wishes = {saved[name]: wishes.get(name, _Wish()) for name in asked}
        #: The tree's own empty nodes, which keep their types.
        self._empty = {saved[_name(path)]: leaf for path, leaf in leaves if is_empty(leaf)}
        for entry, wish in self._wishes.items():
            is_plain = entry.kind == "plain"
            was_empty = is_plain and is_empty(json.loads(entry.value))
            if like is not None and was_empty != (entry in self._empty):
                raise Unsupported(f"{_name(entry.path)} is empty in only one of the trees")
            if wish.shape not in (None, entry.shape) and not entry.key_impl:
                raise Unsupported(f"{_name(entry.path)} is asked for in another shape")
            if entry.shape and wish.type in (bool, int, float, str):
                raise Unsupported(f"{_name(entry.path)} is asked for as a plain value")

    def restore(self) -> PyTree:
        """Raises `Damaged` if some of the snapshot cannot be read."""
        values = {
            entry: self._empty[entry] if entry in self._empty else self._leaf(entry, wish)
            for entry, wish in self._wishes.items()
        }
        if self._structure is None:
            return nested(values)
        return jax.tree.unflatten(self._structure, list(values.values()))

    def _leaf(self, entry: LeafEntry, wish: _Wish) -> object:
        if entry.kind == "plain":
            value = json.loads(entry.value)
            if wish.type is None or is_empty(value) or isinstance(value, str):
                return value
            stored: StateArray = np.asarray(value)
        else:
            stored = stored_array(self._state, entry)
        dtype = stored.dtype if wish.dtype is None or entry.key_impl else wish.dtype
        kind = wish.type or (jax.Array if entry.kind == "jax" else np.ndarray)
        if kind is jax.ShapeDtypeStruct:
            kind = jax.Array if entry.kind == "jax" else np.ndarray
        if kind is not jax.Array:
            whole = np.asarray(stored).astype(dtype, copy=False)
            return whole if kind is np.ndarray else kind(whole.item())
        array = jax.make_array_from_callback(
            stored.shape,
            wish.sharding or self._saved_sharding(entry),
            lambda index: np.asarray(stored[index]).astype(dtype, copy=False),
        )
        return jax.random.wrap_key_data(array, impl=entry.key_impl) if entry.key_impl else array

    def _saved_sharding(self, entry: LeafEntry) -> jax.sharding.Sharding:
        """For an array that is given none. At another size the saved one means nothing."""
        if entry.sharding is None:
            return jax.sharding.SingleDeviceSharding(jax.local_devices()[0])
        if self._contents.devices == jax.device_count():
            described = json.loads(self._contents.shardings[entry.sharding])
            saved = ocp.metadata.NamedShardingMetadata.from_deserialized_dict(described)
            sharding: jax.sharding.Sharding = saved.to_jax_sharding()
            return sharding
        return self._fallback or NamedSharding(Mesh(jax.devices(), ("devices",)), PartitionSpec())


def _name(path: tuple[str | int, ...]) -> tuple[str, ...]:
    """Orbax tells an index from a key only by its text."""
    return tuple(map(str, path))


def _wish_like(leaf: Any) -> _Wish:
    """What a leaf of `StandardRestore`'s tree asks for."""
    if is_empty(leaf):
        return _Wish()
    if isinstance(leaf, jax.Array | jax.ShapeDtypeStruct):
        kind = jax.Array if leaf.sharding else jax.ShapeDtypeStruct
        return _Wish(
            kind, None if is_key(leaf) else leaf.dtype, leaf.shape, _concrete(leaf.sharding)
        )
    if type(leaf) is np.ndarray:
        return _Wish(np.ndarray, leaf.dtype, leaf.shape)
    if type(leaf) in (bool, int, float):
        return _Wish(type(leaf))
    raise Unsupported(f"a leaf is asked for as a {type(leaf).__name__}")


def _wish_of(args: Any) -> _Wish:
    """What a leaf of `PyTreeRestore`'s `restore_args` asks for."""
    if is_empty(args):
        return _Wish()
    if type(args) is ocp.ArrayRestoreArgs:
        sharding = args.sharding or (args.mesh and NamedSharding(args.mesh, args.mesh_axes))
        shape = args.global_shape and tuple(args.global_shape)
        return _Wish(jax.Array, args.dtype, shape, _concrete(sharding))
    kinds = None, jax.Array, np.ndarray, bool, int, float, str
    if type(args) is ocp.RestoreArgs and args.restore_type in kinds:
        return _Wish(args.restore_type, args.dtype)
    raise Unsupported(f"a leaf is asked for with {type(args).__name__}")


def _concrete(sharding: Any) -> jax.sharding.Sharding | None:
    is_abstract = isinstance(sharding, NamedSharding) and not isinstance(sharding.mesh, Mesh)
    if is_abstract or not isinstance(sharding, jax.sharding.Sharding | None):
        raise Unsupported("a sharding names no devices, or has a layout")
    return sharding
