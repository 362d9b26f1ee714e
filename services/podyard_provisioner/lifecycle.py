"""A pod's life, as its hosts tell it: joining, ready, broken, and drained."""

from podyard_proto import provisioner as events
from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_proto.host_verbs import Drain, Forget
from podyard_proto.parsing import format_duration
from podyard_provisioner import reconciling, zones
from podyard_provisioner.context import PodView, TurnContext
from podyard_provisioner.state import Pod
from podyard_shared.wording import counted

#: Requests to membership may be lost, so they are repeated this often until the map shows them.
REPEAT_S = 1.0


def check(context: TurnContext, pod: Pod) -> None:
    """Take a pod as far on as the scheduler's map and the provider's list allow."""
    view, settings = context.view(pod), pod.site.settings
    load = min(1.0, round(view.chips / (settings.host_count * settings.chips_per_host), 4))
    if load != pod.load:
        context.emit(events.PodLoaded(pod.name, load, context.now))
    if pod.state != "leaving":
        reconciling.follow_provider(context, pod)
    if pod.state in ("requested", "joining"):
        _check_start(context, pod, view)
    if pod.state == "ready":
        _check_health(context, pod, view)
    if pod.state == "leaving":
        _drain(context, pod, view)
        if view.is_drained and not _may_hide_jobs(context, pod, view):
            reconciling.finish_leaving(context, pod)


def _may_hide_jobs(context: TurnContext, pod: Pod, view: PodView) -> bool:
    """Whether hosts that the map lacks may have joined, and taken jobs, since it was made.

    They cannot be drained, so the pod waits for a map that is newer than the decision to leave.
    """
    lacks_hosts = len(view.hosts) < pod.site.settings.host_count
    exists = context.watches[pod.name].found is not None
    return exists and lacks_hosts and context.heard_at <= pod.since <= context.now


def what_is_missing(pod: Pod, view: PodView) -> str:
    """Why the pod is not ready; empty if it is."""
    expected = pod.site.settings.host_count
    joined = [host for host in view.hosts if host.state not in ("lost", "quarantined")]
    if len(joined) < expected:
        return f"{len(joined)} of its {counted(expected, 'host')} joined"
    # A pod that is only used whole needs no coordinates, and cannot measure them under a job.
    unplaced = sum(host.info.coordinates is None and not host.whole_pod_only for host in joined)
    if pod.site.settings.tpu and expected > 1 and unplaced:
        return f"{unplaced} of its {expected} hosts do not know their places"
    return ""


def _check_start(context: TurnContext, pod: Pod, view: PodView) -> None:
    if pod.state == "requested" and view.is_alive:
        context.emit(events.PodJoining(pod.name, pod.reason, context.now))
    missing, timeout = what_is_missing(pod, view), pod.site.settings.start_timeout
    if not missing:
        reason = f"{pod.reason}; ready after {format_duration(context.now - pod.requested_at)}"
        context.emit(events.PodReady(pod.name, view.hosts[0], reason, context.now))
    elif context.now - pod.since >= timeout:
        waited = format_duration(timeout)
        if pod.state == "requested":
            reason = zones.block(context, pod.site, "stock_out", f"no capacity within {waited}")
            context.leave(pod, "refused", reason)
        else:
            context.leave(pod, "broken", f"after {waited}, {missing}")


def _check_health(context: TurnContext, pod: Pod, view: PodView) -> None:
    """A host that is down is given time to come back, since its executor may only be restarting."""
    watch, settings = context.watches[pod.name], pod.site.settings
    down = [host for host in view.hosts if host.state in ("lost", "quarantined")]
    if len(view.hosts) - len(down) >= settings.host_count:
        watch.down_since = None
        return
    if watch.down_since is None:
        watch.down_since, context.sites[pod.site].is_urgent = context.now, True
    if context.now - watch.down_since >= settings.broken_after:
        why = [f"{host.info.name} is {host.state}: {host.reason}" for host in down]
        context.leave(pod, "broken", why[0] if why else what_is_missing(pod, view))


def _drain(context: TurnContext, pod: Pod, view: PodView) -> None:
    """Lost hosts are drained too, so that one that comes back takes no job."""
    watch = context.watches[pod.name]
    if context.is_past(watch.drained_at, REPEAT_S):
        watch.drained_at = context.now
        for host in view.hosts:
            if host.state != "draining":
                _ask_membership(context, "drain", Drain(host.info.name))


def forget_hosts(context: TurnContext) -> None:
    """Take the hosts of deleted pods off the map, where they would count as lost for days."""
    for name, view in context.views.items():
        found = context.watches[name].found if name in context.state.pods else None
        is_gone = name not in context.state.pods and f"-{context.state.owner}-" in name
        if is_gone or (found and found.state == "deleting"):
            for host in view.hosts:
                if host.state == "lost":
                    _ask_membership(context, "forget", Forget(host.info.name))


def _ask_membership(context: TurnContext, verb: str, request: Message) -> None:
    context.turn.sends.append((subjects.command("provisioner", verb), request))
