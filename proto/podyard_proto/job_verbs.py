"""The scheduler's verbs. A request need not carry its `type`: the subject names the verb."""

from typing import Annotated, Any

from msgspec import Meta

from podyard_proto.accounting import Goodput
from podyard_proto.base import Count, Message, Name, Positive, Value
from podyard_proto.job import Priority
from podyard_proto.states import JobState, WorkerState

SweepId = Annotated[str, Meta(pattern=r"^s-[0-9a-f]{10}$(?!\n)")]
#: A field of a job, such as params.learning_rate.
Field = Annotated[str, Meta(min_length=1, max_length=200)]


class Submit(Message, frozen=True):
    """Answered by `Accepted` once the job is stored."""

    #: A `JobSpec`, as a person would write it.
    job: dict[str, Any]
    request_id: Annotated[str, Meta(min_length=1, max_length=200)] | None = None
    #: The sweep that it belongs to, and the fields in which the sweep's jobs differ.
    sweep: SweepId | None = None
    swept: Annotated[tuple[Field, ...], Meta(max_length=20)] = ()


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
    """Answered by a `JobList`, a page at a time: recent jobs oldest first, then archived ones.

    A job that leaves the scheduler's memory between two pages may come twice.
    """

    cursor: Count = 0
    #: Only jobs in these states; by default all.
    states: tuple[JobState, ...] = ()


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
    #: Four times in five, the job starts between these.
    start_eta_low_s: float | None = None
    start_eta_high_s: float | None = None
    priority: Priority = "normal"
    estimate_s: float | None = None
    run_time_s: float = 0
    #: The most that it has held at once.
    devices: float = 0
    goodput: Goodput = Goodput()
    #: With `keep_best`, the checkpoint at whose step the metric was best.
    best_checkpoint: str | None = None
    params: dict[str, Any] = {}
    #: The sweep that it belongs to, and its values of the fields that the sweep varies.
    sweep: str | None = None
    swept: dict[str, Any] = {}
    #: The size of each file that the job has created or changed, by path; whether there are more
    #: than these, which the verb `fetch` finds; and the folder in storage that has them.
    outputs: dict[str, int] = {}
    more_outputs: bool = False
    outputs_dir: str | None = None


class JobList(Message, frozen=True):
    jobs: tuple[JobStatus, ...]
    #: For the next page; `None` on the last.
    cursor: Count | None = None


class DryRun(Message, frozen=True):
    """The verb `estimate`: a job is checked as by `Submit`, but not stored."""

    job: dict[str, Any]


class Estimate(Message, frozen=True):
    """When the job would start and end. It has no times if it could never start."""

    #: Why it would wait.
    reason: str = ""
    start_eta_s: float | None = None
    start_eta_low_s: float | None = None
    start_eta_high_s: float | None = None
    finish_eta_s: float | None = None


class Queues(Message, frozen=True):
    """The verb `queue`; answered by a `QueueList`."""


class QueueStatus(Value, frozen=True):
    name: Name
    strategy: str
    #: Jobs that wait for devices, and jobs that run.
    queue_depth: Count
    running: Count
    avg_wait_s: float
    used_devices: float
    quota: Count | None
    #: Of the pool, as far as the queue may use it.
    available_devices: Count
    total_devices: Count
    utilization: float
    #: The time to the next free slot, where it is known.
    eta_s: float | None


class QueueList(Message, frozen=True):
    queues: tuple[QueueStatus, ...]
