"""Carrying a job's printed lines and metrics to the bus. A slow or absent bus never slows a job."""

import asyncio
import collections
import contextlib
import os
import re
import secrets
import time
from collections.abc import Callable, Iterable
from typing import Literal

from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.base import Message
from podyard_proto.output import Line, Lines, Row, Rows
from podyard_shared import bus

Stream = Literal["stdout", "stderr", "podyard"]

_BACKLOG_ROWS = 100_000
#: JSON may take six bytes for one, and a message must still fit.
_BATCH_BYTES = 128 * limits.KIB
_LINE_OVERHEAD = 32
_GATHER_S = 0.2
_BREAK = re.compile(rb"\r\n?|\n")
#: Gloo greets on every connection, from several threads at once.
_NOISE = re.compile(r"\[Gloo\] Rank|Expected number of connected peer ranks")


class Output:
    def __init__(self, client: Client, host: str, user: str, job_id: str) -> None:
        self._js = client.jetstream()
        self._names = host, user, job_id
        self._lines: collections.deque[Line] = collections.deque()
        self._rows: collections.deque[Row] = collections.deque(maxlen=_BACKLOG_ROWS)
        self._bytes = 0
        self._dropped = 0
        self._allowance, self._allowed_at = float(limits.LOG_BURST_BYTES), time.monotonic()
        self._waiting, self._hurry, self._stored = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self._stored.set()

    def line(self, text: str, stream: Stream, rank: int | None = None, generation: int = 0) -> None:
        if _NOISE.search(text):
            return
        if stream == "stderr" and text.startswith("podyard: "):
            stream, text = "podyard", text.removeprefix("podyard: ")
        self._lines.append(Line(time.time(), self._names[0], rank, generation, stream, text))
        self._bytes += _weight(self._lines[-1])
        self._refill()
        room = max(self._allowance, _BATCH_BYTES)
        while self._bytes > room:  # The end of a log says more than its middle.
            self._bytes -= _weight(self._lines.popleft())
            self._dropped += 1
        self._wake()

    def rows(self, rows: Iterable[Row]) -> None:
        self._rows.extend(rows)
        self._wake()

    async def flush(self, timeout: float = 2.0) -> None:
        self._hurry.set()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._stored.wait(), timeout)

    async def ship(self) -> None:
        while True:
            await self._waiting.wait()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._hurry.wait(), _GATHER_S)
            self._hurry.clear()
            while self._lines or self._rows:
                if self._lines:
                    await self._pace()
                    await self._store("lines", self._take_lines())
                if self._rows:
                    await self._store("metrics", self._take_rows())
            self._waiting.clear()
            self._stored.set()

    async def _pace(self) -> None:
        self._refill()
        await asyncio.sleep(max(0, -self._allowance) / limits.LOG_BYTES_PER_S)

    def _refill(self) -> None:
        before, self._allowed_at = self._allowed_at, time.monotonic()
        earned = (self._allowed_at - before) * limits.LOG_BYTES_PER_S
        self._allowance = min(self._allowance + earned, limits.LOG_BURST_BYTES)

    def _wake(self) -> None:
        self._waiting.set()
        self._stored.clear()

    def _take_lines(self) -> Lines:
        batch, before = [], self._bytes
        if self._dropped:
            text = (
                f"{self._dropped} lines were dropped: the bus was away, or they came faster than "
                f"the limit of {limits.LOG_BYTES_PER_S // limits.KIB} KiB a second"
            )
            batch.append(Line(time.time(), self._names[0], None, 0, "podyard", text))
            self._dropped = 0
        while self._lines and before - self._bytes < _BATCH_BYTES:
            batch.append(self._lines.popleft())
            self._bytes -= _weight(batch[-1])
        self._allowance -= before - self._bytes
        return Lines(tuple(batch))

    def _take_rows(self) -> Rows:
        fit = max(1, _BATCH_BYTES // len(bus.encode(self._rows[0])))
        return Rows(tuple(self._rows.popleft() for _ in range(min(fit, len(self._rows)))))

    async def _store(self, kind: Literal["lines", "metrics"], batch: Message) -> None:
        subject, data = subjects.output(*self._names, kind), bus.encode(batch)
        headers = {"Nats-Msg-Id": secrets.token_hex(12)}
        while len(data) <= limits.MESSAGE_BYTES:
            try:
                await self._js.publish(subject, data, timeout=5, headers=headers)
                return
            except bus.BUS_ERRORS:
                await asyncio.sleep(0.5)


def _weight(line: Line) -> int:
    return len(line.text) + _LINE_OVERHEAD


class Capture:
    """A pipe whose lines go to a callback. Pass `fd` to a process, then close it."""

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._source, self.fd = os.pipe()
        self._on_line = on_line
        self._rest = b""
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self._loop.add_reader(self._source, self._read)

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._loop.remove_reader(self._source)
            os.close(self._source)
            if self._rest:
                self._emit(self._rest)

    def _read(self) -> None:
        if not (data := os.read(self._source, 65536)):
            self.close()
            return
        *lines, self._rest = _BREAK.split(self._rest + data)
        if len(self._rest) >= limits.LOG_LINE_BYTES:
            lines.append(self._rest)
            self._rest = b""
        for line in lines:
            self._emit(line)

    def _emit(self, line: bytes) -> None:
        for at in range(0, len(line) or 1, limits.LOG_LINE_BYTES):
            self._on_line(line[at : at + limits.LOG_LINE_BYTES].decode(errors="replace"))


class Pipes:
    """A process's standard output and error. Within `with`, its ends are open to be passed on."""

    def __init__(self, on_line: Callable[[str, Stream], None]) -> None:
        self.stdout = Capture(lambda text: on_line(text, "stdout"))
        self.stderr = Capture(lambda text: on_line(text, "stderr"))

    def __enter__(self) -> tuple[int, int]:
        return self.stdout.fd, self.stderr.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.stdout.fd)
        os.close(self.stderr.fd)

    async def drain(self) -> None:
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.stdout.closed.wait()
                    await self.stderr.closed.wait()
        finally:
            self.stdout.close()
            self.stderr.close()
