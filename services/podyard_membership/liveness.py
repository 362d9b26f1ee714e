"""Who is alive, and who may take work."""

from podyard_membership.state import Host
from podyard_membership.view import Heard, Moment
from podyard_proto import membership as events
from podyard_proto import subjects
from podyard_proto.hosts import Heartbeat, JobReport
from podyard_proto.parsing import format_duration
from podyard_proto.states import HostState

#: After an outage, executors reconnect a little after membership; until then absence is no proof.
_REJOIN_S = 5.0
_PROBE_PAUSE_S = 0.05
_AHEAD = "its executor follows orders that are not in the log, as after a restore; restart it"


def hear(moment: Moment, name: str, beat: Heartbeat) -> set[str]:
    """Take in a heartbeat, and return the jobs that it has news of."""
    host, before = moment.state.hosts.get(name), moment.view.heard.get(name)
    joined = (
        host is None
        or host.state == "lost"
        or (host.boot, host.info, host.peer_port) != (beat.boot, beat.info, beat.peer_port)
    )
    if joined:
        moment.emit(events.HostJoined(beat.info, beat.boot, beat.peer_port))
    host = moment.state.hosts[name]
    reports = {report.job_id: report for report in beat.jobs}
    for job_id in host.jobs & reports.keys():
        if worker := reports[job_id].worker:
            moment.view.reached[job_id] = max(worker.step, moment.view.reached.get(job_id, 0))
    fault = _AHEAD if beat.version > host.version else beat.fault
    moment.view.heard[name] = Heard(moment.now, beat.version, reports, beat.leaving, fault)
    if beat.version < host.version:
        moment.state.changed.add(name)
    if restate(moment, host) or joined or before is None:
        return host.jobs | reports.keys()
    return {
        job_id
        for job_id in reports.keys() | before.reports.keys()
        if _gist(reports.get(job_id)) != _gist(before.reports.get(job_id))
    }


def _gist(report: JobReport | None) -> object:
    """The part of a report that cannot wait for the next round of checks."""
    if report is None:
        return None
    worker = report.worker
    life = worker and (worker.generation, worker.pid, worker.steps_taken > 0, worker.exit)
    return life, report.allocation, report.port, report.written, report.save_error, report.pruned


def restate(moment: Moment, host: Host) -> bool:
    """Bring a live host's state in line with its holds and its own word."""
    if host.state == "lost":
        return False
    heard = moment.view.heard.get(host.info.name)
    state: HostState
    if heard and heard.fault:
        state, reason = "quarantined", heard.fault
    elif host.held and host.held.hold:
        state, reason = host.held.hold, host.held.reason
    elif heard and heard.leaving:
        state, reason = "draining", heard.leaving
    else:
        state, reason = "ready", ""
    if (state, reason) == (host.state, host.reason):
        return False
    moment.emit(events.HostChanged(host.info.name, state, reason))
    return True


def check(moment: Moment, host: Host) -> None:
    """The passing of time: a quarantine ends, a late host is probed, a silent one is lost."""
    name, settings = host.info.name, moment.settings
    if host.held and host.held.until is not None and moment.now >= host.held.until:
        moment.emit(events.HostHeld(name, None, "its quarantine is over"))
        restate(moment, host)
    if host.state == "lost":
        _forget_in_time(moment, host)
        return
    heard = moment.view.heard.get(name)
    silent_s = moment.elapsed(heard.time if heard else 0)
    if silent_s > settings.failure_timeout:
        _lose(moment, name, f"it was silent for {format_duration(settings.failure_timeout)}")
    elif silent_s > 1.5 * settings.heartbeat_interval or (heard and heard.leaving):
        probe(moment, name)


def _forget_in_time(moment: Moment, host: Host) -> None:
    name, view = host.info.name, moment.view
    lost_s = moment.now - view.lost_since.setdefault(name, moment.now)
    if lost_s > moment.settings.retention.lost_hosts and not host.jobs:
        del view.lost_since[name]
        view.probed_at.pop(name, None)
        moment.emit(events.HostForgotten(name))


def probe(moment: Moment, name: str) -> None:
    if moment.now - moment.view.probed_at.get(name, 0) >= _PROBE_PAUSE_S:
        moment.view.probed_at[name] = moment.now
        moment.turn.probes.append(subjects.ping(name))


def absent(moment: Moment, name: str) -> set[str]:
    """The bus knows no executor of this name. Returns the jobs that this concerns."""
    host, heard, view = moment.state.hosts.get(name), moment.view.heard.get(name), moment.view
    rejoined = heard is not None and heard.time >= view.listening_since
    patience_s = min(_REJOIN_S, moment.settings.failure_timeout)
    if not host or host.state == "lost" or not (rejoined or moment.elapsed(0) > patience_s):
        return set()
    left = heard is not None and heard.leaving
    _lose(moment, name, "its executor left" if left else "its executor is gone from the bus")
    return set(host.jobs)


def quarantine_if_failing(moment: Moment, host: Host) -> None:
    settings = moment.settings
    if len(host.failed) < settings.quarantine_after or host.held:
        return
    # With no other host to try, the jobs are as likely to be at fault.
    if any(other.state == "ready" and other is not host for other in moment.state.hosts.values()):
        reason = f"it failed {len(host.failed)} jobs in a row: {', '.join(host.failed)}"
        quarantine(moment, host, reason, moment.now + settings.quarantine_for)


def quarantine(moment: Moment, host: Host, reason: str, until: float | None = None) -> None:
    moment.emit(events.HostHeld(host.info.name, "quarantined", reason, until))
    restate(moment, host)


def _lose(moment: Moment, name: str, reason: str) -> None:
    moment.view.heard.pop(name, None)
    moment.view.lost_since[name] = moment.now
    moment.emit(events.HostChanged(name, "lost", reason))
