"""What a job's workers printed and measured."""

import logging
from typing import Literal, TypeVar

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.output import Lines, Rows
from podyard_proto.storage_verbs import History, HistoryPage, LogPage, Logs
from podyard_scheduler.storage.streams import PAGE_MESSAGES, read_next

log = logging.getLogger(__name__)
T = TypeVar("T", Lines, Rows)


async def read_logs(client: Client, user: str, request: Logs) -> LogPage:
    batches, cursor, more = await _page(client, user, request, "lines", Lines)
    return LogPage(tuple(line for batch in batches for line in batch.lines), cursor, more)


async def read_history(client: Client, user: str, request: History) -> HistoryPage:
    batches, cursor, more = await _page(client, user, request, "metrics", Rows)
    return HistoryPage(tuple(row for batch in batches for row in batch.rows), cursor, more)


async def _page(
    client: Client,
    user: str,
    request: Logs | History,
    kind: Literal["lines", "metrics"],
    batch_type: type[T],
) -> tuple[list[T], int, bool]:
    subject = subjects.output(subjects.ANY, user, request.job_id, kind)
    batches: list[T] = []
    cursor, size = request.cursor, 0
    for _ in range(PAGE_MESSAGES):
        stored = await read_next(client, subjects.OUTPUT_STREAM, subject, cursor)
        if stored is None:
            return batches, cursor, False
        size += len(stored.data)
        if batches and size > limits.CHUNK_BYTES:
            break
        cursor = stored.sequence
        try:
            batches.append(msgspec.json.decode(stored.data, type=batch_type))
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("unreadable output", extra={"sequence": cursor, "error": str(error)})
    return batches, cursor, True
