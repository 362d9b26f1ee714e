"""When a TPU pod's hosts are told to measure their coordinates: once all of them are here."""

from math import prod

from podyard_membership.context import TurnContext
from podyard_membership.state import Host
from podyard_proto import membership as events
from podyard_shared.topology.accelerators import parse_shape
from podyard_shared.wording import counted

#: The pause after a measurement that left a host without coordinates. It doubles each time.
_FIRST_MEASURING_PAUSE_S, _LONGEST_MEASURING_PAUSE_S = 15.0, 900.0


def order_measurements(context: TurnContext) -> None:
    """Have each pod that lacks coordinates measure them, once it is whole and runs no job."""
    hosts, observed = context.state.hosts.values(), context.observed
    pods: dict[str, list[Host]] = {
        host.info.pod: []
        for host in hosts
        if host.info.pod_topology and not host.info.coordinates and host.state != "lost"
    }
    observed.measuring = {pod: last for pod, last in observed.measuring.items() if pod in pods}
    for host in hosts if pods else ():
        if host.info.pod in pods and host.state != "lost":
            pods[host.info.pod].append(host)
    for pod, members in pods.items():
        last_at, pause_s = observed.measuring.get(pod, (context.now, 0.0))
        if any(_is_measuring(context, host) for host in members):
            observed.measuring[pod] = context.now, pause_s or _FIRST_MEASURING_PAUSE_S
        elif context.now - last_at >= pause_s and all(
            _can_measure(context, host, len(members)) for host in members
        ):
            pause_s = min(2 * pause_s or _FIRST_MEASURING_PAUSE_S, _LONGEST_MEASURING_PAUSE_S)
            observed.measuring[pod] = context.now, pause_s
            unplaced = counted(sum(not host.info.coordinates for host in members), "host")
            reason = f"the pod is whole and idle, and lacks the coordinates of {unplaced}"
            names = tuple(sorted(host.info.name for host in members))
            context.emit(events.MeasurementOrdered(pod, names, reason))


def _is_measuring(context: TurnContext, host: Host) -> bool:
    heartbeat = context.observed.heartbeats.get(host.info.name)
    return heartbeat is not None and heartbeat.measured not in (None, host.measurement)


def _can_measure(context: TurnContext, host: Host, hosts_in_pod: int) -> bool:
    info, heartbeat = host.info, context.observed.heartbeats.get(host.info.name)
    jobs = map(context.state.jobs.__getitem__, host.jobs)
    return (
        host.state == "ready"
        and heartbeat is not None
        and heartbeat.measured is not None
        and info.pod_topology is not None
        and prod(parse_shape(info.pod_topology)) == hosts_in_pod * info.chips
        and not any(
            info.name in job.shares or info.name in job.members or info.name in job.releasing
            for job in jobs
        )
    )
