"""Reading what a process prints, a line at a time."""

import asyncio
import contextlib
import os
import re
from collections.abc import Callable
from typing import Literal

from podyard_proto import limits

#: Where a line of a job's log came from. `podyard` marks Podyard's own notes.
Stream = Literal["stdout", "stderr", "podyard"]
#: Called with each line, without its line break.
OnLine = Callable[[str, Stream], None]

#: A lone carriage return ends a line too, so that progress bars reach the log.
_BREAK = re.compile(rb"\r\n?|\n")


class LinePipe:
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
    """A process's standard output and error, whose lines go to a callback.

    `with` gives the two descriptors to pass to the process, and closes our copies afterwards.
    """

    def __init__(self, on_line: OnLine) -> None:
        self.stdout = LinePipe(lambda text: on_line(text, "stdout"))
        self.stderr = LinePipe(lambda text: on_line(text, "stderr"))

    def __enter__(self) -> tuple[int, int]:
        return self.stdout.fd, self.stderr.fd

    def __exit__(self, *_: object) -> None:
        os.close(self.stdout.fd)
        os.close(self.stderr.fd)

    async def drain(self) -> None:
        """Read what is left, for a second at most, and close the pipes."""
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await self.stdout.closed.wait()
                    await self.stderr.closed.wait()
        finally:
            self.stdout.close()
            self.stderr.close()
