"""One generation's worker as the executor sees it, whether it runs a program or a command."""

import asyncio
import collections
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from podyard_executor.common.protocol import (
    ChildMessage,
    Order,
    WorkerProgress,
)
from podyard_executor.job.log_shipping import OutputPublisher
from podyard_executor.processes.pipes import Stream
from podyard_proto.hosts import Ending, Exit, Generation, WorkerReport
from podyard_proto.job import JobSpec
from podyard_shared.masking import LogMasker, masked

#: A program always gets time to leave its snapshot.
LEAST_GRACE_S = 10.0
# How far a save may outlast the grace of its worker, or of an executor that is leaving.
LONGEST_SAVE_S = 600
# How long a hung program gets to print its stack before it is killed.
DUMP_S = 0.2


class WorkerHandle(ABC):
    """The executor's handle on one worker: it passes on orders to end, and tells how it ended."""

    def __init__(
        self,
        spec: JobSpec,
        generation: Generation,
        rank: int,
        output: OutputPublisher,
        changed: Callable[[], None],
    ) -> None:
        self.generation, self.rank = generation, rank
        self.share = generation.members[rank].share
        #: The strongest order to end that the worker has been given.
        self.ending: Ending | None = None
        #: Whether a script that is stopped must leave its last step in storage.
        self.must_store = False
        #: Set once no process of the worker is left.
        self.exit: Exit | None = None
        #: Why the executor itself failed the worker. It takes the place of the worker's own exit.
        self.failure: Exit | None = None
        #: When SIGKILL was sent.
        self.killed_at: float | None = None
        #: Whether the worker was already dead when the order to kill it came. That happens when a
        #: peer notices the death and reports it first; the exit must not then count as `stopped`.
        self._died_first = False
        self._spec, self._changed = spec, changed
        self._output = output
        self._stderr_tail: collections.deque[str] = collections.deque(maxlen=40)
        self._stderr_masker = LogMasker(spec.env, spec.secrets)
        self._progress = WorkerProgress("starting", 0, 0, 0, {}, 0, 0, 0, [])
        self._heard_at: float | None = None
        self._timers: list[asyncio.TimerHandle] = []

    def end(self, ending: Ending, *, dump: bool = False, store: bool = False) -> None:
        """Order the worker to end within its grace. With `dump`, it prints its stack if it can."""
        self.must_store |= store
        if self.exit is None and self.ending not in (ending, "kill"):
            self._died_first = ending == "kill" and self._died_unasked()
            self.ending = ending
            self._end(dump=dump)

    def finish(self, exit: Exit) -> None:
        """Record the exit, which the next heartbeat reports."""
        self.exit = exit
        for timer in self._timers:
            timer.cancel()

    def kill(self) -> None:
        """Kill the worker now, with no grace."""
        self.ending = "kill"
        self.killed_at = self.killed_at or time.monotonic()
        self._kill()

    def fail(self, reason: str) -> None:
        """Kill the worker now, for an error of the job's own."""
        self.failure = self.failure or Exit("error", reason, time.time())
        self.kill()

    @property
    def warden_pid(self) -> int | None:
        """The pid of the worker's own warden. A program's worker is under its template's."""
        return None

    @abstractmethod
    def tell(self, order: Order) -> bool:
        """Send an order if the worker is listening, and return whether it is."""

    @abstractmethod
    def set_pinned(self, slot: int, is_pinned: bool) -> None: ...

    @abstractmethod
    def report(self) -> WorkerReport: ...

    @abstractmethod
    def _died_unasked(self) -> bool: ...

    @abstractmethod
    def _end(self, *, dump: bool) -> None: ...

    @abstractmethod
    def _kill(self) -> None: ...

    def _report_with(self, pid: int | None) -> WorkerReport:
        progress = self._progress
        silent_s = time.monotonic() - self._heard_at if self._heard_at else 0.0
        return WorkerReport(
            self.generation.number,
            pid,
            progress.phase,
            progress.step,
            progress.steps_taken,
            progress.metrics,
            progress.step_s,
            progress.partition_s,
            progress.phase_s + silent_s,
            silent_s,
            self.exit,
            spent=progress.spent,
            data_wait_s=progress.data_wait_s,
            steps=progress.steps,
        )

    def _hear(self, message: ChildMessage, on_progress: Callable[[WorkerProgress], None]) -> None:
        """Take any message as a sign of life, and pass on progress."""
        self._heard_at = time.monotonic()
        if isinstance(message, WorkerProgress):
            first = message.steps_taken and not self._progress.steps_taken
            self._progress = message
            on_progress(message)
            if first:
                self._changed()

    @property
    def _grace_s(self) -> float:
        """How long a worker that stops at the end of a step may take to."""
        return max(self._spec.grace, LEAST_GRACE_S) + 3 * self._progress.step_s

    def _kill_unless_saving(self, left_s: int = LONGEST_SAVE_S) -> None:
        """The grace is over, but a snapshot that is under way holds all the work since the last."""
        report = self.report()
        if report.phase == "saving" and report.silent_s < LEAST_GRACE_S and left_s:
            self._after(1, lambda: self._kill_unless_saving(left_s - 1))
        else:
            self.kill()

    def _after(self, seconds: float, act: Callable[[], None]) -> None:
        """Call `act` later, unless the worker has exited by then."""
        self._timers.append(asyncio.get_running_loop().call_later(seconds, act))

    def _on_line(self, text: str, stream: Stream) -> None:
        self._output.line(text, stream, self.rank, self.generation.number)
        if stream == "stderr":
            text = self._stderr_masker.mask(text, stream)
            self._stderr_tail.append(masked(text, self._spec.env)[:300])

    def _with_stderr(self, exit: Exit) -> Exit:
        """Add the end of standard error to the exit of a process that gave no reason itself."""
        if exit.kind not in ("error", "crashed") or not self._stderr_tail:
            return exit
        return Exit(exit.kind, "\n".join([exit.detail, *self._stderr_tail])[:6000], exit.time)
