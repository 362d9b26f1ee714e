"""What users may ask of their jobs, and when that is refused."""

from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, format_duration, suggest
from podyard_proto.replies import RefusalCode, Refused
from podyard_proto.scheduler import Scaled, StopOrdered, Submitted
from podyard_proto.states import ENDED
from podyard_proto.subjects import ADMIN
from podyard_scheduler.inputs import lifecycle
from podyard_scheduler.planning.context import Grants, workers
from podyard_scheduler.state.apply import source_of
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import Entry
from podyard_scheduler.state.model import Ended
from podyard_scheduler.state.request_ids import make_job_id
from podyard_shared.fleet import Need

#: Where the settings list no queues, and so any name makes one.
_QUEUES = 256


class Refusal(Exception):
    def __init__(self, code: RefusalCode, message: str) -> None:
        super().__init__(message)
        self.reply = Refused(code, message)


def look_up(board: Board, user: str, job_id: str) -> Job | Ended:
    """Another user's job is as good as none."""
    found = board.state.jobs.get(job_id) or board.state.ended.get(job_id)
    if found is None or user not in (found.user, ADMIN):
        raise Refusal("not_found", f"there is no job {job_id}")
    return found


def check(board: Board, user: str, spec: JobSpec) -> None:
    """Raises `InvalidInput` or `Refusal` for a job that is not to be stored."""
    settings = board.state.settings
    if spec.workdir and not spec.bundle and not spec.workdir.startswith("/"):
        raise InvalidInput(
            f"workdir: with no bundle it must be an absolute path on the hosts, "
            f"not {spec.workdir[:80]!r}"
        )
    if refusal := Need.of(spec).refusal():
        raise InvalidInput(f"resources: {refusal}")
    if settings.queues and spec.queue not in (known := {*settings.queues, "default"}):
        raise InvalidInput(f"queue: there is no queue {spec.queue!r}; {suggest(spec.queue, known)}")
    if not settings.queues and spec.queue not in board.queues and len(board.queues) >= _QUEUES:
        board.forget_idle_queues()
        if len(board.queues) >= _QUEUES:
            raise Refusal("limit", f"{_QUEUES} queues have jobs already; use one of them")
    if spec.time_limit and spec.time_limit > (most := board.queue(spec.queue).time_limit):
        raise InvalidInput(f"time_limit: queue {spec.queue} allows {format_duration(most)} at most")
    for other in spec.after:
        _named(board, user, other, "after")
    if source := source_of(spec):
        found = _named(board, user, source, "checkpoint")
        if found.checkpoint is None and found.state in ENDED:
            raise InvalidInput(f"checkpoint: job {source} ended without a checkpoint")
        if found.checkpoint is None and source not in spec.after:
            raise InvalidInput(
                f'checkpoint: job {source} has no checkpoint yet; wait for it: after = ["{source}"]'
            )
    if board.pending[user] >= (most := settings.max_pending_jobs_per_user):
        raise Refusal("limit", f"{user} has {most} jobs waiting, which is the most allowed")


def submit(grants: Grants, user: str, spec: JobSpec, request_id: str | None = None) -> str:
    board, state = grants.board, grants.board.state
    check(board, user, spec)
    job_id = make_job_id(f"{user} {state.submissions} {grants.now}")
    while job_id in state.jobs or job_id in state.ended:
        job_id = make_job_id(job_id)
    grants.emit(Submitted(job_id, user, spec, grants.now, request_id))
    entry = board.entries[job_id]
    for other in entry.job.awaited:
        leader = state.jobs.get(other) or state.ended[other]
        if cause := lifecycle.follower_failure(None, other, leader.state, None):
            lifecycle.end(grants, entry, "failed", cause)
            break
    return job_id


def cancel(grants: Grants, user: str, job_id: str) -> None:
    if look_up(grants.board, user, job_id).state == "cancelled":
        return
    entry = _live(grants.board, user, job_id)
    if entry.job.stop != "cancelled":
        lifecycle.order_stop(grants, entry, "cancelled", f"cancelled by {user}")


def pause(grants: Grants, user: str, job_id: str) -> None:
    entry = _going_on(grants.board, user, job_id)
    if entry.job.stop is None:
        lifecycle.order_stop(grants, entry, "paused", f"paused by {user}")


def resume(grants: Grants, user: str, job_id: str) -> None:
    job = _going_on(grants.board, user, job_id).job
    if job.stop:
        grants.emit(StopOrdered(job_id, None, "", grants.now))
        lifecycle.set_state(grants, job, "pending")


def scale(grants: Grants, user: str, job_id: str, size: int) -> None:
    entry = _going_on(grants.board, user, job_id)
    job, elastic = entry.job, entry.job.spec.elastic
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
    sizes = grants.board.sizes(entry.shape)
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
    grants.emit(Scaled(job_id, size))


def _named(board: Board, user: str, job_id: str, field: str) -> Job | Ended:
    try:
        return look_up(board, user, job_id)
    except Refusal as refusal:
        raise InvalidInput(f"{field}: {refusal}") from None


def _live(board: Board, user: str, job_id: str) -> Entry:
    state = look_up(board, user, job_id).state
    if state in ENDED:
        raise Refusal("conflict", f"{job_id} has ended already: {state}")
    return board.entries[job_id]


def _going_on(board: Board, user: str, job_id: str) -> Entry:
    entry = _live(board, user, job_id)
    if entry.job.stop in ("cancelled", "failed"):
        raise Refusal("conflict", f"{job_id} is ending: {entry.job.reason}")
    return entry
