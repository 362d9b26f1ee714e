"""How a job starts to run, stops and ends."""

import heapq
from typing import Literal

from podyard_proto.parsing import format_duration
from podyard_proto.scheduler import StateChanged, StopOrdered
from podyard_proto.states import ENDED, JobState
from podyard_scheduler.planning.context import Grants
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import Entry

_FINAL = ("cancelled", "ended")


def order_stop(
    grants: Grants, entry: Entry, state: Literal["paused", "cancelled", "failed"], reason: str
) -> None:
    """The job takes the state once no process is left. Only a cancelled one saves nothing."""
    job = entry.job
    grants.emit(StopOrdered(job.job_id, state, reason, grants.now))
    if job.allocation and state == "cancelled":
        grants.revoke(entry, "cancelled", reason)
    elif job.allocation and job.revoked is None:
        grants.revoke(entry, "paused", reason)
    finish_stop(grants, entry)


def finish_stop(grants: Grants, entry: Entry) -> None:
    job = entry.job
    if not job.settled or job.state in ENDED:
        return
    if job.stop == "paused":
        set_state(grants, job, "paused")
    elif job.stop:
        end(grants, entry, job.stop, job.reason)


def set_state(grants: Grants, job: Job, state: JobState, reason: str | None = None) -> None:
    if state != job.state and job.state not in ENDED:
        text = job.reason if reason is None else reason
        grants.emit(StateChanged(job.job_id, state, text, grants.now))


def end(grants: Grants, entry: Entry, state: JobState, reason: str) -> None:
    """End a job, and then those that cannot start without it."""
    board = grants.board
    ending = [(entry, state, reason)]
    while ending:
        entry, state, reason = ending.pop()
        job = entry.job
        if job.state in ENDED:
            continue
        if job.allocation and job.revoked not in _FINAL:
            grants.revoke(entry, "ended", f"the job {state}")
        waiting = [
            f for f in board.followers.get(job.job_id, {}).values() if job.job_id in f.awaited
        ]
        grants.emit(StateChanged(job.job_id, state, reason, grants.now))
        for follower in waiting:
            if cause := follower_failure(follower.source, job.job_id, state, job.checkpoint):
                ending.append((board.entries[follower.job_id], "failed", cause))


def follower_failure(
    source: str | None, leader: str, state: JobState, checkpoint: str | None
) -> str:
    """Why a job that waits for `leader` can now never start; empty if it can."""
    if state in ("failed", "cancelled"):
        return f"it waits for {leader}, which {'failed' if state == 'failed' else 'was cancelled'}"
    if state == "completed" and source == leader and checkpoint is None:
        return f"it starts from the checkpoint of {leader}, which completed without one"
    return ""


def enforce_time_limits(grants: Grants) -> None:
    board = grants.board
    while board.deadlines and board.deadlines[0][0] <= grants.now:
        entry = board.holders.get(heapq.heappop(board.deadlines)[1])
        if entry and entry.job.run_time(grants.now) >= entry.time_limit - 1e-3:
            reason = f"it reached its time limit of {format_duration(entry.time_limit)}"
            order_stop(grants, entry, "failed", reason)
