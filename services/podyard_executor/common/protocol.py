"""The messages between an executor and a program's processes, each a line of JSON.

The executor sends *orders*, and a child process sends *child messages*. A template gets one order,
`LoadProgram`, and answers `Loaded`. After that it forks a child for every set of descriptors that
it is passed. Each child has a socket of its own, on which it says `Started` and is told what to be:
a worker (`Launch`), a checkpoint's writer (`Write`) or a compiler (`Compile`).

A command's script connects by itself, says `Attach` and is answered `Attached`. From then on it is
spoken to as a worker is.
"""

from typing import Annotated

import msgspec

from podyard_executor.common.snapshot_slots import SnapshotHeader
from podyard_proto.accounting import Spent
from podyard_proto.base import Message, Value
from podyard_proto.hosts import Cut, Exit, Generation, Peer, Phase
from podyard_proto.job import JobSpec
from podyard_proto.output import Partition, Row, Stage


class Context(Value, frozen=True):
    """What stays the same for all of a job's processes on a host."""

    job_id: str
    spec: JobSpec
    host: str
    #: The secret by which the job's hosts know each other.
    token: str
    #: The descriptors of the job's snapshot slots.
    slots: tuple[int, ...]
    #: The folder for its compiled executables.
    executables: str
    #: The descriptor of its cache of samples.
    cache: int | None = None


class LoadProgram(Message, frozen=True):
    """The one order that a template gets."""

    context: Context
    #: A template that only writes checkpoints need not import the program.
    program: bool


class Loaded(Message, frozen=True):
    """A template's answer: what it learnt of the program, or why it could not load it."""

    #: The most devices that the program can use.
    max_devices: int | None = None
    #: If the loaded program cannot be forked, why not. Each worker then imports it afresh.
    why_not_forkable: str = ""
    failure: Exit | None = None
    #: The only numbers of devices that the program can use; empty if any will do.
    device_counts: tuple[int, ...] = ()
    #: From a command's template: the imports that it had to leave to each fork, and why.
    left_out: str = ""
    #: For each environment variable that its imports read, the first that did.
    readers: dict[str, str] = {}
    #: Whether the program promises the same bits at any size. One that is not known may.
    exact: bool = True


class Launch(Message, frozen=True):
    """Orders a child to run as the worker of one rank in one generation."""

    generation: Generation
    rank: int
    #: Changes to the template's environment. `None` removes a variable.
    environment: dict[str, str | None]
    #: Slots that are being written as checkpoints.
    pinned: tuple[int, ...]
    #: The time since this host last began a checkpoint of the job.
    checkpoint_age_s: float


class ShareRequest(Value, frozen=True):
    """A checkpoint's lead asks another host to write its share."""

    #: The checkpoint's name in the job's folder.
    name: Annotated[str, msgspec.Meta(pattern=r"^step-[\w-]+\Z")]
    step: int
    #: The hosts that have a share, in order.
    hosts: tuple[str, ...]
    #: Which snapshot is meant: a sharded one's cut, or a whole one's checksum.
    cut: Cut | None
    checksum: int | None

    def is_of(self, header: SnapshotHeader) -> bool:
        if self.cut:
            part = header.part
            return bool(part and (part.step, part.generation) == (self.step, self.cut.generation))
        return (header.step, header.checksum) == (self.step, self.checksum)


class Write(Message, frozen=True):
    """Orders a child to write a slot as a checkpoint, or one share of that."""

    slot: int
    path: str
    #: Where the other parts are, if the slot holds only one part of the state.
    cut: Cut | None = None
    #: For the lead, the other hosts that hold the snapshot. For each of those, the lead's request.
    helpers: tuple[Peer, ...] = ()
    share: ShareRequest | None = None


class Compile(Message, frozen=True):
    """Orders a child to compile the program for a number of devices that the job may soon have."""

    devices: int
    threads: int
    #: For TPUs: the name of one slice, such as "v5e-4x4", and the number of slices.
    slice: str = ""
    slices: int = 1


class Stop(Message, frozen=True):
    """Orders a worker to end the generation at the next step boundary."""

    #: For a script: its last step must go to storage, and not only to a snapshot.
    store: bool = False


class Pin(Message, frozen=True):
    """Tells a worker to leave a slot alone, since another host's checkpoint needs it."""

    slot: int


class Unpin(Message, frozen=True):
    """Tells a worker that a pinned slot may be overwritten again."""

    slot: int


class WriteStacks(Message, frozen=True):
    """Orders a worker to write its threads' stacks, as `processes.stack_dumps` says."""


class RecordProfile(Message, frozen=True):
    """Orders a worker to record a profile in `folder`, and then to write `RECORDED_FILE` there."""

    steps: int
    folder: str
    #: What viewers are to call the profile, and this worker's part of it.
    run: str
    name: str


class Recorded(Value, frozen=True):
    """The steps that a profile has whole, or why there is none."""

    first_step: int = 0
    last_step: int = 0
    error: str = ""


RECORDED_FILE = "recorded.json"


class Attached(Message, frozen=True):
    """Gives a script what a forked worker has. Its slots come before this, as descriptors."""

    context: Context
    launch: Launch


class WriteStep(Value, frozen=True):
    """Asks for a script's snapshot to be written to its manager's folder."""

    context: Context
    step: int
    cut: Cut


class Attach(Message, frozen=True):
    """A script's first message."""

    secret: str
    pid: int
    #: Its process index in JAX, if it has joined a gang.
    place: int | None = None


class Role(Message, frozen=True):
    """What a script uses of Podyard. It is sent again whenever that changes."""

    #: It reports its steps and has more to take, so a long silence is a hang.
    is_watched: bool = False
    has_manager: bool = False
    #: Its loop has called that manager, so it can be stopped there.
    saves: bool = False


class StepStored(Message, frozen=True):
    """A script's manager has finished writing a step."""

    step: int
    path: str


class Started(Message, frozen=True):
    """A child's first message."""

    pid: int


class WorkerProgress(Message, frozen=True):
    """A worker's periodic report. The executor also takes it as a sign of life."""

    phase: Phase
    #: How long the worker has been in its phase.
    phase_s: float
    #: The steps that the job has finished; `steps_taken` counts those of this generation.
    step: int
    steps_taken: int
    metrics: dict[str, float | None]
    #: Medians of recent steps: the whole step, and this worker's time for one partition.
    step_s: float
    partition_s: float
    #: How many partitions a step has.
    partitions: int
    #: The steps since the last report; from rank 0 only.
    rows: list[Row]
    #: How many steps the job is to take in all.
    steps: int = 0
    mean_step_s: float = 0
    partitions_by_device: dict[str, int] = {}
    #: Warnings for the job's status, by topic.
    warnings: dict[str, str] = {}
    #: The state of this worker's partitions. Only one report a second has them.
    tracked: list[Partition] = []
    batch_size: int = 0
    step_flops: float = 0
    spent: Spent | None = None
    stages: list[Stage] = []
    #: How long the worker has been waiting for the job's data; 0 if it is not.
    data_wait_s: float = 0


class Stepped(Message, frozen=True):
    """The steps that a worker has finished since it last sent this, for the job's history."""

    rows: list[Row]


class Pinned(Message, frozen=True):
    """A worker asks for a slot to be written as a checkpoint, and leaves it alone until `Unpin`."""

    slot: int
    cut: Cut | None = None


class Transferring(Message, frozen=True):
    """A writer's sign of life, with the bytes that it will move before its next one."""

    nbytes: int


class Scored(Message, frozen=True):
    """A checkpoint's writer gives the metric of `keep_best` at the step that it is writing."""

    score: float


class WorkerEnded(Message, frozen=True):
    """A child says why it is about to exit."""

    exit: Exit


class Exited(Message, frozen=True):
    """The template says that a child, and all that the child started, are gone."""

    code: int


Order = (
    LoadProgram
    | Launch
    | Attached
    | Write
    | Compile
    | Stop
    | Pin
    | Unpin
    | WriteStacks
    | RecordProfile
)
ChildMessage = (
    Attach
    | Role
    | StepStored
    | Loaded
    | Started
    | WorkerProgress
    | Stepped
    | Pinned
    | Transferring
    | Scored
    | WorkerEnded
    | Exited
)

decode_order = msgspec.json.Decoder(Order).decode
decode_child_message = msgspec.json.Decoder(ChildMessage).decode


def encode(message: Message) -> bytes:
    # The first newline ends any line that a killed process left unfinished.
    return b"\n" + msgspec.json.encode(message) + b"\n"
