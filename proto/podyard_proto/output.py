"""What a running job tells its user."""

from typing import Literal

from podyard_proto.base import Count, Message, Name, Positive, Value


class Progress(Message, frozen=True):
    """Sent only after a finished step: at once for a generation's first, then ten a second."""

    job_id: Name
    step: Count
    steps: Count
    time: float
    generation: Positive
    #: A value that is not finite is null.
    metrics: dict[str, float | None]
    partitions_completed: Count
    partitions_total: Count
    #: The median of recent steps.
    step_s: float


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


class Row(Value, frozen=True):
    """One finished step. A step that is run again after a failure has a row in each generation."""

    step: Count
    time: float
    generation: Positive
    metrics: dict[str, float | None]


class Rows(Message, frozen=True):
    rows: tuple[Row, ...]
