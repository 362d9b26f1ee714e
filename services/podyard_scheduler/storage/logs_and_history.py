"""What a job's workers printed and measured."""

import logging
import time
from contextlib import aclosing
from typing import Literal, TypeVar

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.output import Line, Lines, Rows
from podyard_proto.storage_verbs import History, HistoryPage, LogPage, Logs, Tail, TailPage
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.model import EndedJob
from podyard_scheduler.storage.archive import Archive
from podyard_shared.bus.streams import StoredMessage, last_stored, next_stored, scan_back

log = logging.getLogger(__name__)
T = TypeVar("T", Lines, Rows)
#: A page ends after this many stored messages, so that no request takes long.
_PAGE_MESSAGES = 500
_TAIL_S = 0.3


async def read_logs(archive: Archive, client: Client, user: str, request: Logs) -> LogPage:
    batches, cursor, more = await _page(archive, client, user, request, "lines", Lines)
    return LogPage(tuple(line for batch in batches for line in batch.lines), cursor, more)


async def read_tail(archive: Archive, client: Client, user: str, request: Tail) -> TailPage:
    subject, stream = _subject(user, request.job_id, "lines"), subjects.OUTPUT_STREAM
    job = await archive.find(client, user, request.job_id)
    if (last := await last_stored(client, stream, subject)) is None:
        return TailPage((), None, request.after)
    before = last.sequence + 1 if request.before is None else min(request.before, last.sequence + 1)
    lines: list[Line] = []
    size, text, deadline = 0, request.text.lower(), time.monotonic() + _TAIL_S
    async with aclosing(scan_back(client, stream, subject, request.after, before)) as newest_first:
        async for stored in newest_first:
            batch = _batch(stored, job, Lines) or Lines(())
            found = [
                line
                for line in batch.lines
                if request.rank in (None, line.rank) and text in line.text.lower()
            ]
            size += len(msgspec.json.encode(found))
            if len(lines) >= request.lines or (lines and size > limits.CHUNK_BYTES):
                break
            lines[:0], before = found, stored.sequence
            if time.monotonic() > deadline:
                break
        else:
            return TailPage(tuple(lines), None, last.sequence)
    return TailPage(tuple(lines), before, last.sequence)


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
    subject = _subject(user, request.job_id, kind)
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
        if batch := _batch(stored, job, batch_type):
            batches.append(batch)
        if size + len(stored.data) > limits.CHUNK_BYTES:
            break  # The next would likely not fit, and so be fetched twice.
    return batches, cursor, True


def _subject(user: str, job_id: str, kind: Literal["lines", "metrics"]) -> str:
    owner = subjects.ANY if user == subjects.ADMIN else user
    return subjects.output(subjects.ANY, owner, job_id, kind)


def _batch(stored: StoredMessage, job: Job | EndedJob | None, batch_type: type[T]) -> T | None:
    """What a message holds; `None` if it is unreadable, or not from one of the job's hosts."""
    # The server vouches for the host in the subject, and for nothing else.
    host = stored.subject.split(".")[3]
    if job and host not in job.hosts:
        return None
    try:
        batch = msgspec.json.decode(stored.data, type=batch_type)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        log.warning("unreadable output", extra={"sequence": stored.sequence, "error": str(error)})
        return None
    is_forged = isinstance(batch, Lines) and any(line.host != host for line in batch.lines)
    return None if is_forged else batch
