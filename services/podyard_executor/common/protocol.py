"""What an executor and the processes of a program say to each other: a line of JSON each.

A template is told its job once. After that it forks a child for every set of descriptors that it
is passed, and the child's own channel carries the rest: an order to it, then its news.
"""

import msgspec

from podyard_proto.accounting import Spent
from podyard_proto.base import Message, Value
from podyard_proto.hosts import Cut, Exit, Generation, Phase
from podyard_proto.job import JobSpec
from podyard_proto.output import Partition, Row, Stage


class Context(Value, frozen=True):
    """What stays the same for all of a job's processes on a host."""

    job_id: str
    spec: JobSpec
    host: str
    token: str
    #: The descriptors of the job's snapshot slots.
    slots: tuple[int, ...]
    #: The folder for its compiled executables.
    executables: str
    #: The descriptor of its cache of samples.
    cache: int | None = None


class LoadProgram(Message, frozen=True):
    context: Context
    #: A template that only writes checkpoints need not import the program.
    program: bool


class Loaded(Message, frozen=True):
    max_devices: int | None = None
    #: Why each worker must import the program afresh.
    fresh: str = ""
    failure: Exit | None = None
    device_counts: tuple[int, ...] = ()


class Launch(Message, frozen=True):
    """Be a worker."""

    generation: Generation
    rank: int
    environment: dict[str, str | None]
    #: Slots that are being written as checkpoints.
    pinned: tuple[int, ...]
    checkpoint_age_s: float


class Write(Message, frozen=True):
    """Write a slot as a checkpoint."""

    slot: int
    path: str
    #: Where the rest is, if the slot holds only a part.
    cut: Cut | None = None


class Compile(Message, frozen=True):
    """Compile the program for another number of devices, which the job may soon have."""

    devices: int
    threads: int


class Stop(Message, frozen=True):
    """End the generation at the next step boundary."""


class Unpin(Message, frozen=True):
    slot: int


class Started(Message, frozen=True):
    pid: int


class WorkerProgress(Message, frozen=True):
    phase: Phase
    phase_s: float
    step: int
    steps_taken: int
    metrics: dict[str, float | None]
    step_s: float
    partition_s: float
    partitions: int
    #: The steps since the last pulse; from rank 0 only.
    rows: list[Row]
    steps: int = 0
    mean_step_s: float = 0
    partitions_by_device: dict[str, int] = {}
    #: By topic; they join the job's status.
    warnings: dict[str, str] = {}
    #: In one pulse a second.
    tracked: list[Partition] = []
    batch_size: int = 0
    step_flops: float = 0
    spent: Spent | None = None
    stages: list[Stage] = []


class Pinned(Message, frozen=True):
    """A slot is due to be a checkpoint, and stays as it is until `Unpin`."""

    slot: int
    cut: Cut | None = None


class WorkerEnded(Message, frozen=True):
    """The child's own word on why it is about to exit."""

    exit: Exit


class Exited(Message, frozen=True):
    """From the template, once the child and all that it started are gone."""

    code: int


Order = LoadProgram | Launch | Write | Compile | Stop | Unpin
News = Loaded | Started | WorkerProgress | Pinned | WorkerEnded | Exited

decode_order = msgspec.json.Decoder(Order).decode
decode_news = msgspec.json.Decoder(News).decode


def encode(message: Message) -> bytes:
    # The first newline ends any line that a killed process left unfinished.
    return b"\n" + msgspec.json.encode(message) + b"\n"
