"""A host's place in its pod's grid: measured once for each boot, then kept in a file."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

import msgspec

from podyard_executor.hardware import sysfs
from podyard_proto.base import Count, Value
from podyard_proto.inventory import HostInfo
from podyard_shared import atomic
from podyard_shared.topology.accelerators import HOST_BLOCK, Sides

_FILE = "coordinates.json"
_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")


class _Measured(Value, frozen=True):
    """A stored measurement. It holds while the pod, its topology and the boot are the same."""

    pod: str
    topology: str | None
    #: Maintenance keeps a pod's disks and names, but may bring it back on other hardware.
    boot: str
    coordinates: tuple[Count, Count, Count]


def place_of(chips: Sequence[Sequence[int]]) -> Sides:
    """A host's coordinates, from its chips'. Raises `ValueError` if the chips are not one block."""
    x, y, z = (min(chip[axis] for chip in chips) // HOST_BLOCK[axis] for axis in range(3))
    wide, deep, _ = HOST_BLOCK
    block = {(x * wide + dx, y * deep + dy, z) for dx in range(wide) for dy in range(deep)}
    if set(map(tuple, chips)) != block:
        raise ValueError(f"its chips, at {list(chips)}, are not one block of 2x2")
    return x, y, z


def load(folder: Path, info: HostInfo) -> Sides | None:
    """The stored coordinates, if there are any and they still hold."""
    with contextlib.suppress(OSError, UnicodeError, msgspec.DecodeError):
        kept = msgspec.json.decode((folder / _FILE).read_bytes(), type=_Measured)
        if kept == _record(info, kept.coordinates):
            return kept.coordinates
    return None


def store(folder: Path, info: HostInfo, place: Sides) -> None:
    atomic.write(folder / _FILE, msgspec.json.encode(_record(info, place)))


def _record(info: HostInfo, place: Sides) -> _Measured:
    return _Measured(info.pod, info.pod_topology, sysfs.read(_BOOT_ID), place)
