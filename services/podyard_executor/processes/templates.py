"""The executor's end of a template, and of the children that it forks."""

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import AsyncIterator, Callable, Sequence

import msgspec

from podyard_executor.common import protocol
from podyard_executor.common.protocol import (
    ChildMessage,
    Context,
    Exited,
    Loaded,
    LoadProgram,
    Order,
    Started,
    WorkerEnded,
)
from podyard_executor.processes.pipes import OnLine, Pipes
from podyard_executor.processes.process_tree import (
    UNKILLABLE_S,
    ProcessSetup,
    ProcessTree,
    exit_by_code,
    socket_pair,
)
from podyard_proto.hosts import Exit
from podyard_proto.limits import CHILD_MESSAGE_BYTES, MIB

_TOO_LARGE = (
    f"its report is over {CHILD_MESSAGE_BYTES // MIB} MiB; give fewer metrics, or shorter names"
)


class ForkedChild:
    """One process that a template has forked: a worker, a checkpoint's writer or a compiler."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        self._pending_signals: list[int] = []
        self._gone = False
        self.pid: int | None = None
        #: Why the child said that it would exit, if it lived to say so.
        self.reported_exit: Exit | None = None
        self.code: int = -signal.SIGKILL
        #: Stays true if no exit code ever comes, which means that the template died too.
        self.is_orphan = True

    def send(self, order: Order) -> None:
        if not self._writer.is_closing():
            self._writer.write(protocol.encode(order))

    def signal(self, number: int, *, group: bool = False) -> None:
        """Send a signal: now, or as soon as the child's pid is known."""
        if self.pid is None:
            self._pending_signals.append(number)
        elif not self._gone:
            with contextlib.suppress(OSError):
                (os.killpg if group else os.kill)(self.pid, number)

    async def messages(self) -> AsyncIterator[ChildMessage]:
        """The child's messages. They end once it and all that it started are gone."""
        with contextlib.closing(self._writer):
            async for item in read_messages(self._reader):
                match item:
                    case Started():
                        self.pid = item.pid
                        for number in self._pending_signals:
                            self.signal(number)
                    case WorkerEnded():
                        self.reported_exit = self.reported_exit or item.exit
                        if item.exit.detail == _TOO_LARGE:
                            self.signal(signal.SIGKILL)
                    case Exited():
                        self.code, self.is_orphan = item.code, False
                        break
                yield item
        self._gone = True


class Template:
    """A process that has loaded JAX, and usually the job's program, and forks on request."""

    def __init__(self, process: ProcessTree, control: socket.socket, pipes: Pipes) -> None:
        self._process, self._control, self._pipes = process, control, pipes
        self.loaded = Loaded()
        #: Done once the template and all its children are gone.
        self.ended = asyncio.create_task(self._watch())

    @classmethod
    async def start(
        cls, context: Context, setup: ProcessSetup, on_line: OnLine, *, program: bool
    ) -> "Template":
        """Start a template, and wait until it has loaded or failed to; `loaded` says which.

        Without `program` it loads only JAX and Podyard.
        """
        # With -P, a file of the job's cannot stand in for a module that JAX imports.
        command = setup.python, "-P", "-m", "podyard_executor.worker.template"
        fds = *context.slots, *filter(None, [context.cache])
        order = LoadProgram(context, program)
        return await cls.run(lambda control: (*command, control), setup, on_line, order, fds)

    @classmethod
    async def run(
        cls,
        command: Callable[[str], Sequence[str]],
        setup: ProcessSetup,
        on_line: OnLine,
        order: LoadProgram,
        fds: Sequence[int] = (),
    ) -> "Template":
        """As `start`, for any template. `command` is given the descriptor of its socket."""
        control, theirs = socket.socketpair()
        pipes = Pipes(on_line)
        with theirs:
            words = command(str(theirs.fileno()))
            process = await ProcessTree.start(words, setup, pipes, (theirs.fileno(), *fds))
        template = cls(process, control, pipes)
        try:
            await template._load(order)
        except BaseException:
            await template.close()
            raise
        return template

    @property
    def warden_pid(self) -> int | None:
        return self._process.warden_pid

    async def fork(self, pipes: Pipes) -> ForkedChild:
        """Fork a child that prints to `pipes`. The child then waits for its order."""
        reader, writer, theirs = await socket_pair()
        # If the template is dead, the child's messages just end.
        with theirs, pipes as ends, contextlib.suppress(OSError):
            socket.send_fds(self._control, [b"F"], [theirs.fileno(), *ends])
        return ForkedChild(reader, writer)

    async def close(self) -> None:
        self._process.kill()
        await asyncio.wait([self.ended], timeout=UNKILLABLE_S)

    async def _load(self, order: LoadProgram) -> None:
        reader, writer = await asyncio.open_unix_connection(
            sock=self._control.dup(), limit=CHILD_MESSAGE_BYTES
        )
        with contextlib.closing(writer):
            writer.write(protocol.encode(order))
            answer = await anext(read_messages(reader), None)
        if isinstance(answer, WorkerEnded):
            answer = Loaded(failure=answer.exit)
        elif not isinstance(answer, Loaded):
            exit = exit_by_code(await asyncio.shield(self.ended))
            kind = "error" if exit.kind == "finished" else exit.kind
            answer = Loaded(failure=Exit(kind, f"{exit.detail} as its program loaded", exit.time))
        self.loaded = answer

    async def _watch(self) -> int:
        code = await self._process.exit_code()
        self._control.close()
        await self._process.wait_until_gone()
        await self._pipes.drain()
        return code


async def read_messages(reader: asyncio.StreamReader) -> AsyncIterator[ChildMessage]:
    """A process's messages. One that is too large becomes the reason for the process to end."""
    with contextlib.suppress(OSError):
        while not reader.at_eof():
            try:
                line = await reader.readline()
            except ValueError:
                yield WorkerEnded(Exit("fatal", _TOO_LARGE, time.time()))
                continue
            try:
                item = protocol.decode_child_message(line)
            except (msgspec.DecodeError, UnicodeDecodeError):
                # The line is blank, or its writer was killed in the middle of it.
                continue
            yield item
