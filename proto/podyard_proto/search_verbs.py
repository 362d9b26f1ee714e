"""The verbs by which users find jobs among many, and read what compares or repeats them."""

from typing import Annotated, Any, Literal

from msgspec import Meta

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.job_verbs import JobStatus
from podyard_proto.states import JobState

#: `state` puts running jobs first, then waiting ones, then those that have ended.
Order = Literal["submitted", "name", "user", "queue", "state", "step", "run_time", "metric"]
Words = Annotated[str, Meta(max_length=1000)]


class Find(Message, frozen=True):
    """Answered by `Found`."""

    #: A job's id, a job's name, a prefix of one id, or a sweep's id.
    text: Name


class Found(Message, frozen=True):
    #: One job, or all of a sweep's in order.
    job_ids: tuple[Name, ...]
    sweep: Name | None = None


class Search(Message, frozen=True):
    """Answered by a `SearchPage`, of the jobs that pass every filter that is given."""

    #: Words, each of which must be in the job's id, name, user, queue, sweep, labels or params.
    text: Words = ""
    states: tuple[JobState, ...] = ()
    #: A name, in which `*` stands for any text.
    name: Words | None = None
    #: With a null value, the job only needs to have the label.
    labels: dict[str, str | None] = {}
    sweep: Name | None = None
    user: Name | None = None
    order: Order = "submitted"
    descending: bool = False
    #: What the order `metric` goes by. Jobs that lack it come last, either way.
    metric: Words = "loss"
    #: One row for each sweep.
    fold: bool = False
    #: How many rows to skip.
    cursor: Count = 0
    limit: Annotated[int, Meta(ge=1, le=1000)] = 100


class SweepSummary(Value, frozen=True):
    """The jobs of a sweep that passed a search's filters."""

    states: dict[JobState, Count]
    lowest_loss: float | None = None


class Listed(Value, frozen=True):
    """A job, or in a folded search the first job of a sweep and a summary of them all."""

    job: JobStatus
    folded: SweepSummary | None = None


class SearchPage(Message, frozen=True):
    rows: tuple[Listed, ...]
    #: The rows of all pages.
    total: Count
    #: For the next page; `None` on the last.
    cursor: Count | None = None


class GetSpec(Message, frozen=True):
    """The verb `spec`: what a job's owner needs to submit it again. Answered by a `Spec`."""

    job_id: Name


class Spec(Message, frozen=True):
    #: A `JobSpec`, without the values of its secrets.
    job: dict[str, Any]
    #: False once the cluster has dropped the job's bundle.
    has_code: bool = True


class GetCurve(Message, frozen=True):
    """The verb `curve`: one metric of a job's history, thinned. Answered by a `Curve`."""

    job_id: Name
    metric: Words = "loss"
    points: Annotated[int, Meta(ge=10, le=4000)] = 1000
    first_step: Count = 0
    last_step: Count | None = None


class Curve(Message, frozen=True):
    """Real points of a history: the first, the last, and the extremes of each run of steps."""

    steps: tuple[Count, ...]
    #: A value that is not finite is null.
    values: tuple[float | None, ...]
    #: The names of the history's metrics.
    metrics: tuple[str, ...] = ()
    #: Whether the history is not all read yet. The same request then reads on.
    more: bool = False
