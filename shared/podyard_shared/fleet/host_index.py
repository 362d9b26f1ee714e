"""The part of the fleet that jobs do not change: which hosts there are, and what they could hold.

Every host has one bit. A pod with a grid has a run of bits in the order of its physical ranks, so
one shift searches all pods of a shape at once.
"""

from collections.abc import Hashable, Iterator
from copy import copy
from dataclasses import dataclass, field
from functools import reduce
from math import prod
from typing import NamedTuple, TypeVar

from podyard_proto.inventory import Heat, HostInfo, Share, Software
from podyard_proto.layout import HostMapped
from podyard_shared.fleet.host_load import HostLoad
from podyard_shared.fleet.need import Need
from podyard_shared.software import unknown_to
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
#: Google's Kubernetes driver cuts nothing larger than one 4x4x4 cube out of a 3D pod.
LARGEST_3D_PART_CHIPS = 64
_HEAT_ORDER: dict[Heat, int] = {"cool": 0, "unknown": 1, "warm": 2, "critical": 3}


class Temperature(NamedTuple):
    """How warm a host's zone is. Cooler ones sort first."""

    #: The place of its heat in `_HEAT_ORDER`.
    level: int
    celsius: float


class PodSpec(NamedTuple):
    """A pod, and the rules by which it may be cut into slices."""

    name: str
    kind: str
    #: The pod's sides in chips; `None` with no grid.
    shape: Sides | None
    aligned: bool
    whole_only: bool
    untested: bool
    #: Whether its chips are TPUs, and not stand-ins for them.
    is_real: bool
    #: Whether these hosts know their places. If not, their bits are in the order of joining.
    is_placed: bool

    def allows_parts(self, on_trial: bool) -> bool:
        return not self.whole_only or (on_trial and self.untested)

    def allows(self, box: Box, on_trial: bool) -> bool:
        """Whether a job may take this box of several hosts."""
        if box.shape == self.shape:
            return True
        is_limited = self.is_real and TPUS[self.kind].cubes > 0
        is_too_large = is_limited and prod(box.shape) > LARGEST_3D_PART_CHIPS
        return self.is_placed and self.allows_parts(on_trial) and not is_too_large


class HostType(NamedTuple):
    """All that decides whether a host could take a worker. Most fleets have only a few types."""

    pod: PodSpec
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
    software: Software | None
    #: Whether the host is the whole of its pod.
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
            and need.pod in (None, self.pod.name)
            and (need.group is None or need.group in self.groups)
            and need.cpu_cores <= self.cpu_cores
            and need.memory_gb <= self.memory_gb
            and need.device_memory_gb <= self.device_memory_gb * need.percent / 100
            and need.tflops <= self.tflops
            and need.link_gbps <= self.link_gbps
        )
        return chips if able else 0


@dataclass(frozen=True, slots=True)
class IndexedHost:
    """One host's entry in the index: what is known of it, and the bit that stands for it."""

    mapped: HostMapped
    info: HostInfo
    host_type: HostType
    bit_index: int
    bit: int
    temperature: Temperature
    #: The host's load when one share takes all of its chips and nothing else.
    full: HostLoad

    def is_all(self, share: Share) -> bool:
        """Whether the share takes all of this host's chips and nothing else."""
        return (
            len(share.chips) == self.info.chips == share.chips[-1] + 1
            and share.percent == 100
            and not (share.cpu_cores or share.memory_gb or share.exclusive)
        )


@dataclass(slots=True)
class EligibleHosts:
    """Hosts that meet a need when they are empty, and that could serve one job together.

    They have one kind, run the same software, and would each give a worker as many chips. With no
    grid, they are in one pod.
    """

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
    #: On real TPUs, the only boxes of which it may take several: those that are whole pods.
    whole_pods: Places | None = None

    def slices(self, workers: int) -> tuple[Places, int]:
        """The boxes that make up a job of this size, and how many of them it takes."""
        if not self.repeats:
            return self.boxes.get(workers, {}), 1
        for size, boxes in self.boxes.items():
            if workers % size == 0:
                is_limited = workers > size and self.whole_pods is not None
                return (self.whole_pods or {}) if is_limited else boxes, workers // size
        return {}, 1

    def sizes(self, most: int) -> list[int]:
        if self.repeats and self.whole_pods != {}:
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


class HostIndex:
    """The fleet's hosts by name and by bit, and the sets of them that have each property.

    It is never changed once it is made, so that copies of a fleet can share one.
    """

    def __init__(self) -> None:
        self.by_name: dict[str, IndexedHost] = {}
        self.by_bit_index: dict[int, IndexedHost] = {}
        self.usable = self.cordoned = 0
        self.host_types: dict[HostType, int] = {}
        self.racks: dict[str | None, int] = {}
        self.temperatures: dict[Temperature, int] = {}
        #: Hosts by their number of chips; and by their kind and their devices to a chip.
        self.sizes: dict[int, int] = {}
        self.kinds: dict[tuple[str, int], int] = {}
        self.software: dict[Software | None, int] = {}
        self._starts: dict[tuple[str, str, Sides, bool], int] = {}
        self._end = self._removed = 0
        self._eligible_sets: dict[Need, list[EligibleHosts]] = {}
        self._boxes: dict[tuple[str, bool], list[tuple[Box, int]]] = {}

    def with_host(self, mapped: HostMapped) -> "HostIndex":
        """A new index in which this host is added or replaced."""
        info, old = mapped.info, self.by_name.get(mapped.info.name)
        new = self._copy_without(old)
        bit_index, shape = new._bit_index_for(info, old)
        celsius = 1000.0 if mapped.celsius is None else mapped.celsius
        temperature = Temperature(_HEAT_ORDER[mapped.heat], celsius)
        full = HostLoad(1, (1 << info.chips) - 1)
        indexed = IndexedHost(
            mapped, info, _host_type(mapped, shape), bit_index, 1 << bit_index, temperature, full
        )
        new.by_name[info.name] = new.by_bit_index[bit_index] = indexed
        new._toggle(indexed)
        new.usable |= indexed.bit if mapped.usable else 0
        new.cordoned |= indexed.bit if mapped.keeps_jobs else 0
        if not old or (old.host_type, old.bit_index) != (indexed.host_type, bit_index):
            new._eligible_sets, new._boxes = {}, {}
        return new

    def without_host(self, name: str) -> "HostIndex":
        """A new index without the host. The others keep their bits, until most bits are unused."""
        new = self._copy_without(self.by_name[name])
        del new.by_name[name]
        new._eligible_sets, new._boxes, new._removed = {}, {}, self._removed + 1
        if new._removed <= len(new.by_name):
            return new
        return reduce(
            HostIndex.with_host, (indexed.mapped for indexed in new.by_name.values()), HostIndex()
        )

    def with_usable(self, hosts: int) -> "HostIndex":
        """A new index in which these hosts are usable too."""
        new = copy(self)
        new.usable |= hosts
        return new

    def eligible_sets(self, need: Need) -> list[EligibleHosts]:
        """Each set of hosts that could serve a need, usable or not; the fastest kind first."""
        eligible_sets = self._eligible_sets.get(need)
        if eligible_sets is None:
            if len(self._eligible_sets) >= CACHE_ENTRIES:
                self._eligible_sets.clear()
            eligible_sets = self._eligible_sets[need] = self._find_eligible_sets(need)
        return eligible_sets

    def sets_by_hardware(self, need: Need) -> list[EligibleHosts]:
        """What `eligible_sets` would be if all executors were alike, and knew every feature."""
        return self._find_eligible_sets(need, any_software=True)

    def boxes(self, kind: str, on_trial: bool = False) -> list[tuple[Box, int]]:
        """Every box of several hosts on this kind's pods, with its origins; the largest first."""
        if (key := (kind, on_trial)) not in self._boxes:
            found: Places = {}
            for host_type in self.host_types:
                if host_type.pod.kind == kind:
                    for box, origins in self._pod_boxes(host_type.pod, on_trial):
                        found[box] = found.get(box, 0) | origins
            self._boxes[key] = sorted(found.items(), key=lambda item: -item[0].size)
        return self._boxes[key]

    def _copy_without(self, indexed: IndexedHost | None) -> "HostIndex":
        new = copy(self)
        new.by_name, new.by_bit_index = dict(self.by_name), dict(self.by_bit_index)
        if indexed:
            new._toggle(indexed)
            new.usable &= ~indexed.bit
            new.cordoned &= ~indexed.bit
            del new.by_bit_index[indexed.bit_index]
        return new

    def _bit_index_for(self, info: HostInfo, old: IndexedHost | None) -> tuple[int, Sides | None]:
        """The index of the host's bit, and its pod's shape if it has a bit in the pod's run.

        Real hosts with no coordinates have a run of their own, since a whole pod needs none.
        """
        if shape := grid_shape(info):
            bit_index = self._start_of(info, shape) + position(
                info.coordinates or (0, 0, 0), host_grid(shape)
            )
            if bit_index not in self.by_bit_index:
                return bit_index, shape
        elif info.coordinates is None and is_real_tpu(info) and (shape := _pod_shape(info)):
            start = self._start_of(info, shape)
            run = range(start, start + prod(host_grid(shape)))
            if old and old.bit_index in run:
                return old.bit_index, shape
            if (free := next((i for i in run if i not in self.by_bit_index), None)) is not None:
                return free, shape
        if old and old.host_type.pod.shape is None:
            return old.bit_index, None
        self._end += 1
        return self._end - 1, None

    def _start_of(self, info: HostInfo, shape: Sides) -> int:
        """The first bit of the run that the host belongs in, which is made if it is new."""
        key = info.pod, info.kind, shape, info.coordinates is not None
        if key not in self._starts:
            self._starts = {**self._starts, key: self._end}
            self._end += prod(host_grid(shape))
        return self._starts[key]

    def _toggle(self, indexed: IndexedHost) -> None:
        info = indexed.info
        self.host_types = _toggled(self.host_types, indexed.host_type, indexed.bit)
        self.software = _toggled(self.software, info.software, indexed.bit)
        self.racks = _toggled(self.racks, info.rack, indexed.bit)
        self.temperatures = _toggled(self.temperatures, indexed.temperature, indexed.bit)
        self.sizes = _toggled(self.sizes, info.chips, indexed.bit)
        self.kinds = _toggled(self.kinds, (info.kind, info.devices_per_chip), indexed.bit)

    def _pod_boxes(self, pod: PodSpec, on_trial: bool) -> Iterator[tuple[Box, int]]:
        if pod.shape:
            start = self._starts[pod.name, pod.kind, pod.shape, pod.is_placed]
            for box, origins in legal_boxes(pod.kind, pod.shape, pod.aligned).items():
                if pod.allows(box, on_trial):
                    yield box, origins << start

    def _find_eligible_sets(self, need: Need, any_software: bool = False) -> list[EligibleHosts]:
        groups: dict[Hashable, dict[HostType, int]] = {}
        for host_type, hosts in self.host_types.items():
            if not any_software and unknown_to(host_type.software, need.features):
                continue
            if chips := host_type.chips_for(need):
                reach = (chips == host_type.chips) if host_type.is_tpu else host_type.pod.name
                key = (
                    host_type.pod.kind,
                    host_type.emulated,
                    host_type.devices_per_chip,
                    chips,
                    reach,
                    None if any_software else host_type.software,
                )
                groups.setdefault(key, {})[host_type] = hosts
        eligible_sets = [self._eligible_set(need, host_types) for host_types in groups.values()]
        # The order depends only on the hosts, and not on the order in which they joined.
        return sorted(eligible_sets, key=lambda o: (-o.tflops, -o.chips, o.hosts & -o.hosts))

    def _eligible_set(self, need: Need, host_types: dict[HostType, int]) -> EligibleHosts:
        first = next(iter(host_types))
        chips, tpu = first.chips_for(need), TPUS.get(first.pod.kind)
        tflops = max(host_type.tflops for host_type in host_types)
        eligible = EligibleHosts(
            first.pod.kind, chips, first.devices_per_chip, first.is_tpu, tflops
        )
        eligible.hosts = sum(host_types.values())
        if not first.is_tpu:
            eligible.boxes = {1: {SINGLE: eligible.hosts}}
            return eligible
        whole = chips == first.chips
        shape = tpu.legal(need.topology) if tpu and need.topology else None
        eligible.repeats = bool(shape and whole and tpu and tpu.multi_slice)
        if shape is None or shape == CHIP_BOUNDS.get(chips):
            singles = (
                hosts
                for host_type, hosts in host_types.items()
                if host_type.pod.allows_parts(need.try_parts) or (host_type.alone and whole)
            )
            if hosts := sum(singles):
                eligible.boxes[1] = {SINGLE: hosts}
        for box, origins in self.boxes(eligible.kind, need.try_parts) if whole else ():
            if shape in (None, box.shape) and (origins := origins & box.inside(eligible.hosts)):
                eligible.boxes.setdefault(box.size, {})[box] = origins
        if eligible.repeats and any(host_type.pod.is_real for host_type in host_types):
            # Nobody is known to have joined several parts of one pod as slices.
            hosts = sum(
                hosts
                for host_type, hosts in host_types.items()
                if host_type.alone or host_type.pod.shape == shape
            )
            eligible.whole_pods = {
                box: origins & hosts
                for boxes in eligible.boxes.values()
                for box, origins in boxes.items()
                if origins & hosts
            }
        return eligible


def grid_shape(info: HostInfo) -> Sides | None:
    """The shape of the host's pod, if the host has a sound place in a grid of several."""
    if not info.coordinates or not (shape := _pod_shape(info)):
        return None
    inside = all(at < side for at, side in zip(info.coordinates, host_grid(shape), strict=True))
    return shape if inside else None


def is_real_tpu(info: HostInfo) -> bool:
    return info.platform == "tpu" and not info.emulated


def _pod_shape(info: HostInfo) -> Sides | None:
    """The shape of the host's pod, if that is a legal grid of several hosts."""
    if info.kind not in TPUS or not info.pod_topology or info.chips != 4:
        return None
    shape = parse_shape(info.pod_topology)
    is_legal = TPUS[info.kind].legal(info.pod_topology) == shape
    return shape if is_legal and prod(shape) > info.chips else None


def _host_type(mapped: HostMapped, shape: Sides | None) -> HostType:
    info = mapped.info
    return HostType(
        PodSpec(
            info.pod,
            info.kind,
            shape,
            mapped.aligned,
            mapped.whole_pod_only,
            mapped.parts_untested,
            is_real=is_real_tpu(info),
            is_placed=shape is not None and info.coordinates is not None,
        ),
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
        info.software,
        alone=not info.pod_topology or prod(parse_shape(info.pod_topology)) <= info.chips,
    )


def _toggled(index: dict[K, int], key: K, bit: int) -> dict[K, int]:
    index = {**index, key: index.get(key, 0) ^ bit}
    if not index[key]:
        del index[key]
    return index
