"""A service's log: read from a cursor, and appended to by one fenced writer."""

import asyncio
import collections
import contextlib
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.js.errors import APIError
from nats.js.errors import Error as JetStreamError

from podyard_proto import limits, records, subjects
from podyard_proto.base import Message
from podyard_proto.records import Record, UnreadableLog
from podyard_shared.bus import streams
from podyard_shared.bus.connection import BUS_ERRORS, describe, encode
from podyard_shared.bus.streams import StoredMessage

log = logging.getLogger(__name__)

#: A header on every record. It tells a damaged record from a message that never was one.
WRITER_HEADER = "Podyard-Writer"

_WRONG_SEQUENCE = (10071, 10164)
_RETRY_S = 0.1
#: A server that has just started refuses appends too, but for less than this.
_REFUSED_S = 2.0
_LIVE_BYTES = 8 * limits.MIB
#: A server that has just lost its place in a cluster may give an old answer, but not for long.
_STALE_S = 5.0


class Fenced(Exception):
    """Another writer has appended to the log, so this one's state is no longer the truth."""


class Missing(UnreadableLog):
    """The next record has been purged or lost. Only a newer snapshot can stand in for it."""


@dataclass(frozen=True, slots=True)
class LogEntry:
    """One whole turn as it is read from a log, with the sequence of its last record."""

    service: subjects.Service
    sequence: int
    events: list[Message]
    cursors: dict[str, int]
    time: float = field(default=0, compare=False)


def is_stray(stored: StoredMessage) -> bool:
    """Whether a message in a log's stream is no record at all.

    The server checks no reply subject, so a client can have the reply to a request stored in a log.
    """
    return not stored.headers and b'"format"' not in stored.data


class LogReader:
    """Reads every turn of a log after a cursor, once and in order.

    It hears each record as the server stores it, and asks for whatever it did not hear.
    """

    def __init__(self, client: Client, service: subjects.Service, after: int) -> None:
        self._client, self._service = client, service
        self._stream = subjects.log_stream(service)
        self._decode = records.EventDecoder(service)
        self._live: collections.deque[StoredMessage] = collections.deque()
        self._live_bytes = 0
        self._arrived = asyncio.Event()
        self._scan: AsyncIterator[list[StoredMessage]] | None = streams.scan(
            client, self._stream, after
        )
        self._turn: list[Message] = []
        self._ahead_since = math.inf
        #: The sequence and the writer of the last record read, which may be in mid-turn.
        self.sequence = after
        self.writer = ""
        #: The size of all the records that have been read.
        self.bytes = 0

    @contextlib.asynccontextmanager
    async def listening(self) -> AsyncIterator["LogReader"]:
        subscription = await self._client.subscribe(subjects.stored(self._service), cb=self._hear)
        try:
            yield self
        finally:
            with contextlib.suppress(*BUS_ERRORS):
                await subscription.unsubscribe()

    async def read(self, wait_s: float) -> list[LogEntry] | None:
        """The next turns, or `None` once the server has confirmed that there are no more."""
        if self._scan is None and not self._live:
            self._arrived.clear()
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_s):
                    await self._arrived.wait()
        heard = self._take_live()
        if heard or (batch := await self._ask()):
            self._ahead_since = math.inf
            return [entry for stored in heard or batch if (entry := self._next(stored))]
        return None

    async def _hear(self, message: Msg) -> None:
        headers = message.headers or {}
        sequence = headers.get("Nats-Sequence", "")
        if WRITER_HEADER in headers and sequence.isdecimal() and self._live_bytes < _LIVE_BYTES:
            self._live.append(StoredMessage(int(sequence), data=message.data, headers=b"yes"))
            self._live_bytes += len(message.data)
        self._arrived.set()

    def _take_live(self) -> list[StoredMessage]:
        """The records heard that follow on without a gap. After a gap, a scan is started."""
        heard: list[StoredMessage] = []
        for stored in self._live:
            if stored.sequence == self.sequence + len(heard) + 1:
                heard.append(stored)
        if heard:
            self._scan = None
        if self._live and self._live[-1].sequence > self.sequence + len(heard):
            self._scan = self._scan or streams.scan(
                self._client, self._stream, self.sequence + len(heard)
            )
        self._live.clear()
        self._live_bytes = 0
        return heard

    async def _ask(self) -> list[StoredMessage]:
        scan, self._scan = self._scan, None
        if scan is None or (batch := await anext(scan, None)) is None:
            scan = streams.scan(self._client, self._stream, self.sequence)
            batch = await anext(scan, None)
        if batch:
            self._scan = scan
            return batch
        state = (await self._client.jetstream(timeout=2).stream_info(self._stream)).state
        if state.first_seq > self.sequence + 1:
            raise Missing(f"record {self.sequence + 1} of the {self._service} log is missing")
        if state.last_seq < self.sequence:
            self._ahead_since = min(self._ahead_since, time.monotonic())
            if time.monotonic() - self._ahead_since < _STALE_S:
                raise TimeoutError(f"the {self._service} log seems to have lost records")
            raise UnreadableLog(
                f"the {self._service} log has lost records: it ends at {state.last_seq}, "
                f"but was read up to {self.sequence}; restore the cluster from a backup"
            )
        return []

    def _next(self, stored: StoredMessage) -> LogEntry | None:
        where = f"record {self.sequence + 1} of the {self._service} log"
        if stored.sequence != self.sequence + 1:
            raise Missing(f"{where} is missing")
        self.sequence += 1
        self.bytes += len(stored.data)
        if is_stray(stored):
            log.warning("passed over a message that is no record", extra={"where": where})
            return None
        record = records.decode_record(stored.data, where)
        self.writer = record.writer
        # A first part drops what is left of a turn whose writer died in the middle.
        self._turn = (self._turn if record.part else []) + self._decode(record.events, where)
        if record.part < record.parts - 1:
            return None
        return LogEntry(self._service, self.sequence, self._turn, record.cursors, record.time)


class LogWriter:
    """Appends turns to a log, on condition that nobody else has appended since.

    That condition is the fence: of two writers, only one can go on.
    """

    def __init__(self, client: Client, service: subjects.Service, sequence: int = 0) -> None:
        self._client, self._js, self._service = client, client.jetstream(), service
        self.name = secrets.token_hex(6)
        #: The sequence of the record that the next one must follow.
        self.sequence = sequence
        self.bytes = 0
        #: A moment, on the monotonic clock, at which nobody else had taken over.
        self.confirmed_at = -math.inf
        #: What the server says against the append in progress, if it has been refusing for a while.
        self.refusal = ""

    async def append(self, events: Iterable[Message], cursors: dict[str, int], now: float) -> None:
        """Store one turn, waiting out any outage. Raises `Fenced`."""
        parts = _split(events)
        subject = (subjects.log if parts[0] else subjects.lease)(self._service)
        for part, share in enumerate(parts):
            record = Record(records.FORMAT, now, self.name, cursors, share, part, len(parts))
            await self._store(subject, encode(record))

    async def _store(self, subject: str, data: bytes) -> None:
        began, complained = time.monotonic(), False
        while True:
            try:
                if await self._try(subject, data):
                    self.confirmed_at, self.refusal = began, ""
                    self.bytes += len(data)
                    return
            except BUS_ERRORS as error:
                # A timeout means "unknown", so the only safe course is the same append again.
                if not complained:
                    log.warning("cannot append; retrying", extra={"error": describe(error)})
                complained = True
                if isinstance(error, JetStreamError) and time.monotonic() - began > _REFUSED_S:
                    self.refusal = getattr(error, "description", None) or describe(error)
                await asyncio.sleep(_RETRY_S)

    async def _try(self, subject: str, data: bytes) -> bool:
        """Append once, and return false if a stray message took the place.

        The expected sequence makes a repeat harmless, so it needs no message id.
        """
        headers = {WRITER_HEADER: self.name, "Nats-Expected-Last-Sequence": str(self.sequence)}
        if not self._client.is_connected:
            raise ConnectionError("not connected")  # Or every try would pile up in its buffer.
        try:
            await self._js.publish(subject, data, streams.TIMEOUT_S, headers=headers)
        except APIError as error:
            if error.err_code not in _WRONG_SEQUENCE:
                raise
            stream = subjects.log_stream(self._service)
            stored = await streams.next_stored(self._client, stream, self.sequence)
            is_next = stored is not None and stored.sequence == self.sequence + 1
            # What is in our way may be our own earlier try.
            if not (stored and is_next and (stored.data == data or is_stray(stored))):
                raise Fenced(f"another {self._service} service has taken over the log") from None
            self.sequence += 1
            return stored.data == data
        self.sequence += 1
        return True


def _split(events: Iterable[Message]) -> list[list[msgspec.Raw]]:
    parts: list[list[msgspec.Raw]] = [[]]
    size = 0
    for event in events:
        data = encode(event)
        if len(data) > limits.RECORD_BYTES:
            raise ValueError(f"a {type(event).__name__} of {len(data)} bytes cannot be stored")
        if size + len(data) > limits.RECORD_BYTES:
            parts.append([])
            size = 0
        parts[-1].append(msgspec.Raw(data))
        size += len(data) + 1
    return parts
