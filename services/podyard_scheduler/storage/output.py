"""What a job's workers printed and measured."""

import logging
from typing import Literal, TypeVar

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.output import Lines, Rows
from podyard_proto.storage_verbs import History, HistoryPage, LogPage, Logs
from podyard_scheduler.storage.archive import Archive
from podyard_shared.bus.streams import next_stored

log = logging.getLogger(__name__)
T = TypeVar("T", Lines, Rows)
#: A page ends after this many stored messages, so that no request takes long.
_PAGE_MESSAGES = 500


async def read_logs(archive: Archive, client: Client, user: str, request: Logs) -> LogPage:
    batches, cursor, more = await _page(archive, client, user, request, "lines", Lines)
    return LogPage(tuple(line for batch in batches for line in batch.lines), cursor, more)


async def read_history(
    archive: Archive, client: Client, user: str, request: History
) -> HistoryPage:
    batches, cursor, more = await _page(archive, client, user, request, "metrics", Rows)
    return HistoryPage(tuple(row for batch in batches for row in batch.rows), cursor, more)


async def _page(
    archive: Archive,
    client: Client,
    user: str,
    request: Logs | History,
    kind: Literal["lines", "metrics"],
    batch_type: type[T],
) -> tuple[list[T], int, bool]:
    """The next batches of a job's output, the cursor after them, and whether more may follow."""
    owner = subjects.ANY if user == subjects.ADMIN else user
    subject = subjects.output(subjects.ANY, owner, request.job_id, kind)
    batches: list[T] = []
    cursor, size = request.cursor, 0
    job = await archive.find(client, user, request.job_id)
    for _ in range(_PAGE_MESSAGES):
        stored = await next_stored(client, subjects.OUTPUT_STREAM, cursor, subject)
        if stored is None:
            return batches, cursor, False
        size += len(stored.data)
        if batches and size > limits.CHUNK_BYTES:
            break
        cursor = stored.sequence
        # The server vouches for the host in the subject, and for nothing else.
        host = stored.subject.split(".")[3]
        if job and host not in job.hosts:
            continue
        try:
            batch = msgspec.json.decode(stored.data, type=batch_type)
            if not isinstance(batch, Lines) or all(line.host == host for line in batch.lines):
                batches.append(batch)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("unreadable output", extra={"sequence": cursor, "error": str(error)})
    return batches, cursor, True
