"""What would become of a job if it were submitted now."""

from collections.abc import Generator

from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Estimate
from podyard_proto.scheduler import Submitted
from podyard_scheduler.forecast.estimator import Estimator, eta_fields, wait_by_rule_of_thumb
from podyard_scheduler.forecast.predictions import moved_back, predict_starts
from podyard_scheduler.forecast.rollout import Rollout
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.planning.planner import Planner
from podyard_scheduler.reports.waiting_reasons import why_waiting
from podyard_scheduler.state.apply import apply, new_job
from podyard_scheduler.state.index import JobIndex

_JOB_ID = "dry-run"
#: A user is waiting for the answer, so a dry run follows fewer jobs than a forecast does.
_HORIZON = 300


def dry_run(
    index: JobIndex, estimator: Estimator, user: str, spec: JobSpec, now: float
) -> Generator[None, None, Estimate]:
    """Add the job to a copy of the index, make one pass, and forecast if it did not start."""
    rollout = Rollout(index, now, _HORIZON)
    rollout.jobs[_JOB_ID] = new_job(index.state, Submitted(_JOB_ID, user, spec, now))
    copy = yield from rollout.index()
    live = copy.live_jobs[_JOB_ID]
    context = SchedulingContext(copy, lambda event: apply(copy, event, in_rollout=True), now)
    reservations = Planner(context, defragment=False).run()
    reason = "" if live.job.runs else why_waiting(copy, reservations, live, full_index=index)
    if live.job.runs or not copy.can_start(live):
        wait = estimator.wait(copy, live, now) if live.job.runs else None
    elif prediction := (yield from predict_starts(rollout)).get(_JOB_ID):
        unseen = max(0, index.count_ahead(live) - copy.count_ahead(live))
        wait = estimator.blend(copy, live, moved_back(prediction, unseen, now), now)
    else:
        wait = None if live.job.awaited else wait_by_rule_of_thumb(index, live, now)
    return Estimate(reason, **eta_fields(wait, live.expected_left(now)))
