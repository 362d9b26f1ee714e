"""What a script's snapshot holds: the arguments of one `save`, as a state of named arrays.

The first array is the table of contents. It has all that is small: each tree's structure and plain
values, and the files of the items that are no trees. Hosts with the same shards fill each other's
snapshots, so the table is the same on all, and has every worker's files. As in Orbax, a value that
is not on devices is taken from process 0.
"""

import functools
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import jax
import msgspec
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from podyard_executor.common.snapshot_slots import hash_of
from podyard_executor.worker.script import iterators, orbax_internals
from podyard_executor.worker.script.votes import ScriptGang
from podyard_executor.worker.state.arrays import (
    KeyPath,
    Leaf,
    Manifest,
    ProgramState,
    PyTree,
    StateArray,
    is_key,
    raw_bytes,
)
from podyard_proto.base import Value

#: A host's array up to this size goes in the table. A larger one must be the same on all hosts.
_SMALL_BYTES = 2**16
#: All workers' files pass through the gang's key-value store.
_MOST_FILE_BYTES = 2**24


class Unsupported(Exception):
    """A `save` has something that snapshots cannot hold, or a `restore` asks for more than they do.

    Orbax then does the work, by way of storage.
    """


class LeafEntry(Value, frozen=True, omit_defaults=True):
    """One leaf of a tree, or a node with no children."""

    path: KeyPath
    kind: Literal["jax", "numpy", "plain"]
    #: An array is either one of the snapshot's, or these bytes.
    index: int | None = None
    data: bytes = b""
    dtype: str = ""
    shape: tuple[int, ...] = ()
    #: For a typed random key, the name of its generator.
    key_impl: str = ""
    #: An index into the table's shardings.
    sharding: int | None = None
    #: A plain value, as JSON.
    value: str = ""


class Item(Value, frozen=True, omit_defaults=True):
    """One item of a `Composite`: a tree, or the files that its handler writes."""

    handler: str
    entries: tuple[LeafEntry, ...] | None = None
    files: dict[str, bytes] = {}
    is_json: bool = False
    #: See `iterators.outline`.
    outline: str = ""
    custom_metadata: str = "null"


class SnapshotContents(Value, frozen=True):
    """The table of contents of a script's snapshot."""

    #: The manager's folder, as one that is in the job's working folder is named on any host.
    directory: str
    #: Where the step belongs in storage.
    step_folder: str
    has_one_item: bool
    items: dict[str, Item]
    #: Each as Orbax writes it.
    shardings: list[str]
    devices: int
    custom_metadata: str


class _Offer(Value, frozen=True):
    """What one worker brings to a snapshot."""

    error: str = ""
    #: A hash of what must be the same on all workers.
    agreement: int = 0
    files: dict[str, dict[str, bytes]] = {}
    outlines: dict[str, str] = {}
    #: From process 0 only.
    contents: SnapshotContents | None = None


def read_contents(state: ProgramState) -> SnapshotContents:
    return msgspec.json.decode(np.asarray(state.arrays[0]).tobytes(), type=SnapshotContents)


def flatten(tree: PyTree) -> tuple[list[tuple[KeyPath, Any]], Any]:
    """A tree's leaves and empty nodes, by their paths as Orbax stores them, and its structure."""
    found, structure = jax.tree_util.tree_flatten_with_path(tree, is_leaf=is_empty)
    return [(tuple(map(_key, path)), leaf) for path, leaf in found], structure


def is_empty(node: object) -> bool:
    return node is None or (isinstance(node, dict | list | tuple) and not node)


def _key(entry: Any) -> str | int:
    if isinstance(entry, jax.tree_util.SequenceKey):
        return int(entry.idx)
    return str(entry.name if isinstance(entry, jax.tree_util.GetAttrKey) else entry.key)


def capture(
    manager: Any,
    gang: ScriptGang,
    directory: str,
    step: int,
    args: Mapping[str, Any] | Exception,
    custom_metadata: object,
) -> ProgramState:
    """The state of one `save`, which has `args` for its items. No array on a device is copied.

    All workers call this together, and either all or none raise `Unsupported`.
    """
    packer = _Packer()
    try:
        if isinstance(args, Exception):
            raise args
        items = {name: packer.item(manager, name, args[name]) for name in sorted(args)}
        contents = SnapshotContents(
            directory,
            str(orbax_internals.step_folder(manager, step)),
            orbax_internals.has_one_item(manager, False),
            items,
            list(packer.shardings),
            jax.device_count(),
            json.dumps(custom_metadata),
        )
        own = _Offer(
            agreement=hash_of(repr((step, directory, packer.agreed)).encode()),
            files={name: item.files for name, item in items.items() if not item.is_json},
            outlines={name: item.outline for name, item in items.items()},
            contents=contents if jax.process_index() == 0 else None,
        )
    except Exception as error:  # A handler may raise anything, and its peers must hear of it.
        own = _Offer(str(error) if isinstance(error, Unsupported) else repr(error))
    table = msgspec.json.encode(_merge(gang.gather("contents", own, _Offer)))
    arrays = [np.frombuffer(table, np.uint8), *packer.arrays]
    leaves = (Leaf((i,), array.dtype.name, array.shape) for i, array in enumerate(arrays))
    return ProgramState(step, Manifest(tuple(leaves), {}), arrays)


def _merge(offers: Sequence[_Offer]) -> SnapshotContents:
    if error := next((offer.error for offer in offers if offer.error), ""):
        raise Unsupported(error[:500])
    if len({offer.agreement for offer in offers}) > 1:
        raise Unsupported("the workers save different steps, trees or large NumPy arrays")
    contents = next(offer.contents for offer in offers if offer.contents)
    for name, item in contents.items.items():
        files = dict(item.files)
        for offer in offers:
            for path, data in offer.files.get(name, {}).items():
                if files.setdefault(path, data) != data:
                    raise Unsupported(f"the workers write different bytes to {name}/{path}")
        outline = iterators.common_outline([offer.outlines[name] for offer in offers])
        contents.items[name] = msgspec.structs.replace(item, files=files, outline=outline)
    return contents


class _Packer:
    """Describes items one after another, and collects their arrays."""

    def __init__(self) -> None:
        self.arrays: list[StateArray] = []
        self.shardings: dict[str, int] = {}
        self.agreed: list[object] = []

    def item(self, manager: Any, name: str, args: Any) -> Item:
        handler = orbax_internals.handler_of(manager, name, args)
        kind, typestr = type(handler), handler.typestr()
        self.agreed.append((name, typestr))
        if kind in (ocp.StandardCheckpointHandler, ocp.PyTreeCheckpointHandler):
            entries = tuple(self._entry(*found) for found in flatten(args.item)[0])
            if not (entries and entries[0].path):
                raise Unsupported(f"{name} is not a tree")
            noted = json.dumps(getattr(args, "custom_metadata", None))
            return Item(typestr, entries, custom_metadata=noted)
        if kind is ocp.JsonCheckpointHandler:
            files = {orbax_internals.json_file_name(handler): json.dumps(args.item).encode()}
            return Item(typestr, files=_bounded(name, files), is_json=True)
        if isinstance(handler, ocp.AsyncCheckpointHandler):
            raise Unsupported(
                f"{name} is saved by {kind.__name__}; put it in a StandardSave or a JsonSave"
            )
        with tempfile.TemporaryDirectory() as folder:
            handler.save(epath.Path(folder), args=args)
            paths = filter(Path.is_file, Path(folder).rglob("*"))
            files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        outline = iterators.outline(getattr(args, "item", None))
        return Item(typestr, files=_bounded(name, files), outline=outline)

    def _entry(self, path: KeyPath, leaf: Any) -> LeafEntry:
        if is_empty(leaf) or type(leaf) in (bool, int, float, str):
            # Orbax gives an empty named tuple back as None.
            value = None if hasattr(leaf, "_fields") else leaf
            self.agreed.append(path)
            return LeafEntry(path, "plain", value=json.dumps(value))
        if isinstance(leaf, jax.Array):
            key_impl = str(jax.random.key_impl(leaf)) if is_key(leaf) else ""
            sharding = self._sharding(leaf.sharding)
            array: StateArray = jax.random.key_data(leaf) if key_impl else leaf
            if array.is_fully_addressable and jax.process_count() > 1:
                array, sharding = np.asarray(array), None
            return self._array(LeafEntry(path, "jax", key_impl=key_impl, sharding=sharding), array)
        if isinstance(leaf, np.ndarray | np.generic) and leaf.dtype.kind not in "OUSMm":
            return self._array(LeafEntry(path, "numpy"), np.asarray(leaf))
        raise Unsupported(f"{'/'.join(map(str, path))} is a {type(leaf).__name__}")

    def _array(self, entry: LeafEntry, array: StateArray) -> LeafEntry:
        entry = msgspec.structs.replace(entry, dtype=array.dtype.name, shape=array.shape)
        is_on_host = isinstance(array, np.ndarray)
        if is_on_host and array.nbytes <= _SMALL_BYTES:
            self.agreed.append(entry.path)
            return msgspec.structs.replace(entry, data=array.tobytes())
        is_compared = is_on_host and jax.process_count() > 1
        self.agreed.append((entry, is_compared and hash_of(raw_bytes(array))))
        self.arrays.append(array)
        return msgspec.structs.replace(entry, index=len(self.arrays))

    def _sharding(self, sharding: jax.sharding.Sharding) -> int | None:
        if not isinstance(sharding, jax.sharding.NamedSharding):
            return None
        return self.shardings.setdefault(_serialized(sharding), len(self.shardings))


@functools.lru_cache(maxsize=256)
def _serialized(sharding: jax.sharding.NamedSharding) -> str:
    described = ocp.metadata.NamedShardingMetadata.from_jax_sharding(sharding)
    return str(described.to_serialized_string())


def _bounded(name: str, files: dict[str, bytes]) -> dict[str, bytes]:
    if sum(map(len, files.values())) * jax.process_count() > _MOST_FILE_BYTES:
        raise Unsupported(f"{name} takes over {_MOST_FILE_BYTES >> 20} MiB on all workers together")
    return files
