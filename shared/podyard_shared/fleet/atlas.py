"""The part of the map that jobs do not change: which hosts there are, and what they could hold.

Every host has one bit. A pod with a grid has a run of bits in the order of its physical ranks, so
one shift searches all pods of a shape at once.
"""

from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import NamedTuple, TypeVar

from podyard_proto.inventory import Heat, HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet.load import Load
from podyard_shared.fleet.need import Need
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS, Sides, parse_shape
from podyard_shared.topology.geometry import (
    SINGLE,
    Box,
    Places,
    disjoint,
    host_grid,
    legal_boxes,
    position,
)

K = TypeVar("K", bound=Hashable)

CACHE_ENTRIES = 20_000
_HEAT_ORDER: dict[Heat, int] = {"cool": 0, "unknown": 1, "warm": 2, "critical": 3}


class Pod(NamedTuple):
    name: str
    kind: str
    #: Of its grid. A TPU host whose place is unknown is in a pod with none.
    shape: Sides | None
    aligned: bool
    whole_only: bool


class Model(NamedTuple):
    """All that decides whether a host could take a worker. Most fleets have only a few."""

    pod: Pod
    is_tpu: bool
    emulated: bool
    chips: int
    devices_per_chip: int
    device_memory_gb: float
    cpu_cores: float
    memory_gb: float
    tflops: float
    link_gbps: float
    groups: tuple[str, ...]
    #: Whether it is all of its pod.
    alone: bool

    def chips_for(self, need: Need) -> int:
        """How many of its chips a worker would take; 0 if it cannot take one."""
        chips, spare = divmod(need.devices or 0, self.devices_per_chip)
        if need.topology:
            shape = TPUS[self.pod.kind].legal(need.topology) if self.pod.kind in TPUS else None
            in_slice = min(prod(shape), self.chips) if shape else 0
            if not in_slice or chips not in (0, in_slice):
                return 0
            chips = in_slice
        chips = chips or self.chips
        if self.is_tpu:
            parts = TPUS[self.pod.kind].parts if self.pod.kind in TPUS else ()
            if need.percent < 100 or (chips != self.chips and chips not in parts):
                return 0
        able = (
            not spare
            and chips <= self.chips
            and need.kind in (None, self.pod.kind)
            and (need.group is None or need.group in self.groups)
            and need.cpu_cores <= self.cpu_cores
            and need.memory_gb <= self.memory_gb
            and need.device_memory_gb <= self.device_memory_gb * need.percent / 100
            and need.tflops <= self.tflops
            and need.link_gbps <= self.link_gbps
        )
        return chips if able else 0


@dataclass(frozen=True, slots=True)
class Site:
    mapped: HostMapped
    info: HostInfo
    model: Model
    slot: int
    bit: int
    warmth: tuple[int, float]
    #: Its load when one share is all of its chips and nothing else.
    full: Load

    def is_all(self, share: Share) -> bool:
        return (
            len(share.chips) == self.info.chips == share.chips[-1] + 1
            and share.percent == 100
            and not (share.cpu_cores or share.memory_gb or share.exclusive)
        )


@dataclass(slots=True)
class Offer:
    """Hosts that could share one job: one kind and one chip count, and with no grid one pod."""

    kind: str
    chips: int
    devices_per_chip: int
    is_tpu: bool
    tflops: float
    hosts: int = 0
    #: By their number of hosts, the boxes that would do and the origins that each may have.
    boxes: dict[int, Places] = field(default_factory=dict)
    #: Whether a job may take several boxes.
    repeats: bool = True

    def slices(self, workers: int) -> tuple[Places, int]:
        """The boxes that make up a job of this size, and how many of them it takes."""
        if not self.repeats:
            return self.boxes.get(workers, {}), 1
        for size, boxes in self.boxes.items():
            if workers % size == 0:
                return boxes, workers // size
        return {}, 1

    def sizes(self, most: int) -> list[int]:
        if self.repeats:
            return [n for size in self.boxes for n in range(size, most + 1, size)]
        return sorted(size for size in self.boxes if size <= most)

    def holds(self, hosts: int, workers: int) -> bool:
        """Whether a job of this size can be made of `hosts`."""
        if workers < 1 or hosts.bit_count() < workers:
            return False
        if not self.is_tpu:
            return True
        boxes, count = self.slices(workers)
        if count == 1:
            return any(origins & box.inside(hosts) for box, origins in boxes.items())
        return disjoint(boxes, hosts, count) is not None


class Atlas:
    """Never changed once it is made, so that copies of a fleet can share one."""

    def __init__(self) -> None:
        self.sites: dict[str, Site] = {}
        self.slots: dict[int, Site] = {}
        self.usable = 0
        self.models: dict[Model, int] = {}
        self.racks: dict[str | None, int] = {}
        self.warmths: dict[tuple[int, float], int] = {}
        #: By their number of chips; and by their kind and devices to a chip.
        self.sizes: dict[int, int] = {}
        self.kinds: dict[tuple[str, int], int] = {}
        self._starts: dict[tuple[str, str, Sides], int] = {}
        self._end = self._removed = 0
        self._offers: dict[Need, list[Offer]] = {}
        self._boxes: dict[str, list[tuple[Box, int]]] = {}

    def with_host(self, mapped: HostMapped) -> "Atlas":
        info, old = mapped.info, self.sites.get(mapped.info.name)
        new = self._vacated(old)
        slot, shape = new._slot_for(info, old)
        warmth = _HEAT_ORDER[mapped.heat], 1000.0 if mapped.celsius is None else mapped.celsius
        full = Load(1, (1 << info.chips) - 1)
        site = Site(mapped, info, _model(mapped, shape), slot, 1 << slot, warmth, full)
        new.sites[info.name] = new.slots[slot] = site
        new._toggle(site)
        new.usable |= site.bit if mapped.usable else 0
        if not old or (old.model, old.slot) != (site.model, slot):
            new._offers, new._boxes = {}, {}
        return new

    def without_host(self, name: str) -> "Atlas":
        """The other hosts keep their bits until most bits are unused; then all are dealt anew."""
        new = self._vacated(self.sites[name])
        del new.sites[name]
        new._offers, new._boxes, new._removed = {}, {}, self._removed + 1
        if new._removed <= len(new.sites):
            return new
        return reduce(Atlas.with_host, (site.mapped for site in new.sites.values()), Atlas())

    def offers(self, need: Need) -> list[Offer]:
        """The fastest kind first. Hosts count here whether or not they are usable."""
        offers = self._offers.get(need)
        if offers is None:
            if len(self._offers) >= CACHE_ENTRIES:
                self._offers.clear()
            offers = self._offers[need] = self._make_offers(need)
        return offers

    def boxes(self, kind: str) -> list[tuple[Box, int]]:
        """Every box of several hosts on this kind's pods, with its origins; the largest first."""
        if kind not in self._boxes:
            found: Places = {}
            for model in self.models:
                if model.pod.kind == kind:
                    for box, origins in self._pod_boxes(model.pod):
                        found[box] = found.get(box, 0) | origins
            self._boxes[kind] = sorted(found.items(), key=lambda item: -item[0].size)
        return self._boxes[kind]

    def _vacated(self, site: Site | None) -> "Atlas":
        new = copy(self)
        new.sites, new.slots = dict(self.sites), dict(self.slots)
        if site:
            new._toggle(site)
            new.usable &= ~site.bit
            del new.slots[site.slot]
        return new

    def _slot_for(self, info: HostInfo, old: Site | None) -> tuple[int, Sides | None]:
        if shape := grid_shape(info):
            key = info.pod, info.kind, shape
            if key not in self._starts:
                self._starts = {**self._starts, key: self._end}
                self._end += prod(host_grid(shape))
            slot = self._starts[key] + position(info.coordinates or (0, 0, 0), host_grid(shape))
            if slot not in self.slots:
                return slot, shape
        if old and old.model.pod.shape is None:
            return old.slot, None
        self._end += 1
        return self._end - 1, None

    def _toggle(self, site: Site) -> None:
        info = site.info
        self.models = _toggled(self.models, site.model, site.bit)
        self.racks = _toggled(self.racks, info.rack, site.bit)
        self.warmths = _toggled(self.warmths, site.warmth, site.bit)
        self.sizes = _toggled(self.sizes, info.chips, site.bit)
        self.kinds = _toggled(self.kinds, (info.kind, info.devices_per_chip), site.bit)

    def _pod_boxes(self, pod: Pod) -> Iterator[tuple[Box, int]]:
        if pod.shape:
            start = self._starts[pod.name, pod.kind, pod.shape]
            for box, origins in legal_boxes(pod.kind, pod.shape, pod.aligned).items():
                if box.shape == pod.shape or not pod.whole_only:
                    yield box, origins << start

    def _make_offers(self, need: Need) -> list[Offer]:
        groups: dict[Hashable, dict[Model, int]] = {}
        for model, hosts in self.models.items():
            if chips := model.chips_for(need):
                reach = (chips == model.chips) if model.is_tpu else model.pod.name
                key = model.pod.kind, model.emulated, model.devices_per_chip, chips, reach
                groups.setdefault(key, {})[model] = hosts
        offers = [self._offer(need, models) for models in groups.values()]
        # Ordered by what they are, so that the order in which hosts changed decides nothing.
        return sorted(offers, key=lambda o: (-o.tflops, -o.chips, o.hosts & -o.hosts))

    def _offer(self, need: Need, models: dict[Model, int]) -> Offer:
        first = next(iter(models))
        chips, tpu = first.chips_for(need), TPUS.get(first.pod.kind)
        tflops = max(model.tflops for model in models)
        offer = Offer(first.pod.kind, chips, first.devices_per_chip, first.is_tpu, tflops)
        offer.hosts = sum(models.values())
        if not first.is_tpu:
            offer.boxes = {1: {SINGLE: offer.hosts}}
            return offer
        whole = chips == first.chips
        shape = tpu.legal(need.topology) if tpu and need.topology else None
        offer.repeats = bool(shape and whole and tpu and tpu.multi_slice)
        if shape is None or shape == CHIP_BOUNDS.get(chips):
            singles = (h for m, h in models.items() if not m.pod.whole_only or (m.alone and whole))
            if hosts := sum(singles):
                offer.boxes[1] = {SINGLE: hosts}
        for box, origins in self.boxes(offer.kind) if whole else ():
            if shape in (None, box.shape) and (origins := origins & box.inside(offer.hosts)):
                offer.boxes.setdefault(box.size, {})[box] = origins
        return offer


def grid_shape(info: HostInfo) -> Sides | None:
    """The shape of the host's pod, if the host has a sound place in a grid of several."""
    if info.kind not in TPUS or not info.pod_topology or not info.coordinates or info.chips != 4:
        return None
    shape = parse_shape(info.pod_topology)
    if TPUS[info.kind].legal(info.pod_topology) != shape or prod(shape) <= info.chips:
        return None
    inside = all(at < side for at, side in zip(info.coordinates, host_grid(shape), strict=True))
    return shape if inside else None


def _model(mapped: HostMapped, shape: Sides | None) -> Model:
    info = mapped.info
    return Model(
        Pod(info.pod, info.kind, shape, mapped.aligned, mapped.whole_pod_only),
        info.platform == "tpu" or info.kind in TPUS,
        info.emulated,
        info.chips,
        info.devices_per_chip,
        info.device_memory_gb,
        info.cpu_cores,
        info.memory_gb,
        info.tflops,
        info.link_gbps,
        info.groups,
        alone=not info.pod_topology or prod(parse_shape(info.pod_topology)) <= info.chips,
    )


def _toggled(index: dict[K, int], key: K, bit: int) -> dict[K, int]:
    index = {**index, key: index.get(key, 0) ^ bit}
    if not index[key]:
        del index[key]
    return index
