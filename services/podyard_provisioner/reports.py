"""What the provisioner tells the scheduler, and through it users."""

from collections import defaultdict

from podyard_proto import limits
from podyard_proto.provisioning import Outlook, Overhead, PodStatus, SourceStatus, Supply
from podyard_proto.trimming import trim_text
from podyard_provisioner import lifecycle, zones
from podyard_provisioner.context import TurnContext
from podyard_provisioner.expected_hosts import sample_host
from podyard_provisioner.scale_up import TrialResult, room
from podyard_provisioner.state import Pod, add_overhead

#: The time that a pod is taken to need until its source has made one.
_CLOUD_START_S = 300.0
_LOCAL_START_S = 5.0


def supply(context: TurnContext, plan: TrialResult) -> Supply:
    pods = tuple(_pod_status(context, pod) for pod in context.state.pods.values())
    sources = tuple(
        SourceStatus(name, context.count(name), settings.max_pods, _trouble(context, name))
        for name, settings in context.sources.items()
    )
    return Supply(pods, sources, _outlooks(context, plan), tuple(overheads(context).values()))


def overheads(context: TurnContext) -> dict[str, Overhead]:
    """The stored overheads, with those of live pods counted up to now."""
    found = dict(context.state.overheads)
    for pod in context.state.pods.values():
        add_overhead(found, pod, context.now)
    return found


def _pod_status(context: TurnContext, pod: Pod) -> PodStatus:
    found = context.watches[pod.name].found
    return PodStatus(
        pod.name,
        pod.site.source,
        pod.state,
        "; ".join(filter(None, (pod.reason, _progress(context, pod)))),
        tuple(sorted(host.info.name for host in context.view(pod).hosts)),
        pod.site.zone,
        pod.site.settings.accelerator or "",
        pod.requested_at,
        found.pids if found else (),
    )


def _progress(context: TurnContext, pod: Pod) -> str:
    """What the pod is waiting for."""
    watch, view = context.watches[pod.name], context.view(pod)
    if pod.state == "requested":
        return watch.trouble or ("waiting for capacity" if watch.found else "being requested")
    if pod.state == "leaving":
        trouble = context.sites[pod.site].trouble or watch.trouble
        return "its jobs are leaving" if view.is_busy else trouble or "being deleted"
    return lifecycle.what_is_missing(pod, view)


def _outlooks(context: TurnContext, plan: TrialResult) -> tuple[Outlook, ...]:
    waiting, held_up = defaultdict(list), defaultdict(list)
    for job_id, names in plan.coming.items():
        waiting[tuple(name for name in names if name in context.state.pods)].append(job_id)
    for job_id, sources in plan.held_up_by.items():
        held_up[tuple(name for name in sources if name in context.sources)].append(job_id)
    outlooks = []
    for some, job_ids in waiting.items():
        if pods := [context.state.pods[name] for name in some]:
            last = max(pods, key=lambda pod: _ready_at(context, pod))
            more = f" and {len(pods) - 1} more" if pods[1:] else ""
            what = f"{last.site.settings.accelerator} from {last.site}: {_progress(context, last)}"
            reason = f"waits for the new pod {last.name} ({what}){more}"
            outlooks.append(Outlook(tuple(job_ids), reason, _ready_at(context, last)))
    for some, job_ids in held_up.items():
        why = "; ".join(_why_no_pod(context, source) for source in some)
        reason = trim_text(f"no pod can be made for it now: {why}", limits.WARNING_CHARS)
        outlooks.append(Outlook(tuple(job_ids), reason))
    if plan.unfit:
        small = filter(None, (_smaller_than_set(context, source) for source in context.sources))
        reason = "; ".join(["no source makes a pod that it fits on", *small])
        reason = trim_text(reason, limits.WARNING_CHARS)
        outlooks.append(Outlook(tuple(plan.unfit), reason, unfit=True))
    return tuple(outlooks)


def _trouble(context: TurnContext, source: str) -> str:
    found = zones.obstacles(context, source), _smaller_than_set(context, source)
    return "; ".join(filter(None, found))


def _smaller_than_set(context: TurnContext, source: str) -> str:
    """Jobs are tried on a source's last pod, so one that was too small keeps others away."""
    settings = context.sources[source]
    chips = sample_host(context.state, source, settings).info.chips
    if chips >= settings.chips_per_host:
        return ""
    return (
        f"{source}: a host of its last pod had {chips} of the {settings.chips_per_host} chips in "
        "its settings; mend that, and give the source a new name to have it tried again"
    )


def _why_no_pod(context: TurnContext, source: str) -> str:
    if room(context, source) and zones.choose(context, source) is None:
        return zones.obstacles(context, source)
    most = context.sources[source].max_pods
    return f"{source} has {context.count(source)} of its max_pods of {most}"


def _ready_at(context: TurnContext, pod: Pod) -> float:
    known = context.state.experience.get(pod.site.source)
    usual_s = _LOCAL_START_S if pod.site.settings.provider == "local" else _CLOUD_START_S
    if known and known.start_s is not None:
        usual_s = known.start_s
    # A pod that is overdue is taken to need a quarter of its time so far again.
    return max(pod.requested_at + usual_s, context.now + (context.now - pod.requested_at) / 4)
