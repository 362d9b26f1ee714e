"""Who is alive, and who may take work.

A host is lost when it has been silent for `failure_timeout`. It is found sooner by a *probe*, a
ping that the bus answers as absent if the host's executor is no longer connected.
"""

from podyard_membership.context import LastHeartbeat, TurnContext
from podyard_membership.state import Host
from podyard_proto import membership as events
from podyard_proto import subjects
from podyard_proto.hosts import Heartbeat, JobReport
from podyard_proto.parsing import format_duration
from podyard_proto.states import HostState
from podyard_proto.trimming import trim_report, trim_text

#: After an outage, executors reconnect a little after membership; until then absence is no proof.
_REJOIN_S = 5.0
_PROBE_PAUSE_S = 0.05
_AHEAD_OF_LOG = (
    "its executor follows orders that are not in the log, as after a restore; restart it"
)


def on_heartbeat(context: TurnContext, name: str, beat: Heartbeat) -> set[str]:
    """Take in a heartbeat, and return the jobs for which it needs a decision now."""
    host, before = context.state.hosts.get(name), context.observed.heartbeats.get(name)
    joined = (
        host is None
        or host.state == "lost"
        or (host.boot, host.info, host.peer_port) != (beat.boot, beat.info, beat.peer_port)
    )
    if joined:
        context.emit(events.HostJoined(beat.info, beat.boot, beat.peer_port))
    host = context.state.hosts[name]
    reports = {report.job_id: trim_report(report) for report in beat.jobs}
    for job_id in host.jobs & reports.keys():
        if worker := reports[job_id].worker:
            context.observed.reached[job_id] = max(
                worker.step, context.observed.reached.get(job_id, 0)
            )
    fault = _AHEAD_OF_LOG if beat.version > host.version else trim_text(beat.fault)
    context.observed.heartbeats[name] = LastHeartbeat(
        context.now, beat.version, reports, trim_text(beat.leaving), fault, beat.measured
    )
    if beat.version < host.version:
        context.state.changed.add(name)
    if update_state(context, host) or joined or before is None:
        return host.jobs | reports.keys()
    return {
        job_id
        for job_id in reports.keys() | before.reports.keys()
        if _urgent_part(reports.get(job_id)) != _urgent_part(before.reports.get(job_id))
    }


def _urgent_part(report: JobReport | None) -> object:
    """The part of a report that cannot wait for the next round of checks."""
    if report is None:
        return None
    worker = report.worker
    worker_status = worker and (worker.generation, worker.pid, worker.steps_taken > 0, worker.exit)
    return (
        worker_status,
        report.allocation,
        report.port,
        report.written,
        report.save_error,
        report.pruned,
    )


def update_state(context: TurnContext, host: Host) -> bool:
    """Derive a live host's state from its hold and its heartbeat. Returns whether that changed."""
    if host.state == "lost":
        return False
    heartbeat = context.observed.heartbeats.get(host.info.name)
    state: HostState
    if heartbeat and heartbeat.fault:
        state, reason = "quarantined", heartbeat.fault
    elif host.held and host.held.hold:
        state, reason = host.held.hold, host.held.reason
    elif heartbeat and heartbeat.leaving:
        state, reason = "draining", heartbeat.leaving
    else:
        state, reason = "ready", ""
    if (state, reason) == (host.state, host.reason):
        return False
    context.emit(events.HostChanged(host.info.name, state, reason))
    return True


def check(context: TurnContext, host: Host) -> None:
    """Act on the time: a quarantine ends, a late host is probed, a silent one is lost."""
    name, settings = host.info.name, context.settings
    if host.held and host.held.until is not None and context.now >= host.held.until:
        context.emit(events.HostHeld(name, None, "its quarantine is over"))
        update_state(context, host)
    if host.state == "lost":
        _forget_when_due(context, host)
        return
    heartbeat = context.observed.heartbeats.get(name)
    silent_s = context.elapsed(heartbeat.time if heartbeat else 0)
    if silent_s > settings.failure_timeout:
        _lose(context, name, f"it was silent for {format_duration(settings.failure_timeout)}")
    elif silent_s > 1.5 * settings.heartbeat_interval or (heartbeat and heartbeat.leaving):
        probe(context, name)


def _forget_when_due(context: TurnContext, host: Host) -> None:
    name, observed = host.info.name, context.observed
    lost_s = context.now - observed.lost_since.setdefault(name, context.now)
    if lost_s > context.settings.retention.lost_hosts and not host.jobs:
        forget(context, name)


def forget(context: TurnContext, name: str) -> None:
    context.observed.lost_since.pop(name, None)
    context.observed.probed_at.pop(name, None)
    context.emit(events.HostForgotten(name))


def probe(context: TurnContext, name: str) -> None:
    """Ask the bus whether the host's executor is still connected; `on_absent` hears if not."""
    if context.now - context.observed.probed_at.get(name, 0) >= _PROBE_PAUSE_S:
        context.observed.probed_at[name] = context.now
        context.turn.probes.append(subjects.ping(name))


def on_absent(context: TurnContext, name: str) -> set[str]:
    """The bus knows no executor of this name. Returns the jobs that this concerns."""
    host, observed = context.state.hosts.get(name), context.observed
    heartbeat = observed.heartbeats.get(name)
    rejoined = heartbeat is not None and heartbeat.time >= observed.listening_since
    patience_s = min(_REJOIN_S, context.settings.failure_timeout)
    if not host or host.state == "lost" or not (rejoined or context.elapsed(0) > patience_s):
        return set()
    left = heartbeat is not None and heartbeat.leaving
    _lose(context, name, "its executor left" if left else "its executor is gone from the bus")
    return set(host.jobs)


def _lose(context: TurnContext, name: str, reason: str) -> None:
    context.observed.heartbeats.pop(name, None)
    context.observed.lost_since[name] = context.now
    context.emit(events.HostChanged(name, "lost", reason))
