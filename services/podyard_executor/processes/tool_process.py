"""Asking a question of a tool: a child process that loads what the asker must not.

The other end is `podyard_executor.tools.request_loop`.
"""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections import deque
from collections.abc import Iterable, Mapping
from typing import Any, Generic, TypeVar

import msgspec

from podyard_executor.processes import os_user
from podyard_proto.parsing import format_duration

Answer = TypeVar("Answer")

#: libtpu and users' programs print too, so the line that holds an answer begins with this.
ANSWER_MARK = b"podyard answer: "

_LONGEST_LINE = 2**20
_LINES_KEPT = 40
_LINES_IN_MESSAGE = 5
_LINE_CHARS = 300
_EXIT_WAIT_S = 5.0


class NoAnswer(Exception):
    """The tool died or took too long. The message says which, and ends with its last lines."""

    def __init__(self, cause: str, output: Iterable[str], exit_code: int | None = None) -> None:
        #: The last lines that it printed, on either stream.
        self.output = list(output)
        #: `None` unless it exited by itself.
        self.exit_code = exit_code
        super().__init__("\n".join([cause, *map(str.strip, self.output[-_LINES_IN_MESSAGE:])]))


class TimedOut(NoAnswer):
    """The tool was still running when its time was up."""


class ToolProcess(Generic[Answer]):
    """A module of `podyard_executor.tools`, run as a child that answers one question at a time.

    It gets this process's environment without Podyard's own variables, which hold credentials.
    `variables` are then set in it, or removed where they are `None`.
    """

    def __init__(
        self,
        tool: str,
        answer_type: type[Answer] | Any,  # A union is not a `type`.
        variables: Mapping[str, str | None],
        *,
        python: str = sys.executable,
        folder: str | None = None,
    ) -> None:
        self._command = python, "-P", "-m", f"podyard_executor.tools.{tool}"
        self._answer_type, self._variables, self._folder = answer_type, variables, folder
        self._process: asyncio.subprocess.Process | None = None

    async def ask(self, question: object, timeout: float) -> Answer:
        """Starts the child if it is not running. Raises `NoAnswer`, after which it is not."""
        output: deque[str] = deque(maxlen=_LINES_KEPT)
        try:
            async with asyncio.timeout(timeout):
                process = self._process = self._process or await self._start()
                assert process.stdin and process.stdout
                process.stdin.write(msgspec.json.encode(question) + b"\n")
                while line := await _read_line(process.stdout):
                    if line.startswith(ANSWER_MARK):
                        answer = json.loads(line.removeprefix(ANSWER_MARK))
                        return msgspec.convert(answer, self._answer_type)
                    if text := line.decode(errors="replace").rstrip():
                        output.append(text[:_LINE_CHARS])
                code = await process.wait()
                failure = NoAnswer(f"it exited with {code}", output, code)
        except TimeoutError:
            failure = TimedOut(f"it gave no answer in {format_duration(timeout)}", output)
        except (OSError, ValueError, msgspec.ValidationError) as error:
            failure = NoAnswer(str(error), output)
        await self.close()
        raise failure

    async def let_exit(self) -> None:
        """Tells the child that no question follows, and gives it a moment to tidy up and exit."""
        if self._process and self._process.stdin:
            self._process.stdin.close()
            await _wait_for_exit(self._process)

    async def close(self) -> None:
        """Kills the child's whole process group, since a fork of it could keep a chip open."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            await _wait_for_exit(process)

    async def _start(self) -> asyncio.subprocess.Process:
        own = {name: value for name, value in os.environ.items() if not name.startswith("PODYARD_")}
        merged = {**own, **self._variables}
        return await asyncio.create_subprocess_exec(
            *self._command,
            cwd=self._folder,
            env={name: value for name, value in merged.items() if value is not None},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=_LONGEST_LINE,
            start_new_session=True,
            **os_user.for_child(),
        )


async def _read_line(stream: asyncio.StreamReader) -> bytes:
    """The next line, or nothing at the end. What does not fit in `_LONGEST_LINE` is dropped."""
    while True:
        with contextlib.suppress(ValueError):
            return await stream.readline()


async def _wait_for_exit(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(OSError, TimeoutError):
        await asyncio.wait_for(process.communicate(), _EXIT_WAIT_S)
