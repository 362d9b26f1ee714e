"""One generation's worker of a command."""

import asyncio
import contextlib
import os
import signal
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from podyard_executor.common import protocol
from podyard_executor.common.protocol import (
    Attach,
    Attached,
    Context,
    Launch,
    Order,
    Pin,
    Role,
    Started,
    Stepped,
    StepStored,
    Stop,
    Unpin,
    WorkerEnded,
    WorkerProgress,
)
from podyard_executor.job.commands.fast_restart import ScriptTemplate
from podyard_executor.job.commands.link import LinkServer
from podyard_executor.job.worker_handle import DUMP_S, WorkerHandle
from podyard_executor.processes.pipes import Pipes
from podyard_executor.processes.process_tree import (
    ProcessSetup,
    ProcessTree,
    exit_by_code,
    has_died,
)
from podyard_executor.processes.templates import ForkedChild, Template, read_messages
from podyard_proto.hosts import Exit, WorkerReport

#: A command whose peer has failed cannot do much with its grace, and the gang waits for it. A
#: script that has said why it exits gets as long to do so.
_GRACE_AFTER_FAILURE_S = 3.0


@dataclass(frozen=True)
class ScriptServices:
    """What a job on this host offers to the script of its command."""

    #: Gives the job's context, and opens its slots if they are not yet.
    context: Callable[[], Context]
    launch: Callable[[], Launch]
    on_progress: Callable[[WorkerProgress], None]
    on_stored: Callable[[StepStored], None]


class CommandWorker(WorkerHandle):
    """A worker that runs the job's command, as a new process or as a fork of its template.

    Its exit code tells how it went, unless a script in it has attached and says more. A script that
    saves through Podyard's manager is stopped as a program is, and any other command by SIGTERM.
    """

    _process: ProcessTree | None = None
    _fork: ForkedChild | None = None
    #: The attached script's socket, pid and role.
    _link: asyncio.StreamWriter | None = None
    _script_pid: int | None = None
    _role = Role()
    _has_had_manager = _has_saved = _was_signalled = _ended_unasked = False
    _reported_exit: Exit | None = None

    async def run(
        self,
        setup: ProcessSetup,
        variables: Mapping[str, str | None],
        services: ScriptServices,
        template: ScriptTemplate,
        context: Context,
    ) -> Exit:
        """Run the command to its end. A variable that is `None` is removed from its environment."""
        self._services = services
        async with LinkServer(lambda: services.context().slots, self._serve_script) as server:
            variables = {**variables, **server.variables}
            # The template has hidden the devices from its imports.
            variables.setdefault("JAX_PLATFORMS", setup.environment.get("JAX_PLATFORMS"))
            exit = None
            if (parent := await template.ready(context, setup, variables)) and not self.ending:
                exit = await self._run_fork(parent, variables, template)
            exit = exit or await self._run_process(setup, variables)
        if self._reported_exit:
            return self._reported_exit
        # A script may reach its end before the step at which it was to stop.
        was_asked = self.ending is not None and (self._was_signalled or exit.kind != "finished")
        if was_asked and not (self._died_first or self._ended_unasked):
            return Exit("stopped", time=exit.time)
        # For a command, the exit code decides: a crash is its own error.
        return self._with_stderr(
            Exit("error", exit.detail, exit.time) if exit.kind == "crashed" else exit
        )

    @property
    def warden_pid(self) -> int | None:
        return self._process.warden_pid if self._process else None

    @property
    def saves(self) -> bool:
        """Whether its script saves through Podyard's manager, or is expected to."""
        return self._has_saved or self.generation.resumes

    def set_pinned(self, slot: int, is_pinned: bool) -> None:
        self._send(Pin(slot) if is_pinned else Unpin(slot))

    def tell(self, order: Order) -> bool:
        self._send(order)
        return self._link is not None

    def report(self) -> WorkerReport:
        if not self._progress.steps_taken:
            number, step = self.generation.number, self._progress.step
            return WorkerReport(
                number, self._pid, "computing", step, exit=self.exit, saves=self._has_saved
            )
        report = self._report_with(self._pid)
        return replace(report, saves=self._has_saved, is_watched=self._role.is_watched)

    @property
    def _pid(self) -> int | None:
        running = self._process or self._fork
        return running.pid if running else None

    async def _run_process(self, setup: ProcessSetup, variables: Mapping[str, str | None]) -> Exit:
        assert self._spec.command is not None
        merged = {**setup.environment, **variables}
        setup = ProcessSetup(setup.workdir, {k: v for k, v in merged.items() if v is not None})
        pipes = Pipes(self._on_line)
        process = self._process = await ProcessTree.start(self._spec.command, setup, pipes)
        try:
            if self.ending:
                self.kill()
            self._changed()
            exit = exit_by_code(await process.exit_code())
            self._ended_unasked = self.ending is None
            await process.wait_until_gone()
        finally:
            process.kill()
            await pipes.drain()
        return exit

    async def _run_fork(
        self, parent: Template, variables: Mapping[str, str | None], template: ScriptTemplate
    ) -> Exit | None:
        """`None` if the fork found that it cannot stand in for a new process."""
        pipes = Pipes(self._on_line)
        fork = self._fork = await parent.fork(pipes)
        fork.send(replace(self._services.launch(), environment=dict(variables)))
        try:
            if self.ending:
                self.kill()
            async for message in fork.messages():
                if isinstance(message, Started):
                    self._changed()
            exit = exit_by_code(fork.code)
            self._ended_unasked = self.ending is None and not fork.reported_exit
        finally:
            fork.signal(signal.SIGKILL)
            await pipes.drain()
        if fork.is_orphan:
            await parent.close()  # It is dying, and the next generation must not fork from it.
        if fork.reported_exit:
            template.give_up(fork.reported_exit.detail)
            self._fork = None
            return None
        return exit

    async def _serve_script(
        self, attach: Attach, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        services, place = self._services, self.rank if attach.place is None else attach.place
        self._link, self._script_pid = writer, attach.pid
        self._send(Attached(services.context(), services.launch()))
        try:
            async for message in read_messages(reader):
                self._hear(message, services.on_progress)
                match message:
                    case Stepped():
                        self._output.rows(message.rows, place)
                    case StepStored():
                        self._output.hurry()
                        services.on_stored(message)
                    case Role():
                        self._take_role(message)
                    case WorkerEnded():
                        self._script_ends(message.exit)
        finally:
            self._link, self._script_pid, self._role = None, None, Role()
            self._output.store_spare_rows()
            writer.close()

    def _take_role(self, role: Role) -> None:
        is_new = (role.has_manager, role.saves) != (self._role.has_manager, self._role.saves)
        self._role = role
        self._has_had_manager |= role.has_manager
        self._has_saved |= role.saves
        if is_new:
            if self.ending == "stop":
                self._send(Stop(self.must_store))
            self._changed()

    def _script_ends(self, exit: Exit) -> None:
        # Once it has been signalled, an error is only its way of going.
        if exit.kind == "stopped" or not self._was_signalled:
            self._reported_exit = self._reported_exit or exit
        self._after(0 if exit.kind == "collective" else _GRACE_AFTER_FAILURE_S, self.kill)

    def _send(self, order: Order) -> None:
        if self._link and not self._link.is_closing():
            self._link.write(protocol.encode(order))

    def _died_unasked(self) -> bool:
        return self._pid is not None and not self._was_signalled and has_died(self._pid)

    def _end(self, *, dump: bool) -> None:
        grace, role = self._spec.grace, self._role
        if self.ending == "kill" and dump and self._script_pid:
            for number in (signal.SIGUSR1, signal.SIGCONT):
                with contextlib.suppress(OSError):
                    os.kill(self._script_pid, number)
            self._after(DUMP_S, self.kill)
        elif self.saves and (self.ending == "kill" or not self._has_had_manager):
            self.kill()  # Either it cannot save, or it has no step to save yet.
        elif self.saves and role.has_manager:
            self._send(Stop(self.must_store))
            self._after(self._grace_s, self._kill_unless_saving if self.must_store else self.kill)
        else:
            self._send(Stop(self.must_store))
            self._terminate()
            self._after(
                grace if self.ending == "stop" else min(grace, _GRACE_AFTER_FAILURE_S), self.kill
            )

    def _terminate(self) -> None:
        if not self._was_signalled:
            self._was_signalled = True
            if self._process:
                self._process.terminate()
            elif self._fork:
                self._fork.signal(signal.SIGTERM, group=True)

    def _kill(self) -> None:
        self._was_signalled = True
        if self._process:
            self._process.kill()
        elif self._fork:
            self._fork.signal(signal.SIGKILL)
