"""The scheduler's verbs. A request need not carry its `type`: the subject names the verb."""

from typing import Annotated, Any

from msgspec import Meta

from podyard_proto.base import Count, Message, Name, Positive, Value
from podyard_proto.states import JobState, WorkerState


class Submit(Message, frozen=True):
    """Answered by `Accepted` once the job is stored."""

    #: A `JobSpec`, as a person would write it.
    job: dict[str, Any]
    request_id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None


class Accepted(Message, frozen=True):
    job_id: Name


class Status(Message, frozen=True):
    """Answered by a `JobStatus`, as are `Cancel`, `Pause`, `Resume` and `Scale`."""

    job_id: Name


class Cancel(Message, frozen=True):
    job_id: Name


class Pause(Message, frozen=True):
    job_id: Name


class Resume(Message, frozen=True):
    job_id: Name


class Scale(Message, frozen=True):
    job_id: Name
    workers: Positive


class Jobs(Message, frozen=True):
    """Answered by a `JobList`, oldest first, a page at a time."""

    cursor: Count = 0


class WorkerStatus(Value, frozen=True):
    rank: Count
    host: Name
    pid: int | None
    state: WorkerState


class JobStatus(Message, frozen=True):
    job_id: Name
    name: str
    user: Name
    state: JobState
    reason: str = ""
    queue: str = "default"
    labels: dict[str, str] = {}
    step: Count = 0
    steps: Count | None = None
    generation: Count = 0
    workers: tuple[WorkerStatus, ...] = ()
    metrics: dict[str, float | None] = {}
    checkpoint: str | None = None
    warnings: tuple[str, ...] = ()
    submitted_at: float = 0
    started_at: float | None = None
    ended_at: float | None = None
    start_eta_s: float | None = None
    finish_eta_s: float | None = None


class JobList(Message, frozen=True):
    jobs: tuple[JobStatus, ...]
    #: For the next page; `None` on the last.
    cursor: Count | None = None
