"""Asking a process of its own what the executor must not load a library to learn."""

import asyncio
import contextlib
import json
import os
import signal
import sys
from collections.abc import Mapping
from typing import Any

from podyard_executor.processes import os_user
from podyard_proto.parsing import format_duration

#: libtpu writes to both streams, so an answer is marked.
_MARK = b'{"answer": '
_LAST_WORDS = 5
_DEATH_S = 5.0


class NoAnswer(Exception):
    """The child died or took too long. The message says which, with its last words."""


class ToolProcess:
    """A module of `podyard_executor.tools` that answers each line of JSON with another."""

    def __init__(self, module: str, variables: Mapping[str, str | None]) -> None:
        self._module = f"podyard_executor.tools.{module}"
        self._variables = variables
        self._process: asyncio.subprocess.Process | None = None

    async def ask(self, question: object, timeout: float) -> Any:
        """Starts the child if it is not running. Raises `NoAnswer`, after which it is not."""
        said: list[str] = []
        try:
            async with asyncio.timeout(timeout):
                process = self._process = self._process or await self._start()
                assert process.stdin and process.stdout
                process.stdin.write(json.dumps(question).encode() + b"\n")
                async for line in process.stdout:
                    if line.startswith(_MARK):
                        return json.loads(line)["answer"]
                    if text := line.decode(errors="replace").strip():
                        said = [*said[1 - _LAST_WORDS :], text[:300]]
                trouble = f"it exited with {await process.wait()}"
        except TimeoutError:
            trouble = f"it gave no answer in {format_duration(timeout)}"
        except (OSError, ValueError) as error:
            trouble = str(error)
        await self.close()
        raise NoAnswer("\n".join([trouble, *said]))

    async def close(self) -> None:
        """Ends its whole group, since a forked child would keep a chip held."""
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)
            with contextlib.suppress(OSError, TimeoutError):
                await asyncio.wait_for(process.communicate(), _DEATH_S)

    async def _start(self) -> asyncio.subprocess.Process:
        own = {name: value for name, value in os.environ.items() if not name.startswith("PODYARD_")}
        merged = {**own, **self._variables}
        return await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", self._module),
            env={name: value for name, value in merged.items() if value is not None},
            stdin=asyncio.subprocess.PIPE,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.STDOUT,
            limit=2**20,
            start_new_session=True,
            **os_user.for_child(),
        )
