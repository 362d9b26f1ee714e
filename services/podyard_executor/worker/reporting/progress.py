"""Progress reports: what a worker tells its executor of its phase and its steps."""

import collections
import os
import statistics
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from podyard_executor.common.protocol import Launch, Stepped, WorkerEnded, WorkerProgress
from podyard_executor.worker.reporting.channel import Channel
from podyard_executor.worker.reporting.profiler import profiler
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_proto.accounting import Spent
from podyard_proto.hosts import Exit, Phase
from podyard_proto.output import Outcome, Partition, Row

if TYPE_CHECKING:  # It imports JAX, which a script that only reports may not have.
    from podyard_executor.worker.reporting.partitions import PartitionTracker

_REPORT_EVERY_S = 0.1
#: The list of partitions is long, so only some reports carry it.
_PARTITIONS_EVERY_S = 1.0
#: A report gives the median times of this many steps.
_RECENT_STEPS = 15


@dataclass(frozen=True)
class Workload:
    """What stays the same in all of a generation's steps. The defaults mean "not yet known"."""

    #: The number of steps at which the job is finished.
    steps: int = 0
    partitions: int = 0
    batch_size: int = 0
    device_names: Sequence[str] = ()
    #: Counting may take long, so it is not called until the first step has been reported.
    step_flops: Callable[[], float] = lambda: 0
    tracker: "PartitionTracker | None" = None
    #: Devices run behind the loop, and it is their phase that shows which worker holds up a step.
    device_phase: Callable[[], Phase | None] = lambda: None


class StepReport(NamedTuple):
    """What a worker measured in one step."""

    metrics: dict[str, float | None]
    step_s: float
    #: This worker's time for one partition.
    partition_s: float
    outcome: Outcome
    #: How many partitions each device computed, in the order of `Workload.device_names`.
    partitions_per_device: Sequence[int]
    #: For the job's status, by topic.
    warnings: Mapping[str, str]


class _CurrentPhase(NamedTuple):
    name: Phase
    since: float


class ProgressReporter:
    """Gathers a worker's phases and steps, and sends them to the executor from its own thread.

    Reports go out even while a step is stuck, which is how a hang is noticed.
    """

    def __init__(self, channel: Channel, launch: Launch, *, leads: bool | None = None) -> None:
        self._channel, self._generation = channel, launch.generation
        #: All ranks have the same metrics, so one alone reports the job's progress: usually rank 0.
        self._leads = launch.rank == 0 if leads is None else leads
        self._lock = threading.Lock()
        self._workload = Workload()
        self._phase = _CurrentPhase("starting", time.monotonic())
        self._seconds_by_phase: dict[Phase, float] = collections.defaultdict(float)
        self._step = launch.generation.source.step if launch.generation.source else 0
        self._steps_taken = 0
        self._stepping_s = 0.0
        self._recent: collections.deque[StepReport] = collections.deque(maxlen=_RECENT_STEPS)
        self._metrics: dict[str, float | None] = {}
        self._warnings: Mapping[str, str] = {}
        #: The stopwatch as of the last finished step. Time in a step that fails is not in it.
        self._spent: Spent | None = None
        self._unsent_rows: list[Row] = []
        self._unsent_history: list[Row] = []
        #: How many steps since the last report had each `partitions_per_device`. The report adds
        #: them to `_partitions_by_device`, so that no step has to loop over all devices.
        self._unsent_splits: collections.Counter[tuple[int, ...]] = collections.Counter()
        self._partitions_by_device: collections.Counter[str] = collections.Counter()
        self._partitions_sent_at = time.monotonic()

    def start(self) -> None:
        """Start the thread. It ends the process if the executor goes."""
        threading.Thread(target=self._send_for_ever, name="progress", daemon=True).start()

    def enter(self, phase: Phase) -> None:
        """Begin a phase. Entering the present one again shows that the worker is not hung."""
        before, now = self._phase, time.monotonic()
        self._seconds_by_phase[before.name] += now - before.since
        self._phase = _CurrentPhase(phase, now)
        if phase == "saving":
            stopwatch.switch("saving")
            # No step before a snapshot is taken again, so their rows must outlive this process.
            self._send_history()
        elif phase != "starting":
            is_repeat = self._step < self._generation.reached
            stopwatch.switch("repeated" if is_repeat else "productive")

    def restored(self, step: int, workload: Workload, warnings: Mapping[str, str]) -> None:
        """Record that the worker has its state, and is ready to take the step after `step`."""
        with self._lock:
            self._step, self._workload, self._warnings = step, workload, warnings

    def stepped(self, report: StepReport) -> None:
        self.stepped_to(self._step + 1, report, time.time(), stopwatch.read())

    def stepped_to(self, step: int, report: StepReport, at: float, spent: Spent) -> None:
        """Record a step that was finished at some earlier time, or more metrics of the last."""
        with self._lock:
            is_first = not self._steps_taken
            if is_first or step != self._step:
                self._steps_taken += 1
                self._stepping_s += report.step_s
            self._step, self._spent = step, spent
            # Merging keeps an evaluation's metrics until the next evaluation.
            self._metrics = self._metrics | report.metrics
            self._warnings = report.warnings
            self._recent.append(report)
            number = self._generation.number
            row = Row(step, at, number, report.metrics, report.outcome)
            self._unsent_history.append(row)
            if self._leads:
                self._unsent_rows.append(row)
                self._unsent_splits[tuple(report.partitions_per_device)] += 1
        profiler.note_step(step)
        if is_first:
            self.send()  # A recovery is over at its first step, so that is reported at once.
            self._log_first_step()

    def end(self, exit: Exit) -> None:
        """Send a last report, and the reason why the worker is about to exit."""
        if exit.kind in ("finished", "stopped"):
            self._spent = stopwatch.read()
        self.send()
        self._channel.send(WorkerEnded(exit))

    def send(self) -> None:
        """Send a report now."""
        self._send_history()
        workload, tracker = self._workload, self._workload.tracker
        flops = workload.step_flops() if self._steps_taken > 1 and self._leads else 0
        tracked = self._partitions_if_due()
        with self._lock:
            phase, recent = self._phase, self._recent
            if phase.name in ("computing", "reducing"):
                phase = phase._replace(name=workload.device_phase() or phase.name)
            rows, self._unsent_rows = self._unsent_rows, []
            for split, steps in self._unsent_splits.items():
                for device, count in zip(self._workload.device_names, split, strict=True):
                    self._partitions_by_device[device] += steps * count
            self._unsent_splits.clear()
            self._channel.send(
                WorkerProgress(
                    phase=phase.name,
                    phase_s=time.monotonic() - phase.since,
                    step=self._step,
                    steps_taken=self._steps_taken,
                    metrics=self._metrics,
                    step_s=statistics.median([step.step_s for step in recent] or [0.0]),
                    partition_s=statistics.median([step.partition_s for step in recent] or [0.0]),
                    partitions=self._workload.partitions,
                    rows=rows,
                    steps=self._workload.steps,
                    mean_step_s=self._stepping_s / max(self._steps_taken, 1),
                    partitions_by_device=self._partitions_by_device,
                    warnings=dict(self._warnings),
                    tracked=tracked,
                    batch_size=self._workload.batch_size,
                    step_flops=flops,
                    spent=self._spent,
                    data_wait_s=stopwatch.time_in("data"),
                    stages=list(tracker.stages.values()) if tracker and tracked else [],
                )
            )

    def _send_history(self) -> None:
        with self._lock:
            if rows := self._unsent_history:
                self._unsent_history = []
                self._channel.send(Stepped(rows))

    def _partitions_if_due(self) -> list[Partition]:
        tracker = self._workload.tracker
        if not tracker or time.monotonic() < self._partitions_sent_at + _PARTITIONS_EVERY_S:
            return []
        tracked, self._partitions_sent_at = tracker.report(), time.monotonic()
        return tracked

    def _log_first_step(self) -> None:
        self.enter(self._phase.name)  # This adds the present phase's time to its total.
        if self._leads:
            phases = ", ".join(f"{name} {s:.3f} s" for name, s in self._seconds_by_phase.items())
            print(f"podyard: took its first step: {phases}", file=sys.stderr)

    def _send_for_ever(self) -> None:
        try:
            while True:
                time.sleep(_REPORT_EVERY_S)
                self.send()
        except OSError:
            os._exit(1)  # The executor is gone.
