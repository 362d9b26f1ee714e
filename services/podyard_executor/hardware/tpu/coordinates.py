"""A host's place in its pod's grid: measured once, then kept. A worker id does not give it."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from podyard_executor.hardware import sysfs
from podyard_proto.base import Count, Value
from podyard_proto.inventory import HostInfo
from podyard_shared.topology.accelerators import HOST_BLOCK, Sides

_FILE = "coordinates.json"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Measured(Value, frozen=True):
    pod: str
    topology: str | None
    #: Maintenance keeps a pod's disks and names, but may bring it back on other hardware.
    boot: str
    coordinates: tuple[Count, Count, Count]


def place_of(chips: Sequence[Sequence[int]]) -> Sides:
    """From the coordinates of a host's chips. Raises `ValueError` if they are not one block."""
    x, y, z = (min(chip[axis] for chip in chips) // HOST_BLOCK[axis] for axis in range(3))
    wide, deep, _ = HOST_BLOCK
    block = {(x * wide + dx, y * deep + dy, z) for dx in range(wide) for dy in range(deep)}
    if set(map(tuple, chips)) != block:
        raise ValueError(f"its chips, at {list(chips)}, are not one block of 2x2")
    return x, y, z


def recall(folder: Path, info: HostInfo) -> Sides | None:
    with contextlib.suppress(OSError, UnicodeError, msgspec.DecodeError):
        kept = msgspec.json.decode((folder / _FILE).read_bytes(), type=_Measured)
        if kept == _record(info, kept.coordinates):
            return kept.coordinates
    return None


def keep(folder: Path, info: HostInfo, place: Sides) -> None:
    draft = (folder / _FILE).with_suffix(".partial")
    draft.write_bytes(msgspec.json.encode(_record(info, place)))
    draft.replace(folder / _FILE)


def _record(info: HostInfo, place: Sides) -> _Measured:
    return _Measured(info.pod, info.pod_topology, sysfs.read(_BOOT_ID), place)
