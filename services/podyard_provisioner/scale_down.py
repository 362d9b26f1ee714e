"""Which pods are given back, because they are idle or no longer wanted."""

from podyard_proto.parsing import format_duration
from podyard_provisioner.context import TurnContext
from podyard_provisioner.expected_hosts import same_hardware
from podyard_provisioner.state import Pod


def idle_s(context: TurnContext, pod: Pod) -> float:
    """For how long no job has held the pod or counted on it. A new pod counts from its start."""
    if context.view(pod).is_busy:
        return 0
    return context.now - max(pod.since, pod.loaded_at, context.watches[pod.name].wanted_at)


def give_back_spare(context: TurnContext, source: str, wanted: set[str]) -> None:
    """Let go of all of a source's pods that are not needed: those not yet made, then the idlest."""
    settings, staying = context.sources.get(source), context.staying(source)
    left = len(staying)
    unused = (pod for pod in staying if not context.view(pod).is_busy)
    for pod in sorted(unused, key=lambda pod: (pod.is_paid, -idle_s(context, pod))):
        if settings is None:
            reason = f"the source {source} is no longer in the config file"
        elif not same_hardware(settings, pod.site.settings):
            reason = f"the source {source} now makes other pods"
        elif left > settings.max_pods:
            reason = f"the source {source} has more than its max_pods of {settings.max_pods}"
        elif pod.name in wanted or left <= settings.min_pods:
            continue
        elif idle_s(context, pod) >= settings.idle_for:
            reason = f"no job has needed it for {format_duration(settings.idle_for)}"
        else:
            continue
        context.leave(pod, "unneeded", reason)
        left -= 1
