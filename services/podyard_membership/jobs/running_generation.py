"""A live generation: when to end it, and once it has ended, why it did."""

from typing import NamedTuple

from msgspec.structs import replace

from podyard_membership import liveness, quarantine
from podyard_membership.checkpoint_retention import best_path
from podyard_membership.context import TurnContext
from podyard_membership.jobs import loader_health, worker_health
from podyard_membership.state import DEATHS, PlacedJob
from podyard_proto import membership as events
from podyard_proto import states
from podyard_proto.hosts import OUTCOMES, Ending, Exit, ExitKind, WorkerReport
from podyard_proto.membership import Cause
from podyard_proto.states import WorkerState

#: One death brings others after it. The root cause is the first of these that any worker gives.
_ROOT_CAUSES: tuple[ExitKind, ...] = (
    "fatal", "corrupt", "diverged", "killed", "device", "unreadable",
    "error", "crashed", "collective",
)  # fmt: skip
#: A failed collective is only the effect of a peer's fault.
_OWN_FAULTS = frozenset(_ROOT_CAUSES) - {"collective"}
#: Every worker meets these in the same step, and ends by itself with a snapshot.
_ORDERLY: frozenset[ExitKind] = frozenset({"finished", "stopped", "diverged", "corrupt"})
#: How long a worker must look slow before it is replaced.
_SLOW_FOR_S = 5.0


class _Diagnosis(NamedTuple):
    """Why a generation ended."""

    cause: Cause
    reason: str = ""
    #: The hosts at fault.
    hosts: tuple[str, ...] = ()


def supervise(context: TurnContext, job: PlacedJob) -> None:
    """Watch the live generation: order it to end if it must, and end it once all have exited."""
    gone = [host for host in job.members if _is_gone(context, job, host)]
    present = {host: context.worker(job, host) for host in job.members if host not in gone}
    workers = {host: worker for host, worker in present.items() if worker}
    exits = {host: worker.exit for host, worker in workers.items() if worker.exit}
    if len(exits) == len(present):
        _end(context, job, workers, exits, gone)
        return
    if gone:
        _stop(context, job, "kill", _loss_reason(context, gone))
    elif any(_strands_peers(job, workers[host], exit) for host, exit in exits.items()):
        _stop(context, job, "kill", "a worker has exited")
    elif len(workers) == len(present):
        alive = {host: worker for host, worker in workers.items() if host not in exits}
        if watched := {host: w for host, w in alive.items() if job.is_program or w.is_watched}:
            _check_health(context, job, watched)
    if reason := _reason_to_stop(context, job, exits):
        _stop(context, job, "kill" if job.is_over and job.is_program else "stop", reason)
    if job.stopping and job.stopping.ending == "kill":
        # A peer's collective fails when a host dies. Whoever does not report may be that host.
        for host in present.keys() - exits.keys():
            liveness.probe(context, host)
    for rank, host in enumerate(job.members):
        set_worker(context, job, host, rank, _worker_state(job, host, workers.get(host), gone))


def _is_gone(context: TurnContext, job: PlacedJob, host: str) -> bool:
    """Whether to stop waiting for a member's exit.

    An executor that has restarted has no worker, but may still report how its last one ended.
    """
    if host not in job.gone or context.is_lost_or_faulty(host):
        return context.is_lost_or_faulty(host)
    worker = context.worker(job, host)
    knows = worker is not None and worker.exit is not None and worker.exit.kind in OUTCOMES
    return not (knows or context.is_not_yet_heard(host))


def is_prepared(context: TurnContext, job: PlacedJob, host: str) -> bool:
    """Whether the host could start a worker of the job at once."""
    report = context.report(job, host)
    return context.state.hosts[host].state == "ready" and bool(report and report.port)


def set_worker(
    context: TurnContext, job: PlacedJob, host: str, rank: int, state: WorkerState
) -> None:
    """Record a worker's state and pid, if they have changed and the change is a legal one."""
    before, report = job.workers.get(host), context.worker(job, host)
    pid = report.pid if report and not report.exit else None
    if before and job.generation and context.is_not_yet_heard(host):
        return
    if before and state != before.state and state not in states.WORKER[before.state]:
        state = before.state  # A report can lag behind an order.
    event = events.WorkerChanged(job.job_id, host, rank, state, pid)
    if event != before:
        context.emit(event)


def _worker_state(
    job: PlacedJob, host: str, worker: WorkerReport | None, gone: list[str]
) -> WorkerState:
    if host in gone or (worker and worker.exit and worker.exit.kind in _OWN_FAULTS):
        return "failed"
    if job.stopping:
        return "draining"
    started = worker and (worker.steps_taken if job.has_snapshots else worker.pid)
    return "active" if started else "initializing"


def _strands_peers(job: PlacedJob, worker: WorkerReport, exit: Exit) -> bool:
    """Whether an exit leaves the other workers waiting in a collective for ever."""
    stopped_early = job.has_snapshots and exit.kind == "stopped" and not worker.steps_taken
    return stopped_early or exit.kind not in _ORDERLY


def _reason_to_stop(context: TurnContext, job: PlacedJob, exits: dict[str, Exit]) -> str:
    """Why the generation should end though nothing has failed; empty if it should go on."""
    if job.withdrawn:
        return job.withdrawn.reason
    beats = [context.observed.heartbeats.get(host) for host in job.members]
    if job.is_program and all(beat and beat.leaving for beat in beats):
        # There may be only seconds left, in which the hosts must save the job together.
        return "all of its hosts are leaving"
    if job.shares != job.members:
        # Hosts that join prepare while the others keep stepping.
        too_few = len(job.shares) < job.placed.min_workers
        if too_few or all(is_prepared(context, job, host) for host in job.shares):
            return job.placed.reason
    stopped = [host for host, exit in exits.items() if exit.kind == "stopped"]
    return f"the worker on {stopped[0]} was asked to stop" if stopped else ""


def _check_health(context: TurnContext, job: PlacedJob, workers: dict[str, WorkerReport]) -> None:
    """Kill a generation that has hung, and stop one that has a straggler."""
    settings = context.settings
    # A silent executor's last report says nothing of now; `failure_timeout` deals with that.
    oldest = min(context.observed.heartbeats[host].time for host in workers)
    if context.now - oldest > 3 * settings.heartbeat_interval:
        return
    if loader := loader_health.find_hung_loader(job, workers, settings):
        _stop(context, job, "kill", loader.reason, "fatal" if loader.is_final else "hung")
        return
    if any(worker.data_wait_s > worker.silent_s for worker in workers.values()):
        # Its peers are held up by that wait, which has a deadline of its own.
        workers = {host: replace(w, phase_s=w.silent_s) for host, w in workers.items()}
    timeout = job.placed.spec.progress_timeout or settings.progress_timeout
    if hung := worker_health.find_hung(workers, timeout, settings.startup_timeout):
        _stop(context, job, "kill", hung.reason, "hung", hung.hosts)
        return
    slow = {straggler.hosts[0]: straggler for straggler in worker_health.find_slow(workers)}
    before = context.observed.slow_since.get(job.job_id, {})
    since = context.observed.slow_since[job.job_id] = {h: before.get(h, context.now) for h in slow}
    for host, straggler in slow.items():
        if (
            context.now - since[host] >= _SLOW_FOR_S
            and host not in job.avoided
            and not job.stopping
        ):
            # The process is replaced at once, and the host too if the scheduler has another.
            context.warn(job, f"straggler {host}", straggler.reason)
            context.emit(events.HostAvoided(job.job_id, host, straggler.reason))
            _stop(context, job, "stop", straggler.reason, "stopped", straggler.hosts)


def _stop(
    context: TurnContext,
    job: PlacedJob,
    ending: Ending,
    reason: str,
    cause: Cause | None = None,
    hosts: tuple[str, ...] = (),
) -> None:
    """Order the generation to end. A `kill` can follow a `stop`, but nothing else is repeated."""
    if job.stopping is None or (job.stopping.ending, ending) == ("stop", "kill"):
        context.emit(
            events.GenerationStopping(job.job_id, job.number, ending, reason, cause, hosts)
        )


def _loss_reason(context: TurnContext, gone: list[str]) -> str:
    why = context.state.hosts[gone[0]].reason or "its executor restarted"
    return f"lost {', '.join(gone[:5])}: {why}"


def _diagnose(
    context: TurnContext, job: PlacedJob, exits: dict[str, Exit], gone: list[str]
) -> _Diagnosis:
    """Find the root cause among the exits of all the workers, and the hosts that are gone."""
    finished = [exit.kind == "finished" for exit in exits.values()]
    # A program's workers finish together, and each holds the whole result.
    if any(finished) if job.is_program else (not gone and all(finished)):
        return _Diagnosis("finished")
    culprit = min(
        (host for host, exit in exits.items() if exit.kind in _ROOT_CAUSES),
        key=lambda host: (_ROOT_CAUSES.index(exits[host].kind), exits[host].time, host),
        default="",
    )
    first = exits.get(culprit)
    if gone and not (first and first.kind in ("fatal", "corrupt", "diverged")):
        return _Diagnosis("lost", _loss_reason(context, gone), tuple(gone))
    stopping = job.stopping
    if stopping and stopping.cause in ("hung", "fatal"):
        return _Diagnosis(stopping.cause, stopping.reason, stopping.hosts)
    stopped = [host for host, exit in exits.items() if exit.kind == "stopped"]
    was_planned = stopping is not None and (stopping.ending == "stop" or job.is_over)
    if first is None or (stopped and _is_caused_by_stop(job, exits, first)):
        reason = stopping.reason if stopping and was_planned else "it was asked to stop"
        return _Diagnosis("stopped", reason)
    if first.kind in ("corrupt", "diverged"):
        return _Diagnosis(first.kind, first.detail, first.hosts)
    who = f"rank {list(job.members).index(culprit)} on {culprit}"
    starts_with_verb = first.detail.startswith(("exited ", "was killed ", "crashed "))
    blamed = () if first.kind == "collective" else (culprit,)
    return _Diagnosis(first.kind, f"{who}{'' if starts_with_verb else ':'} {first.detail}", blamed)


def _is_caused_by_stop(job: PlacedJob, exits: dict[str, Exit], fault: Exit) -> bool:
    """Whether a fault is only what happens to the other workers when one is stopped."""
    stopped_at = min(exit.time for exit in exits.values() if exit.kind == "stopped")
    side_effects = ("collective", "crashed") if job.is_program else ("collective", "error")
    return fault.kind in side_effects and stopped_at <= fault.time


def _end(
    context: TurnContext,
    job: PlacedJob,
    workers: dict[str, WorkerReport],
    exits: dict[str, Exit],
    gone: list[str],
) -> None:
    """Record why the generation ended, and what follows for its workers, source and hosts."""
    cause, reason, hosts = _diagnose(context, job, exits, gone)
    furthest = max(workers.values(), key=lambda w: w.step, default=WorkerReport(job.number))
    members, source = list(job.members), job.generation and job.generation.source
    last, suspects = job.last, sorted(job.suspects)
    # A generation that took no step has nothing newer to say.
    metrics = furthest.metrics or (last.metrics if last else {})
    step = max(furthest.step, source.step if source else 0)
    stepped = furthest.steps_taken > 0
    context.emit(
        events.GenerationEnded(
            job.job_id,
            job.number,
            cause,
            reason,
            context.now,
            step,
            metrics,
            hosts,
            stepped,
            furthest.spent,
        )
    )
    context.observed.slow_since.pop(job.job_id, None)
    for rank, host in enumerate(members):
        leaves = host not in job.shares or cause == "finished"
        state: WorkerState = "failed" if host in hosts else "removing" if leaves else "paused"
        set_worker(context, job, host, rank, state)

    is_damage = any(exit.kind == "unreadable" and not exit.is_passing for exit in exits.values())
    if cause == "unreadable" and source and is_damage:
        left = [kept for kept in job.checkpoints if kept.path != source.checkpoint]
        newest, best = left[-1] if left else None, best_path(left, job.placed.spec)
        context.emit(
            events.SourceDiscarded(job.job_id, source.step, source.checkpoint, newest, reason, best)
        )
    starts_over = cause in ("stopped", "lost") and not (job.can_resume or job.is_over)
    if starts_over and not job.warnings.get("restart"):
        context.warn(
            job, "restart", f"this command is not `resumable`, so it starts over: {reason}"
        )
    if cause in ("hung", "unreadable", "corrupt"):
        context.warn(job, cause, reason)
    for host in suspects:
        if host in context.state.hosts and job.job_id in context.state.hosts[host].failed:
            quarantine.impose_if_failing(context, context.state.hosts[host])
    for host in hosts:
        if cause == "corrupt":
            quarantine.impose(context, context.state.hosts[host], reason)
        elif cause in DEATHS:
            quarantine.impose_if_failing(context, context.state.hosts[host], job.job_id)
            # Once may be chance, but a host that cannot open its devices will not next time.
            is_suspect = cause == "device" or job.blamed.get(host, 0) > 1
            if is_suspect and host not in job.avoided:
                context.emit(events.HostAvoided(job.job_id, host, reason.partition("\n")[0]))
