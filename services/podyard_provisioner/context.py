"""What a turn's decisions work with: the state, what has been heard, and the time."""

import math
from collections import defaultdict
from dataclasses import dataclass, field

from podyard_proto import provisioner as events
from podyard_proto.layout import HostMapped
from podyard_proto.provisioning import Demand
from podyard_provisioner.orders import ListedPod, Site
from podyard_provisioner.state import Pod, State, apply
from podyard_shared.settings.provision import PodSource
from podyard_shared.settings.topology import Topology
from podyard_shared.shell.core import Turn


@dataclass
class PodView:
    """One pod on the scheduler's map."""

    hosts: list[HostMapped] = field(default_factory=list)
    #: The chips that jobs hold.
    chips: float = 0
    #: Whether any job holds a chip, or has yet to let go of one.
    is_busy: bool = False

    @property
    def is_alive(self) -> bool:
        return any(host.state != "lost" for host in self.hosts)

    @property
    def is_drained(self) -> bool:
        """Whether no job is on it, and the scheduler would put none there."""
        return not self.is_busy and not any(host.state == "ready" for host in self.hosts)


def views_of(demand: Demand) -> dict[str, PodView]:
    views: dict[str, PodView] = defaultdict(PodView)
    by_host = {}
    for host in demand.hosts:
        view = by_host[host.info.name] = views[host.info.pod]
        view.hosts.append(host)
    chips = {host.info.name: host.info.chips for host in demand.hosts}
    for share in demand.taken:
        if share.host in by_host:
            held = chips[share.host] if share.exclusive else len(share.chips)
            by_host[share.host].chips += held * share.percent / 100
            by_host[share.host].is_busy = True
    for name in by_host.keys() & demand.releasing:
        by_host[name].is_busy = True
    return dict(views)


@dataclass
class Watch:
    """What this run of the service has seen and done about one pod."""

    #: Its entry in the newest list, and whether that list proves that it has none.
    found: ListedPod | None = None
    is_absent: bool = False
    is_revoked: bool = False
    #: When the call that is under way was ordered, and when the last one ended.
    called_at: float | None = None
    answered_at: float = -math.inf
    #: The passing faults of its `Create`, and the text of the last failed call.
    faults: int = 0
    trouble: str = ""
    drained_at: float = -math.inf
    down_since: float | None = None
    #: When a waiting job was last counting on it.
    wanted_at: float = -math.inf


@dataclass
class SiteWatch:
    """The surveys of one site."""

    #: When the survey that is under way was ordered, and the pods whose absence it would prove.
    called_at: float | None = None
    settled: frozenset[str] = frozenset()
    answered_at: float = -math.inf
    #: Whether something has happened that the next survey should not wait to confirm.
    is_urgent: bool = False
    #: Why the last survey failed.
    trouble: str = ""
    #: The pods there that have another cluster's label.
    foreign: tuple[str, ...] = ()


class TurnContext:
    """The core's knowledge. Only `state` is stored; the rest is heard again after a restart."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.sources: dict[str, PodSource] = {}
        self.topology = Topology()
        self.views: dict[str, PodView] = {}
        #: When the scheduler last sent the map that the views are made from.
        self.heard_at = -math.inf
        self.watches: dict[str, Watch] = defaultdict(Watch)
        self.sites: dict[Site, SiteWatch] = defaultdict(SiteWatch)
        self.now = 0.0
        self.turn = Turn()

    def emit(self, event: events.Event) -> None:
        apply(self.state, event)
        self.turn.events.append(event)

    def view(self, pod: Pod) -> PodView:
        return self.views.get(pod.name) or PodView()

    def is_past(self, time: float, seconds: float) -> bool:
        """Whether so long has passed since then. A clock that was set back delays nothing."""
        return abs(self.now - time) >= seconds

    def sites_of(self, source: str) -> list[Site]:
        settings = self.sources[source]
        return [Site(source, settings, zone) for zone in settings.zones or ("",)]

    def staying(self, source: str) -> list[Pod]:
        pods = self.state.pods.values()
        return [pod for pod in pods if pod.site.source == source and pod.state != "leaving"]

    def count(self, source: str) -> int:
        """The pods that count against `max_pods`: all but those that are deleted, or being so."""
        return sum(
            pod.site.source == source and not self.is_deleted(pod)
            for pod in self.state.pods.values()
        )

    def is_deleted(self, pod: Pod) -> bool:
        watch = self.watches[pod.name]
        if watch.found:
            return watch.found.state == "deleting"
        return watch.is_absent and pod.state == "leaving"

    def leave(self, pod: Pod, cause: events.LeaveCause, reason: str) -> None:
        self.emit(events.PodLeaving(pod.name, cause, reason, self.now))
        self.sites[pod.site].is_urgent = True
