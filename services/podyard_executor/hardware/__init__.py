"""A host's devices, as far as they can be known without opening them.

Nothing here imports JAX or libtpu: a chip has one owner, and that is never the executor. What
only those libraries can tell is asked of a process in `podyard_executor.tools`.

`discover` returns a `Hardware`: the one in `base` for a CPU, or its subclass in `gpu` or `tpu`.

    chip      one accelerator, the unit that is allocated; on a CPU host, an emulated one
    device    what JAX computes on; some TPU chips are two devices
    share     the chips of one host that one job holds
    holder    a process that has a chip open, and so keeps the next job from using it
    reading   one measurement of a chip, such as its duty cycle or its memory in use
"""

from msgspec import structs

from podyard_executor.hardware import sysfs
from podyard_executor.hardware.base import Hardware, host_info, host_memory_gb
from podyard_executor.hardware.gpu import find_gpus
from podyard_executor.hardware.tpu.host import find_tpus
from podyard_executor.settings import ExecutorSettings
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared import software
from podyard_shared.topology.accelerators import KINDS, TPUS, canonical_kind
from podyard_shared.wording import counted

__all__ = ["Hardware", "discover"]


def discover(settings: ExecutorSettings) -> Hardware:
    """Finds TPU chips, else NVIDIA GPUs, else the CPU. Raises `InvalidInput` for a bad setting."""
    hardware = _find(settings)
    hardware.info = structs.replace(hardware.info, software=software.installed())
    return hardware


def _find(settings: ExecutorSettings) -> Hardware:
    if settings.devices is not None or settings.emulate is not None:
        return _cpu(settings, [])
    warnings: list[str] = []
    pci = sysfs.pci_devices(settings.sysroot)
    found = find_tpus(settings, pci, warnings) or find_gpus(settings, pci, warnings)
    return found or _cpu(settings, warnings)


def _cpu(settings: ExecutorSettings, warnings: list[str]) -> Hardware:
    """The CPU as so many devices, which may pose as accelerators."""
    kind = canonical_kind(settings.emulate or "cpu")
    if kind not in KINDS:
        raise InvalidInput(f"cannot emulate {kind[:80]!r}; {suggest(kind, KINDS)}")
    each = TPUS[kind].devices_per_chip if kind in TPUS else 1
    chips, spare = divmod(each if settings.devices is None else settings.devices, each)
    if chips < 1:
        raise InvalidInput(f"a {kind} host needs at least {counted(each, 'device')}")
    if spare:
        raise InvalidInput(f"a {kind} chip is two devices, so their number must be even")
    info = host_info(
        settings,
        kind=kind,
        chips=chips,
        devices_per_chip=each,
        emulated=settings.emulate is not None,
        # Given 0, layout assumes the real chip's memory, and places jobs as on a real pod.
        device_memory_gb=0 if kind in TPUS else host_memory_gb(settings) / chips,
    )
    return Hardware(info, settings, warnings)
