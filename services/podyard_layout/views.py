"""What layout shows of its state: the map, statistics and metrics."""

from collections import Counter
from collections.abc import Iterator
from math import prod
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from podyard_layout.ledger import Ledger
from podyard_proto import subjects
from podyard_proto.inventory import Heat
from podyard_proto.layout import HostMapped
from podyard_proto.layout_verbs import Holder, MapPage, MappedHost, PodStatistics
from podyard_shared.fleet import Fleet
from podyard_shared.paging import by_position, fill_page
from podyard_shared.topology.accelerators import CHIP_BOUNDS, TPUS, Sides

#: The most hosts and holders on a page, which keeps it well within a message.
_PAGE_ITEMS = 800


def map_page(ledger: Ledger, viewer: str, cursor: int) -> MapPage:
    holders: dict[str, list[Holder]] = {}
    for job_id, holding in ledger.state.jobs.items():
        placed, ranks = holding.placed, {share: n for n, share in enumerate(holding.shares)}
        is_shown = viewer in (placed.user, subjects.ADMIN)
        name, user = (placed.spec.name, placed.user) if is_shown else ("other", "other")
        for share in holding.claims():
            rank = ranks.get(share)
            geometry = placed.geometry if rank == 0 else None
            holders.setdefault(share.host, []).append(
                Holder(job_id, name, user, share.chips, share.percent, rank is None, rank, geometry)
            )
    listed = [(host, pod) for pod in _pods(ledger) for host in pod]
    page = fill_page(
        by_position(listed, cursor),
        max_size=_PAGE_ITEMS,
        size_of=lambda host_and_pod: 1 + len(holders.get(host_and_pod[0].info.name, ())),
    )
    pods, hosts = [], []
    for host, pod in page.items:
        if host is pod[0]:
            pods.append(statistics(ledger.fleet, pod))
        on_it = tuple(holders.get(host.info.name, ()))
        reason = host.reason[:300]
        hosts.append(
            MappedHost(host.info, host.state, host.usable, reason, host.heat, host.celsius, on_it)
        )
    return MapPage(tuple(pods), tuple(hosts), page.cursor)


def statistics(fleet: Fleet, pod: list[HostMapped]) -> PodStatistics:
    """One pod's devices by their state, and how fragmented the free ones are.

    Fragmentation compares the largest job that fits with what would fit if free chips were
    adjacent.
    """
    first = pod[0].info
    total = active = 0
    free: list[int] = []
    for host in pod:
        info = host.info
        unused = fleet.load(info.name).free_chips(info.chips)
        total += info.chips
        active += info.chips - unused
        free += [unused] if host.usable else []
    shape = None
    if first.kind in TPUS:
        shapes = list(_slices(fleet, pod))
        shape = max((shape for shape, is_free in shapes if is_free), key=prod, default=None)
        largest = prod(shape) if shape else 0
        ideal = max((prod(shape) for shape, _ in shapes if prod(shape) <= sum(free)), default=0)
    else:
        # Every worker takes as many chips as every other.
        largest = max((n * chips for n, chips in enumerate(sorted(free)[::-1], 1)), default=0)
        ideal = sum(free)
    each = first.devices_per_chip
    return PodStatistics(
        pod=first.pod,
        kind=first.kind,
        topology=first.pod_topology,
        total=total * each,
        active=active * each,
        free=sum(free) * each,
        unusable=(total - active - sum(free)) * each,
        largest_free_devices=largest * each,
        largest_free_slice=TPUS[first.kind].format(shape) if shape else None,
        fragmentation=round(1 - largest / ideal, 3) if ideal else 0.0,
    )


def metrics(ledger: Ledger) -> Iterator[Metric]:
    labels = ["pod", "kind"]
    devices = GaugeMetricFamily(
        "podyard_pod_devices", "A pod's devices, by their state.", labels=[*labels, "state"]
    )
    largest = GaugeMetricFamily(
        "podyard_pod_largest_free_devices", "The most that one job could get now.", labels=labels
    )
    fragmentation = GaugeMetricFamily(
        "podyard_pod_fragmentation_ratio", "0 where free devices are adjacent.", labels=labels
    )
    for hosts in _pods(ledger):
        pod = statistics(ledger.fleet, hosts)
        for state in ("active", "free", "unusable"):
            devices.add_metric([pod.pod, pod.kind, state], getattr(pod, state))
        largest.add_metric([pod.pod, pod.kind], pod.largest_free_devices)
        fragmentation.add_metric([pod.pod, pod.kind], pod.fragmentation)
    heats = GaugeMetricFamily(
        "podyard_hosts_by_heat", "Hosts, by their zone's heat.", labels=["heat"]
    )
    counts = Counter(host.heat for host in ledger.state.hosts.values())
    for heat in get_args(Heat):
        heats.add_metric([heat], counts[heat])
    celsius = GaugeMetricFamily(
        "podyard_zone_celsius", "A zone's hottest reading, to a few degrees.", labels=["zone"]
    )
    levels = GaugeMetricFamily(
        "podyard_zone_heat", "1, for each zone's present heat.", labels=["zone", "heat"]
    )
    for zone in ledger.state.zones.values():
        levels.add_metric([zone.zone, zone.heat], 1)
        if zone.celsius is not None:
            celsius.add_metric([zone.zone], zone.celsius)
    releasing = GaugeMetricFamily(
        "podyard_shares_releasing",
        "Shares that jobs have lost, and that their hosts have yet to confirm free.",
        sum(len(holding.releasing) for holding in ledger.state.jobs.values()),
    )
    yield from (devices, largest, fragmentation, heats, celsius, levels, releasing)


def _pods(ledger: Ledger) -> list[list[HostMapped]]:
    pods: dict[tuple[str, str], list[HostMapped]] = {}
    for name in sorted(ledger.state.hosts):
        host = ledger.state.hosts[name]
        pods.setdefault((host.info.pod, host.info.kind), []).append(host)
    return [pods[key] for key in sorted(pods)]


def _slices(fleet: Fleet, pod: list[HostMapped]) -> Iterator[tuple[Sides, bool]]:
    """The shapes that a TPU pod offers, and whether one of each is free."""
    tpu, idle = TPUS[pod[0].info.kind], fleet.idle()
    hosts = fleet.mask(host.info.name for host in pod)
    for box, origins in fleet.host_index.boxes(tpu.kind):
        if origins & hosts:
            yield box.shape, bool(origins & hosts & box.inside(idle))
    for host in pod:
        info, load = host.info, fleet.load(host.info.name)
        alone = fleet.host_index.by_name[info.name].host_type.alone
        sizes = (*tpu.parts, info.chips) if not host.whole_pod_only else (info.chips,) * alone
        for chips in sizes:
            if chips <= info.chips and chips in CHIP_BOUNDS:
                is_free = not load.exclusive and bool(load.pick(info.chips, chips, 100, True))
                yield CHIP_BOUNDS[chips], host.usable and is_free
