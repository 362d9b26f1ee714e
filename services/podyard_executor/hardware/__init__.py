"""A host's devices, as far as they can be known without opening them.

Nothing here imports JAX or libtpu: a chip has one owner, and that is never the executor.
"""

from podyard_executor.hardware import gpu, sysfs
from podyard_executor.hardware.base import Hardware, describe, host_memory_gb
from podyard_executor.hardware.tpu import host as tpu
from podyard_executor.settings import ExecutorSettings
from podyard_proto.parsing import InvalidInput, suggest
from podyard_shared.topology.accelerators import KINDS, TPUS, canonical_kind

__all__ = ["Hardware", "discover"]


def discover(settings: ExecutorSettings) -> Hardware:
    """TPU chips, else NVIDIA GPUs, else the CPU. Raises `InvalidInput` for a bad setting."""
    if settings.devices is not None or settings.emulate is not None:
        return _cpu(settings, [])
    warnings: list[str] = []
    pci = sysfs.pci_devices(settings.sysroot)
    found = tpu.find(settings, pci, warnings) or gpu.find(settings, pci, warnings)
    return found or _cpu(settings, warnings)


def _cpu(settings: ExecutorSettings, warnings: list[str]) -> Hardware:
    kind = canonical_kind(settings.emulate or "cpu")
    if kind not in KINDS:
        raise InvalidInput(f"cannot emulate {kind[:80]!r}; {suggest(kind, KINDS)}")
    each = TPUS[kind].devices_per_chip if kind in TPUS else 1
    chips, spare = divmod(each if settings.devices is None else settings.devices, each)
    if chips < 1:
        raise InvalidInput(f"a {kind} host needs at least {each} device{'s' * (each > 1)}")
    if spare:
        raise InvalidInput(f"a {kind} chip is two devices, so their number must be even")
    info = describe(
        settings,
        kind=kind,
        chips=chips,
        devices_per_chip=each,
        emulated=settings.emulate is not None,
        # With 0, layout takes the real chip's, and so places jobs as it would on a real pod.
        device_memory_gb=0 if kind in TPUS else host_memory_gb(settings) / chips,
    )
    return Hardware(info, settings, warnings)
