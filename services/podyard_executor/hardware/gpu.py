"""A host with NVIDIA GPUs. They are read through NVML, which opens no CUDA context."""

import asyncio
import importlib.metadata
import os
import re
from collections import Counter
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from podyard_executor.hardware.base import GIB, Hardware, Variables, host_info
from podyard_executor.hardware.sysfs import PciDevice
from podyard_executor.settings import ExecutorSettings
from podyard_proto.hosts import Generation
from podyard_proto.inventory import HostInfo, Share
from podyard_proto.job import JobSpec
from podyard_proto.telemetry import ChipReading
from podyard_shared.topology.accelerators import GPUS

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
#: NVML's bits for a clock that the driver or the hardware has lowered for heat. The bit for a power
#: cap is left out, since that is ordinary under load.
_THERMAL_REASONS = 0x20 | 0x40
#: The worst score on the scale of `ChipReading.link_health`.
_DEAD_LINK = 10
#: XLA may take this fraction of a job's share of the memory. CUDA's context and NCCL need the rest.
_XLA_MEMORY_FRACTION = 0.9

#: These make a program's results repeatable: XLA uses no atomic adds, and chooses no kernel by
#: timing it.
EXACT_FLAGS = "--xla_gpu_exclude_nondeterministic_ops=true", "--xla_gpu_autotune_level=0"
#: Only one worker compiles a program, so XLA must not wait for peers to share the timing.
PROGRAM_FLAG = "--xla_gpu_shard_autotuning=false"


class _Gpu(NamedTuple):
    """One GPU, as it was found when the executor started."""

    index_in_nvml: int
    handle: object
    uuid: str
    name: str
    #: The NVLinks that were up at the start.
    links: tuple[int, ...]


class _NoNvml(Exception):
    """NVML cannot be used on this host. The message says why."""


class _Nvml:
    """The NVML library, with calls that give `None` where a GPU or its driver has no answer."""

    def __init__(self, library: ModuleType) -> None:
        self.library = library

    def ask(self, function: str, *arguments: object) -> Any:
        """Calls `nvmlDevice<function>`."""
        try:
            return getattr(self.library, f"nvmlDevice{function}")(*arguments)
        except (self.library.NVMLError, AttributeError):
            return None

    def users(self, gpu: _Gpu) -> set[int]:
        """The ids of the processes that compute on a GPU."""
        return {entry.pid for entry in self.ask("GetComputeRunningProcesses", gpu.handle) or ()}


class GpuHardware(Hardware):
    """A host's NVIDIA GPUs, all of one model. Each is a chip, and jobs may share one."""

    device_errors = (
        "CUDA_ERROR_ECC_UNCORRECTABLE",
        "CUDA_ERROR_NVLINK_UNCORRECTABLE",
        # NCCL and CUDA's runtime give the same two in words.
        "uncorrectable ECC error",
        "uncorrectable NVLink error",
        "CUDA_ERROR_NO_DEVICE",
        "CUDA_ERROR_SYSTEM_NOT_READY",
    )

    def __init__(
        self,
        info: HostInfo,
        settings: ExecutorSettings,
        warnings: list[str],
        nvml: _Nvml,
        gpus: Sequence[_Gpu],
    ) -> None:
        super().__init__(info, settings, warnings)
        self._nvml, self._gpus = nvml, gpus
        self.earlier_users = {pid for gpu in gpus for pid in nvml.users(gpu)}
        if self.earlier_users:
            warnings.append(f"other processes use the GPUs: {sorted(self.earlier_users)}")

    def environment(self, generation: Generation, rank: int, spec: JobSpec) -> Variables:
        share = generation.members[rank].share
        variables: Variables = {
            "JAX_PLATFORMS": "cuda,cpu",
            # GPUs are named by UUID, since CUDA and NVML may number them differently.
            "CUDA_VISIBLE_DEVICES": ",".join(self._gpus[chip].uuid for chip in share.chips),
            "JAX_LOCAL_DEVICE_IDS": None,
            "JAX_CUDA_VISIBLE_DEVICES": None,
        }
        if share.percent < 100:
            variables["XLA_CLIENT_MEM_FRACTION"] = (
                f"{share.percent / 100 * _XLA_MEMORY_FRACTION:.4f}"
            )
            # JAX refuses the old name beside the new one, and other allocators ignore the limit.
            variables["XLA_PYTHON_CLIENT_MEM_FRACTION"] = None
            variables["XLA_PYTHON_CLIENT_ALLOCATOR"] = None
        if spec.program:
            own = spec.env.get("XLA_FLAGS", os.environ.get("XLA_FLAGS", ""))
            variables["XLA_FLAGS"] = " ".join([PROGRAM_FLAG, own]).strip()
        return variables

    def made_exact(self, variables: Variables) -> Variables:
        # The last of two flags counts, so a job's own come last.
        return variables | {"XLA_FLAGS": " ".join([*EXACT_FLAGS, variables["XLA_FLAGS"] or ""])}

    def holders(self, share: Share) -> list[int]:
        if share.percent < 100:
            return []  # Other jobs may be using the rest of a shared GPU.
        users = {pid for chip in share.chips for pid in self._nvml.users(self._gpus[chip])}
        return sorted(users - self.earlier_users)

    async def _read_chips(self) -> list[ChipReading]:
        return await asyncio.to_thread(lambda: list(map(self._read, range(len(self._gpus)))))

    def _read(self, chip: int) -> ChipReading:
        gpu, nvml = self._gpus[chip], self._nvml.library

        def ask(function: str, *arguments: object) -> Any:
            return self._nvml.ask(function, gpu.handle, *arguments)

        busy, memory = ask("GetUtilizationRates"), ask("GetMemoryInfo")
        milliwatts, sensor = ask("GetPowerUsage"), nvml.NVML_TEMPERATURE_GPU
        throttle = None
        if (reasons := ask("GetCurrentClocksEventReasons")) is not None:
            clock, most = (ask(f"Get{c}ClockInfo", nvml.NVML_CLOCK_SM) for c in ("", "Max"))
            is_hot = reasons & _THERMAL_REASONS and clock is not None and most
            throttle = max(1 - clock / most, 0.0) if is_hot else 0.0
        links = [0 if ask("GetNvLinkState", link) else _DEAD_LINK for link in gpu.links]
        return ChipReading(
            chip,
            duty_cycle_percent=None if busy is None else busy.gpu,
            memory_used_gb=None if memory is None else memory.used / GIB,
            memory_total_gb=None if memory is None else memory.total / GIB,
            # Older drivers have only GetTemperature.
            celsius=ask("GetTemperatureV", sensor) or ask("GetTemperature", sensor),
            throttle=throttle,
            power_watts=None if milliwatts is None else milliwatts / 1000,
            link_health=max(links, default=None),
            memory_errors=ask(
                "GetTotalEccErrors", nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC
            ),
        )


def find_gpus(
    settings: ExecutorSettings, pci: Sequence[PciDevice], warnings: list[str]
) -> GpuHardware | None:
    """The host's usable GPUs, if it has any. Adds to `warnings` why others are left out."""
    try:
        nvml = _open_nvml()
    except _NoNvml as error:
        if any(d.vendor == _NVIDIA and d.category.startswith(_DISPLAY_CLASS) for d in pci):
            warnings.append(f"this host has NVIDIA GPUs, but offers only its CPU: {error}")
        return None
    gpus = _visible(_usable_gpus(nvml, warnings), os.environ.get("CUDA_VISIBLE_DEVICES"))
    if not gpus:
        return None
    name = Counter(gpu.name for gpu in gpus).most_common(1)[0][0]
    if others := sorted({gpu.name for gpu in gpus} - {name}):
        warnings.append(
            f"a host offers one kind, here {name}; for its {', '.join(others)}, "
            "start another executor with CUDA_VISIBLE_DEVICES"
        )
    gpus = [gpu for gpu in gpus if gpu.name == name]
    if not importlib.metadata.entry_points(group="jax_plugins"):
        warnings.append("JAX has no CUDA plugin, so it cannot use them: pip install 'jax[cuda13]'")
    memories = filter(None, (nvml.ask("GetMemoryInfo", gpu.handle) for gpu in gpus))
    info = host_info(
        settings,
        platform="gpu",
        kind=kind_of(name),
        device_name=name,
        chips=len(gpus),
        device_memory_gb=round(min((memory.total for memory in memories), default=0) / GIB, 1),
    )
    return GpuHardware(info, settings, warnings, nvml, gpus)


def kind_of(name: str) -> str:
    """Gives "a100" for "NVIDIA A100-SXM4-80GB". A model that is not known keeps its own name."""
    words = [w for w in re.findall(r"[a-z0-9]+", name.lower()) if w not in ("nvidia", "geforce")]
    return next((word for word in words if word in GPUS), "-".join(words)[:63] or "gpu")


def _open_nvml() -> _Nvml:
    try:
        import pynvml
    except ImportError:
        raise _NoNvml("nvidia-ml-py is missing: pip install 'podyard[gpu]'") from None
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        raise _NoNvml(f"NVML does not start: {error}") from None
    return _Nvml(pynvml)


def _usable_gpus(nvml: _Nvml, warnings: list[str]) -> list[_Gpu]:
    gpus = []
    for index in range(nvml.ask("GetCount") or 0):
        handle = nvml.ask("GetHandleByIndex", index)
        uuid = None if handle is None else nvml.ask("GetUUID", handle)
        if uuid is None:
            warnings.append(f"GPU {index} does not answer, and is left out")
        elif (nvml.ask("GetMigMode", handle) or [0])[0]:
            warnings.append(f"GPU {index} is split by MIG, and is left out")
        else:
            possible = range(nvml.library.NVML_NVLINK_MAX_LINKS)
            links = tuple(link for link in possible if nvml.ask("GetNvLinkState", handle, link))
            gpus.append(_Gpu(index, handle, uuid, nvml.ask("GetName", handle) or "GPU", links))
    return gpus


def _visible(gpus: list[_Gpu], listed: str | None) -> list[_Gpu]:
    """The GPUs that the executor's own CUDA_VISIBLE_DEVICES names, by number or by UUID."""
    if listed is None:
        return gpus
    words = [word.strip() for word in listed.split(",")]
    prefixes = tuple(word for word in words if word.startswith("GPU-"))
    return [g for g in gpus if str(g.index_in_nvml) in words or g.uuid.startswith(prefixes)]
