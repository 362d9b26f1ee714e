"""How a job starts to run, stops and ends."""

import heapq
from typing import Literal

from podyard_proto.parsing import format_duration
from podyard_proto.scheduler import StateChanged, StopOrdered
from podyard_proto.states import ENDED, JobState
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import LiveJob

_FINAL = ("cancelled", "ended")


def order_stop(
    context: SchedulingContext,
    live: LiveJob,
    state: Literal["paused", "cancelled", "failed"],
    reason: str,
) -> None:
    """Stop a job. It takes `state` once no process is left, and saves first unless cancelled."""
    job = live.job
    context.emit(StopOrdered(job.job_id, state, reason, context.now))
    if job.allocation and state == "cancelled":
        context.revoke(live, "cancelled", reason)
    elif job.allocation and job.revoked is None:
        context.revoke(live, "paused", reason)
    finish_stop(context, live)


def finish_stop(context: SchedulingContext, live: LiveJob) -> None:
    """Give a job the state that it was ordered to take, if its processes are gone."""
    job = live.job
    if not job.settled or job.state in ENDED:
        return
    if job.stop == "paused":
        set_state(context, job, "paused")
    elif job.stop:
        end(context, live, job.stop, job.reason)


def set_state(
    context: SchedulingContext, job: Job, state: JobState, reason: str | None = None
) -> None:
    if state != job.state and job.state not in ENDED:
        text = job.reason if reason is None else reason
        context.emit(StateChanged(job.job_id, state, text, context.now))


def end(context: SchedulingContext, live: LiveJob, state: JobState, reason: str) -> None:
    """End a job, and then those that cannot start without it."""
    index = context.index
    ending = [(live, state, reason)]
    while ending:
        live, state, reason = ending.pop()
        job = live.job
        if job.state in ENDED:
            continue
        if job.allocation and job.revoked not in _FINAL:
            context.revoke(live, "ended", f"the job {state}")
        waiting = [
            f for f in index.dependents.get(job.job_id, {}).values() if job.job_id in f.awaited
        ]
        context.emit(StateChanged(job.job_id, state, reason, context.now))
        for dependent in waiting:
            if cause := dependency_failure(dependent.source, job.job_id, state, job.checkpoint):
                ending.append((index.live_jobs[dependent.job_id], "failed", cause))


def dependency_failure(
    source: str | None, dependency: str, state: JobState, checkpoint: str | None
) -> str:
    """Why a job that waits for `dependency` can now never start; empty if it can."""
    if state in ("failed", "cancelled"):
        return (
            f"it waits for {dependency}, which {'failed' if state == 'failed' else 'was cancelled'}"
        )
    if state == "completed" and source == dependency and checkpoint is None:
        return f"it starts from the checkpoint of {dependency}, which completed without one"
    return ""


def enforce_time_limits(context: SchedulingContext) -> None:
    index = context.index
    while index.deadlines and index.deadlines[0][0] <= context.now:
        live = index.holders.get(heapq.heappop(index.deadlines)[1])
        if live and live.job.run_time(context.now) >= live.time_limit - 1e-3:
            reason = f"it reached its time limit of {format_duration(live.time_limit)}"
            order_stop(context, live, "failed", reason)
