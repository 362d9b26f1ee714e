"""The answers to `status` and `jobs`."""

import heapq
import math
from collections.abc import Callable, Collection, Iterable
from itertools import chain

import msgspec
from msgspec.structs import replace

from podyard_proto import limits, subjects
from podyard_proto.job_verbs import JobList, JobStatus
from podyard_proto.replies import Refused
from podyard_scheduler.forecast.estimator import EstimateWait, eta_fields
from podyard_scheduler.planning.backfill import Reservation
from podyard_scheduler.reports.waiting_reasons import why_waiting
from podyard_scheduler.state import goodput
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.state.model import EndedJob, State
from podyard_scheduler.state.stored_status import stored_status
from podyard_shared.paging import fill_page

_PAGE_JOBS = 500


def live_status(
    index: JobIndex,
    reservations: list[Reservation],
    live: LiveJob,
    estimate_wait: EstimateWait,
    now: float,
) -> JobStatus:
    job, status = live.job, stored_status(live.job)
    if progress := live.progress:
        steps = status.steps or progress.steps
        status = replace(status, step=progress.step, steps=steps, metrics=progress.metrics)
    left = live.expected_left(now)
    spent = goodput.so_far(job, live.progress, now)
    status = replace(status, run_time_s=job.run_time(now), goodput=spent)
    if job.state == "pending":
        reason = why_waiting(index, reservations, live)[: limits.REASON_CHARS]
        wait = estimate_wait(index, live, now)
        return replace(status, reason=reason, **eta_fields(wait, left))
    if job.runs and len(job.shares) < job.target and not job.idle_only:
        wants = f"waits for room to grow from {len(job.shares)} to {job.target} workers"
        status = replace(status, reason="; ".join(filter(None, (job.reason, wants))))
    if job.state == "running" and job.runs and left < math.inf:
        return replace(status, finish_eta_s=round(left, 1))
    return status


def list_jobs(
    state: State,
    status_of: Callable[[str], JobStatus | Refused],
    user: str,
    cursor: int,
    states: Collection[str],
) -> JobList:
    """One page of the user's recent jobs, oldest first. The cursor is a submission number."""
    records: Iterable[tuple[str, Job | EndedJob]] = chain(state.jobs.items(), state.ended.items())
    visible = (
        (record.number, job_id)
        for job_id, record in records
        if record.number > cursor
        and record.state in states
        and not (isinstance(record, EndedJob) and record.recalled)
        and user in (record.user, subjects.ADMIN)
    )
    statuses = (
        (number, status)
        for number, job_id in heapq.nsmallest(_PAGE_JOBS + 1, visible)
        if isinstance(status := status_of(job_id), JobStatus)
    )
    page = fill_page(
        statuses,
        max_items=_PAGE_JOBS,
        max_size=limits.MESSAGE_BYTES // 2,
        size_of=lambda status: len(msgspec.json.encode(status)) + 1,
    )
    return JobList(page.items, page.cursor)
