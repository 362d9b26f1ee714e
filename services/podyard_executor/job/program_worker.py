"""One generation's worker of a program: forking it, hearing from it, stopping and killing it."""

import signal
import time
from collections.abc import Callable

from podyard_executor.common.protocol import (
    Launch,
    Order,
    Pin,
    Pinned,
    Started,
    Stepped,
    Stop,
    Unpin,
    WorkerProgress,
)
from podyard_executor.job.worker_handle import DUMP_S, WorkerHandle
from podyard_executor.processes.pipes import Pipes
from podyard_executor.processes.process_tree import exit_by_code, has_died
from podyard_executor.processes.templates import ForkedChild, Template
from podyard_proto.hosts import Exit, WorkerReport


class ProgramWorker(WorkerHandle):
    """A worker that is forked from the job's template, and reports its progress as it runs."""

    _child: ForkedChild | None = None

    async def run(
        self,
        template: Template,
        launch: Callable[[], Launch],
        on_progress: Callable[[WorkerProgress], None],
        on_pinned: Callable[[Pinned], None],
    ) -> Exit:
        """Fork the worker, send it the order that `launch` makes, and run it to its end."""
        pipes = Pipes(self._on_line)
        child = self._child = await template.fork(pipes)
        # The order lists the pinned slots, so it is made only now that `unpin` can reach the child.
        # With an `await` in between, the worker might never hear that a slot was released.
        child.send(launch())
        try:
            if self.ending:
                self.kill()
            async for message in child.messages():
                self._hear(message, on_progress)
                if isinstance(message, Pinned):
                    self._output.hurry()
                    on_pinned(message)
                elif isinstance(message, Stepped):
                    self._output.rows(message.rows, self.rank)
                elif isinstance(message, Started):
                    self._changed()
        finally:
            child.signal(signal.SIGKILL)
            self._output.store_spare_rows()
            await pipes.drain()
        if child.is_orphan:
            # The template is dying. Wait for that, or the next generation might be forked from it.
            await template.close()
        if child.reported_exit:
            return child.reported_exit
        if self.killed_at and child.code == -signal.SIGKILL and not self._died_first:
            return Exit("stopped", time=time.time())
        exit = exit_by_code(child.code)
        return self._with_stderr(Exit("error", exit.detail, exit.time) if child.code == 0 else exit)

    def tell(self, order: Order) -> bool:
        if self._child and self._heard_at:
            self._child.send(order)
        return self._heard_at is not None

    def set_pinned(self, slot: int, is_pinned: bool) -> None:
        if self._child and self.exit is None:
            self._child.send(Pin(slot) if is_pinned else Unpin(slot))

    def report(self) -> WorkerReport:
        return self._report_with(self._child.pid if self._child else None)

    def _died_unasked(self) -> bool:
        pid = self._child.pid if self._child else None
        return pid is not None and not self.killed_at and has_died(pid)

    def _end(self, *, dump: bool) -> None:
        if self._child is None:
            return
        if dump and self._heard_at:
            self._child.signal(signal.SIGUSR1)
            self._child.signal(signal.SIGCONT)  # A stopped process could not write its stack.
        if self.ending == "stop":
            self._child.send(Stop())
            self._after(self._grace_s, self._kill_unless_saving)
        elif dump:
            self._after(DUMP_S, self.kill)
        else:
            self.kill()

    def _kill(self) -> None:
        if self._child:
            self._child.signal(signal.SIGKILL)
