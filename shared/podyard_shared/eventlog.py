"""A service's log: read from a cursor, and appended to by one fenced writer."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import AsyncGenerator, Iterable
from dataclasses import dataclass

import msgspec
from nats.js import JetStreamContext
from nats.js.api import ConsumerConfig, DeliverPolicy
from nats.js.errors import APIError

from podyard_proto import limits, records, subjects
from podyard_proto.base import Message
from podyard_proto.records import Record, UnreadableLog
from podyard_shared.bus import BUS_ERRORS, encode

log = logging.getLogger(__name__)

_WRONG_SEQUENCE = (10071, 10164)
_TIMEOUT_S = 2.0
_RETRY_S = 0.1


class Fenced(Exception):
    """Another writer has appended to the log, so this one's state is no longer the truth."""


@dataclass(frozen=True, slots=True)
class Entry:
    """One record. The events of a turn in several parts all come with its last."""

    service: subjects.Service
    sequence: int
    events: list[Message]
    #: `None` in the middle of a turn.
    cursors: dict[str, int] | None


async def last_sequence(js: JetStreamContext, service: subjects.Service) -> int:
    return (await js.stream_info(subjects.log_stream(service))).state.last_seq


async def read(
    js: JetStreamContext, service: subjects.Service, after: int
) -> AsyncGenerator[Entry, None]:
    """Every record after a cursor, once and in order, for as long as the caller listens."""
    decode = records.EventDecoder(service)
    subscription = await js.subscribe(
        subjects.log(service),
        stream=subjects.log_stream(service),
        ordered_consumer=True,
        # The default would leave us deaf for 19 s after the server restarts.
        idle_heartbeat=0.5,
        config=ConsumerConfig(
            deliver_policy=DeliverPolicy.BY_START_SEQUENCE, opt_start_seq=after + 1
        ),
    )
    turn: list[Message] = []
    try:
        async for message in subscription.messages:
            sequence = message.metadata.sequence.stream
            if sequence <= after:
                continue  # A consumer that is reset before its first delivery starts over.
            where = f"record {after + 1} of the {service} log"
            if sequence != after + 1:
                raise UnreadableLog(f"{where} is missing")
            after = sequence
            record = records.decode_record(message.data, where)
            # A first part drops what is left of a turn whose writer died in the middle.
            turn = (turn if record.part else []) + decode(record.events, where)
            if record.part == record.parts - 1:
                yield Entry(service, sequence, turn, record.cursors)
            else:
                yield Entry(service, sequence, [], None)
    finally:
        with contextlib.suppress(*BUS_ERRORS):
            await subscription.unsubscribe()


class Writer:
    def __init__(self, js: JetStreamContext, service: subjects.Service, sequence: int) -> None:
        self._js = js
        self._service = service
        self._name = secrets.token_hex(6)
        self.sequence = sequence

    async def append(self, events: Iterable[Message], cursors: dict[str, int], now: float) -> None:
        """Store one turn, waiting out any outage. Raises `Fenced`."""
        parts = _split(events)
        for part, share in enumerate(parts):
            record = Record(records.FORMAT, now, self._name, cursors, share, part, len(parts))
            await self._store(encode(record))

    async def _store(self, data: bytes) -> None:
        identity = f"{self._name}-{self.sequence + 1}"
        complained = False
        while True:
            try:
                if not await self._try(data, identity):
                    raise Fenced(f"another {self._service} service has taken over the log")
                self.sequence += 1
                return
            except BUS_ERRORS as error:
                # A timeout means "unknown", so the only safe course is the same append again.
                if not complained:
                    log.warning("cannot append; retrying", extra={"error": repr(error)})
                complained = True
                await asyncio.sleep(_RETRY_S)

    async def _try(self, data: bytes, identity: str) -> bool:
        headers = {"Nats-Msg-Id": identity, "Nats-Expected-Last-Sequence": str(self.sequence)}
        try:
            await self._js.publish(subjects.log(self._service), data, _TIMEOUT_S, headers=headers)
        except APIError as error:
            if error.err_code not in _WRONG_SEQUENCE:
                raise
            if await last_sequence(self._js, self._service) < self.sequence:
                raise UnreadableLog(f"the {self._service} log has lost records") from None
            # The record in our way may be our own earlier try.
            stored = await self._js.get_msg(subjects.log_stream(self._service), self.sequence + 1)
            return stored.data == data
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
