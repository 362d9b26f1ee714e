"""The executor's end of a template, and of the children that it forks."""

import asyncio
import contextlib
import os
import signal
import socket
from collections.abc import AsyncIterator

import msgspec

from podyard_executor.common import protocol
from podyard_executor.common.protocol import (
    Context,
    Exited,
    Loaded,
    LoadProgram,
    News,
    Order,
    Started,
    WorkerEnded,
)
from podyard_executor.processes.guarded import (
    UNKILLABLE_S,
    Guarded,
    Place,
    exit_by_code,
    socket_pair,
)
from podyard_executor.processes.output import Output, Pipes
from podyard_proto.hosts import Exit


class ForkedChild:
    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._signals: list[int] = []
        self._gone = False
        self.pid: int | None = None
        #: What it said of its end, and its exit code. An orphan's template died too.
        self.said: Exit | None = None
        self.code: int = -signal.SIGKILL
        self.is_orphan = True

    def send(self, order: Order) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(order))

    def signal(self, number: int) -> None:
        if self.pid is None:
            self._signals.append(number)
        elif not self._gone:
            with contextlib.suppress(OSError):
                os.kill(self.pid, number)

    async def news(self) -> AsyncIterator[News]:
        """Ends once the child and all that it started are gone."""
        with contextlib.closing(self._writer):
            async for item in _read(self._reader):
                match item:
                    case Started():
                        self.pid = item.pid
                        for number in self._signals:
                            self.signal(number)
                    case WorkerEnded():
                        self.said = self.said or item.exit
                    case Exited():
                        self.code, self.is_orphan = item.code, False
                        break
                yield item
        self._gone = True


class Template:
    def __init__(self, process: Guarded, control: socket.socket, pipes: Pipes) -> None:
        self._process, self._control, self._pipes = process, control, pipes
        self.loaded = Loaded()
        #: Done once the template and all its children are gone.
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(
        cls, context: Context, place: Place, output: Output, *, program: bool
    ) -> "Template":
        """Returns once it has loaded, or failed to."""
        control, theirs = socket.socketpair()
        module = "podyard_executor.worker.template"
        # With -P, a file of the job's cannot stand in for a module that JAX imports.
        command = place.python, "-P", "-m", module, str(theirs.fileno())
        pipes = Pipes(output.line)
        fds = theirs.fileno(), *context.slots, *filter(None, [context.cache])
        with theirs:
            process = await Guarded.start(command, place, pipes, fds)
        template = cls(process, control, pipes)
        try:
            await template._load(LoadProgram(context, program))
        except BaseException:
            await template.close()
            raise
        return template

    async def fork(self, pipes: Pipes) -> ForkedChild:
        """The child waits for its order."""
        reader, writer, theirs = await socket_pair()
        # If the template is dead, the child's news just ends.
        with theirs, pipes as ends, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"F"], [theirs.fileno(), *ends])
        return ForkedChild(reader, writer)

    async def close(self) -> None:
        self._process.kill()
        await asyncio.wait([self.ended], timeout=UNKILLABLE_S)

    async def _load(self, order: LoadProgram) -> None:
        reader, writer = await asyncio.open_unix_connection(sock=self._control.dup())
        with contextlib.closing(writer):
            writer.write(protocol.encode(order))
            answer = await anext(_read(reader), None)
        if not isinstance(answer, Loaded):
            exit = exit_by_code(await asyncio.shield(self.ended))
            kind = "error" if exit.kind == "finished" else exit.kind
            answer = Loaded(failure=Exit(kind, f"{exit.detail} as its program loaded", exit.time))
        self.loaded = answer

    async def _watch(self) -> int:
        code = await self._process.code()
        self._control.close()
        await self._process.gone()
        await self._pipes.drain()
        return code


async def _read(reader: asyncio.StreamReader) -> AsyncIterator[News]:
    with contextlib.suppress(OSError):
        async for line in reader:
            try:
                item = protocol.decode_news(line)
            except msgspec.DecodeError:
                continue  # Blank, or cut short by a kill.
            yield item
