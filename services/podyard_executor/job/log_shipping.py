"""Carrying a job's printed lines and metrics to the bus. A slow or absent bus never slows a job."""

import asyncio
import collections
import contextlib
import re
import secrets
import time
from collections.abc import Sequence
from typing import Literal

from msgspec.structs import replace
from nats.aio.client import Client

from podyard_executor.processes.pipes import Stream
from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.output import Line, Lines, Row, Rows
from podyard_shared import bus
from podyard_shared.masking import LogMasker

_BACKLOG_ROWS = 100_000
#: JSON may take six bytes for one, and a message must still fit.
_BATCH_BYTES = 128 * limits.KIB
_LINE_OVERHEAD = 32
# How long the first line of a batch waits for others.
_GATHER_S = 0.2
#: Gloo prints these words on every connection, from several threads at once, so in any order. A
#: line is left out only if it has nothing else.
_GLOO_WORDS = re.compile(
    r"\[Gloo\] Rank|is connected to|peer ranks\.|Expected number of connected peer ranks is :"
)
#: How far back rank 1 keeps spare rows. A later rank is needed less often, and keeps less.
_SPARE_S = 30.0
_SPARE_ROWS = 20_000


class OutputPublisher:
    """Queues one job's log lines and rows of metrics, and stores them on the bus in batches.

    A token bucket limits the rate of lines. Both queues are bounded and drop their oldest entries;
    the log says how many were dropped.

    Rank 0's rows are the job's history. A host that is lost takes its last ones with it, so other
    ranks keep their newest as spares, and store those when their generation ends.
    """

    def __init__(
        self, client: Client, host: str, user: str, job_id: str, masker: LogMasker | None = None
    ) -> None:
        self._masker = masker or LogMasker({}, ())
        self._js = client.jetstream()
        self._host, self._user, self._job_id = host, user, job_id
        self._lines: collections.deque[Line] = collections.deque()
        self._rows: collections.deque[Row] = collections.deque(maxlen=_BACKLOG_ROWS)
        self._spare_rows: collections.deque[Row] = collections.deque()
        self._bytes = 0
        self._dropped = self._dropped_rows = 0
        # The token bucket: the bytes that may be sent now, and when that was last worked out.
        self._allowance, self._allowed_at = float(limits.LOG_BURST_BYTES), time.monotonic()
        self._has_backlog = asyncio.Event()
        self._flush_requested = asyncio.Event()
        self._all_stored = asyncio.Event()
        self._all_stored.set()

    def line(self, text: str, stream: Stream, rank: int | None = None, generation: int = 0) -> None:
        if _is_gloo_noise(text):
            return
        # A path that is not UTF-8 may stand in a note, and JSON cannot carry it.
        text = text.encode(errors="backslashreplace").decode()
        text = self._masker.mask(text, (stream, rank, generation))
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

    def rows(self, rows: Sequence[Row], rank: int = 0) -> None:
        if not rows:
            return
        if rank == 0:
            self._dropped_rows += max(0, len(self._rows) + len(rows) - _BACKLOG_ROWS)
            self._rows.extend(rows)
            self._wake()
            return
        spare, oldest = self._spare_rows, rows[0].time - _SPARE_S / rank
        spare.extend(rows)
        while len(spare) > len(rows) + 1 and (
            len(spare) > _SPARE_ROWS / rank or spare[0].time < oldest
        ):
            spare.popleft()

    def store_spare_rows(self) -> None:
        self.rows(tuple(self._spare_rows))
        self._spare_rows.clear()

    def hurry(self) -> None:
        """Store what is queued now, without waiting for more."""
        if self._has_backlog.is_set():
            self._flush_requested.set()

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
        if self._dropped_rows:
            self.line(
                f"{self._dropped_rows} steps are not in the history: the bus was away", "podyard"
            )
            self._dropped_rows = 0
        batch: list[Row] = []
        size = 0
        while self._rows and size < _BATCH_BYTES:
            row = self._rows.popleft()
            if (row_size := len(bus.encode(row))) > limits.CHUNK_BYTES:
                why = f"they take {row_size:,} bytes, and the limit is {limits.CHUNK_BYTES:,}"
                self.line(f"the history lacks the metrics of step {row.step}: {why}", "podyard")
                row = replace(row, metrics={})
            batch.append(row)
            size += row_size
        return Rows(tuple(batch))

    async def _store(self, kind: Literal["lines", "metrics"], batch: Message) -> None:
        """Retry until the batch is stored; its id lets the server drop repeats."""
        subject, data = (
            subjects.output(self._host, self._user, self._job_id, kind),
            bus.encode(batch),
        )
        headers = {"Nats-Msg-Id": secrets.token_hex(12)}
        while True:
            try:
                await self._js.publish(subject, data, timeout=5, headers=headers)
                return
            except bus.BUS_ERRORS:
                await asyncio.sleep(0.5)


def _size(line: Line) -> int:
    return len(line.text.encode()) + _LINE_OVERHEAD


def _is_gloo_noise(text: str) -> bool:
    rest, found = _GLOO_WORDS.subn("", text)
    return found > 0 and not rest.strip("0123456789 ")
