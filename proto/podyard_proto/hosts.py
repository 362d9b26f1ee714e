"""What membership and executors say to each other.

Each side always sends its whole state: `Desired` one way and `Heartbeat` the other. So a lost
message costs only time.
"""

from typing import Literal

from podyard_proto.accounting import Spent
from podyard_proto.base import Count, Message, Name, Positive, Value
from podyard_proto.files import KeptOutputs
from podyard_proto.inventory import Geometry, HostInfo, Share
from podyard_proto.job import JobSpec

#: `stop` ends a program at a step boundary and `kill` at once. A command gets SIGTERM for both,
#: unless it saves through Podyard's manager.
Ending = Literal["stop", "kill"]
Phase = Literal["starting", "computing", "reducing", "saving", "evaluating"]
ExitKind = Literal[
    "finished",  # ran to its end
    "stopped",  # ended because Podyard asked
    "killed",  # by a signal from outside
    "crashed",  # by a signal of its own making, such as SIGSEGV
    "error",  # the user's code raised, or exited with a code other than 0
    "fatal",  # a mistake in the job that no retry can mend
    "collective",  # a peer went away
    "device",  # the host could not give it its devices
    "diverged",  # the loss is not finite
    "corrupt",  # two hosts computed different bits
    "unreadable",  # the state to restore is damaged or gone
]
#: The exits that are the job's own doing. An executor keeps them on disk until they are logged.
OUTCOMES: frozenset[ExitKind] = frozenset({"finished", "error", "fatal", "diverged"})


class Peer(Value, frozen=True):
    """Where a host serves a job's snapshots and executables."""

    host: Name
    address: str
    port: int


class Member(Value, frozen=True, omit_defaults=True):
    share: Share
    peer: Peer
    rack: Name | None = None
    pod: Name | None = None


class Part(Value, frozen=True):
    """One host's shards of a state. Generations shard differently, so their parts never mix."""

    step: Count
    generation: Positive
    index: Count
    count: Positive


class Cut(Value, frozen=True):
    """Where all the parts of one snapshot are."""

    generation: Positive
    #: For each part.
    holders: tuple[tuple[Peer, ...], ...]


class Checkpoint(Value, frozen=True, omit_defaults=True):
    step: Count
    generation: Count
    path: str
    #: The metric of `keep_best` at its step, if that had it.
    score: float | None = None


class Source(Value, frozen=True, omit_defaults=True):
    """The one step that all workers start from, and where each may find it."""

    step: Count
    peers: tuple[Peer, ...] = ()
    checkpoint: str | None = None
    #: In place of `peers`, for a sharded state.
    cut: Cut | None = None


class Generation(Value, frozen=True, omit_defaults=True):
    number: Positive
    #: In rank order.
    members: tuple[Member, ...]
    coordinator_port: int
    geometry: Geometry = Geometry()
    #: `None` starts the program from its beginning.
    source: Source | None = None
    #: XLA on CPU splits a long sum among its threads, so all of a program's workers, in all its
    #: generations, must have as many.
    threads: Count = 0
    #: The most steps that any earlier generation finished. Up to there, steps are repeats.
    reached: Count = 0
    #: How many earlier generations lost work to a failure, and how long they all ran. The time
    #: between snapshots follows from these.
    failures: Count = 0
    ran_s: float = 0
    #: For a command: an earlier generation has saved through Podyard's manager.
    resumes: bool = False


class Save(Value, frozen=True, omit_defaults=True):
    step: Count
    generation: Count
    cut: Cut | None = None


class Assignment(Value, frozen=True, omit_defaults=True):
    """One job's part in a host's desired state."""

    job_id: Name
    user: Name
    spec: JobSpec
    allocation: Positive
    folder: str
    token: str
    #: `None` where the host only keeps snapshots, or is leaving the job.
    share: Share | None = None
    generation: Generation | None = None
    ending: Ending | None = None
    #: Put the worker's stack in the job's log.
    dump: bool = False
    #: Keep a copy of this peer's newest snapshot.
    mirror: Peer | None = None
    save: Save | None = None
    #: The checkpoints that count, for the one host that removes the others.
    kept: tuple[Checkpoint, ...] = ()
    #: The host that is choosing the versions of the job's packages, while the others wait.
    resolver: Name | None = None
    #: The versions that it chose, as NAME==VERSION.
    pins: tuple[str, ...] = ()
    #: Whether the job will never run again.
    is_over: bool = False
    #: With `stop`, for a script: the job may not go on soon, so its last step must go to storage.
    store: bool = False
    #: For a host that is to join a running script: a peer that knows what it imports.
    joins: Peer | None = None
    #: Some host has an order to save the job, and may need what this one holds.
    is_being_saved: bool = False


class Desired(Message, frozen=True):
    #: The run of the executor that this is meant for.
    boot: str
    version: Count
    heartbeat_interval: float
    assignments: tuple[Assignment, ...]
    #: The number of the newest order to measure its coordinates, with all its pod's hosts.
    measurement: Count = 0


class Exit(Value, frozen=True, omit_defaults=True):
    kind: ExitKind
    detail: str = ""
    time: float = 0
    #: The hosts at fault, where the worker knows them.
    hosts: tuple[Name, ...] = ()
    #: For `unreadable`: storage failed, and what is in it may well be whole.
    is_passing: bool = False


class WorkerReport(Value, frozen=True, omit_defaults=True):
    generation: Positive
    pid: int | None = None
    phase: Phase = "starting"
    #: Finished steps: of the job, and of those, in this generation.
    step: Count = 0
    steps_taken: Count = 0
    metrics: dict[str, float | None] = {}
    #: Medians of recent steps: the whole step, and this worker's own time for one partition.
    step_s: float = 0
    partition_s: float = 0
    #: How long it has been in its phase, and how long it has said nothing.
    phase_s: float = 0
    silent_s: float = 0
    #: Set once no process of the worker is left.
    exit: Exit | None = None
    spent: Spent | None = None
    #: How long it has been waiting for the job's own data; 0 if it is not.
    data_wait_s: float = 0
    #: For a command: whether it saves through Podyard's manager, and whether it reports its steps
    #: and has more to take, so that a long silence is a hang.
    saves: bool = False
    is_watched: bool = False
    #: How many steps the job is to take in all; 0 if that is not known.
    steps: Count = 0


class JobReport(Value, frozen=True, omit_defaults=True):
    job_id: Name
    #: The host uses no more than this allocation grants.
    allocation: Count = 0
    #: Once a worker could start at once: a port held for the next generation's coordinator.
    port: int | None = None
    #: How many devices the program can use, once it has loaded.
    max_devices: Positive | None = None
    #: The only numbers of devices that it can use, if not any will do.
    device_counts: tuple[Positive, ...] = ()
    #: Hosts that share the checkpoint folder read the same mark in it.
    folder_mark: str = ""
    warnings: dict[str, str] = {}
    worker: WorkerReport | None = None
    #: The steps of its whole snapshots.
    snapshots: tuple[Count, ...] = ()
    parts: tuple[Part, ...] = ()
    #: Checkpoints that it has written and membership has yet to log.
    written: tuple[Checkpoint, ...] = ()
    #: Why the last checkpoint could not be written.
    save_error: str = ""
    #: The newest checkpoint for which it has removed those no longer kept.
    pruned: str = ""
    #: From the job's resolver, until they are logged: the versions that it chose, or why it cannot.
    pins: tuple[str, ...] = ()
    install_error: str = ""
    #: The outputs that it has copied to storage, and whether it is copying more.
    outputs: KeptOutputs | None = None
    keeping: bool = False
    #: Until it has run a worker: the newest whole checkpoints in the job's folder, oldest first.
    found: tuple[Checkpoint, ...] = ()


class Heartbeat(Message, frozen=True, omit_defaults=True):
    #: Differs for every run of an executor.
    boot: str
    info: HostInfo
    peer_port: int
    #: Of the `Desired` that it acts on.
    version: Count = 0
    #: Why the executor is about to exit.
    leaving: str = ""
    #: Why the host should take no work.
    fault: str = ""
    jobs: tuple[JobReport, ...] = ()
    #: Where it serves /metrics, as HOST:PORT.
    metrics_address: str = ""
    #: The last `measurement` that it has finished, well or not. `None` if it takes part in none.
    measured: Count | None = None
