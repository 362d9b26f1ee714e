"""A user's view of the three services' logs, merged by time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.records import Record, decode_record
from podyard_proto.storage_verbs import EventGroup, EventPage, Events
from podyard_shared.bus.eventlog import is_stray
from podyard_shared.bus.streams import last_stored, next_stored

#: A page ends after this many records, so that no request takes long.
_PAGE_RECORDS = 500


class _Head(NamedTuple):
    """The next unread record of one service's log."""

    sequence: int
    size: int
    record: Record


async def read_events(
    owner_of: Callable[[str], str | None], client: Client, user: str, request: Events
) -> EventPage:
    def visible(event: dict[str, Any]) -> bool:
        job_id = event.get("job_id") or event.get("placement", {}).get("job_id")
        if job_id:
            return request.job_id in (None, job_id) and user in (owner_of(job_id), subjects.ADMIN)
        return request.job_id is None and ("host" in event or "info" in event)

    cursor = dict.fromkeys(subjects.SERVICES, 0) | request.cursor
    for name in subjects.SERVICES if request.recent is not None else ():
        if last := await last_stored(client, subjects.log_stream(name), subjects.log(name)):
            cursor[name] = max(cursor[name], last.sequence - (request.recent or 0))
    heads = {
        service: head
        for service in subjects.SERVICES
        if (head := await _next_record(client, service, cursor[service]))
    }
    groups: list[EventGroup] = []
    size = 0
    for _ in range(_PAGE_RECORDS):
        if not heads:
            break
        service = min(heads, key=lambda name: heads[name].record.time)
        head = heads[service]
        if events := tuple(filter(visible, map(msgspec.json.decode, head.record.events))):
            size += head.size
            if groups and size > limits.CHUNK_BYTES:
                break
            groups.append(EventGroup(service, head.record.time, tuple(map(_redacted, events))))
        cursor[service] = head.sequence
        if following := await _next_record(client, service, head.sequence):
            heads[service] = following
        else:
            del heads[service]
    return EventPage(tuple(groups), cursor, bool(heads))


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
