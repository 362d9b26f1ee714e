"""A user's view of the three services' logs, merged by time."""

import time
from typing import Any, NamedTuple

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.records import Record, decode_record
from podyard_proto.storage_verbs import EventGroup, EventPage, Events
from podyard_scheduler.storage.archive import Archive
from podyard_shared.bus.eventlog import is_stray
from podyard_shared.bus.streams import last_stored, next_stored

#: A page ends after this many records or seconds, so that no request takes long.
_PAGE_RECORDS = 500
_PAGE_S = 0.5


class _Head(NamedTuple):
    """The next unread record of one service's log."""

    sequence: int
    size: int
    record: Record


async def read_events(archive: Archive, client: Client, user: str, request: Events) -> EventPage:
    owned: dict[str, bool] = {}

    async def may_see(job_id: str) -> bool:
        if job_id not in owned:
            owned[job_id] = user == subjects.ADMIN or bool(await archive.find(client, user, job_id))
        return owned[job_id]

    async def visible(event: dict[str, Any]) -> bool:
        job_id = event.get("job_id") or event.get("placement", {}).get("job_id")
        if job_id:
            return request.job_id in (None, job_id) and await may_see(job_id)
        return request.job_id is None and ("host" in event or "info" in event)

    cursor = dict.fromkeys(subjects.SERVICES, 0) | request.cursor
    for name in subjects.SERVICES if request.recent is not None else ():
        if last := await last_stored(client, subjects.log_stream(name), subjects.log(name)):
            cursor[name] = max(cursor[name], last.sequence - (request.recent or 0))
    missed = set()
    for name in subjects.SERVICES if request.recent is None else ():
        if cursor[name] and not await _reaches(client, name, cursor[name]):
            missed.add(name)
            cursor[name] = 0
    heads = {
        service: head
        for service in subjects.SERVICES
        if (head := await _next_record(client, service, cursor[service]))
    }
    # Renewals of the lease are purged early. A cursor is moved past them, or it would seem behind.
    cursor |= {service: head.sequence - 1 for service, head in heads.items()}
    groups: list[EventGroup] = []
    size, deadline = 0, time.monotonic() + _PAGE_S
    for _ in range(_PAGE_RECORDS):
        if not heads or time.monotonic() > deadline:
            break
        service = min(heads, key=lambda name: heads[name].record.time)
        head = heads[service]
        if events := [e for e in map(msgspec.json.decode, head.record.events) if await visible(e)]:
            size += head.size
            if groups and size > limits.CHUNK_BYTES:
                break
            groups.append(EventGroup(service, head.record.time, tuple(map(_redacted, events))))
        cursor[service] = head.sequence
        if following := await _next_record(client, service, head.sequence):
            heads[service] = following
        else:
            del heads[service]
    return EventPage(tuple(groups), cursor, bool(heads), tuple(sorted(missed)))


async def _reaches(client: Client, service: subjects.Service, cursor: int) -> bool:
    """Whether the log goes on from the cursor. One past its end is from before a restore."""
    state = (await client.jetstream().stream_info(subjects.log_stream(service))).state
    return state.first_seq - 1 <= cursor <= state.last_seq


async def _next_record(client: Client, service: subjects.Service, after: int) -> _Head | None:
    """The next record that counts. Part of a turn does only if its last part was stored too."""
    while head := await _read(client, service, after):
        remaining = head.record.parts - 1 - head.record.part
        if remaining == 0:
            return head
        last = await _read(client, service, head.sequence + remaining - 1)
        if last is None:
            return None
        if last.record.writer == head.record.writer:
            return head
        after = head.sequence
    return None


async def _read(client: Client, service: subjects.Service, after: int) -> _Head | None:
    stream = subjects.log_stream(service)
    stored = await next_stored(client, stream, after, subjects.log(service))
    while stored and is_stray(stored):
        stored = await next_stored(client, stream, stored.sequence, subjects.log(service))
    if stored is None:
        return None
    record = decode_record(stored.data, f"record {stored.sequence} of {stream}")
    return _Head(stored.sequence, len(stored.data), record)


def _redacted(value: Any) -> Any:
    """An event without a job's token or its environment's values, which often hold keys."""
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        key: dict.fromkeys(item, "") if key == "env" and isinstance(item, dict) else _redacted(item)
        for key, item in value.items()
        if key != "token"
    }
