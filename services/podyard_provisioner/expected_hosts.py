"""The hosts that a pod is expected to have, so that jobs can be tried on it before it exists."""

from functools import cache, lru_cache

from msgspec import structs

from podyard_proto.inventory import HostInfo
from podyard_proto.layout import HostMapped
from podyard_provisioner.state import State
from podyard_shared import software
from podyard_shared.settings.provision import PodSource
from podyard_shared.topology.accelerators import GPUS, canonical_kind
from podyard_shared.topology.geometry import all_coordinates, host_grid

#: Stands for a capability that is not known until a pod of the source has joined.
_PLENTY = 1e9
#: Until then, its hosts are also taken to run what the provisioner does.
_installed = cache(software.installed)


def same_hardware(one: PodSource, other: PodSource) -> bool:
    fields = "provider", "accelerator", "hosts", "devices_per_host"
    return all(getattr(one, field) == getattr(other, field) for field in fields)


def sample_host(state: State, source: str, settings: PodSource) -> HostMapped:
    """A host of the source's last pod; failing that, what its settings promise."""
    known = state.experience.get(source)
    if known and same_hardware(known.settings, settings):
        return known.sample
    return HostMapped(promised_host(settings), True, "")


def promised_host(settings: PodSource) -> HostInfo:
    kind = canonical_kind(settings.accelerator or "")
    gpu = GPUS.get(kind)
    info = HostInfo(
        "host",
        settings.chips_per_host,
        kind=kind,
        emulated=settings.provider == "local" and kind != "cpu",
        cpu_cores=_PLENTY,
        memory_gb=_PLENTY,
        device_memory_gb=_PLENTY,
        tflops=gpu.tflops if gpu else _PLENTY,
        link_gbps=_PLENTY,
        software=_installed(),
    )
    if not (found := settings.tpu):
        return info
    tpu, shape = found
    return structs.replace(
        info,
        platform="tpu" if settings.provider == "tpu" else info.platform,
        kind=tpu.kind,
        devices_per_chip=tpu.devices_per_chip,
        device_memory_gb=tpu.memory_gb / tpu.devices_per_chip,
        tflops=tpu.tflops / tpu.devices_per_chip,
        link_gbps=tpu.link_gbps,
        pod_topology=tpu.format(shape),
    )


def hosts_like(sample: HostInfo, settings: PodSource, pod: str) -> list[HostInfo]:
    """A whole pod of such hosts. They are named POD-0, POD-1 and so on."""
    count, found = settings.host_count, settings.tpu
    grid = host_grid(found[1]) if found and count > 1 else (count, 1, 1)
    return [
        structs.replace(sample, name=f"{pod}-{n}", pod=pod, coordinates=at if found else None)
        for n, at in enumerate(all_coordinates(grid))
    ]


@lru_cache(maxsize=4096)
def blueprint(
    sample: HostMapped, settings: PodSource, pod: str, whole_pod_only: bool
) -> tuple[HostMapped, ...]:
    return tuple(
        HostMapped(info, True, "", aligned=sample.aligned, whole_pod_only=whole_pod_only)
        for info in hosts_like(sample.info, settings, pod)
    )
