"""What the scheduler does on hearing from layout, from membership and from workers."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from podyard_proto import layout, membership
from podyard_proto import scheduler as events
from podyard_proto.base import Message
from podyard_proto.limits import WARNING_CHARS
from podyard_proto.output import Progress
from podyard_proto.states import ENDED
from podyard_proto.trimming import trim_metrics, trim_text
from podyard_scheduler.inputs import lifecycle
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.state.apply import AboutAJob
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob, Remaining


def handle(context: SchedulingContext, event: Message) -> None:
    """Act on one event of layout or membership. An event that comes twice does no harm."""
    if handler := _ABOUT_A_JOB.get(type(event)):
        if live := context.index.live_jobs.get(cast(AboutAJob, event).job_id):
            handler(context, live, event)
    elif isinstance(event, layout.HostMapped):
        context.index.unmapped.discard(event.info.name)
        if context.index.state.hosts.get(event.info.name) != event:
            context.emit(events.HostNoted(msgspec.to_builtins(event)))
    elif isinstance(event, layout.HostUnmapped) and event.host in context.index.state.hosts:
        context.index.unmapped.add(event.host)
    elif isinstance(event, layout.MovesProposed):
        _moves_proposed(context, event)


def drop_unmapped_hosts(context: SchedulingContext) -> None:
    """Drop the hosts that layout has forgotten, but only once no job has a share of them.

    A scheduler that lags may hear in one turn that a host was lost and that it was forgotten, and
    planning needs to know the hosts of every job.
    """
    index = context.index
    if not index.unmapped:
        return
    held = {share.host for live in index.live_jobs.values() for share in live.footprint}
    for host in sorted(index.unmapped - held):
        index.unmapped.remove(host)
        context.emit(events.HostDropped(host))


def note_progress(index: JobIndex, progress: Progress) -> None:
    """Keep a worker's report in the index. Reports are too many to log, so no event is emitted."""
    live = index.live_jobs.get(progress.job_id)
    if live is None or live.job.state in ENDED:
        return
    job = live.job
    # A generation's first report can arrive before the event that says it has started.
    newest = job.generation if job.generation_workers else job.generation + 1
    if progress.generation < max(newest, live.progress.generation if live.progress else 0):
        return
    live.progress = msgspec.structs.replace(progress, metrics=trim_metrics(progress.metrics))
    if progress.step_s > 0 and progress.steps:
        index.dirty |= live.remaining is None
        left = max(0, progress.steps - progress.step) * progress.step_s
        live.remaining = Remaining(left, job.run_time(max(job.since, progress.time)))


def _answer(
    context: SchedulingContext,
    live: LiveJob,
    event: layout.Placed | layout.Withdrawn | layout.PlacementRefused,
) -> None:
    job = live.job
    if event.allocation not in dict(job.plans):
        return
    refusal = event.reason if isinstance(event, layout.PlacementRefused) else None
    context.emit(events.Answered(job.job_id, event.allocation, context.now, refusal))
    if isinstance(event, layout.Placed) and job.runs and len(job.placed) >= job.min_workers:
        lifecycle.set_state(context, job, "running")


def handle_released(context: SchedulingContext, released: list[layout.Released]) -> None:
    """Free the shares that layout has released, and empty the list.

    A job's hosts go in one event. With one event for each, the work would grow as their square.
    """
    together: dict[tuple[str, int], set[str]] = {}
    for event in released:
        together.setdefault((event.job_id, event.allocation), set()).add(event.host)
    for (job_id, newest), hosts in together.items():
        live = context.index.live_jobs.get(job_id)
        releasing = live.job.releasing if live else ()
        if free := [s.host for n, s in releasing if n <= newest and s.host in hosts]:
            context.emit(events.Vacated(job_id, free[0], newest, tuple(free[1:])))
    released.clear()


def _moves_proposed(context: SchedulingContext, event: layout.MovesProposed) -> None:
    """Make those of layout's moves that are still possible, and claim the hosts that they clear."""
    index = context.index
    waiting = index.live_jobs.get(event.job_id or "")
    if waiting and waiting.job.asking:
        context.emit(events.Advised(waiting.job.job_id, "" if event.moves else event.reason))
    if event.job_id and not (waiting and waiting.job.wants_room):
        return
    left = set()
    for move in event.moves:
        live = index.holders.get(move.job_id)
        if live is None or live.job.allocation != move.allocation:
            continue
        old, new = set(live.job.shares), set(move.shares)
        with index.fleet.without(live.job.shares):
            is_free = index.fleet.is_free(move.shares)
        if (
            is_free
            and context.claimed(live).isdisjoint(share.host for share in new - old)
            and index.fleet.devices(move.shares) <= live.job.devices
        ):
            left |= {share.host for share in old - new}
            context.allocate(live, move.shares, "moved", event.reason)
    if waiting and left:
        context.claim(waiting, event.room, left)


def _described(context: SchedulingContext, live: LiveJob, event: membership.Described) -> None:
    """Narrow an elastic job's sizes to those that its program turns out to run at."""
    job = live.job
    most = min(job.max_workers, max(event.max_workers, job.min_workers))
    sizes = tuple(n for n in event.sizes if job.min_workers <= n <= most)
    if job.spec.elastic and (most, sizes) != (job.max_workers, job.sizes):
        ran = job.runs
        context.emit(events.Capped(job.job_id, most, context.now, sizes))
        if ran and not job.runs:
            reason = f"its program needs at least {job.min_workers} workers"
            context.allocate(live, job.shares, "repaired", reason)


def _found_resumable(
    context: SchedulingContext, live: LiveJob, event: membership.FoundResumable
) -> None:
    if not live.job.spec.can_resume:
        context.emit(events.ResumableNoted(event.job_id))


def _generation_started(
    context: SchedulingContext, live: LiveJob, event: membership.GenerationStarted
) -> None:
    number, size = event.generation.number, len(event.generation.members)
    if number > live.job.generation:
        context.emit(events.GenerationNoted(event.job_id, number, size, event.time))


def _generation_ended(
    context: SchedulingContext, live: LiveJob, event: membership.GenerationEnded
) -> None:
    if event.number == live.job.generation and live.job.generation_workers:
        progress = (
            live.progress if live.progress and live.progress.generation == event.number else None
        )
        # A lost host's last progress can be newer than its last heartbeat.
        spent = progress.spent if progress and progress.step > event.step else event.spent
        ending = event.cause if event.cause in ("finished", "stopped") else "failed"
        context.emit(events.TimeNoted(event.job_id, event.time, ending, spent))
        _log_progress(context, live, event.step, event.metrics)


def _log_progress(
    context: SchedulingContext, live: LiveJob, step: int, metrics: dict[str, float | None]
) -> None:
    """Store the step and metrics that a generation ended with."""
    job, progress = live.job, live.progress
    if progress and progress.generation <= job.generation:
        live.progress = None
        if progress.step > step or not metrics:
            step, metrics = max(step, progress.step), progress.metrics
    steps = progress.steps if progress else job.steps
    metrics = trim_metrics(metrics) or job.metrics
    context.emit(events.ProgressNoted(job.job_id, step or job.step, metrics, steps))


def _worker_changed(
    context: SchedulingContext, live: LiveJob, event: membership.WorkerChanged
) -> None:
    if live.job.state not in ENDED:
        noted = events.WorkerNoted(event.job_id, event.host, event.state, event.rank, event.pid)
        context.emit(noted)


def _freed(context: SchedulingContext, live: LiveJob, event: membership.Freed) -> None:
    worker = live.job.workers.get(event.host)
    if worker and worker.state == "removing":
        context.emit(events.WorkerNoted(event.job_id, event.host, None))


def _settled(context: SchedulingContext, live: LiveJob, event: membership.Settled) -> None:
    if event.allocation == live.job.allocation and not live.job.settled:
        context.emit(events.Stopped(event.job_id))
        lifecycle.finish_stop(context, live)


def _finished(context: SchedulingContext, live: LiveJob, event: membership.Finished) -> None:
    if live.job.state in ENDED:
        return
    if event.step or event.metrics or live.progress:
        # The outcome's step stands, even if later ones were reported and then given up.
        if live.progress and event.step:
            live.progress = msgspec.structs.replace(live.progress, step=event.step)
        _log_progress(context, live, event.step, event.metrics)
    lifecycle.end(context, live, event.state, trim_text(event.reason))


def _resize_requested(
    context: SchedulingContext, live: LiveJob, event: membership.ResizeRequested
) -> None:
    if live.job.spec.elastic:
        context.emit(events.Retargeted(event.job_id, event.workers, event.reason, event.idle_only))


def _host_avoided(context: SchedulingContext, live: LiveJob, event: membership.HostAvoided) -> None:
    if any(share.host == event.host for share in live.job.shares):
        context.emit(events.SwapWanted(event.job_id, event.host, event.reason))


def _checkpoint_committed(
    context: SchedulingContext, live: LiveJob, event: membership.CheckpointCommitted
) -> None:
    path = event.checkpoint.path
    context.emit(events.CheckpointNoted(event.job_id, path, context.now, event.best))


def _source_discarded(
    context: SchedulingContext, live: LiveJob, event: membership.SourceDiscarded
) -> None:
    path = event.newest.path if event.newest else None
    context.emit(events.CheckpointNoted(event.job_id, path, best=event.best))


def _outputs_listed(
    context: SchedulingContext, live: LiveJob, event: membership.OutputsListed
) -> None:
    context.emit(
        events.OutputsNoted(event.job_id, event.folder, event.hosts, event.files, event.more)
    )


def _warned(context: SchedulingContext, live: LiveJob, event: membership.Warned) -> None:
    context.emit(
        events.WarningNoted(event.job_id, event.topic, trim_text(event.text, WARNING_CHARS))
    )


#: Each handler takes the type of event that it stands under.
_ABOUT_A_JOB: dict[type, Callable[[SchedulingContext, LiveJob, Any], None]] = {
    layout.Placed: _answer,
    layout.PlacementRefused: _answer,
    layout.Withdrawn: _answer,
    membership.Described: _described,
    membership.FoundResumable: _found_resumable,
    membership.GenerationStarted: _generation_started,
    membership.GenerationEnded: _generation_ended,
    membership.WorkerChanged: _worker_changed,
    membership.Freed: _freed,
    membership.Settled: _settled,
    membership.Finished: _finished,
    membership.ResizeRequested: _resize_requested,
    membership.HostAvoided: _host_avoided,
    membership.CheckpointCommitted: _checkpoint_committed,
    membership.SourceDiscarded: _source_discarded,
    membership.OutputsListed: _outputs_listed,
    membership.Warned: _warned,
}
