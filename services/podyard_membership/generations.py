"""A live generation: when to end it, and once it has ended, why it did."""

from podyard_membership import liveness, watch
from podyard_membership.state import DEATHS, Job
from podyard_membership.view import Moment
from podyard_proto import membership as events
from podyard_proto import states
from podyard_proto.hosts import OUTCOMES, Ending, Exit, ExitKind, WorkerReport
from podyard_proto.membership import Cause
from podyard_proto.states import WorkerState

#: One death brings others after it. The root cause is the first of these that any worker gives.
_BLAME: tuple[ExitKind, ...] = (
    "fatal", "corrupt", "diverged", "killed", "device", "unreadable",
    "error", "crashed", "collective",
)  # fmt: skip
#: Every worker meets these in the same step, and ends by itself with a snapshot.
_ORDERLY: frozenset[ExitKind] = frozenset({"finished", "stopped", "diverged", "corrupt"})
_SLOW_FOR_S = 5.0


def supervise(moment: Moment, job: Job) -> None:
    gone = [host for host in job.members if _is_gone(moment, job, host)]
    heard = {host: moment.worker(job, host) for host in job.members if host not in gone}
    workers = {host: worker for host, worker in heard.items() if worker}
    exits = {host: worker.exit for host, worker in workers.items() if worker.exit}
    if len(exits) == len(heard):
        _end(moment, job, workers, exits, gone)
        return
    if gone:
        _stop(moment, job, "kill", _loss(moment, gone))
    elif any(_strands_peers(job, workers[host], exit) for host, exit in exits.items()):
        _stop(moment, job, "kill", "a worker has exited")
    elif job.is_program and len(workers) == len(heard):
        _watch(moment, job, {host: w for host, w in workers.items() if host not in exits})
    if reason := _reason_to_stop(moment, job, exits):
        _stop(moment, job, "kill" if job.is_over and job.is_program else "stop", reason)
    if job.stopping and job.stopping.ending == "kill":
        # A peer's collective fails when a host dies. Whoever does not report may be that host.
        for host in heard.keys() - exits.keys():
            liveness.probe(moment, host)
    for rank, host in enumerate(job.members):
        set_worker(moment, job, host, rank, _state(job, host, workers.get(host), gone))


def _is_gone(moment: Moment, job: Job, host: str) -> bool:
    """An executor that has restarted has no worker, but may know how its last one ended."""
    if host not in job.gone or moment.is_out(host):
        return moment.is_out(host)
    worker = moment.worker(job, host)
    knows = worker is not None and worker.exit is not None and worker.exit.kind in OUTCOMES
    return not (knows or moment.is_unheard(host))


def is_prepared(moment: Moment, job: Job, host: str) -> bool:
    report = moment.report(job, host)
    return moment.state.hosts[host].state == "ready" and bool(report and report.port)


def set_worker(moment: Moment, job: Job, host: str, rank: int, state: WorkerState) -> None:
    before, report = job.workers.get(host), moment.worker(job, host)
    pid = report.pid if report and not report.exit else None
    if before and job.generation and moment.is_unheard(host):
        return
    if before and state != before.state and state not in states.WORKER[before.state]:
        state = before.state  # A report can lag behind an order.
    event = events.WorkerChanged(job.job_id, host, rank, state, pid)
    if event != before:
        moment.emit(event)


def _state(job: Job, host: str, worker: WorkerReport | None, gone: list[str]) -> WorkerState:
    if host in gone or (worker and worker.exit and worker.exit.kind in _BLAME[:-1]):
        return "failed"
    if job.stopping:
        return "draining"
    started = worker and (worker.steps_taken if job.is_program else worker.pid)
    return "active" if started else "initializing"


def _strands_peers(job: Job, worker: WorkerReport, exit: Exit) -> bool:
    stopped_early = job.is_program and exit.kind == "stopped" and not worker.steps_taken
    return stopped_early or exit.kind not in _ORDERLY


def _reason_to_stop(moment: Moment, job: Job, exits: dict[str, Exit]) -> str:
    if job.withdrawn:
        return job.withdrawn.reason
    if job.shares != job.members:
        # Hosts that join prepare while the others keep stepping.
        too_few = len(job.shares) < job.placed.min_workers
        if too_few or all(is_prepared(moment, job, host) for host in job.shares):
            return job.placed.reason
    stopped = [host for host, exit in exits.items() if exit.kind == "stopped"]
    return f"the worker on {stopped[0]} was asked to stop" if stopped else ""


def _watch(moment: Moment, job: Job, workers: dict[str, WorkerReport]) -> None:
    settings = moment.settings
    # A silent executor's last report says nothing of now; `failure_timeout` deals with that.
    oldest = min(moment.view.heard[host].time for host in workers)
    if moment.now - oldest > 3 * settings.heartbeat_interval:
        return
    timeout = job.placed.spec.progress_timeout or settings.progress_timeout
    if hung := watch.find_hung(workers, timeout, settings.startup_timeout):
        _stop(moment, job, "kill", hung.reason, "hung", hung.hosts)
        return
    slow = {finding.hosts[0]: finding for finding in watch.find_slow(workers)}
    before = moment.view.slow_since.get(job.job_id, {})
    since = moment.view.slow_since[job.job_id] = {h: before.get(h, moment.now) for h in slow}
    for host, finding in slow.items():
        if moment.now - since[host] >= _SLOW_FOR_S and host not in job.avoided and not job.stopping:
            # The process is replaced at once, and the host too if the scheduler has another.
            moment.warn(job, f"straggler {host}", finding.reason)
            moment.emit(events.HostAvoided(job.job_id, host, finding.reason))
            _stop(moment, job, "stop", finding.reason, "stopped", finding.hosts)


def _stop(
    moment: Moment,
    job: Job,
    ending: Ending,
    reason: str,
    cause: Cause | None = None,
    hosts: tuple[str, ...] = (),
) -> None:
    if job.stopping is None or (job.stopping.ending, ending) == ("stop", "kill"):
        moment.emit(events.GenerationStopping(job.job_id, job.number, ending, reason, cause, hosts))


def _loss(moment: Moment, gone: list[str]) -> str:
    why = moment.state.hosts[gone[0]].reason or "its executor restarted"
    return f"lost {', '.join(gone[:5])}: {why}"


def _diagnose(
    moment: Moment, job: Job, exits: dict[str, Exit], gone: list[str]
) -> tuple[Cause, str, tuple[str, ...]]:
    finished = [exit.kind == "finished" for exit in exits.values()]
    # A program's workers finish together, and each holds the whole result.
    if any(finished) if job.is_program else (not gone and all(finished)):
        return "finished", "", ()
    faults = sorted(
        (_BLAME.index(exit.kind), exit.time, host)
        for host, exit in exits.items()
        if exit.kind in _BLAME
    )
    first = exits[faults[0][2]] if faults else None
    if gone and not (first and first.kind in ("fatal", "corrupt", "diverged")):
        return "lost", _loss(moment, gone), tuple(gone)
    stopping = job.stopping
    if stopping and stopping.cause == "hung":
        return "hung", stopping.reason, stopping.hosts
    stopped = [host for host, exit in exits.items() if exit.kind == "stopped"]
    was_planned = stopping is not None and (stopping.ending == "stop" or job.is_over)
    if first is None or (stopped and _only_followed(job, exits, first)):
        reason = stopping.reason if stopping and was_planned else "it was asked to stop"
        return "stopped", reason, ()
    if first.kind in ("corrupt", "diverged"):
        return first.kind, first.detail, first.hosts
    host = faults[0][2]
    who = f"rank {list(job.members).index(host)} on {host}"
    said = first.detail.startswith(("exited ", "was killed ", "crashed "))
    blamed = () if first.kind == "collective" else (host,)
    return first.kind, f"{who}{'' if said else ':'} {first.detail}", blamed


def _only_followed(job: Job, exits: dict[str, Exit], fault: Exit) -> bool:
    """Whether a fault is just what happens to a gang when one of it is stopped."""
    stopped_at = min(exit.time for exit in exits.values() if exit.kind == "stopped")
    echoes = ("collective", "crashed") if job.is_program else ("error",)
    return fault.kind in echoes and stopped_at <= fault.time


def _end(
    moment: Moment,
    job: Job,
    workers: dict[str, WorkerReport],
    exits: dict[str, Exit],
    gone: list[str],
) -> None:
    cause, reason, hosts = _diagnose(moment, job, exits, gone)
    furthest = max(workers.values(), key=lambda w: w.step, default=WorkerReport(job.number))
    members, source = list(job.members), job.generation and job.generation.source
    last = job.last
    # A generation that took no step has nothing newer to say.
    metrics = furthest.metrics or (last.metrics if last else {})
    step = max(furthest.step, source.step if source else 0)
    stepped = furthest.steps_taken > 0
    moment.emit(
        events.GenerationEnded(
            job.job_id,
            job.number,
            cause,
            reason,
            moment.now,
            step,
            metrics,
            hosts,
            stepped,
            furthest.spent,
        )
    )
    moment.view.slow_since.pop(job.job_id, None)
    for rank, host in enumerate(members):
        leaves = host not in job.shares or cause == "finished"
        state: WorkerState = "failed" if host in hosts else "removing" if leaves else "paused"
        set_worker(moment, job, host, rank, state)

    if cause == "unreadable" and source:
        left = [kept for kept in job.checkpoints if kept.path != source.checkpoint]
        newest = left[-1] if left else None
        moment.emit(
            events.SourceDiscarded(job.job_id, source.step, source.checkpoint, newest, reason)
        )
    if cause in ("hung", "unreadable", "corrupt"):
        moment.warn(job, cause, reason)
    for host in hosts:
        if cause == "corrupt":
            liveness.quarantine(moment, moment.state.hosts[host], reason)
        elif cause in DEATHS:
            liveness.quarantine_if_failing(moment, moment.state.hosts[host])
            # Once may be chance, but a host that cannot open its devices will not next time.
            is_suspect = cause == "device" or job.blamed.get(host, 0) > 1
            if is_suspect and host not in job.avoided:
                moment.emit(events.HostAvoided(job.job_id, host, reason.partition("\n")[0]))
