"""What a running job tells its user."""

from typing import Literal

from podyard_proto.accounting import Spent
from podyard_proto.base import Count, Message, Name, Positive, Value

#: How a batch ended. Only a `Map` that tolerates failures goes on after a bad partition.
Outcome = Literal["success", "partial_success", "failed"]
PartitionState = Literal["ready", "processing", "complete", "failed"]
#: Within one batch. An idle stage waits for a neighbour.
StageState = Literal["idle", "running", "complete"]


class Progress(Message, frozen=True):
    """Sent only after a finished step: at once for a generation's first, then ten a second."""

    job_id: Name
    step: Count
    steps: Count
    time: float
    generation: Positive
    #: A value that is not finite is null.
    metrics: dict[str, float | None]
    partitions_completed: int
    partitions_total: int
    #: The median of recent steps.
    step_s: float
    outcome: Outcome = "success"
    #: These two count from the start of the generation.
    mean_step_s: float = 0
    partitions_by_device: dict[str, int] = {}
    #: On the host of rank 0; null until its cache is used.
    cache_hit_rate: float | None = None
    batch_size: int = 0
    #: In the matrix products and convolutions of one step; 0 is unknown.
    step_flops: float = 0
    spent: Spent | None = None


class Partition(Value, frozen=True):
    #: The batch that it is part of, from 1.
    step: Count
    index: Count
    state: PartitionState
    device: str
    #: Indices into the data.
    samples: tuple[int, ...]
    #: The partitions of the same batch that must be complete before it starts.
    depends_on: tuple[Count, ...]
    ready_at: float
    started_at: float | None = None
    ended_at: float | None = None
    #: In a pipeline, a micro-batch is a partition at each stage and in each direction.
    stage: Count | None = None
    backward: bool = False


class Stage(Value, frozen=True):
    index: Count
    state: StageState
    devices: tuple[str, ...]


class Partitions(Message, frozen=True):
    """A worker's part of the batch in progress and of the one before. Sent once a second."""

    host: Name
    generation: Positive
    partitions: tuple[Partition, ...]
    stages: tuple[Stage, ...] = ()


class Line(Value, frozen=True):
    time: float
    host: Name
    #: `None` for a template, which belongs to no generation, and for the executor's own notes.
    rank: Count | None
    generation: Count
    stream: Literal["stdout", "stderr", "podyard"]
    text: str


class Lines(Message, frozen=True):
    lines: tuple[Line, ...]


# Rows are decoded by the million and are in no cycle, so the garbage collector need not track them.
class Row(Value, frozen=True, gc=False):
    """One finished step. A step that is run again after a failure has a row in each generation."""

    step: Count
    time: float
    generation: Positive
    metrics: dict[str, float | None]
    outcome: Outcome = "success"


class Rows(Message, frozen=True):
    rows: tuple[Row, ...]
