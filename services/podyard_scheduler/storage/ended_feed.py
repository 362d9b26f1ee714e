"""The feed of ended jobs, for outside services. It is the archive, read in order."""

import time

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, records, subjects
from podyard_proto.feed import Ended, EndedPage, Ending
from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.storage.archive import ArchivedJob
from podyard_shared.bus import streams

_PAGE_S = 0.3


async def read_ended(client: Client, user: str, request: Ended) -> EndedPage:
    kept = (await client.jetstream().stream_info(subjects.ARCHIVE_STREAM)).state
    # A cursor past the end is from before a restore.
    missed = bool(request.cursor) and not kept.first_seq - 1 <= request.cursor <= kept.last_seq
    cursor = 0 if missed else request.cursor
    subject = subjects.archived(subjects.ANY if user == subjects.ADMIN else user, subjects.ANY)
    endings: list[Ending] = []
    size, deadline = 0, time.monotonic() + _PAGE_S
    while stored := await streams.next_stored(client, subjects.ARCHIVE_STREAM, cursor, subject):
        job = records.decode_stored(stored.data, ArchivedJob, f"job {stored.sequence}")
        status = msgspec.json.decode(job.ended.status, type=JobStatus)
        cursor, size = stored.sequence, size + len(job.ended.status)
        endings.append(
            Ending(
                cursor=cursor,
                job_id=status.job_id,
                user=status.user,
                name=status.name,
                state=status.state,
                labels=status.labels,
                step=status.step,
                checkpoint=status.checkpoint,
                ended_at=status.ended_at,
            )
        )
        if size > limits.CHUNK_BYTES // 2 or time.monotonic() > deadline:
            return EndedPage(tuple(endings), cursor, more=True, missed=missed)
    return EndedPage(tuple(endings), max(cursor, kept.last_seq), more=False, missed=missed)
