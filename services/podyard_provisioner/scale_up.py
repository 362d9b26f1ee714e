"""Which pods the waiting jobs need.

It is a dry run: the wants are placed, in their order, on the map as it will be once every requested
pod is ready. Only a job that does not fit there is demand. So a pod that cannot serve a job is
never counted against it, and no job is counted twice.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import NamedTuple

import msgspec

from podyard_proto import provisioner as events
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from podyard_proto.layout import HostMapped
from podyard_proto.provisioning import Demand, Want
from podyard_provisioner import zones
from podyard_provisioner.context import TurnContext
from podyard_provisioner.expected_hosts import blueprint, sample_host
from podyard_provisioner.orders import Site
from podyard_shared.fleet import Fleet, Need

#: After this wait, a job that needs busy pods as well as new ones gets the new ones first. Without
#: them the scheduler keeps no room for it, and smaller jobs could hold it off for ever.
STARVED_S = 1800.0


@dataclass
class TrialResult:
    """What came of a dry run."""

    #: The pods that waiting jobs count on.
    wanted: set[str] = field(default_factory=set)
    #: By job: its pods that are not ready yet, or else the sources that cannot make them now.
    coming: dict[str, list[str]] = field(default_factory=dict)
    held_up_by: dict[str, list[str]] = field(default_factory=dict)
    #: The jobs that fit on no source's pods.
    unfit: list[str] = field(default_factory=list)


class _Option(NamedTuple):
    """A way to serve a want. The best sorts first: the most workers, then the lowest price."""

    missing_workers: int
    price: float
    devices: int
    source: str
    pods: int


def request(context: TurnContext, site: Site, reason: str) -> str:
    """Store a new pod's name. No name is used twice, even after a restore from an old backup."""
    state = context.state
    label = re.sub("^[^a-z]+", "", site.source.lower().replace("_", "-"))[:20] or "pod"
    suffix = blake2b(f"{state.requests} {context.now}".encode(), digest_size=4).hexdigest()
    name, settings = f"{label}-{state.owner}-{suffix}", msgspec.to_builtins(site.settings)
    context.emit(events.PodRequested(name, site.source, site.zone, settings, reason, context.now))
    return name


def room(context: TurnContext, source: str) -> int:
    return max(0, context.sources[source].max_pods - context.count(source))


def keep_minimum(context: TurnContext, source: str) -> None:
    least = context.sources[source].min_pods
    for _ in range(min(least - len(context.staying(source)), room(context, source))):
        if site := zones.choose(context, source):
            request(context, site, f"to keep min_pods = {least}")


class FutureMap:
    """The hosts as they will be. It is kept between dry runs, since most of them do not change."""

    def __init__(self) -> None:
        self._fleet = Fleet()

    def fleet(self, context: TurnContext, demand: Demand) -> Fleet:
        pods = context.state.pods
        hosts = {
            host.info.name: host
            for host in demand.hosts
            if host.info.pod not in pods or pods[host.info.pod].state == "ready"
        }
        for pod in pods.values():
            if pod.state in ("requested", "joining"):
                hosts |= {host.info.name: host for host in _hosts(context, pod.site, pod.name)}
        for name in self._fleet.host_index.by_name.keys() - hosts.keys():
            self._fleet.remove(name)
        for name, host in hosts.items():
            known = self._fleet.host_index.by_name.get(name)
            if known is None or known.mapped != host:
                self._fleet.update(host)
        fleet = self._fleet.copy()
        fleet.take(demand.taken)
        return fleet


def _hosts(context: TurnContext, site: Site, pod: str) -> tuple[HostMapped, ...]:
    sample = sample_host(context.state, site.source, site.settings)
    whole_pod_only, _ = context.topology.rule_for_parts(sample.info)
    return blueprint(sample, site.settings, pod, whole_pod_only)


class TrialPlacement:
    """One dry run, which requests the pods that it finds missing. Make a new one for each."""

    def __init__(self, context: TurnContext, demand: Demand, fleet: Fleet) -> None:
        self._context, self._wants, self._fleet = context, demand.wants, fleet
        #: The devices that may still be given, by queue; `None` stands for the whole pool.
        self._headroom: dict[str | None, float] = {
            None: math.inf if demand.headroom is None else demand.headroom
        }
        self._headroom.update(demand.queue_headroom)
        self._has_served_starved = False
        self._plan = TrialResult()

    def run(self) -> TrialResult:
        # Room only shrinks in a run, so a request that failed once would fail again.
        failed: dict[Want, list[str]] = {}
        for want in self._wants:
            alike = msgspec.structs.replace(want, job_id="", since=0)
            if alike not in failed:
                spec = JobSpec(
                    command=("",), resources=want.resources, reservation=want.reservation
                )
                if self._serve(want, need := Need.of(spec)):
                    continue
                failed[alike] = self._sources_for(want, need)
            if failed[alike]:
                self._plan.held_up_by[want.job_id] = failed[alike]
            elif not want.holds and self._allowed(want) == math.inf:
                self._plan.unfit.append(want.job_id)
        return self._plan

    def _serve(self, want: Want, need: Need) -> bool:
        """Place the job, on new pods if need be. Returns whether it gained anything."""
        self._request_for(want, need, self._fleet)
        if size := self._size(self._fleet, want, need):
            shares = self._fleet.find(need, size, _known(self._fleet, want)) or ()
            more = self._fleet.devices(shares) - self._devices_held(self._fleet, want)
            for key in self._headroom.keys() & {None, want.queue}:
                self._headroom[key] -= more
            self._fleet.give(want.holds)
            self._fleet.take(shares)
            self._count_on(want, shares)
            return True
        is_starved = not want.holds and self._context.now - want.since >= STARVED_S
        if is_starved and not self._has_served_starved and self._sources_for(want, need):
            self._request_for(want, need, self._fleet.emptied())
            if size := self._size(self._fleet.emptied(), want, need):
                self._has_served_starved = True
                self._count_on(want, self._fleet.emptied().find(need, size) or ())
                self._plan.coming.pop(want.job_id, None)  # It waits for other jobs too.
        return False

    def _count_on(self, want: Want, shares: tuple[Share, ...]) -> None:
        known = self._context.state.pods
        pods = known.keys() & {self._fleet.info(share.host).pod for share in shares}
        self._plan.wanted |= pods
        if coming := sorted(name for name in pods if known[name].state != "ready"):
            self._plan.coming[want.job_id] = coming

    def _request_for(self, want: Want, need: Need, fleet: Fleet) -> None:
        """Request the cheapest pods that bring the job nearest to its target on this fleet."""
        context, size = self._context, self._size(fleet, want, need)
        if size >= _limits(fleet, want, need)[1]:
            return
        sites = {source: zones.choose(context, source) for source in context.sources}
        options = (
            option
            for source, site in sites.items()
            if site
            for option in self._options(want, need, fleet, site, room(context, source), size)
        )
        if (best := min(options, default=None)) and (site := sites[best.source]):
            for _ in range(best.pods):
                name = request(context, site, f"for job {want.job_id}")
                for host in _hosts(context, site, name):
                    self._fleet.update(host)

    def _options(
        self, want: Want, need: Need, fleet: Fleet, site: Site, most: int, to_beat: int
    ) -> Iterator[_Option]:
        """Each number of new pods from one site that would give the job more workers."""
        settings, fleet = site.settings, fleet.copy()
        price = math.inf if settings.price_per_hour is None else settings.price_per_hour
        for pods in range(1, most + 1):
            for host in _hosts(self._context, site, f"trial-{pods}"):
                fleet.update(host)
            high = _limits(fleet, want, need)[1]
            if (size := self._size(fleet, want, need)) > to_beat:
                to_beat = size
                yield _Option(high - size, pods * price, pods * settings.devices, site.source, pods)
            if size >= high or pods * settings.host_count >= high:
                return

    def _sources_for(self, want: Want, need: Need) -> list[str]:
        """The sources that could serve the job, if all their zones and pods were to be had."""
        context, anew = self._context, msgspec.structs.replace(want, holds=())
        return [
            source
            for source, settings in context.sources.items()
            for site in context.sites_of(source)[:1]
            if any(self._options(anew, need, Fleet(), site, settings.max_pods, 0))
        ]

    def _size(self, fleet: Fleet, want: Want, need: Need) -> int:
        """The most workers that the job could have; 0 if that gains it nothing."""
        low, high = _limits(fleet, want, need)
        if (allowed := self._allowed(want)) < math.inf:
            allowed += self._devices_held(fleet, want)
            high = min(high, int(allowed / fleet.demand(need, 1) + 1e-9))
        low = max(low, len(want.holds) + 1)
        while high >= low and (size := fleet.largest(need, low, high, _known(fleet, want))):
            if not want.sizes or size in want.sizes:
                return size
            high = size - 1
        return 0

    def _allowed(self, want: Want) -> float:
        return min(self._headroom[None], self._headroom.get(want.queue, math.inf))

    def _devices_held(self, fleet: Fleet, want: Want) -> float:
        return fleet.devices(_known(fleet, want))


def _known(fleet: Fleet, want: Want) -> list[Share]:
    """What the job holds on pods that are staying."""
    return [share for share in want.holds if share.host in fleet.host_index.by_name]


def _limits(fleet: Fleet, want: Want, need: Need) -> tuple[int, int]:
    low = want.low or fleet.default_size(need)
    return low, max(low, want.high)
