"""Following a pipeline's tasks as the devices get to them, for its timings and its reports."""

import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import jax

from podyard_executor.worker.forms.pipeline.schedule import Schedule, Task
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_proto.output import Stage, StageState


class LaunchedTask(NamedTuple):
    task: Task
    #: Small arrays that are ready when the task can begin, and when it has ended.
    before: list[jax.Array]
    after: jax.Array


class Timing(NamedTuple):
    """One step by this worker's clock."""

    #: By the group's number.
    busy_s: dict[int, float]
    step_s: float


class Watcher:
    """Waits for launched tasks on a thread of its own, so that launching need not."""

    def __init__(
        self,
        schedule: Schedule,
        tracker: PartitionTracker,
        stages: Mapping[int, range],
        devices: Mapping[int, tuple[str, ...]],
    ) -> None:
        """`stages` and `devices` are those of each group that this worker has devices in."""
        self._schedule, self._tracker = schedule, tracker
        self._stages, self._devices = stages, devices
        self._thread = ThreadPoolExecutor(1, "pipeline")

    def follow(self, step: int, cycles: Sequence[list[LaunchedTask]]) -> Future[Timing]:
        return self._thread.submit(self._follow, step, cycles)

    def _follow(self, step: int, cycles: Sequence[list[LaunchedTask]]) -> Timing:
        began, busy_s = time.monotonic(), dict.fromkeys(self._stages, 0.0)
        last = {launched.task.group: launched.task for cycle in cycles for launched in cycle}
        for group in self._stages:
            self._mark(group, "idle")
        for cycle in cycles:
            started = [self._await_start(step, launched) for launched in cycle]
            for (task, _, after), since in zip(cycle, started, strict=True):
                jax.block_until_ready(after)
                busy_s[task.group] += time.monotonic() - since
                self._tracker.complete([self._schedule.number(task)])
                self._mark(task.group, "complete" if task == last[task.group] else "idle")
        return Timing(busy_s, time.monotonic() - began)

    def _await_start(self, step: int, launched: LaunchedTask) -> float:
        jax.block_until_ready(launched.before)
        task, schedule = launched.task, self._schedule
        self._tracker.ready(
            step,
            schedule.number(task),
            self._devices[task.group][0],
            [schedule.number(before)] if (before := schedule.before(task)) else [],
            stage=self._stages[task.group].start,
            backward=task.backward,
        )
        self._tracker.processing(schedule.number(task))
        self._mark(task.group, "running")
        return time.monotonic()

    def _mark(self, group: int, state: StageState) -> None:
        for stage in self._stages[group]:
            self._tracker.stages[stage] = Stage(stage, state, self._devices[group])
