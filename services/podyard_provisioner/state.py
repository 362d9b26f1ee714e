"""All that the provisioner must remember, and what each event does to it."""

import msgspec
from msgspec import Struct

from podyard_proto import provisioner as events
from podyard_proto.layout import HostMapped
from podyard_proto.provisioning import Overhead
from podyard_proto.states import POD, PodState, move
from podyard_proto.trimming import trim_text
from podyard_provisioner.orders import Site
from podyard_shared.days import DAYS, seconds_by_day
from podyard_shared.settings.provision import PodSource

#: A zone is judged by what happened there within this time.
WINDOW_S = 1800.0
#: A pod that dies sooner than this after becoming ready has died early.
EARLY_S = 300.0
#: The weight of the newest pod in a source's typical time to start.
_NEWEST = 0.3
_DEATH_CHARS = 300


class Pod(Struct):
    """One pod, from its request until its provider no longer has it."""

    name: str
    site: Site
    reason: str
    requested_at: float
    #: When it took its state, and until when its cost has been counted.
    since: float
    counted_at: float
    state: PodState = "requested"
    #: When the provider took the request.
    accepted_at: float | None = None
    ready_at: float | None = None
    is_paid: bool = False
    #: Whether it was found and not asked for, so that its time to start is unknown.
    found: bool = False
    #: The part of its devices that jobs hold, and when that last changed.
    load: float = 0
    loaded_at: float = 0


class ZoneRecord(Struct):
    """How one source has lately fared in one zone."""

    blocked_until: float = 0
    trouble: str = ""
    failed_at: float = 0
    requested_at: float = 0
    #: The times at which pods began to run, and at which some died early.
    starts: list[float] = []
    early_deaths: list[float] = []
    #: Why the last of those died.
    last_death: str = ""


class Experience(Struct):
    """What a source's last ready pod was like."""

    settings: PodSource
    sample: HostMapped
    #: The typical time from request to ready.
    start_s: float | None


class State(Struct):
    """The provisioner's stored state. The names of the fields are the snapshot format."""

    owner: str = ""
    #: In order of request.
    pods: dict[str, Pod] = {}
    requests: int = 0
    #: By `Site.key`.
    zones: dict[str, ZoneRecord] = {}
    experience: dict[str, Experience] = {}
    #: By "day/source/part".
    overheads: dict[str, Overhead] = {}


def apply(state: State, event: events.Event) -> None:
    match event:
        case events.OwnerChosen():
            state.owner = event.owner
        case events.ZoneBlocked():
            zone = state.zones.setdefault(f"{event.source}/{event.zone}", ZoneRecord())
            zone.blocked_until, zone.trouble, zone.failed_at = event.until, event.reason, event.time
        case events.PodRequested(pod=name, time=time):
            site = Site(event.source, msgspec.convert(event.settings, PodSource), event.zone)
            pod = state.pods[name] = Pod(name, site, event.reason, time, time, time)
            state.requests += 1
            if event.found:
                pod.found, pod.accepted_at = True, time
            else:
                state.zones.setdefault(site.key, ZoneRecord()).requested_at = time
        case _:
            pod = state.pods[event.pod]
            add_overhead(state.overheads, pod, event.time)
            pod.counted_at = max(pod.counted_at, event.time)
            _change(state, pod, event)


def _change(state: State, pod: Pod, event: events.Event) -> None:
    zone = state.zones.setdefault(pod.site.key, ZoneRecord())
    match event:
        case events.PodAccepted():
            pod.accepted_at = event.time
        case events.PodLoaded():
            pod.load, pod.loaded_at = event.load, event.time
        case events.PodJoining():
            _move(pod, "joining", event.reason, event.time)
            pod.is_paid = True
            zone.starts = [*recent(zone.starts, event.time), event.time]
        case events.PodReady():
            _move(pod, "ready", event.reason, event.time)
            pod.ready_at, zone.blocked_until = event.time, 0
            _learn(state, pod, event)
        case events.PodLeaving():
            _move(pod, "leaving", event.reason, event.time)
            if event.cause != "unneeded":
                zone.failed_at = event.time
                is_early = pod.ready_at is None or event.time - pod.ready_at < EARLY_S
                if is_early and pod.is_paid:
                    zone.early_deaths = [*recent(zone.early_deaths, event.time), event.time]
                    zone.last_death = trim_text(event.reason, _DEATH_CHARS)
            pod.is_paid &= event.cause in ("unneeded", "broken")
        case events.PodReturned():
            del state.pods[pod.name]


def _move(pod: Pod, to: PodState, reason: str, time: float) -> None:
    pod.state, pod.reason, pod.since = move(POD, pod.state, to), reason, time


def _learn(state: State, pod: Pod, event: events.PodReady) -> None:
    known = state.experience.get(pod.site.source)
    start_s = known.start_s if known else None
    if not pod.found:
        took = max(0.0, event.time - pod.requested_at)
        start_s = took if start_s is None else start_s + _NEWEST * (took - start_s)
    state.experience[pod.site.source] = Experience(pod.site.settings, event.sample, start_s)


def recent(times: list[float], now: float) -> list[float]:
    return [time for time in times if now - time < WINDOW_S]


def add_overhead(overheads: dict[str, Overhead], pod: Pod, now: float) -> None:
    """Add the paid time, since the pod was last counted, of the devices that no job held."""
    if not pod.is_paid or pod.load >= 1 or now <= pod.counted_at:
        return
    source, settings = pod.site.source, pod.site.settings
    part = "starting" if pod.ready_at is None else "idle"
    for day, seconds in seconds_by_day(pod.counted_at, now):
        key, unused_s = f"{day}/{source}/{part}", seconds * (1 - pod.load)
        if key not in overheads:
            for old in [old for old, one in overheads.items() if one.day <= day - DAYS]:
                del overheads[old]
        so_far = overheads.get(key) or Overhead(day, source, part)
        device_s, price = unused_s * settings.devices, settings.price_per_hour
        overheads[key] = msgspec.structs.replace(
            so_far,
            device_s=so_far.device_s + device_s,
            cost=so_far.cost + unused_s / 3600 * (price or 0),
            unpriced_device_s=so_far.unpriced_device_s + (device_s if price is None else 0),
        )
