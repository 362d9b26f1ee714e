"""Which run of a service leads.

The lease is the log itself: its last writer leads for as long as it keeps appending, if need be
records with no events. So electing and fencing are one conditional append, and cannot disagree.
Clocks only say when to try, and how long a leader may answer without asking the log again.
"""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.errors import NoRespondersError

from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_shared import bus
from podyard_shared.bus.eventlog import Fenced, LogEntry, LogReader, LogWriter

log = logging.getLogger(__name__)
T = TypeVar("T")

#: All three count from a leader's last append. After `RENEW_S` it appends again, after `VALID_S` it
#: must stop answering, and after `EXPIRY_S` a standby may replace it.
RENEW_S = 0.5
VALID_S = 1.5
EXPIRY_S = 2.0

_POLL_S = 0.25
_PROBE_TIMEOUT_S = 0.2


async def stand_by(
    client: Client,
    reader: LogReader,
    writer: LogWriter,
    service: subjects.Service,
    cursors: dict[str, int],
    apply: Callable[[LogEntry], None],
    caught_up: Callable[[], None],
) -> None:
    """Apply the log, and keep up with it, until `writer` has taken it over."""

    async def pong(message: Msg) -> None:
        if message.reply.startswith("_INBOX."):
            await client.publish(message.reply, b"")

    await client.subscribe(subjects.leader(service, writer.name), cb=pong)
    heard_at, has_waited, wait_s = time.monotonic(), False, 0.0
    while True:
        try:
            entries = await reader.read(wait_s)
        except bus.BUS_ERRORS as error:
            await _wait_for_bus(error)
            entries = []  # The leader could not have renewed either.
        if entries is not None:
            for entry in entries:
                apply(entry)
            heard_at = time.monotonic()
            continue
        quiet_s, wait_s = time.monotonic() - heard_at, _POLL_S
        # A partition of the NATS cluster can hide a leader that is alive. So after the first look,
        # the bus is asked about the leader only once a renewal is overdue.
        may_ask = not has_waited or quiet_s > RENEW_S + _POLL_S / 2
        if (
            not reader.writer
            or quiet_s > EXPIRY_S
            or (may_ask and await is_absent(client, subjects.leader(service, reader.writer)))
        ):
            writer.sequence = reader.sequence
            # Nothing is decided yet, so if another writer got in first, just read on.
            with contextlib.suppress(Fenced):
                await writer.append([], cursors, time.time())
                return
        elif not has_waited:
            has_waited = True
            caught_up()


def age_s(writer: LogWriter) -> float:
    """The time since a leader's last append."""
    return time.monotonic() - writer.confirmed_at


async def store_or_renew(
    writer: LogWriter, events: Sequence[Message], cursors: dict[str, int], now: float
) -> None:
    """Append a turn's events. A turn with none is appended only if a renewal is due."""
    if events or age_s(writer) >= RENEW_S:
        await writer.append(events, cursors, now)


async def confirm(writer: LogWriter, cursors: dict[str, int]) -> None:
    """Raises `Fenced` if a standby has taken over, as it may while this process is frozen."""
    if age_s(writer) >= VALID_S:
        await writer.append([], cursors, time.time())


async def is_held(writer: LogWriter) -> bool:
    """Whether a leader may answer now. A renewal that is only late is given a moment."""
    deadline = time.monotonic() + RENEW_S
    while (now := time.monotonic()) - writer.confirmed_at >= VALID_S:
        if now > deadline:
            return False
        await asyncio.sleep(0.02)
    return True


async def is_absent(client: Client, subject: str, timeout: float = _PROBE_TIMEOUT_S) -> bool:
    """Whether the server says that nobody listens on `subject`. A timeout does not count."""
    try:
        await client.request(subject, b"", timeout=timeout)
    except bus.BUS_ERRORS as error:
        return isinstance(error, NoRespondersError)
    return False


async def patiently(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call to the bus until the bus is back."""
    while True:
        try:
            return await call()
        except bus.BUS_ERRORS as error:
            await _wait_for_bus(error)


async def _wait_for_bus(error: Exception) -> None:
    log.warning("waiting for the bus", extra={"error": bus.describe(error)})
    await asyncio.sleep(_POLL_S)
