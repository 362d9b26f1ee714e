"""Snapshots of a service's state, and the purging of the records that they stand in for."""

import asyncio
import zlib
from dataclasses import dataclass
from typing import TypeVar

import msgspec
from nats.aio.client import Client
from nats.js.errors import APIError

from podyard_proto import limits, records, subjects
from podyard_proto.records import StateHead, UnreadableLog
from podyard_proto.subjects import STATE_STREAM, Service
from podyard_shared.bus import streams
from podyard_shared.bus.connection import encode

T = TypeVar("T")

_WRONG_SEQUENCE = (10071, 10164)
_TIMEOUT_S = 10.0
#: The cursor of a service in a log that it does not follow.
_NEVER_READS = 2**63


@dataclass(frozen=True)
class StateSnapshot:
    """A service's whole state, as compressed JSON, and the place in the logs that it is from."""

    service: Service
    head: StateHead
    packed: bytes

    @classmethod
    def of(cls, service: Service, head: StateHead, state: bytes) -> "StateSnapshot":
        return cls(service, head, zlib.compress(state, 1))

    def open(self, kind: type[T]) -> T:
        """Decode the state. Raises `UnreadableLog` if it is damaged."""
        try:
            return msgspec.json.decode(zlib.decompress(self.packed), type=kind)
        except (zlib.error, msgspec.DecodeError, UnicodeDecodeError) as error:
            raise UnreadableLog(f"{_where(self.service)} is damaged: {error}") from None


async def read_head(client: Client, service: Service) -> StateHead | None:
    return (await _head(client, service))[1]


async def load(client: Client, service: Service) -> StateSnapshot | None:
    head = await read_head(client, service)
    while head:
        chunks = []
        for sequence in head.chunks:
            found = await streams.next_stored(client, STATE_STREAM, sequence - 1)
            if found and found.sequence == sequence:
                chunks.append(found.data)
        if len(chunks) == len(head.chunks):
            return StateSnapshot(service, head, b"".join(chunks))
        before, head = head, await read_head(client, service)
        if head == before:  # Otherwise the leader replaced it while we read.
            raise UnreadableLog(f"{_where(service)} is damaged: a part of it is missing")
    return None


async def save(client: Client, snapshot: StateSnapshot) -> bool:
    """Store it and drop the one before. Returns false if a newer one is there, or came first."""
    js, service, packed = client.jetstream(timeout=_TIMEOUT_S), snapshot.service, snapshot.packed
    place, before = await _head(client, service)
    if before and before.sequence >= snapshot.head.sequence:
        return False
    chunks = []
    for at in range(0, len(packed), limits.CHUNK_BYTES):
        chunk = packed[at : at + limits.CHUNK_BYTES]
        chunks.append((await js.publish(subjects.state(service, "chunk"), chunk)).seq)
    head = msgspec.structs.replace(snapshot.head, chunks=tuple(chunks))
    # Chunks are purged only by whoever has just written a head. So if no head has been written
    # since `place`, all of our chunks are still there.
    headers = {"Nats-Expected-Last-Subject-Sequence": str(place)}
    try:
        await js.publish(subjects.state(service, "head"), encode(head), headers=headers)
    except APIError as error:
        if error.err_code in _WRONG_SEQUENCE:
            return False
        raise
    if before:
        everything = subjects.state(service, subjects.ANY)
        await streams.purge_subject(client, STATE_STREAM, everything, chunks[0])
    return True


def floor(service: Service, heads: dict[Service, StateHead | None]) -> int:
    """The last record of a log that no service would read again, even from its snapshot."""

    def covered(reader: Service, head: StateHead | None) -> int:
        if reader != service and "provisioner" in (reader, service):
            return _NEVER_READS  # Or a cluster without one could never purge.
        if head is None:
            return 0
        if reader == service:
            return head.sequence
        return head.cursors.get(service, _NEVER_READS)

    return min(covered(reader, head) for reader, head in heads.items())


async def purge(client: Client, service: Service, history_bytes: int) -> None:
    """Drop records below the floor: all renewals, and events while the log is too large."""
    found = await asyncio.gather(*(read_head(client, other) for other in subjects.ALL_SERVICES))
    last = floor(service, dict(zip(subjects.ALL_SERVICES, found, strict=True)))
    js, stream = client.jetstream(timeout=_TIMEOUT_S), subjects.log_stream(service)
    state = (await js.stream_info(stream)).state
    # The record at the floor is kept, because it names the leader. A purge up to 0 or 1 is never
    # asked for, because the server takes that to mean everything.
    if last <= max(1, state.first_seq):
        return
    await streams.purge_subject(client, stream, subjects.lease(service), last)
    while (state := (await js.stream_info(stream)).state).bytes > history_bytes:
        if state.first_seq >= last:
            return
        # Records differ in size, so it takes a little at a time.
        step = (state.last_seq - state.first_seq) // 16 + 1
        await js.purge_stream(stream, min(last, state.first_seq + step))


async def _head(client: Client, service: Service) -> tuple[int, StateHead | None]:
    stored = await streams.last_stored(client, STATE_STREAM, subjects.state(service, "head"))
    if stored is None:
        return 0, None
    return stored.sequence, records.decode_stored(stored.data, StateHead, _where(service))


def _where(service: Service) -> str:
    return f"the snapshot of the {service} service"
