"""Where to ask for a source's next pod.

A zone that refused a pod is left alone for `retry_after`. A zone whose pods die early is asked less
often, by the share of them that do. A back-off that doubled with each death would let a fleet of
short-lived pods drain away, and then ask for all of them at once.
"""

import math

from podyard_proto import provisioner as events
from podyard_proto.parsing import format_duration
from podyard_provisioner.context import TurnContext
from podyard_provisioner.orders import Failure, Site
from podyard_provisioner.state import WINDOW_S, ZoneRecord, recent

#: Fewer early deaths than this are bad luck.
_FEW_DEATHS = 3
#: From each share of early deaths, the pause between requests.
_PAUSES_S = ((0.8, 300.0), (0.5, 60.0), (0.2, 15.0))
_FAILURES: dict[Failure, str] = {
    "stock_out": "stock-out",
    "quota": "over quota",
    "regional_quota": "over quota",
    "refused": "refused",
    "passing": "the provider keeps failing",
}


def obstacle(context: TurnContext, site: Site) -> str:
    """Why the site is asked for nothing now; empty if it may be."""
    watch, record = context.sites[site], context.state.zones.get(site.key) or ZoneRecord()
    if watch.trouble:
        return f"its pods cannot be listed: {watch.trouble}"
    if watch.answered_at == -math.inf:
        return "its pods are being listed"
    if context.now < record.blocked_until:
        return record.trouble
    deaths = len(recent(record.early_deaths, context.now))
    if deaths >= _FEW_DEATHS:
        starts = max(deaths, len(recent(record.starts, context.now)))
        pause_s = next((pause for share, pause in _PAUSES_S if deaths / starts >= share), 0)
        if not context.is_past(record.requested_at, pause_s):
            every = format_duration(pause_s)
            why = f"{deaths} of its last {starts} pods died early, so it is asked every {every}"
            return f"{why} (the last: {record.last_death})" if record.last_death else why
    return ""


def obstacles(context: TurnContext, source: str) -> str:
    found = ((site, obstacle(context, site)) for site in context.sites_of(source))
    return "; ".join(f"{site}: {why}" for site, why in found if why)


def choose(context: TurnContext, source: str) -> Site | None:
    """The first open zone that has not failed lately, or else the one that failed longest ago."""

    def failed_at(site: Site) -> float:
        record = context.state.zones.get(site.key) or ZoneRecord()
        return max(record.failed_at, context.now - WINDOW_S)

    sites = context.sites_of(source)
    # Until every zone has been looked at, pods that count against `max_pods` may be unknown.
    if any(context.sites[site].answered_at == -math.inf for site in sites):
        return None
    return min((s for s in sites if not obstacle(context, s)), key=failed_at, default=None)


def block(context: TurnContext, site: Site, failure: Failure, detail: str) -> str:
    """Leave alone the zones that a failure speaks of, and return it in words."""
    reason, zones = f"{_FAILURES[failure]} ({detail})", [site.zone]
    if failure == "regional_quota":
        region = site.zone.rpartition("-")[0]
        zones = [zone for zone in site.settings.zones if zone.rpartition("-")[0] == region]
    until = context.now + site.settings.retry_after
    for zone in zones:
        context.emit(events.ZoneBlocked(site.source, zone, until, reason, context.now))
    return reason
