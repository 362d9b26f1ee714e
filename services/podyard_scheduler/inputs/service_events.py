"""What the scheduler does on hearing from layout, from membership and from workers."""

from collections.abc import Callable
from itertools import islice
from typing import Any

import msgspec

from podyard_proto import layout, membership
from podyard_proto import scheduler as events
from podyard_proto.base import Message
from podyard_proto.limits import REASON_CHARS
from podyard_proto.output import Progress
from podyard_proto.states import ENDED
from podyard_scheduler.inputs import lifecycle
from podyard_scheduler.planning.context import Grants
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.live_job import Entry

# These keep a status within one message.
_METRICS = 500
_METRIC_NAME_CHARS = 100
_WARNING_CHARS = 2000


def hear(grants: Grants, event: Any) -> None:
    """Hearing an event twice does no harm."""
    kind = type(event)
    if handler := _ABOUT_A_JOB.get(kind):
        if entry := grants.board.entries.get(event.job_id):
            handler(grants, entry, event)
    elif kind is layout.HostMapped:
        if grants.board.state.hosts.get(event.info.name) != event:
            grants.emit(events.HostNoted(msgspec.to_builtins(event)))
    elif kind is layout.HostUnmapped and event.host in grants.board.state.hosts:
        grants.emit(events.HostDropped(event.host))
    elif kind is layout.MovesProposed:
        _moves_proposed(grants, event)


def hear_progress(board: Board, progress: Progress) -> None:
    entry = board.entries.get(progress.job_id)
    if entry is None or entry.job.state in ENDED:
        return
    job = entry.job
    # A generation's first report can overtake the news that it has started.
    newest = job.generation if job.generation_workers else job.generation + 1
    if progress.generation < max(newest, entry.progress.generation if entry.progress else 0):
        return
    entry.progress = msgspec.structs.replace(progress, metrics=_bounded(progress.metrics))
    if progress.step_s > 0 and progress.steps:
        board.dirty |= entry.remaining is None
        left = max(0, progress.steps - progress.step) * progress.step_s
        entry.remaining = left, job.run_time(max(job.since, progress.time))


def _bounded(metrics: dict[str, float | None]) -> dict[str, float | None]:
    return {name[:_METRIC_NAME_CHARS]: value for name, value in islice(metrics.items(), _METRICS)}


def _answer(
    grants: Grants, entry: Entry, event: layout.Placed | layout.Withdrawn | layout.PlacementRefused
) -> None:
    job = entry.job
    if event.allocation not in dict(job.plans):
        return
    refusal = event.reason if isinstance(event, layout.PlacementRefused) else None
    grants.emit(events.Answered(job.job_id, event.allocation, grants.now, refusal))
    if isinstance(event, layout.Placed) and job.runs and len(job.placed) >= job.min_workers:
        lifecycle.set_state(grants, job, "running")


def hear_released(grants: Grants, released: list[layout.Released]) -> None:
    """A job's hosts are taken together: one at a time, the work grows as their square."""
    together: dict[tuple[str, int], set[str]] = {}
    for event in released:
        together.setdefault((event.job_id, event.allocation), set()).add(event.host)
    for (job_id, newest), hosts in together.items():
        entry = grants.board.entries.get(job_id)
        releasing = entry.job.releasing if entry else ()
        if free := [s.host for n, s in releasing if n <= newest and s.host in hosts]:
            grants.emit(events.Vacated(job_id, free[0], newest, tuple(free[1:])))
    released.clear()


def _moves_proposed(grants: Grants, event: layout.MovesProposed) -> None:
    board = grants.board
    waiting = board.entries.get(event.job_id or "")
    if waiting and waiting.job.asking:
        grants.emit(events.Advised(waiting.job.job_id, "" if event.moves else event.reason))
    if event.job_id and not (waiting and waiting.job.wants_room):
        return
    left = set()
    for move in event.moves:
        entry = board.holders.get(move.job_id)
        if entry is None or entry.job.allocation != move.allocation:
            continue
        old, new = set(entry.job.shares), set(move.shares)
        with board.fleet.without(entry.job.shares):
            is_free = board.fleet.is_free(move.shares)
        if (
            is_free
            and grants.claimed(entry).isdisjoint(share.host for share in new - old)
            and board.fleet.devices(move.shares) <= entry.job.devices
        ):
            left |= {share.host for share in old - new}
            grants.allocate(entry, move.shares, "moved", event.reason)
    if waiting and left:
        grants.claim(waiting, event.room, left)


def _described(grants: Grants, entry: Entry, event: membership.Described) -> None:
    job = entry.job
    most = min(job.max_workers, max(event.max_workers, job.min_workers))
    sizes = tuple(n for n in event.sizes if job.min_workers <= n <= most)
    if job.spec.elastic and (most, sizes) != (job.max_workers, job.sizes):
        ran = job.runs
        grants.emit(events.Capped(job.job_id, most, grants.now, sizes))
        if ran and not job.runs:
            reason = f"its program needs at least {job.min_workers} workers"
            grants.allocate(entry, job.shares, "repaired", reason)


def _generation_started(grants: Grants, entry: Entry, event: membership.GenerationStarted) -> None:
    number, size = event.generation.number, len(event.generation.members)
    if number > entry.job.generation:
        grants.emit(events.GenerationNoted(event.job_id, number, size, event.time))


def _generation_ended(grants: Grants, entry: Entry, event: membership.GenerationEnded) -> None:
    if event.number == entry.job.generation and entry.job.generation_workers:
        heard = (
            entry.progress if entry.progress and entry.progress.generation == event.number else None
        )
        # A lost host's last progress can be newer than its last heartbeat.
        spent = heard.spent if heard and heard.step > event.step else event.spent
        ending = event.cause if event.cause in ("finished", "stopped") else "failed"
        grants.emit(events.TimeNoted(event.job_id, event.time, ending, spent))
        _note_progress(grants, entry, event.step, event.metrics)


def _note_progress(
    grants: Grants, entry: Entry, step: int, metrics: dict[str, float | None]
) -> None:
    job, heard = entry.job, entry.progress
    if heard and heard.generation <= job.generation:
        entry.progress = None
        if heard.step > step or not metrics:
            step, metrics = max(step, heard.step), heard.metrics
    steps = heard.steps if heard else job.steps
    metrics = _bounded(metrics) or job.metrics
    grants.emit(events.ProgressNoted(job.job_id, step or job.step, metrics, steps))


def _worker_changed(grants: Grants, entry: Entry, event: membership.WorkerChanged) -> None:
    if entry.job.state not in ENDED:
        noted = events.WorkerNoted(event.job_id, event.host, event.state, event.rank, event.pid)
        grants.emit(noted)


def _freed(grants: Grants, entry: Entry, event: membership.Freed) -> None:
    worker = entry.job.workers.get(event.host)
    if worker and worker.state == "removing":
        grants.emit(events.WorkerNoted(event.job_id, event.host, None))


def _settled(grants: Grants, entry: Entry, event: membership.Settled) -> None:
    if event.allocation == entry.job.allocation and not entry.job.settled:
        grants.emit(events.Stopped(event.job_id))
        lifecycle.finish_stop(grants, entry)


def _finished(grants: Grants, entry: Entry, event: membership.Finished) -> None:
    if entry.job.state in ENDED:
        return
    if event.step or event.metrics or entry.progress:
        # The outcome's step stands, even if later ones were reported and then given up.
        if entry.progress and event.step:
            entry.progress = msgspec.structs.replace(entry.progress, step=event.step)
        _note_progress(grants, entry, event.step, event.metrics)
    lifecycle.end(grants, entry, event.state, event.reason[:REASON_CHARS])


def _resize_requested(grants: Grants, entry: Entry, event: membership.ResizeRequested) -> None:
    if entry.job.spec.elastic:
        grants.emit(events.Retargeted(event.job_id, event.workers, event.reason, event.idle_only))


def _host_avoided(grants: Grants, entry: Entry, event: membership.HostAvoided) -> None:
    if any(share.host == event.host for share in entry.job.shares):
        grants.emit(events.SwapWanted(event.job_id, event.host, event.reason))


def _copy(convert: Callable[[Any], Message]) -> Callable[[Grants, Entry, Any], None]:
    return lambda grants, entry, event: grants.emit(convert(event))


_ABOUT_A_JOB: dict[type, Callable[[Grants, Entry, Any], None]] = {
    layout.Placed: _answer,
    layout.PlacementRefused: _answer,
    layout.Withdrawn: _answer,
    membership.Described: _described,
    membership.GenerationStarted: _generation_started,
    membership.GenerationEnded: _generation_ended,
    membership.WorkerChanged: _worker_changed,
    membership.Freed: _freed,
    membership.Settled: _settled,
    membership.Finished: _finished,
    membership.ResizeRequested: _resize_requested,
    membership.HostAvoided: _host_avoided,
    membership.CheckpointCommitted: lambda grants, entry, event: grants.emit(
        events.CheckpointNoted(event.job_id, event.checkpoint.path, grants.now)
    ),
    membership.SourceDiscarded: _copy(
        lambda event: events.CheckpointNoted(event.job_id, event.newest and event.newest.path)
    ),
    membership.Warned: _copy(
        lambda event: events.WarningNoted(event.job_id, event.topic, event.text[:_WARNING_CHARS])
    ),
}
