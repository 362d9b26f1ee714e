"""Why a job does not fit, in numbers and in words."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from msgspec import structs

from podyard_proto.parsing import suggest
from podyard_shared.fleet.atlas import Atlas, Model, Offer
from podyard_shared.fleet.need import Need
from podyard_shared.topology.accelerators import TPUS
from podyard_shared.topology.geometry import bits

if TYPE_CHECKING:
    from podyard_shared.fleet.fleet import Fleet

#: `never`: no hosts that the map knows would do. `unavailable`: only hosts that are not usable.
Resource = Literal["never", "unavailable", "devices", "cpu_cores", "memory_gb", "fragmentation"]

_CAPABILITIES: dict[str, tuple[str, Callable[[Model], float]]] = {
    "cpu_cores": ("CPU cores", lambda model: model.cpu_cores),
    "memory_gb": ("GB of memory", lambda model: model.memory_gb),
    "device_memory_gb": ("GB of device memory", lambda model: model.device_memory_gb),
    "tflops": ("TFLOP/s a device", lambda model: model.tflops),
    "link_gbps": ("Gbit/s a link", lambda model: model.link_gbps),
}


@dataclass(frozen=True, slots=True)
class Shortfall:
    resource: Resource
    needed: float
    free: float
    text: str


def explain(fleet: "Fleet", need: Need, workers: int) -> Shortfall:
    """For a job that does not fit."""
    empty = fleet.emptied()
    offers = [o for o in fleet.atlas.offers(need) if o.holds(empty.able(need, o), workers)]
    if not offers:
        return _out_of_reach(fleet, need, workers)
    plain = structs.replace(need, cpu_cores=0, memory_gb=0)
    for offer in offers:
        if offer.holds(hosts := fleet.able(plain, offer), workers):
            return _host_resources(fleet, need, hosts & ~fleet.able(need, offer))
    offer = max(offers, key=lambda o: fleet.free_chips(o.hosts) / o.chips)
    needed = workers * offer.chips * offer.devices_per_chip * need.percent / 100
    free = fleet.free_chips(offer.hosts) * offer.devices_per_chip
    wants = f"needs {_count(needed, f'{offer.kind} device')}"
    if free < needed:
        return Shortfall("devices", needed, free, f"{wants}; {free} free, {needed - free:g} short")
    able = fleet.able(need, offer).bit_count()
    if able >= workers:
        cause = f"the largest free slice has {_count(fleet.largest(need, 1, workers), 'host')}"
        cause += f" of the {workers} it needs"
    else:
        room = "nothing else on them" if need.exclusive else "room for a worker"
        cause = f"it takes {_count(workers, 'host')} with {room}, and there are {able}"
    return Shortfall(
        "fragmentation", needed, free, f"fragmentation: {wants}; {free} free, but {cause}"
    )


def _host_resources(fleet: "Fleet", need: Need, crowded: int) -> Shortfall:
    infos = [fleet.atlas.slots[slot].info for slot in bits(crowded)]
    cores = [info.cpu_cores - fleet.load(info.name).cpu_cores for info in infos]
    memory = [info.memory_gb - fleet.load(info.name).memory_gb for info in infos]
    resource: Resource = "cpu_cores" if min(cores) < need.cpu_cores else "memory_gb"
    needed = getattr(need, resource)
    left = cores if resource == "cpu_cores" else memory
    free = max((amount for amount in left if amount < needed), default=0)
    text = f"needs {needed:g} {_CAPABILITIES[resource][0]} a worker; {free:g} free"
    return Shortfall(resource, needed, free, f"{text}, {needed - free:g} short")


def _out_of_reach(fleet: "Fleet", need: Need, workers: int) -> Shortfall:
    atlas = fleet.atlas
    offers = atlas.offers(need)
    for offer in offers:
        if offer.holds(offer.hosts, workers):
            usable = (offer.hosts & atlas.usable).bit_count()
            down = [atlas.slots[slot].info.name for slot in bits(offer.hosts & ~atlas.usable)]
            names = ", ".join(down[:3]) + (f" and {len(down) - 3} more" if down[3:] else "")
            wants = _count(workers, f"{offer.kind} host") + (" in a box" if offer.is_tpu else "")
            text = f"needs {wants}; {usable} usable, without {names}"
            return Shortfall("unavailable", workers, usable, text)
    if not atlas.sites:
        return Shortfall("unavailable", workers, 0, "no host has joined the cluster")
    cause = need.refusal() or (
        _size(fleet, need, workers, offers) if offers else _model(atlas, need)
    )
    return Shortfall("never", fleet.demand(need, workers), 0, f"can never fit any pod: {cause}")


def _size(fleet: "Fleet", need: Need, workers: int, offers: list[Offer]) -> str:
    offer = max(offers, key=lambda offer: offer.hosts.bit_count())
    hosts = offer.hosts.bit_count()
    if not offer.is_tpu:
        return f"it needs {_count(workers, 'host')}, and the largest pod that suits has {hosts}"
    sizes = [str(size) for size in fleet.sizes(need)]
    if sizes:
        listed = ", ".join(sizes if len(sizes) <= 12 else [*sizes[:10], "...", sizes[-1]])
        cause = (
            f"it has {_count(workers, 'worker')}, and the legal sizes on {offer.kind} are {listed}"
        )
    else:
        cause = f"no {offer.kind} pod offers a slice of {need.topology or 'that size'}"
    models = [model for model, some in fleet.atlas.models.items() if some & offer.hosts]
    if any(model.pod.whole_only for model in models):
        return f"{cause} (a pod is set to whole_pod_only)"
    if offer.chips < models[0].chips:
        return f"{cause} (a slice of several hosts takes all their chips)"
    unplaced = sum(fleet.atlas.models[m].bit_count() for m in models if m.pod.shape is None)
    if unplaced > 1 or any(model.pod.shape is None and not model.alone for model in models):
        return f"{cause} (the coordinates of {_count(unplaced, 'host')} are not known)"
    return cause


def _model(atlas: Atlas, need: Need) -> str:
    """No host could take even one worker: name the first thing asked that rules them all out."""
    models = [model for model in atlas.models if need.kind in (None, model.pod.kind)]
    if not models:
        kinds = {kind for kind, _ in atlas.kinds}
        return f"no host has {need.kind!r} devices; {suggest(need.kind or '', kinds)}"
    if need.group and not (models := [model for model in models if need.group in model.groups]):
        return f"no {need.kind + ' ' if need.kind else ''}host is in the group {need.group!r}"
    if need.percent < 100 and not (models := [model for model in models if not model.is_tpu]):
        return "device_percent is for GPUs and CPUs: a TPU chip has one owner"
    for name, (unit, amount) in _CAPABILITIES.items():
        scale = need.percent / 100 if name == "device_memory_gb" else 1
        asked, most = getattr(need, name), max(map(amount, models)) * scale
        if not (models := [model for model in models if amount(model) * scale >= asked]):
            return f"it needs {asked:g} {unit}, and the most on offer is {most:g}"
    if need.topology:
        tpus = [TPUS[model.pod.kind] for model in models if model.pod.kind in TPUS]
        if not any(tpu.legal(need.topology) for tpu in tpus):
            return f"no pod has a grid with {need.topology} slices"
    most = max(model.chips * model.devices_per_chip for model in models)
    if need.devices and need.devices > most:
        return f"it needs {need.devices} devices a worker, and the largest host has {most}"
    asked = f"{need.topology} slice" if need.topology else "part of a host"
    each = f" with {_count(need.devices, 'device')} a worker" if need.devices else ""
    return f"no host can make a legal {asked}{each}"


def _count(number: float, noun: str) -> str:
    return f"{number:g} {noun}{'' if number == 1 else 's'}"
