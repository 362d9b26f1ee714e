"""Carrying a job's printed lines and metrics to the bus. A slow or absent bus never slows a job."""

import asyncio
import collections
import contextlib
import re
import secrets
import time
from collections.abc import Iterable
from typing import Literal

from nats.aio.client import Client

from podyard_executor.processes.pipes import Stream
from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.output import Line, Lines, Row, Rows
from podyard_shared import bus

_BACKLOG_ROWS = 100_000
#: JSON may take six bytes for one, and a message must still fit.
_BATCH_BYTES = 128 * limits.KIB
_LINE_OVERHEAD = 32
# How long the first line of a batch waits for others.
_GATHER_S = 0.2
#: Lines to leave out: Gloo prints these on every connection, from several threads at once.
_NOISE = re.compile(r"\[Gloo\] Rank|Expected number of connected peer ranks")


class OutputPublisher:
    """Queues one job's log lines and rows of metrics, and stores them on the bus in batches.

    A token bucket limits the rate of lines. Both queues are bounded and drop their oldest entries;
    the log says how many lines were dropped.
    """

    def __init__(self, client: Client, host: str, user: str, job_id: str) -> None:
        self._js = client.jetstream()
        self._host, self._user, self._job_id = host, user, job_id
        self._lines: collections.deque[Line] = collections.deque()
        self._rows: collections.deque[Row] = collections.deque(maxlen=_BACKLOG_ROWS)
        self._bytes = 0
        self._dropped = 0
        # The token bucket: the bytes that may be sent now, and when that was last worked out.
        self._allowance, self._allowed_at = float(limits.LOG_BURST_BYTES), time.monotonic()
        self._has_backlog = asyncio.Event()
        self._flush_requested = asyncio.Event()
        self._all_stored = asyncio.Event()
        self._all_stored.set()

    def line(self, text: str, stream: Stream, rank: int | None = None, generation: int = 0) -> None:
        if _NOISE.search(text):
            return
        if stream == "stderr" and text.startswith("podyard: "):
            stream, text = "podyard", text.removeprefix("podyard: ")
        self._lines.append(Line(time.time(), self._host, rank, generation, stream, text))
        self._bytes += _size(self._lines[-1])
        self._refill()
        room = max(self._allowance, _BATCH_BYTES)
        while self._bytes > room:  # The end of a log says more than its middle.
            self._bytes -= _size(self._lines.popleft())
            self._dropped += 1
        self._wake()

    def rows(self, rows: Iterable[Row]) -> None:
        self._rows.extend(rows)
        self._wake()

    async def flush(self, timeout: float = 2.0) -> None:
        """Wait until all that is queued has been stored, or until the timeout."""
        self._flush_requested.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._all_stored.wait(), timeout)

    async def run(self) -> None:
        while True:
            await self._has_backlog.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._flush_requested.wait(), _GATHER_S)
            self._flush_requested.clear()
            while self._lines or self._rows:
                if self._lines:
                    await self._pace()
                    await self._store("lines", self._take_lines())
                if self._rows:
                    await self._store("metrics", self._take_rows())
            self._has_backlog.clear()
            self._all_stored.set()

    async def _pace(self) -> None:
        self._refill()
        await asyncio.sleep(max(0, -self._allowance) / limits.LOG_BYTES_PER_S)

    def _refill(self) -> None:
        before, self._allowed_at = self._allowed_at, time.monotonic()
        earned = (self._allowed_at - before) * limits.LOG_BYTES_PER_S
        self._allowance = min(self._allowance + earned, limits.LOG_BURST_BYTES)

    def _wake(self) -> None:
        self._has_backlog.set()
        self._all_stored.clear()

    def _take_lines(self) -> Lines:
        batch, before = [], self._bytes
        if self._dropped:
            text = (
                f"{self._dropped} lines were dropped: the bus was away, or they came faster than "
                f"the limit of {limits.LOG_BYTES_PER_S // limits.KIB} KiB a second"
            )
            batch.append(Line(time.time(), self._host, None, 0, "podyard", text))
            self._dropped = 0
        while self._lines and before - self._bytes < _BATCH_BYTES:
            batch.append(self._lines.popleft())
            self._bytes -= _size(batch[-1])
        self._allowance -= before - self._bytes
        return Lines(tuple(batch))

    def _take_rows(self) -> Rows:
        fit = max(1, _BATCH_BYTES // len(bus.encode(self._rows[0])))
        return Rows(tuple(self._rows.popleft() for _ in range(min(fit, len(self._rows)))))

    async def _store(self, kind: Literal["lines", "metrics"], batch: Message) -> None:
        """Retry until the batch is stored; its id lets the server drop repeats.

        A batch that is too large for any message is dropped.
        """
        subject, data = (
            subjects.output(self._host, self._user, self._job_id, kind),
            bus.encode(batch),
        )
        headers = {"Nats-Msg-Id": secrets.token_hex(12)}
        while len(data) <= limits.MESSAGE_BYTES:
            try:
                await self._js.publish(subject, data, timeout=5, headers=headers)
                return
            except bus.BUS_ERRORS:
                await asyncio.sleep(0.5)


def _size(line: Line) -> int:
    return len(line.text) + _LINE_OVERHEAD
