"""What Podyard stores in a checkpoint beside the arrays."""

from collections.abc import Mapping

import jax
import msgspec
import numpy as np

from podyard_executor.common.snapshot_slots import Damaged, hash_of
from podyard_executor.worker.state.arrays import HostArray, Manifest, raw_bytes
from podyard_proto.base import Value
from podyard_proto.parsing import InvalidInput

FORMAT = 1
#: Our key in Orbax's custom metadata.
KEY = "podyard"


class Metadata(Value, frozen=True):
    """The description of a checkpoint. Its fields are a stored format."""

    format: int
    step: int
    manifest: Manifest
    #: For each leaf, the shape of its chunks.
    chunk_shapes: list[tuple[int, ...]] = msgspec.field(name="tiles")
    #: For each leaf, the checksum of each chunk, in row-major order.
    checksums: list[list[str]]


def parse(custom_metadata: Mapping[str, object] | None, path: str) -> Metadata:
    """Raises `Damaged` if the checkpoint is not Podyard's, and `InvalidInput` if it is too new."""
    stored = (custom_metadata or {}).get(KEY)
    if not isinstance(stored, dict):
        raise Damaged(
            f"{path} is not a checkpoint that a Podyard program wrote; only init_from takes "
            "others, and Orbax reads a script's own"
        )
    if stored["format"] > FORMAT:
        raise InvalidInput(
            f"{path} has format {stored['format']}; this Podyard reads up to {FORMAT}"
        )
    return msgspec.convert(stored, Metadata)


def is_stored_as_it_is(dtype: np.dtype[np.generic]) -> bool:
    return bool(jax.dtypes.itemsize_bits(dtype) >= 8)


def stored_bytes(chunk: HostArray) -> memoryview:
    """A chunk's bytes. A value of under 8 bits takes a byte, whose other bits are cleared."""
    data = raw_bytes(chunk)
    if (bits := jax.dtypes.itemsize_bits(chunk.dtype)) < 8:
        return raw_bytes(np.frombuffer(data, np.uint8) & np.uint8(2**bits - 1))
    return data


def checksum(chunk: HostArray) -> str:
    return as_text(hash_of(stored_bytes(chunk)))


def as_text(checksum: int) -> str:
    return f"{checksum:016x}"
