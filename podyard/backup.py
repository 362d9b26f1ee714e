"""A cluster's stored state as one file: logs, snapshots, bundles, ended jobs and output.

The file is gzipped lines of JSON: a header, one line for each stored message, and an end mark.
"""

import asyncio
import gzip
import itertools
import time
import zlib
from bisect import bisect_right
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client
from nats.errors import Error as NatsError
from nats.js.errors import NotFoundError

from podyard_proto import limits, records, subjects
from podyard_proto.base import Message, Value
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import StateHead, UnreadableLog
from podyard_proto.subjects import ALL_SERVICES, BUNDLE_STREAM, OUTPUT_STREAM, STATE_STREAM, Service
from podyard_shared import atomic
from podyard_shared.bus import bundle_store, eventlog, statestore, streams
from podyard_shared.bus.connection import encode
from podyard_shared.bus.statestore import StateSnapshot
from podyard_shared.settings.cluster import ClusterSettings

#: The errors that come only from the bus. `BUS_ERRORS` has `OSError`, which a file raises too.
BUS_FAILURES = (NatsError,)

_TRIES = 5
_AT_ONCE = 16
_TIMEOUT_S = 30.0
_LOGS = {subjects.log(service): service for service in ALL_SERVICES}


class BackupHeader(Message, frozen=True, tag="PodyardBackup"):
    """The first line of a backup."""

    format: int
    time: float


class Copy(Message, frozen=True):
    """A line that holds one message of a stream."""

    subject: str
    sequence: int
    data: bytes


class SavedSnapshot(Message, frozen=True, tag="State"):
    """A line that holds one service's snapshot."""

    service: Service
    head: StateHead
    packed: bytes


class End(Message, frozen=True):
    """The last line, without which a backup was cut short."""


class Summary(Value, frozen=True):
    """When a backup was made, and how much it holds."""

    time: float
    records: int
    bundles: int
    output_messages: int

    def __str__(self) -> str:
        return (
            f"{self.records:,} log records, {self.bundles:,} bundles "
            f"and {self.output_messages:,} messages of output"
        )


class Contents(NamedTuple):
    """What is in a backup that has been read to its end and found whole."""

    path: Path
    summary: Summary
    #: The sequences of each log's records.
    kept: dict[str, list[int]]


class _PurgedMeanwhile(Exception):
    """A leader purged records that were yet to be copied."""


async def back_up(client: Client, path: Path) -> Summary:
    """Copy a running cluster to `path`, with all that was acknowledged before the call."""
    for _ in range(_TRIES):
        try:
            # The file holds jobs' secrets, so only its owner may read it.
            with atomic.replacing(path, mode=0o600, durable=True) as draft:
                with gzip.GzipFile("", "wb", 1, draft) as file:
                    await _copy(client, lambda line: file.write(encode(line) + b"\n"))
                draft.flush()
                return survey(Path(draft.name)).summary
        except _PurgedMeanwhile:
            continue
        except NotFoundError:
            raise InvalidInput("this NATS server holds no Podyard cluster") from None
    raise UnreadableLog("records are missing from the logs, or are purged faster than we copy")


async def _copy(client: Client, write: Callable[[Message], object]) -> None:
    write(BackupHeader(records.FORMAT, time.time()))
    await client.jetstream().stream_info(STATE_STREAM)
    # Snapshots first, so that none is newer than the cut; bundles last, so that none is missing.
    heads: dict[Service, StateHead | None] = dict.fromkeys(ALL_SERVICES)
    for service in ALL_SERVICES:
        if snapshot := await statestore.load(client, service):
            heads[service] = snapshot.head
            write(SavedSnapshot(service, snapshot.head, snapshot.packed))
    for service, end in (await _consistent_cut(client)).items():
        floor = needed = statestore.floor(service, heads)
        async for stored in _up_to(client, subjects.log_stream(service), end):
            needed += stored.sequence == needed + 1
            if stored.subject in _LOGS and not eventlog.is_stray(stored):
                write(Copy(stored.subject, stored.sequence, stored.data))
        if needed != end or floor > end:
            raise _PurgedMeanwhile
    for stream in BUNDLE_STREAM, OUTPUT_STREAM, subjects.ARCHIVE_STREAM:
        async for stored in _up_to(client, stream, await _end_of(client, stream)):
            write(Copy(stored.subject, stored.sequence, stored.data))
    write(End())


async def _end_of(client: Client, stream: str) -> int:
    """A cluster whose services are of an earlier release lacks the newer streams."""
    try:
        return (await client.jetstream().stream_info(stream)).state.last_seq
    except NotFoundError:
        if stream in (subjects.ARCHIVE_STREAM, subjects.log_stream("provisioner")):
            return 0
        raise


async def _up_to(client: Client, stream: str, end: int) -> AsyncIterator[streams.StoredMessage]:
    if not end:
        return
    async for batch in streams.scan(client, stream, 0):
        for stored in batch:
            if stored.sequence > end:
                return
            yield stored


async def _consistent_cut(client: Client) -> dict[Service, int]:
    """The latest ends for the logs at which none has read beyond another's."""
    cut = {s: await _end_of(client, subjects.log_stream(s)) for s in ALL_SERVICES}

    async def may_end(service: Service) -> bool:
        stream, end = subjects.log_stream(service), cut[service]
        stored = await streams.next_stored(client, stream, end - 1)
        if stored is None or stored.sequence != end:
            raise _PurgedMeanwhile
        if eventlog.is_stray(stored):
            return False
        record = records.decode_record(stored.data, f"record {end} of the {service} log")
        is_whole = record.part == record.parts - 1
        return is_whole and all(
            record.cursors.get(other, 0) <= cut[other] for other in ALL_SERVICES
        )

    before = None
    while cut != before:
        before = dict(cut)
        for service in ALL_SERVICES:
            while cut[service] and not await may_end(service):
                cut[service] -= 1
    return cut


async def restore(client: Client, contents: Contents, settings: ClusterSettings) -> None:
    """Load a backup into a NATS server on which no service has run."""
    path, _, kept = contents
    js = client.jetstream(timeout=_TIMEOUT_S)
    await _clear(client, settings)

    def renumbered(cursors: dict[str, int]) -> dict[str, int]:
        # A backup leaves out renewals and what was purged, and the logs start at 1 again.
        return {name: bisect_right(kept.get(name, ()), at) for name, at in cursors.items()}

    async def store(line: Copy | SavedSnapshot) -> None:
        if isinstance(line, SavedSnapshot):
            (sequence,) = renumbered({line.service: line.head.sequence}).values()
            head = replace(line.head, sequence=sequence, cursors=renumbered(line.head.cursors))
            await statestore.save(client, StateSnapshot(line.service, head, line.packed))
        elif service := _LOGS.get(line.subject):
            record = records.decode_record(line.data, str(path))
            headers = {
                eventlog.WRITER_HEADER: record.writer,
                "Nats-Expected-Last-Sequence": str(bisect_right(kept[service], line.sequence) - 1),
            }
            data = encode(replace(record, cursors=renumbered(record.cursors)))
            await js.publish(line.subject, data, headers=headers)
        else:
            await js.publish(line.subject, line.data)

    lines = (line for line in _lines(path) if not isinstance(line, BackupHeader))
    while batch := list(itertools.islice(lines, _AT_ONCE)):
        await asyncio.gather(*map(store, batch))
    await js.purge_stream(STATE_STREAM, subject=subjects.restoring())


async def _clear(client: Client, settings: ClusterSettings) -> None:
    """Make empty streams, and store a mark that keeps services away until the restore is done.

    Only what an interrupted restore has left is ever deleted.
    """
    js = client.jetstream(timeout=_TIMEOUT_S)
    await streams.ensure_streams(js, settings)
    names = [str(c.name) for c in streams.configs(settings) if c.name != STATE_STREAM]
    if await streams.last_stored(client, STATE_STREAM, subjects.restoring()):
        for name in names:
            await js.delete_stream(name)
        for service in ALL_SERVICES:
            await js.purge_stream(STATE_STREAM, subject=subjects.state(service, subjects.ANY))
        await streams.ensure_streams(js, settings)
    elif any([(await js.stream_info(name)).state.last_seq for name in names]):
        raise InvalidInput(
            "this cluster already has state of its own, which a restore never overwrites; "
            "restore into a new one, before its services first start"
        )
    await js.publish(subjects.restoring(), b"")


def survey(path: Path) -> Contents:
    """Read a backup to its end. Raises `UnreadableLog` if it is damaged or of a newer format."""
    kept: dict[str, list[int]] = {service: [] for service in ALL_SERVICES}
    bundles = output_messages = 0
    made_at = 0.0
    for line in _lines(path):
        if isinstance(line, BackupHeader):
            made_at = line.time
        elif isinstance(line, SavedSnapshot):
            records.decode_stored(encode(line.head), StateHead, f"a snapshot in {path}")
        elif service := _LOGS.get(line.subject):
            records.decode_record(line.data, f"a record in {path}")
            kept[service].append(line.sequence)
        elif line.subject.startswith(f"{bundle_store.PREFIX}."):
            bundles += line.subject.startswith(f"{bundle_store.META}.")
        elif line.subject.startswith(f"{subjects.ROOT}.output."):
            output_messages += 1
        elif not line.subject.startswith(f"{subjects.ROOT}.archive."):
            raise UnreadableLog(f"{path} is damaged: {line.subject[:80]!r} is in no stream")
    summary = Summary(made_at, sum(map(len, kept.values())), bundles, output_messages)
    return Contents(path, summary, kept)


def _lines(path: Path) -> Iterator[BackupHeader | Copy | SavedSnapshot]:
    decode = msgspec.json.Decoder(Copy | SavedSnapshot | End).decode
    try:
        with gzip.open(path) as file:
            first = file.readline(limits.KIB)
            if b'"PodyardBackup"' not in first:
                raise UnreadableLog(f"{path} is not a Podyard backup")
            yield records.decode_stored(first, BackupHeader, str(path))
            for line in map(decode, file):
                if isinstance(line, End):
                    file.read()  # Only at its end does gzip compare the checksum.
                    return
                yield line
    except (gzip.BadGzipFile, zlib.error, EOFError, msgspec.DecodeError, UnicodeError) as error:
        raise UnreadableLog(f"{path} is damaged, or is not a Podyard backup: {error}") from None
    raise UnreadableLog(f"{path} is damaged: it has no end")
