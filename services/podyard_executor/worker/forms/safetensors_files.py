"""Safetensors files as memory maps: one file, or the shards in which a large model is published.

The `safetensors` package cannot give 8-bit floats to NumPy. The format is only a length, a header
in JSON and the arrays' bytes, so it is mapped here.
"""

import math
import os
import re
from pathlib import Path

import jax.numpy as jnp
import msgspec
import numpy as np

from podyard_executor.worker.state.arrays import HostArray
from podyard_proto.parsing import InvalidInput

_DTYPES = {
    "BOOL": "bool", "BF16": "bfloat16", "F16": "float16", "F32": "float32", "F64": "float64",
    "I8": "int8", "I16": "int16", "I32": "int32", "I64": "int64", "C64": "complex64",
    "U8": "uint8", "U16": "uint16", "U32": "uint32", "U64": "uint64",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E8M0": "float8_e8m0fnu",
    "F8_E4M3FNUZ": "float8_e4m3fnuz", "F8_E5M2FNUZ": "float8_e5m2fnuz",
}  # fmt: skip
#: The format's own limit.
_MOST_HEADER_BYTES = 100_000_000
_SHARD_NAME = re.compile(r".*-\d+-of-(\d+)\.safetensors")


class _Tensor(msgspec.Struct):
    """An entry of a file's header."""

    dtype: str
    shape: tuple[int, ...]
    data_offsets: tuple[int, int]


class _Index(msgspec.Struct):
    """A model's `.safetensors.index.json`."""

    #: The file of each tensor.
    weight_map: dict[str, str]


def open_tensors(path: str | os.PathLike[str]) -> dict[str, HostArray]:
    """The arrays, by name, of a file, an index, or a folder with either. None of them is read."""
    found = Path(path).expanduser()
    try:
        if found.is_dir():
            return _open_folder(found)
        return _open_index(found) if found.suffix == ".json" else _open_file(found)
    except (OSError, ValueError, msgspec.DecodeError) as error:
        raise InvalidInput(f"cannot read the weights in {path}: {error}") from None


def dtype_of(code: str, name: str) -> np.dtype[np.generic]:
    if code not in _DTYPES:
        raise InvalidInput(f"{name} has the type {code}, which Podyard cannot unpack")
    return jnp.dtype(_DTYPES[code])


def _open_folder(folder: Path) -> dict[str, HostArray]:
    indices = sorted(folder.glob("[!.]*.safetensors.index.json"))
    files = sorted(folder.glob("[!.]*.safetensors"))
    if len(indices) == 1:
        return _open_index(indices[0])
    if len(files) == 1 and not _SHARD_NAME.fullmatch(files[0].name):
        return _open_file(files[0])
    if not files:
        raise ValueError("it has no .safetensors file")
    shards = [_SHARD_NAME.fullmatch(file.name) for file in files]
    if indices or not all(shard and int(shard[1]) == len(files) for shard in shards):
        names = ", ".join(file.name for file in (indices or files)[:5])
        raise ValueError(f"it has {names}, which are not one whole model; name a file or an index")
    return {name: array for file in files for name, array in _open_file(file).items()}


def _open_index(path: Path) -> dict[str, HostArray]:
    index = msgspec.json.decode(path.read_text("utf-8-sig"), type=_Index)
    files = {file: _open_file(path.parent / file) for file in set(index.weight_map.values())}
    for name, file in index.weight_map.items():
        if name not in files[file]:
            raise ValueError(f"the index puts {name} in {file}, which does not have it")
    return {name: files[file][name] for name, file in index.weight_map.items()}


def _open_file(path: Path) -> dict[str, HostArray]:
    content = np.memmap(path, np.uint8, "r")
    header_bytes = int.from_bytes(content[:8].tobytes(), "little")
    if header_bytes > min(len(content) - 8, _MOST_HEADER_BYTES):
        raise ValueError(f"{path.name} is not a safetensors file, or is only a Git LFS pointer")
    header = msgspec.json.decode(content[8:][:header_bytes].tobytes(), type=dict[str, msgspec.Raw])
    header.pop("__metadata__", None)
    arrays: dict[str, HostArray] = {}
    for name, entry in header.items():
        tensor = msgspec.json.decode(entry, type=_Tensor)
        dtype = dtype_of(tensor.dtype, name)
        raw = content[8 + header_bytes :][slice(*tensor.data_offsets)]
        if len(raw) != math.prod(tensor.shape) * dtype.itemsize:
            raise ValueError(f"{path.name} is cut short in {name}")
        arrays[name] = raw.view(dtype).reshape(tensor.shape)
    return arrays
