"""The events in the membership service's log."""

from typing import Literal

from podyard_proto.accounting import Spent
from podyard_proto.base import Count, Message, Name, Positive
from podyard_proto.files import KeptOutputs, Size
from podyard_proto.hosts import Checkpoint, Ending, Generation, Peer, Save
from podyard_proto.inventory import HostInfo
from podyard_proto.layout import Placed, Withdrawn
from podyard_proto.states import HostState, WorkerState

#: Why a generation ended. Only `error` uses one of the job's `retries`.
Cause = Literal[
    "finished", "stopped", "lost", "killed", "crashed", "hung", "device", "error", "fatal",
    "diverged", "corrupt", "unreadable", "collective",
]  # fmt: skip


class HostJoined(Message, frozen=True):
    """An executor started, or came back. A `HostChanged` follows if it is not ready."""

    info: HostInfo
    boot: str
    peer_port: int


class HostChanged(Message, frozen=True):
    """Only a ready host may keep or take jobs."""

    host: Name
    state: HostState
    reason: str


class HostHeld(Message, frozen=True):
    """A drain or a quarantine, which outlives the executor; `None` lifts it."""

    host: Name
    hold: Literal["draining", "quarantined"] | None
    reason: str
    until: float | None = None


class HostCordoned(Message, frozen=True):
    """The host keeps its jobs and takes no more. This outlives the executor."""

    host: Name
    #: Empty lifts it.
    reason: str


class HostForgotten(Message, frozen=True):
    """It has been lost for long, and no job names it. If it comes back, it is a new host."""

    host: Name


class MeasurementOrdered(Message, frozen=True):
    """All the hosts of a TPU pod are to measure their coordinates, which they can only together."""

    pod: Name
    hosts: tuple[Name, ...]
    reason: str


class Adopted(Message, frozen=True):
    """Membership took up layout's word on a job."""

    placement: Placed | Withdrawn
    time: float
    #: The job's checkpoint folder, and the secret by which its hosts know each other.
    folder: str
    token: str


class Described(Message, frozen=True):
    """The job's program has loaded, and can use at most `max_workers`."""

    job_id: Name
    max_workers: Positive
    #: The only worker counts that it can run at, rising; empty if any will do.
    sizes: tuple[Positive, ...] = ()


class FoundResumable(Message, frozen=True):
    """The job is a command that saves through Podyard's manager, so stopping it loses nothing."""

    job_id: Name


class PackagesPinned(Message, frozen=True):
    """One host chose these versions of the job's packages, which all its hosts now install."""

    job_id: Name
    host: Name
    pins: tuple[str, ...]


class GenerationStarted(Message, frozen=True):
    job_id: Name
    generation: Generation
    time: float
    reason: str


class GenerationStopping(Message, frozen=True):
    job_id: Name
    number: Positive
    ending: Ending
    reason: str
    #: Set where membership, not a worker's exit, found the fault.
    cause: Cause | None = None
    hosts: tuple[Name, ...] = ()


class GenerationEnded(Message, frozen=True):
    job_id: Name
    number: Positive
    cause: Cause
    reason: str
    time: float
    #: Finished steps, and the metrics of the last one.
    step: Count = 0
    metrics: dict[str, float | None] = {}
    #: The hosts at fault.
    hosts: tuple[Name, ...] = ()
    #: Whether it finished a step of its own.
    stepped: bool = False
    #: By the stopwatch of the worker that got furthest.
    spent: Spent | None = None


class WorkerChanged(Message, frozen=True):
    """A worker that is `removing` is gone with its host's next `Freed`."""

    job_id: Name
    host: Name
    rank: Count
    state: WorkerState
    pid: int | None = None


class Freed(Message, frozen=True):
    """The host confirmed, or its death did, that the job uses no more than `allocation` grants."""

    job_id: Name
    host: Name
    allocation: Positive


class KeeperChanged(Message, frozen=True):
    """A host with no worker of the job starts or stops keeping its snapshots."""

    job_id: Name
    host: Name
    keeps: bool
    mirror: Peer | None = None


class SaveOrdered(Message, frozen=True):
    """A host is to write one of its snapshots as a checkpoint; `None` withdraws the order."""

    job_id: Name
    host: Name
    save: Save | None
    time: float


class CheckpointCommitted(Message, frozen=True):
    """Only now does the checkpoint count."""

    job_id: Name
    checkpoint: Checkpoint
    #: Its writer, which now removes those that are no longer kept.
    host: Name | None = None
    #: The path of the checkpoint that `keep_best` keeps from now on.
    best: str | None = None


class SourceDiscarded(Message, frozen=True):
    """A step's snapshots, and its checkpoint at `path`, could not be read. `newest` is left."""

    job_id: Name
    step: Count
    path: str | None
    newest: Checkpoint | None
    reason: str
    #: The path of the best checkpoint that is left, for `keep_best`.
    best: str | None = None


class OutputsKept(Message, frozen=True):
    """A host has copied files of the job to storage."""

    job_id: Name
    host: Name
    kept: KeptOutputs


class OutputsListed(Message, frozen=True):
    """The outputs of all the job's hosts together."""

    job_id: Name
    folder: str
    #: The host that wrote each `OutputList` in the folder, by the list's name.
    hosts: dict[Name, Name]
    #: The size of each of the first files, by path, and whether there are more.
    files: dict[str, Size]
    more: bool = False


class Measured(Message, frozen=True):
    """The job's speed at one size, for its scaling policy; 0 for a size that it was not given."""

    job_id: Name
    workers: Positive
    steps_per_s: float


class ResizeRequested(Message, frozen=True):
    """A scaling policy's new target.

    With `idle_only`, the job grows towards it only into hosts that nobody waits for, and gives
    back all above `min_workers` when somebody does, at most once per `cooldown`.
    """

    job_id: Name
    workers: Positive
    reason: str
    time: float
    idle_only: bool = False
    #: The policy only wants to measure this size.
    trial: bool = False


class HostAvoided(Message, frozen=True):
    """The job should swap this host for another, if one is free, and keep it otherwise."""

    job_id: Name
    host: Name
    reason: str


class Warned(Message, frozen=True):
    """A line for the job's status. It replaces the last on its topic; empty text clears it."""

    job_id: Name
    topic: str
    text: str


class Settled(Message, frozen=True):
    """The job has stopped after a `Withdrawn`: no process is left, and its state is saved."""

    job_id: Name
    allocation: Positive


class Finished(Message, frozen=True):
    """The job's one outcome. Its workers are gone."""

    job_id: Name
    state: Literal["completed", "failed"]
    reason: str
    step: Count = 0
    metrics: dict[str, float | None] = {}


class Forgotten(Message, frozen=True):
    """Nothing of an ended job is left on any host."""

    job_id: Name


Event = (
    HostJoined
    | HostChanged
    | HostHeld
    | HostCordoned
    | HostForgotten
    | MeasurementOrdered
    | Adopted
    | Described
    | FoundResumable
    | PackagesPinned
    | GenerationStarted
    | GenerationStopping
    | GenerationEnded
    | WorkerChanged
    | Freed
    | KeeperChanged
    | SaveOrdered
    | CheckpointCommitted
    | SourceDiscarded
    | OutputsKept
    | OutputsListed
    | Measured
    | ResizeRequested
    | HostAvoided
    | Warned
    | Settled
    | Finished
    | Forgotten
)
