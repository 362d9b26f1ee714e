"""Why a job does not fit, in numbers and in words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from msgspec import structs

from podyard_proto.parsing import suggest
from podyard_shared.fleet.host_index import EligibleHosts, HostIndex, HostType
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.occupancy import Occupancy
from podyard_shared.software import in_words, unknown_to
from podyard_shared.topology.accelerators import TPUS
from podyard_shared.topology.geometry import bits
from podyard_shared.wording import counted

#: `never`: no hosts that the map knows would do. `unavailable`: only hosts that are not usable,
#: or that have yet to be upgraded.
Resource = Literal["never", "unavailable", "devices", "cpu_cores", "memory_gb", "fragmentation"]

_CAPABILITIES: dict[str, tuple[str, Callable[[HostType], float]]] = {
    "cpu_cores": ("CPU cores", lambda host_type: host_type.cpu_cores),
    "memory_gb": ("GB of memory", lambda host_type: host_type.memory_gb),
    "device_memory_gb": ("GB of device memory", lambda host_type: host_type.device_memory_gb),
    "tflops": ("TFLOP/s a device", lambda host_type: host_type.tflops),
    "link_gbps": ("Gbit/s a link", lambda host_type: host_type.link_gbps),
}


@dataclass(frozen=True, slots=True)
class Shortfall:
    """What a job lacks: the resource, how much it needs and how much is free, and a sentence."""

    resource: Resource
    needed: float
    free: float
    text: str


def explain(fleet: Occupancy, need: Need, workers: int) -> Shortfall:
    """The first cause that applies to a job that is known not to fit."""
    empty = fleet.emptied()
    eligible_sets = [
        o for o in fleet.host_index.eligible_sets(need) if o.holds(empty.able(need, o), workers)
    ]
    if not eligible_sets:
        return _out_of_reach(fleet, need, workers)
    plain = structs.replace(need, cpu_cores=0, memory_gb=0)
    for eligible in eligible_sets:
        if eligible.holds(hosts := fleet.able(plain, eligible), workers):
            return _host_resources(fleet, need, hosts & ~fleet.able(need, eligible))
    eligible = max(eligible_sets, key=lambda o: fleet.free_chips(o.hosts) / o.chips)
    needed = workers * eligible.chips * eligible.devices_per_chip * need.percent / 100
    free = fleet.free_chips(eligible.hosts) * eligible.devices_per_chip
    wants = f"needs {counted(needed, f'{eligible.kind} device')}"
    if free < needed:
        return Shortfall("devices", needed, free, f"{wants}; {free} free, {needed - free:g} short")
    able = fleet.able(need, eligible).bit_count()
    if able >= workers:
        cause = f"the largest free slice has {counted(fleet.largest(need, 1, workers), 'host')}"
        cause += f" of the {workers} it needs"
    else:
        room = "nothing else on them" if need.exclusive else "room for a worker"
        cause = f"it takes {counted(workers, 'host')} with {room}, and there are {able}"
    return Shortfall(
        "fragmentation", needed, free, f"fragmentation: {wants}; {free} free, but {cause}"
    )


def _host_resources(fleet: Occupancy, need: Need, crowded: int) -> Shortfall:
    """The shortfall where the `crowded` hosts have the chips, but lack cores or memory."""
    infos = [fleet.host_index.by_bit_index[bit_index].info for bit_index in bits(crowded)]
    cores = [info.cpu_cores - fleet.load(info.name).cpu_cores for info in infos]
    memory = [info.memory_gb - fleet.load(info.name).memory_gb for info in infos]
    resource: Resource = "cpu_cores" if min(cores) < need.cpu_cores else "memory_gb"
    needed = getattr(need, resource)
    left = cores if resource == "cpu_cores" else memory
    free = max((amount for amount in left if amount < needed), default=0)
    text = f"needs {needed:g} {_CAPABILITIES[resource][0]} a worker; {free:g} free"
    return Shortfall(resource, needed, free, f"{text}, {needed - free:g} short")


def _out_of_reach(fleet: Occupancy, need: Need, workers: int) -> Shortfall:
    """The shortfall of a job that would not fit even if no job were running."""
    host_index = fleet.host_index
    if shortfall := _other_software(host_index, need, workers, host_index.usable):
        return shortfall
    eligible_sets = host_index.eligible_sets(need)
    for eligible in eligible_sets:
        if eligible.holds(eligible.hosts, workers):
            usable = (eligible.hosts & host_index.usable).bit_count()
            names = _names(host_index, eligible.hosts & ~host_index.usable)
            wants = counted(workers, f"{eligible.kind} host") + (
                " in a box" if eligible.is_tpu else ""
            )
            text = f"needs {wants}; {usable} usable, without {names}"
            return Shortfall("unavailable", workers, usable, text)
    if shortfall := _other_software(host_index, need, workers, among=-1):
        return shortfall
    if not host_index.by_name:
        return Shortfall("unavailable", workers, 0, "no host has joined the cluster")
    cause = need.refusal() or (
        _why_not_this_size(fleet, need, workers, eligible_sets)
        if eligible_sets
        else _why_no_host(host_index, need)
    )
    return Shortfall("never", fleet.demand(need, workers), 0, f"can never fit any pod: {cause}")


def _other_software(
    host_index: HostIndex, need: Need, workers: int, among: int
) -> Shortfall | None:
    """The shortfall where some of the hosts `among` would do, but for what their executors run."""
    for eligible in host_index.sets_by_hardware(need):
        if not eligible.holds(hosts := eligible.hosts & among, workers):
            continue
        groups = {runs: on & hosts for runs, on in host_index.software.items() if on & hosts}
        unknown = {name for runs in groups for name in unknown_to(runs, need.features)}
        if unknown:
            behind = sum(on for runs, on in groups.items() if unknown_to(runs, need.features))
            outermost = sorted(name for name in unknown if name.rpartition(".")[0] not in unknown)
            text = f"needs an upgrade of {_names(host_index, behind)}, "
            text += f"where the executor does not know {', '.join(outermost)}"
            return Shortfall("unavailable", workers, (hosts & ~behind).bit_count(), text)
        if len(groups) > 1:
            each = sorted(f"{_names(host_index, on)}: {in_words(s)}" for s, on in groups.items())
            text = f"needs {counted(workers, 'host')} that run the same Podyard and JAX"
            most = max(on.bit_count() for on in groups.values())
            return Shortfall("unavailable", workers, most, f"{text} ({'; '.join(each[:4])})")
    return None


def _names(host_index: HostIndex, hosts: int) -> str:
    names = [host_index.by_bit_index[bit_index].info.name for bit_index in bits(hosts)]
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")


def _why_not_this_size(
    fleet: Occupancy, need: Need, workers: int, eligible_sets: list[EligibleHosts]
) -> str:
    """Some hosts could take a worker, so say why they cannot take this many."""
    eligible = max(eligible_sets, key=lambda eligible: eligible.hosts.bit_count())
    hosts = eligible.hosts.bit_count()
    if not eligible.is_tpu:
        return f"it needs {counted(workers, 'host')}, and the largest pod that suits has {hosts}"
    sizes = [str(size) for size in fleet.sizes(need)]
    if sizes:
        listed = ", ".join(sizes if len(sizes) <= 12 else [*sizes[:10], "...", sizes[-1]])
        cause = (
            f"it has {counted(workers, 'worker')}, "
            f"and the legal sizes on {eligible.kind} are {listed}"
        )
    else:
        cause = f"no {eligible.kind} pod offers a slice of {need.topology or 'that size'}"
    host_types = [
        host_type
        for host_type, some in fleet.host_index.host_types.items()
        if some & eligible.hosts
    ]
    if untested := [m.pod.name for m in host_types if m.pod.untested and not need.try_parts]:
        test = f"`podyard doctor --pod {untested[0]}`"
        return f"{cause} (a real pod is used whole until its parts are tested: run {test})"
    if any(m.pod.whole_only and not m.pod.untested for m in host_types):
        return f"{cause} (a pod is set to whole_pod_only)"
    if eligible.chips < host_types[0].chips:
        return f"{cause} (a slice of several hosts takes all their chips)"
    unplaced = sum(
        fleet.host_index.host_types[m].bit_count() for m in host_types if not m.pod.is_placed
    )
    if unplaced > 1 or any(
        not host_type.pod.is_placed and not host_type.alone for host_type in host_types
    ):
        return f"{cause} (the coordinates of {counted(unplaced, 'host')} are not known)"
    if any(host_type.pod.is_real and not host_type.alone for host_type in host_types):
        return f"{cause} (a part of a real pod is a job's only slice, and in 3D at most 4x4x4)"
    return cause


def _why_no_host(host_index: HostIndex, need: Need) -> str:
    """No host could take even one worker: name the first thing asked that rules them all out."""
    host_types = [
        host_type for host_type in host_index.host_types if need.kind in (None, host_type.pod.kind)
    ]
    if not host_types:
        kinds = {kind for kind, _ in host_index.kinds}
        return f"no host has {need.kind!r} devices; {suggest(need.kind or '', kinds)}"
    if need.pod and not (host_types := [m for m in host_types if m.pod.name == need.pod]):
        return f"no {need.kind + ' ' if need.kind else ''}host is in the pod {need.pod!r}"
    if need.group and not (
        host_types := [host_type for host_type in host_types if need.group in host_type.groups]
    ):
        return f"no {need.kind + ' ' if need.kind else ''}host is in the group {need.group!r}"
    if need.percent < 100 and not (
        host_types := [host_type for host_type in host_types if not host_type.is_tpu]
    ):
        return "device_percent is for GPUs and CPUs: a TPU chip has one owner"
    for name, (unit, amount) in _CAPABILITIES.items():
        scale = need.percent / 100 if name == "device_memory_gb" else 1
        asked, most = getattr(need, name), max(map(amount, host_types)) * scale
        if not (
            host_types := [
                host_type for host_type in host_types if amount(host_type) * scale >= asked
            ]
        ):
            return f"it needs {asked:g} {unit}, and the most on offer is {most:g}"
    if need.topology:
        tpus = [TPUS[host_type.pod.kind] for host_type in host_types if host_type.pod.kind in TPUS]
        if not any(tpu.legal(need.topology) for tpu in tpus):
            return f"no pod has a grid with {need.topology} slices"
    most = max(host_type.chips * host_type.devices_per_chip for host_type in host_types)
    if need.devices and need.devices > most:
        return f"it needs {need.devices} devices a worker, and the largest host has {most}"
    asked = f"{need.topology} slice" if need.topology else "part of a host"
    each = f" with {counted(need.devices, 'device')} a worker" if need.devices else ""
    return f"no host can make a legal {asked}{each}"
