"""What Linux tells of a host in /sys and /proc. Whatever cannot be read counts as absent."""

import contextlib
import os
from collections.abc import Collection
from pathlib import Path
from typing import NamedTuple

#: A sensor that is not wired up reads 0, 127 or 255.
_PLAUSIBLE_CELSIUS = 1, 125


class PciDevice(NamedTuple):
    """One PCI function. Its ids are in hexadecimal, as Linux spells them."""

    address: str
    vendor: str
    device: str
    subsystem: str
    #: The class code, as in 0x030200.
    category: str
    iommu_group: str


def read(path: Path) -> str:
    """A small file's text, or nothing."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def pci_devices(root: Path) -> list[PciDevice]:
    """The host's PCI devices, in the order of their addresses."""
    return [
        PciDevice(
            folder.name,
            read(folder / "vendor"),
            read(folder / "device"),
            read(folder / "subsystem_device"),
            read(folder / "class"),
            Path(_link(folder / "iommu_group")).name,
        )
        for folder in sorted(root.glob("sys/bus/pci/devices/*"))
    ]


def hottest(root: Path) -> float | None:
    """The highest temperature among the hwmon sensors."""
    texts = map(read, root.glob("sys/class/hwmon/*/temp*_input"))
    readings = (int(text) / 1000 for text in texts if text.isdecimal())
    low, high = _PLAUSIBLE_CELSIUS
    return max((celsius for celsius in readings if low <= celsius <= high), default=None)


def holders(nodes: Collection[Path]) -> list[int]:
    """The processes that have one of these device files open. Only root sees other users'."""
    wanted, found = set(map(os.path.realpath, nodes)), []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError), os.scandir(process / "fd") as descriptors:
            if any(_link(descriptor.path) in wanted for descriptor in descriptors):
                found.append(int(process.name))
    return sorted(found)


def _link(path: Path | str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
