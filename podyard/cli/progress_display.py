"""Showing a job as it runs: a progress bar on a terminal, and plain lines elsewhere."""

import asyncio
import contextlib
import sys
import time
from typing import TextIO

import msgspec
from nats.aio.msg import Msg
from rich import progress as bars

from podyard.cli.describe import log_line, metrics_line, run_time, start_time
from podyard.cli.output import console, note, print_json, printable, say
from podyard.client import AsyncClient
from podyard_proto import subjects
from podyard_proto.job_verbs import JobStatus
from podyard_proto.output import Progress
from podyard_proto.parsing import format_duration
from podyard_proto.states import ENDED
from podyard_shared import bus

#: Without a terminal, a line of progress is printed this often.
PLAIN_INTERVAL_S = 5.0


class Display:
    """The live view of one job: its progress bar, its changes of state and its output.

    Progress and remarks go to standard error, and the job's own lines to `output`.
    """

    def __init__(self, output: TextIO) -> None:
        self._output = output
        self._screen = console(stderr=True)
        self._bar = bars.Progress(
            bars.SpinnerColumn(),
            bars.TextColumn("{task.description}", markup=False),
            bars.BarColumn(bar_width=30),
            bars.TextColumn("{task.fields[figures]}", markup=False),
            console=self._screen,
            disable=not self._screen.is_interactive,
            redirect_stdout=False,
            refresh_per_second=5,
        )
        self._task = self._bar.add_task("pending", total=None, figures="")
        self._status_line = ""
        self._warnings: tuple[str, ...] = ()
        self._printed_at = 0.0
        self._generation = 0

    def __enter__(self) -> "Display":
        if not self._bar.disable:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def line(self, text: str) -> None:
        if self._output.isatty() and not self._bar.disable:
            self._screen.print(printable(text), soft_wrap=True)
        elif self._output is sys.stdout:
            say(text)
        else:
            note(text)

    def status(self, status: JobStatus) -> None:
        eta = start_time(status) if status.state == "pending" and status.start_eta_s else ""
        starts = f"; starts in {eta}" if eta else ""
        self._bar.update(self._task, description=status.state + starts)
        if status.state in ENDED:
            if status.steps or status.step:
                self._show(status.step, status.steps, metrics_line(status.metrics))
        elif line := _status_line(status):
            if line != self._status_line:
                self._remark(line + starts)
            self._status_line = line
        for warning in status.warnings:
            if warning not in self._warnings:
                self._remark(f"warning: {warning}")
        self._warnings = status.warnings

    def progress(self, progress: Progress) -> None:
        figures = metrics_line(progress.metrics)
        # A generation's first step also compiles and connects, so it says little of the rest.
        if progress.generation == self._generation and progress.steps:
            left = max(progress.steps - progress.step, 0) * progress.step_s
            figures += f"  {format_duration(left)} left"
        self._generation = progress.generation
        self._show(progress.step, progress.steps, figures)
        if self._bar.disable and time.monotonic() - self._printed_at > PLAIN_INTERVAL_S:
            self._printed_at = time.monotonic()
            note(f"step {_out_of(progress.step, progress.steps)}  {figures}")

    def _show(self, step: int, steps: int | None, figures: str) -> None:
        figures = printable(f"{_out_of(step, steps)}  {figures}")
        self._bar.update(self._task, completed=step, total=steps or None, figures=figures)

    def _remark(self, text: str) -> None:
        if self._bar.disable:
            note(text)
        else:
            self._screen.print(printable(text), style="dim", soft_wrap=True)


async def follow(client: AsyncClient, job_id: str, output: TextIO) -> JobStatus:
    """Show the job until it ends, and return its final status."""

    async def on_progress(message: Msg) -> None:
        with contextlib.suppress(msgspec.DecodeError):
            display.progress(msgspec.json.decode(message.data, type=Progress))

    async def show_logs() -> None:
        async for line in client.logs(job_id, follow=True):
            display.line(log_line(line))

    async def show_status() -> JobStatus:
        async for status in client.watch(job_id):
            display.status(status)
        return status

    with Display(output) as display:
        subject = subjects.progress(client.user, job_id)
        subscription = await (await client.bus()).subscribe(subject, cb=on_progress)
        logs, final = asyncio.create_task(show_logs()), asyncio.create_task(show_status())
        try:
            await asyncio.gather(logs, final)
        finally:
            await bus.cancel(logs, final)
            with contextlib.suppress(*bus.BUS_ERRORS):
                await subscription.unsubscribe()
    return final.result()


def print_outcome(status: JobStatus, json: bool) -> None:
    if json:
        print_json(status)
        return
    words = [f"{status.job_id} {status.state}"]
    if took := run_time(status):
        words.append(f"after {took}")
    if status.steps or status.step:
        words.append(f"at step {status.step}")
    if status.state == "completed":
        say(": ".join(filter(None, (" ".join(words), metrics_line(status.metrics)))))
    else:
        note(": ".join(filter(None, (" ".join(words), status.reason.rstrip()))))
    if status.checkpoint:
        say(f"checkpoint: {status.checkpoint}")
    if status.best_checkpoint:
        say(f"best checkpoint: {status.best_checkpoint}")


def _out_of(step: int, steps: int | None) -> str:
    """A script may report its steps with no total."""
    return f"{step}/{steps}" if steps else str(step)


def _status_line(status: JobStatus) -> str:
    """A job's state in one line; empty for the passing states that would only be noise."""
    if status.state != "running":
        return f"{status.state}: {status.reason}" if status.reason else ""
    if not status.workers or any(worker.state != "active" for worker in status.workers):
        return ""
    hosts = [worker.host for worker in status.workers]
    where = ", ".join(hosts) if len(hosts) <= 8 else f"{len(hosts)} hosts"
    return f"generation {status.generation} is running on {where}"
