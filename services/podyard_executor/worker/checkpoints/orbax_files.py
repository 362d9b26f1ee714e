"""The names and the JSON that make a folder an Orbax checkpoint."""

import dataclasses
import json
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import msgspec
import numpy as np
import tensorstore

from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import KeyPath, Leaf, PyTree, nest
from podyard_executor.worker.state.boxes import Box

TREE_FILE = "_METADATA"
CHECKPOINT_FILE = "_CHECKPOINT_METADATA"
_HANDLER = "orbax.checkpoint._src.handlers.pytree_checkpoint_handler.PyTreeCheckpointHandler"
_IN_LIST, _IN_DICT = 1, 2


def share_folder(number: int) -> str:
    return f"ocdbt.process_{number}"


def array_name(path: KeyPath) -> str:
    return ".".join(map(str, path))


def stored_paths(leaves: Sequence[Leaf]) -> list[KeyPath]:
    """Each leaf's path as Orbax sees it. This rule is part of the stored format.

    Orbax joins keys with dots, so `{"a.b": x, "a": {"b": y}}` would be one array. The later of two
    such leaves has `~` added to its last key.
    """
    paths, taken = [], set()
    for leaf in leaves:
        path = leaf.path
        while (name := array_name(path).rstrip("/")) in taken:
            path = (*path[:-1], f"{path[-1]}~")
        taken.add(name)
        paths.append(path)
    return paths


def header_key(name: str) -> str:
    return f"{name.removesuffix('/')}/.zarray"


def chunk_key(name: str, box: Box, chunk_shape: Sequence[int]) -> str:
    index = ".".join(str(start // size) for (start, _), size in zip(box, chunk_shape, strict=True))
    return f"{name.removesuffix('/')}/{index or 0}"


def chunks_of(leaf: Leaf, chunk_shape: Sequence[int]) -> list[Box]:
    """An array's chunks, in row-major order. An empty array has none."""
    return list(boxes.split(boxes.covering(leaf.shape), chunk_shape)) if leaf.nbytes else []


def array_header(leaf: Leaf, chunk_shape: Sequence[int], dtype: np.dtype[np.generic]) -> bytes:
    """Zarr's description of an array. Nothing is compressed, since weights hardly shrink.

    A type that TensorStore lacks, such as uint4, is stored as its bytes.
    """
    if dtype.type.__module__ == "numpy":
        stored = dtype.str
    else:
        stored = dtype.name if hasattr(tensorstore, dtype.name) else f"<u{dtype.itemsize}"
    header = {"zarr_format": 2, "shape": leaf.shape, "chunks": chunk_shape, "dtype": stored}
    plain = {"compressor": None, "filters": None, "fill_value": None}
    return msgspec.json.encode(header | plain | {"order": "C", "dimension_separator": "."})


@dataclasses.dataclass(frozen=True)
class Tree:
    """What `_METADATA` says."""

    #: The paths of the leaves that are stored as arrays.
    paths: list[KeyPath]
    use_ocdbt: bool
    use_zarr3: bool
    #: Older versions of Orbax left out a chunk that held only zeros.
    stores_every_chunk: bool


def encode_tree(leaves: Sequence[Leaf]) -> bytes:
    """Orbax refuses an empty array, so it sees `None` there."""
    renamed = (Leaf(path, "", ()) for path in stored_paths(leaves))
    tree = nest(zip(renamed, (leaf.nbytes > 0 for leaf in leaves), strict=True))
    entries = {
        str(tuple(map(str, path))): {
            "key_metadata": [
                {"key": str(key), "key_type": _IN_LIST if isinstance(key, int) else _IN_DICT}
                for key in path
            ],
            "value_metadata": {
                "value_type": "np.ndarray" if is_stored else "None",
                "skip_deserialize": not is_stored,
            },
        }
        for path, is_stored in _walk(tree or {}, ())
    }
    options = {"use_ocdbt": True, "use_zarr3": False, "store_array_data_equal_to_fill_value": True}
    return json.dumps({"tree_metadata": entries, **options, "custom_metadata": None}).encode()


def _walk(node: PyTree, path: KeyPath) -> Iterator[tuple[KeyPath, object]]:
    if not isinstance(node, dict | list):
        yield path, node
        return
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        yield from _walk(child, (*path, key))


def decode_tree(content: bytes) -> Tree:
    stored = json.loads(content)
    paths: list[KeyPath] = [
        tuple(key["key"] for key in entry["key_metadata"])
        for entry in stored["tree_metadata"].values()
        if not entry["value_metadata"]["skip_deserialize"]
        and entry["value_metadata"]["value_type"] != "string"
    ]
    return Tree(
        paths,
        stored.get("use_ocdbt") is not False,
        bool(stored.get("use_zarr3")),
        bool(stored.get("store_array_data_equal_to_fill_value")),
    )


def encode_checkpoint(custom: Mapping[str, object]) -> bytes:
    now = time.time_ns()
    described = {"item_handlers": _HANDLER, "metrics": {}, "performance_metrics": {}}
    times = {"init_timestamp_nsecs": now, "commit_timestamp_nsecs": now}
    # Orbax reads the file in the locale's encoding, so it must be ASCII.
    as_json = msgspec.json.decode(msgspec.json.encode(custom))
    return json.dumps(described | times | {"custom_metadata": as_json}).encode()


def decode_custom_metadata(content: bytes) -> dict[str, Any]:
    return json.loads(content).get("custom_metadata") or {}
