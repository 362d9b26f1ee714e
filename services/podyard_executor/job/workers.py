"""One generation's worker on this host, as the executor sees it: a command or a forked program."""

import asyncio
import collections
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping

from msgspec.structs import replace

from podyard_executor.common.protocol import Launch, Pinned, Started, Stop, Unpin, WorkerProgress
from podyard_executor.processes.guarded import Guarded, Place, exit_by_code, has_died
from podyard_executor.processes.output import Output, Pipes, Stream
from podyard_executor.processes.templates import ForkedChild, Template
from podyard_proto.hosts import Ending, Exit, Generation, WorkerReport
from podyard_proto.job import JobSpec

#: A command whose peer has failed cannot do much with its grace, and the gang waits for it.
_GRACE_AFTER_FAILURE_S = 3.0
#: A program always gets time to leave its snapshot.
_LEAST_GRACE_S = 10.0
_DUMP_S = 0.2
#: A shorter value in `env` is a switch such as "1" or "cpu", and stands in any text by chance.
_SECRET_CHARS = 8


class Worker(ABC):
    def __init__(
        self,
        spec: JobSpec,
        generation: Generation,
        rank: int,
        output: Output,
        changed: Callable[[], None],
    ) -> None:
        self.generation, self.rank = generation, rank
        self.share = generation.members[rank].share
        self.ending: Ending | None = None
        self.exit: Exit | None = None
        #: When SIGKILL was sent.
        self.killed_at: float | None = None
        #: It was dead when the order to kill it came: a peer felt that, and reported sooner.
        self._died_first = False
        self._spec, self._changed = spec, changed
        self._output = output
        self._tail: collections.deque[str] = collections.deque(maxlen=40)
        self._timers: list[asyncio.TimerHandle] = []

    def end(self, ending: Ending, *, dump: bool = False) -> None:
        if self.exit is None and self.ending not in (ending, "kill"):
            self._died_first = ending == "kill" and self._died_unasked()
            self.ending = ending
            self._end(dump=dump)

    def finish(self, exit: Exit) -> None:
        self.exit = replace(exit, detail=self._masked(exit.detail))
        for timer in self._timers:
            timer.cancel()

    def kill(self) -> None:
        self.ending = "kill"
        self.killed_at = self.killed_at or time.monotonic()
        self._kill()

    @abstractmethod
    def report(self) -> WorkerReport: ...

    @abstractmethod
    def _died_unasked(self) -> bool: ...

    @abstractmethod
    def _end(self, *, dump: bool) -> None: ...

    @abstractmethod
    def _kill(self) -> None: ...

    def _kill_in(self, seconds: float) -> None:
        self._timers.append(asyncio.get_running_loop().call_later(seconds, self.kill))

    def _on_line(self, text: str, stream: Stream) -> None:
        self._output.line(text, stream, self.rank, self.generation.number)
        if stream == "stderr":
            self._tail.append(self._masked(text)[:300])

    def _masked(self, text: str) -> str:
        """A job's last words become its status, events and the services' logs."""
        secrets = [
            (line.strip(), name)
            for name, value in self._spec.env.items()
            for line in value.splitlines()
            if len(line.strip()) >= _SECRET_CHARS
        ]
        for secret, name in sorted(secrets, key=lambda pair: -len(pair[0])):
            text = text.replace(secret, f"${name}")
        return text

    def _explain(self, exit: Exit) -> Exit:
        """Add the last words of a process that could not give its own reason."""
        if exit.kind not in ("error", "crashed") or not self._tail:
            return exit
        return Exit(exit.kind, "\n".join([exit.detail, *self._tail])[:6000], exit.time)


class CommandWorker(Worker):
    _process: Guarded | None = None

    async def run(self, place: Place, variables: Mapping[str, str | None]) -> Exit:
        assert self._spec.command is not None
        merged = {**place.environment, **variables}
        place = Place(place.workdir, {k: v for k, v in merged.items() if v is not None})
        pipes = Pipes(self._on_line)
        process = self._process = await Guarded.start(self._spec.command, place, pipes)
        try:
            if self.ending:
                self.kill()
            self._changed()
            exit = exit_by_code(await process.code())
            asked = self.ending is not None and not self._died_first
            await process.gone()
        finally:
            process.kill()
            await pipes.drain()
        if asked:
            return Exit("stopped", time=exit.time)
        # For a command, the exit code decides: a crash is its own error.
        return self._explain(
            Exit("error", exit.detail, exit.time) if exit.kind == "crashed" else exit
        )

    def report(self) -> WorkerReport:
        pid = self._process.pid if self._process else None
        return WorkerReport(self.generation.number, pid, "computing", exit=self.exit)

    def _died_unasked(self) -> bool:
        pid = self._process.pid if self._process else None
        return pid is not None and not self.ending and has_died(pid)

    def _end(self, *, dump: bool) -> None:
        if self._process and not self._timers:
            self._process.terminate()
        grace = self._spec.grace
        self._kill_in(grace if self.ending == "stop" else min(grace, _GRACE_AFTER_FAILURE_S))

    def _kill(self) -> None:
        if self._process:
            self._process.kill()


class ProgramWorker(Worker):
    _child: ForkedChild | None = None
    _pulse = WorkerProgress("starting", 0, 0, 0, {}, 0, 0, 0, [])
    _heard_at: float | None = None

    async def run(
        self,
        template: Template,
        launch: Callable[[], Launch],
        on_pulse: Callable[[WorkerProgress], None],
        on_pinned: Callable[[Pinned], None],
    ) -> Exit:
        pipes = Pipes(self._on_line)
        child = self._child = await template.fork(pipes)
        # Nothing may come between reading the pinned slots and being able to hear of their release.
        child.send(launch())
        try:
            if self.ending:
                self.kill()
            async for news in child.news():
                self._heard_at = time.monotonic()
                if isinstance(news, Pinned):
                    on_pinned(news)
                elif isinstance(news, Started):
                    self._changed()
                elif isinstance(news, WorkerProgress):
                    first = news.steps_taken and not self._pulse.steps_taken
                    self._pulse = news
                    on_pulse(news)
                    if first:
                        self._changed()
        finally:
            child.signal(signal.SIGKILL)
            await pipes.drain()
        if child.is_orphan:
            await template.close()  # Else the next generation might be promised a dying template.
        if child.said:
            return child.said
        if self.killed_at and child.code == -signal.SIGKILL and not self._died_first:
            return Exit("stopped", time=time.time())
        exit = exit_by_code(child.code)
        return self._explain(Exit("error", exit.detail, exit.time) if child.code == 0 else exit)

    def unpin(self, slot: int) -> None:
        if self._child and self.exit is None:
            self._child.send(Unpin(slot))

    def report(self) -> WorkerReport:
        pulse = self._pulse
        silent_s = time.monotonic() - self._heard_at if self._heard_at else 0.0
        return WorkerReport(
            self.generation.number,
            self._child.pid if self._child else None,
            pulse.phase,
            pulse.step,
            pulse.steps_taken,
            pulse.metrics,
            pulse.step_s,
            pulse.partition_s,
            pulse.phase_s + silent_s,
            silent_s,
            self.exit,
            spent=pulse.spent,
        )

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
            self._kill_in(max(self._spec.grace, _LEAST_GRACE_S) + 3 * self._pulse.step_s)
        elif dump:
            self._kill_in(_DUMP_S)
        else:
            self.kill()

    def _kill(self) -> None:
        if self._child:
            self._child.signal(signal.SIGKILL)
