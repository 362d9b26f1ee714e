"""The events in the scheduler's log."""

from typing import Any, Literal

from podyard_proto.accounting import Spent
from podyard_proto.base import Count, Message, Name, Positive
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec
from podyard_proto.states import JobState, WorkerState

AllocateCause = Literal["started", "resized", "repaired", "preempted", "moved"]
RevokeCause = Literal["paused", "preempted", "cancelled", "ended"]


class Submitted(Message, frozen=True):
    job_id: Name
    user: Name
    spec: JobSpec
    time: float
    request_id: str | None = None
    sweep: str | None = None
    swept: tuple[str, ...] = ()


class Archived(Message, frozen=True):
    """These ended jobs are in the archive, so the scheduler may forget them."""

    job_ids: tuple[Name, ...]


class Recalled(Message, frozen=True):
    """An ended job is read back from the archive, because a request names it."""

    #: The job's id, and what the scheduler keeps of an ended job.
    name: Name
    ended: dict[str, Any]


class Allocated(Message, frozen=True):
    """The job should hold exactly these shares, in place of whatever it held.

    With fewer than `min_workers` shares it keeps its hosts, and their snapshots, and waits.
    """

    job_id: Name
    #: Counts the job's `Allocated` and `Revoked` events; every answer names it.
    allocation: Positive
    user: Name
    spec: JobSpec
    shares: tuple[Share, ...]
    min_workers: Positive
    reason: str
    #: The sizes that the job may ask for, in rising order; empty where any size is legal.
    sizes: tuple[int, ...] = ()
    cause: AllocateCause = "started"
    time: float = 0
    #: The shares' kind of device, and what they count for in quotas.
    kind: str | None = None
    devices: float = 0
    #: It starts ahead of a waiting job, because it should have ended by this time.
    promised_end: float | None = None


class Revoked(Message, frozen=True):
    """The job should hold nothing. Every job that was ever allocated ends with a final one."""

    job_id: Name
    allocation: Positive
    cause: RevokeCause
    reason: str
    time: float = 0


class Scaled(Message, frozen=True):
    """A user set the job's target size."""

    job_id: Name
    workers: Positive


class Claimed(Message, frozen=True):
    """Room is being made for the job on these hosts, and no other may take it.

    With no hosts, the claim is over.
    """

    job_id: Name
    hosts: tuple[Name, ...]
    #: What it expects to get there.
    devices: float = 0
    shares: tuple[Share, ...] = ()


class Promoted(Message, frozen=True):
    """The job has waited for `starvation_limit`, and goes first."""

    job_id: Name


class Blocked(Message, frozen=True):
    """The job is next, and enough chips are free, but they form no slice for it.

    It is a question: layout answers each with a `MovesProposed`.
    """

    job_id: Name
    spec: JobSpec
    workers: Positive
    #: How long it would wait if nothing moved, where that is known.
    wait_s: float | None = None


class StopOrdered(Message, frozen=True):
    """The job takes this state once its processes are gone. `None` calls a pause off."""

    job_id: Name
    state: Literal["paused", "cancelled", "failed"] | None
    reason: str
    time: float


class StateChanged(Message, frozen=True):
    job_id: Name
    state: JobState
    reason: str
    time: float


class Reconfigured(Message, frozen=True):
    """The scheduling settings from here on."""

    settings: dict[str, Any]


# The rest are what the scheduler keeps of the other logs, so that its own is enough to restart.


class HostNoted(Message, frozen=True):
    #: A `HostMapped`, whose module builds on this one.
    mapped: dict[str, Any]


class HostDropped(Message, frozen=True):
    host: Name


class Advised(Message, frozen=True):
    """Layout answered the job's `Blocked`."""

    job_id: Name
    reason: str


class Answered(Message, frozen=True):
    """Layout carried out an `Allocated` or a `Revoked`, or says why it did not."""

    job_id: Name
    allocation: Positive
    time: float
    refusal: str | None = None


class Vacated(Message, frozen=True):
    """What `allocation`, or an earlier one, took from the job on these hosts is free."""

    job_id: Name
    host: Name
    allocation: Positive
    others: tuple[Name, ...] = ()


class Stopped(Message, frozen=True):
    """After its last `Revoked`, the job has no process left."""

    job_id: Name


class Capped(Message, frozen=True):
    job_id: Name
    max_workers: Positive
    time: float = 0
    sizes: tuple[Positive, ...] = ()


class ResumableNoted(Message, frozen=True):
    """The job's command counts as `resumable` from now on."""

    job_id: Name


class Retargeted(Message, frozen=True):
    """A scaling policy set the job's target size."""

    job_id: Name
    workers: Positive
    reason: str
    idle_only: bool = False


class SwapWanted(Message, frozen=True):
    job_id: Name
    host: Name
    reason: str


class GenerationNoted(Message, frozen=True):
    job_id: Name
    number: Positive
    workers: Positive
    time: float = 0


class TimeNoted(Message, frozen=True):
    """How the time of a generation that has ended was spent."""

    job_id: Name
    time: float
    ending: Literal["finished", "stopped", "failed"]
    spent: Spent | None = None


class ProgressNoted(Message, frozen=True):
    """Where the job stood when a generation ended."""

    job_id: Name
    step: Count
    metrics: dict[str, float | None] = {}
    steps: Count | None = None


class WorkerNoted(Message, frozen=True):
    """With no `state`, the worker is gone."""

    job_id: Name
    host: Name
    state: WorkerState | None
    rank: Count = 0
    pid: int | None = None


class CheckpointNoted(Message, frozen=True):
    job_id: Name
    path: str | None
    #: When it was committed; `None` where an older one takes the place of a damaged one.
    time: float | None = None
    #: The path of the checkpoint that `keep_best` keeps.
    best: str | None = None


class OutputsNoted(Message, frozen=True):
    """As membership's `OutputsListed`."""

    job_id: Name
    folder: str
    hosts: dict[Name, Name]
    files: dict[str, int]
    more: bool = False


class WarningNoted(Message, frozen=True):
    job_id: Name
    topic: str
    text: str


class Executed(Message, frozen=True):
    """A user has a command run beside a worker. A repeated request is logged again, and not run."""

    job_id: Name
    user: Name
    request_id: Name
    rank: Count
    host: Name
    #: With the values of the job's `env` masked, and cut if it is long.
    command: tuple[str, ...]


Event = (
    Submitted
    | Archived
    | Recalled
    | Allocated
    | Revoked
    | Scaled
    | Claimed
    | Promoted
    | Blocked
    | StopOrdered
    | StateChanged
    | Reconfigured
    | HostNoted
    | HostDropped
    | Advised
    | Answered
    | Vacated
    | Stopped
    | Capped
    | ResumableNoted
    | Retargeted
    | SwapWanted
    | GenerationNoted
    | TimeNoted
    | ProgressNoted
    | WorkerNoted
    | CheckpointNoted
    | OutputsNoted
    | WarningNoted
    | Executed
)
