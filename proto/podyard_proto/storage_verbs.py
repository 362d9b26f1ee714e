"""The verbs by which users reach what is stored: bundles, output and events.

Each is answered by the scheduler. A `cursor` is handed back unchanged to read on; a page with
`more` false was the last so far, and its cursor will find whatever is stored later.
"""

from typing import Annotated, Any

from msgspec import Meta

from podyard_proto import limits
from podyard_proto.base import Count, Digest, Message, Name, Value
from podyard_proto.output import Line, Row
from podyard_proto.subjects import RequiredService

Cursor = Annotated[int, Meta(ge=0, le=2**62)]


class Upload(Message, frozen=True):
    """A chunk of a bundle, answered by `Uploaded`. With no data, it only asks how far it got."""

    digest: Digest
    size: Annotated[int, Meta(ge=1, le=limits.BUNDLE_BYTES)]
    offset: Count = 0
    data: Annotated[bytes, Meta(max_length=limits.CHUNK_BYTES)] = b""


class Uploaded(Message, frozen=True):
    #: The offset to go on from. It equals the size once the bundle is stored.
    received: Count


class Logs(Message, frozen=True):
    """Answered by a `LogPage`."""

    job_id: Name
    cursor: Cursor = 0


class LogPage(Message, frozen=True):
    lines: tuple[Line, ...]
    cursor: Cursor
    more: bool


class Tail(Message, frozen=True):
    """A job's log, read backwards from its end. Answered by a `TailPage`."""

    job_id: Name
    #: Stop once there are so many. Lines are stored in batches, so the page may have more.
    lines: Annotated[int, Meta(ge=1, le=10_000)] = 200
    #: A page's `before`, to read further back.
    before: Cursor | None = None
    #: A page's `cursor`, to read only what has been stored since.
    after: Cursor = 0
    #: Only the lines of this rank, and those that hold this text, in any case.
    rank: Count | None = None
    text: Annotated[str, Meta(max_length=1000)] = ""


class TailPage(Message, frozen=True):
    #: Oldest first. A long search may find none in one request.
    lines: tuple[Line, ...]
    #: `None` once there is nothing earlier to read.
    before: Cursor | None
    #: The end of the log, also for `Logs`.
    cursor: Cursor


class History(Message, frozen=True):
    """Answered by a `HistoryPage`. Of a step's rows, that of the last generation counts."""

    job_id: Name
    cursor: Cursor = 0


class HistoryPage(Message, frozen=True):
    rows: tuple[Row, ...]
    cursor: Cursor
    more: bool


class Events(Message, frozen=True):
    """Answered by an `EventPage`: what happened to hosts and to the user's own jobs."""

    job_id: Name | None = None
    cursor: dict[RequiredService, Cursor] = {}
    #: Skip all but about this many of each log's last records.
    recent: Count | None = None


class EventGroup(Value, frozen=True):
    """What one service decided in one turn."""

    service: RequiredService
    time: float
    events: tuple[dict[str, Any], ...]


class EventPage(Message, frozen=True):
    groups: tuple[EventGroup, ...]
    cursor: dict[RequiredService, Cursor]
    more: bool
    #: The logs that no longer reach back to the request's cursor. The page goes on from their
    #: oldest records, so events may have been missed.
    missed: tuple[RequiredService, ...] = ()
