"""What users may ask of their jobs, and when that is refused."""

from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Submit
from podyard_proto.parsing import InvalidInput, format_duration, suggest
from podyard_proto.replies import RefusalCode, Refused
from podyard_proto.scheduler import Scaled, StopOrdered, Submitted
from podyard_proto.states import ENDED
from podyard_proto.subjects import ADMIN
from podyard_scheduler.inputs import lifecycle
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.state.apply import source_of
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.state.model import EndedJob
from podyard_scheduler.wording import workers
from podyard_shared import job_ids
from podyard_shared.job_checks import check_spec

#: The most queues in a cluster whose settings list none, so that any name makes a queue.
_QUEUES = 256


class Refusal(Exception):
    """A request is well formed but cannot be granted. `reply` is what its user is told."""

    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.reply = Refused(code, message)


def look_up(index: JobIndex, user: str, job_id: str) -> Job | EndedJob:
    """The user's job. Another user's job is refused as if it did not exist."""
    found = index.state.jobs.get(job_id) or index.state.ended.get(job_id)
    if found is None or user not in (found.user, ADMIN):
        raise Refusal("not_found", f"there is no job {job_id}")
    return found


def check(index: JobIndex, user: str, spec: JobSpec) -> None:
    """Raise `InvalidInput` or `Refusal` unless the job may be submitted. It changes nothing."""
    settings = index.state.settings
    check_spec(spec)
    if settings.queues and spec.queue not in (known := {*settings.queues, "default"}):
        raise InvalidInput(f"queue: there is no queue {spec.queue!r}; {suggest(spec.queue, known)}")
    if _is_one_queue_too_many(index, spec.queue):
        busy = {live.queue.name for live in index.live_jobs.values()}
        if len(busy) >= _QUEUES:
            raise Refusal("limit", f"{_QUEUES} queues have jobs already; use one of them")
    if spec.time_limit and spec.time_limit > (most := Queue.of(spec.queue, settings).time_limit):
        raise InvalidInput(f"time_limit: queue {spec.queue} allows {format_duration(most)} at most")
    for other in spec.after:
        _referred_to(index, user, other, "after")
    if source := source_of(spec):
        found = _referred_to(index, user, source, "checkpoint")
        if found.checkpoint is None and found.state in ENDED:
            raise InvalidInput(f"checkpoint: job {source} ended without a checkpoint")
        if found.checkpoint is None and source not in spec.after:
            raise InvalidInput(
                f'checkpoint: job {source} has no checkpoint yet; wait for it: after = ["{source}"]'
            )
    if index.pending[user] >= (most := settings.max_pending_jobs_per_user):
        raise Refusal("limit", f"{user} has {most} jobs waiting, which is the most allowed")


def submit(
    context: SchedulingContext, user: str, spec: JobSpec, request: Submit | None = None
) -> str:
    index, state = context.index, context.index.state
    check(index, user, spec)
    if _is_one_queue_too_many(index, spec.queue):
        index.forget_idle_queues()
    job_id = job_ids.from_seed(f"{user} {state.submissions} {context.now}")
    while job_id in state.jobs or job_id in state.ended:
        job_id = job_ids.from_seed(job_id)
    origin = (request.request_id, request.sweep, request.swept) if request else (None, None, ())
    context.emit(Submitted(job_id, user, spec, context.now, *origin))
    live = index.live_jobs[job_id]
    for other in live.job.awaited:
        dependency = state.jobs.get(other) or state.ended[other]
        if cause := lifecycle.dependency_failure(None, other, dependency.state, None):
            lifecycle.end(context, live, "failed", cause)
            break
    return job_id


def cancel(context: SchedulingContext, user: str, job_id: str) -> None:
    if look_up(context.index, user, job_id).state == "cancelled":
        return
    live = _live(context.index, user, job_id)
    if live.job.stop != "cancelled":
        lifecycle.order_stop(context, live, "cancelled", f"cancelled by {user}")


def pause(context: SchedulingContext, user: str, job_id: str) -> None:
    live = _not_ending(context.index, user, job_id)
    if live.job.stop is None:
        lifecycle.order_stop(context, live, "paused", f"paused by {user}")


def resume(context: SchedulingContext, user: str, job_id: str) -> None:
    job = _not_ending(context.index, user, job_id).job
    if job.stop:
        context.emit(StopOrdered(job_id, None, "", context.now))
        lifecycle.set_state(context, job, "pending")


def scale(context: SchedulingContext, user: str, job_id: str, size: int) -> None:
    live = _not_ending(context.index, user, job_id)
    job, elastic = live.job, live.job.spec.elastic
    if elastic is None:
        raise Refusal("conflict", f"{job_id} has a fixed size; only a job with [elastic] scales")
    if not elastic.min_workers <= size <= elastic.max_workers:
        allowed = f"min_workers = {elastic.min_workers} to max_workers = {elastic.max_workers}"
        raise InvalidInput(f"{job_id} cannot have {workers(size)}: its range is {allowed}")
    if size > job.max_workers:
        most = workers(job.max_workers)
        raise InvalidInput(f"{job_id} cannot have {workers(size)}: its partitions can use {most}")
    if size != job.usable(size):
        choices = ", ".join(map(str, job.sizes[:-1]))
        choices += f"{' or ' if choices else ''}{workers(job.sizes[-1])}"
        raise InvalidInput(
            f"{job_id} cannot have {workers(size)}: its program can run on {choices}"
        )
    sizes = context.index.sizes(live.request)
    if sizes and size not in sizes:
        near = sorted(sorted(sizes, key=lambda legal: abs(legal - size))[:2])
        hint = " or ".join(map(str, near))
        raise InvalidInput(f"{job_id} cannot have {workers(size)}: no slice has that; try {hint}")
    # Asking for the size that it has is always allowed: that withdraws the requests.
    withdraws = size == job.generation_workers == len(job.shares) and not job.plans
    if len(job.scales) >= elastic.max_pending_scales and not withdraws:
        raise Refusal(
            "limit",
            f"{job_id} has {len(job.scales)} scale requests pending, which is its "
            f"max_pending_scales; the newest is for {workers(job.scales[-1])}",
        )
    context.emit(Scaled(job_id, size))


def _is_one_queue_too_many(index: JobIndex, name: str) -> bool:
    is_new = not index.state.settings.queues and name not in index.queues
    return is_new and len(index.queues) >= _QUEUES


def _referred_to(index: JobIndex, user: str, job_id: str, field: str) -> Job | EndedJob:
    try:
        return look_up(index, user, job_id)
    except Refusal as refusal:
        raise InvalidInput(f"{field}: {refusal}") from None


def _live(index: JobIndex, user: str, job_id: str) -> LiveJob:
    state = look_up(index, user, job_id).state
    if state in ENDED:
        raise Refusal("conflict", f"{job_id} has ended already: {state}")
    return index.live_jobs[job_id]


def _not_ending(index: JobIndex, user: str, job_id: str) -> LiveJob:
    live = _live(index, user, job_id)
    if live.job.stop in ("cancelled", "failed"):
        raise Refusal("conflict", f"{job_id} is ending: {live.job.reason}")
    return live
