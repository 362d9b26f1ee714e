"""Reading what a process prints, a line at a time."""

import asyncio
import codecs
import contextlib
import os
from collections.abc import Callable
from typing import Literal

from podyard_proto import limits

#: Where a line of a job's log came from. `podyard` marks Podyard's own notes.
Stream = Literal["stdout", "stderr", "podyard"]
#: Called with each line, without its line break.
OnLine = Callable[[str, Stream], None]

#: A progress bar that is still being redrawn gets a line of the log this often.
_REDRAW_S = 5.0


class LinePipe:
    """A pipe whose lines go to a callback. Pass `fd` to a process, then close it.

    Text after a carriage return replaces the line so far, which is how a progress bar redraws.
    """

    def __init__(self, on_line: Callable[[str], None]) -> None:
        self._source, self.fd = os.pipe()
        self._on_line = on_line
        # A read may end in the middle of a character.
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
        #: The unfinished line, and how it looked when it was last passed on as a progress bar.
        self._rest = ""
        self._shown: str | None = None
        self._redraw: asyncio.TimerHandle | None = None
        self._loop = asyncio.get_running_loop()
        self.closed = asyncio.Event()
        self._loop.add_reader(self._source, self._read)

    def close(self) -> None:
        if not self.closed.is_set():
            self.closed.set()
            self._loop.remove_reader(self._source)
            os.close(self._source)
            if rest := self._rest + self._decoder.decode(b"", final=True):
                self._end_line(rest)

    def _read(self) -> None:
        if not (data := os.read(self._source, 65536)):
            self.close()
            return
        *lines, rest = (self._rest + self._decoder.decode(data)).split("\n")
        for line in lines:
            self._end_line(line)
        *whole, self._rest = _pieces(_last_drawn(rest))
        for piece in whole:
            self._on_line(piece)
        if rest.endswith("\r"):
            self._rest += "\r"
        if "\r" in rest and self._redraw is None:
            self._redraw = self._loop.call_later(_REDRAW_S, self._show_bar)

    def _show_bar(self) -> None:
        self._redraw = None
        if (text := _last_drawn(self._rest)) and text != self._shown:
            self._shown = text
            self._on_line(text)

    def _end_line(self, line: str) -> None:
        if self._redraw:
            self._redraw.cancel()
        if (text := _last_drawn(line)) != self._shown:
            for piece in _pieces(text):
                self._on_line(piece)
        self._shown = self._redraw = None


def _last_drawn(line: str) -> str:
    return line.rstrip("\r").rpartition("\r")[2]


def _pieces(text: str) -> list[str]:
    """The text in pieces that each fit a line of the log, cut between characters."""
    pieces = []
    while len(data := text.encode()) > limits.LOG_LINE_BYTES:
        pieces.append(data[: limits.LOG_LINE_BYTES].decode(errors="ignore"))
        text = text[len(pieces[-1]) :]
    return [*pieces, text]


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
