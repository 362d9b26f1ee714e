"""What would become of a job if it were submitted now."""

from collections.abc import Generator

from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Estimate
from podyard_proto.scheduler import Submitted
from podyard_scheduler.forecast.estimator import (
    Estimator,
    by_rule,
    guesses_of,
    moved_back,
    times_of,
)
from podyard_scheduler.forecast.rollout import Future
from podyard_scheduler.planning.context import Grants
from podyard_scheduler.planning.planner import Planner
from podyard_scheduler.reports.reasons import can_start, count_ahead, why_waiting
from podyard_scheduler.state.apply import apply, new_job
from podyard_scheduler.state.index import Board

_JOB_ID = "dry-run"
#: Its user waits for the answer, so it looks less far than the standing forecast.
_HORIZON = 300


def dry_run(
    board: Board, estimator: Estimator, user: str, spec: JobSpec, now: float
) -> Generator[None, None, Estimate]:
    future = Future(board, now, _HORIZON)
    future.jobs[_JOB_ID] = new_job(board.state, Submitted(_JOB_ID, user, spec, now))
    copy = yield from future.board()
    entry = copy.entries[_JOB_ID]
    grants = Grants(copy, lambda event: apply(copy, event, at_once=True), now)
    holds = Planner(grants, defragment=False).run()
    reason = "" if entry.job.runs else why_waiting(copy, holds, entry, line=board)
    if entry.job.runs or not can_start(copy, entry):
        wait = estimator.wait(copy, entry, now) if entry.job.runs else None
    elif guess := (yield from guesses_of(future)).get(_JOB_ID):
        unseen = max(0, count_ahead(board, entry) - count_ahead(copy, entry))
        wait = estimator.temper(copy, entry, moved_back(guess, unseen, now), now)
    else:
        wait = None if entry.job.awaited else by_rule(board, entry, now)
    return Estimate(reason, **times_of(wait, entry.expected_left(now)))
