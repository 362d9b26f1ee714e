"""The verb `ended`: a durable feed of the jobs that have ended, with nothing secret in it."""

from podyard_proto.base import Count, Message, Name, Value
from podyard_proto.states import JobState
from podyard_proto.storage_verbs import Cursor


class Ended(Message, frozen=True):
    """Answered by an `EndedPage`: a user's own jobs, or everybody's for `admin` and for a feed."""

    cursor: Cursor = 0


class Ending(Value, frozen=True):
    """One job's end. It has no reason, params or command, since those may hold anything."""

    #: A reader that has dealt with this job goes on from here.
    cursor: Cursor
    job_id: Name
    user: Name
    name: str
    state: JobState
    labels: dict[str, str]
    step: Count
    checkpoint: str | None
    ended_at: float | None


class EndedPage(Message, frozen=True):
    """Jobs in the order in which they ended. After a change of leader, one may come twice."""

    jobs: tuple[Ending, ...]
    cursor: Cursor
    more: bool
    #: The archive no longer reaches back to the request's cursor, so the page starts at its oldest.
    missed: bool = False
