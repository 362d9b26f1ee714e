"""The steps of a `Pipeline` program on one worker's devices.

Every worker walks the same schedule and does its own part of it, so no two can wait for each other.
A group waits only for its neighbours, until all meet to share their reports and ballots.
"""

import math
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.collectives import AllGather, Handover, is_ready
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.base import Runner, StepResult, finite_metrics
from podyard_executor.worker.forms.divergence import Skips
from podyard_executor.worker.forms.pipeline import report
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.pipeline.schedule import Schedule, Task, bubble
from podyard_executor.worker.forms.pipeline.stages import StageGroup, differentiable
from podyard_executor.worker.forms.pipeline.watcher import LaunchedTask, Timing, Watcher
from podyard_executor.worker.forms.step.plan import Guard
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_executor.worker.state.arrays import PyTree, StateArray

#: The leaves of each micro-batch, by group.
_Batch = dict[int, list[list[jax.Array]]]


class _Input(NamedTuple):
    """What a task is given: activations for a forward pass, cotangents for a backward one."""

    arrays: list[jax.Array]
    #: The cycle in which the arrays were computed, or 0 if they were read from the data.
    cycle: jax.Array


@dataclass
class _Progress:
    """How much of one step has been launched on a group."""

    #: The cycle of the latest task.
    cycle: jax.Array
    #: The inputs of the tasks that can be launched.
    ready: dict[Task, _Input] = field(default_factory=dict)
    #: The forward pass's inputs, which the backward pass needs again, by partition.
    kept: dict[int, list[jax.Array]] = field(default_factory=dict)
    #: The metrics' sums for each micro-batch so far. Only the last group has any.
    metric_sums: list[jax.Array] = field(default_factory=list)


@dataclass
class _LocalGroup:
    """A group that has at least one of this worker's devices, with its executables and state."""

    group: StageGroup
    programs: dict[str, Executable]
    state: list[jax.Array] = field(default_factory=list)
    #: The gradients of this step's micro-batches so far, added up.
    sums: list[jax.Array] = field(default_factory=list)
    guard: jax.Array = field(init=False)
    progress: _Progress = field(init=False)


class _Launched(NamedTuple):
    """A step in flight, with what it takes to launch it again."""

    batch: _Batch
    ballot: Sequence[float]
    timing: Future[Timing]
    #: Every device's row of the `Reports`.
    rows: jax.Array
    #: Each local group's `Guard` after the step.
    guards: list[jax.Array]


class PipelineRunner(Runner):
    """Runs the tasks of the groups that this worker has devices in.

    Groups wait for each other all through a step, so `exchange` launches the whole schedule.
    """

    lead = 1

    def __init__(self, plan: PipelinePlan, gang: Gang, executables: Executables) -> None:
        self._plan, self._gang, self._executables = plan, gang, executables
        self.partitions = int(plan.program.partitions)
        with sharding.listing_device_counts(plan.device_counts):
            self._groups = plan.groups(gang.devices)
        self._schedule = Schedule(len(self._groups), self.partitions)
        self.tracker = PartitionTracker(
            lambda step, n: plan.batches.indices(step, n % self.partitions)
        )
        names = dict(zip(gang.devices, device_names(gang.devices, gang.peers), strict=True))
        self._metric_names = plan.traced.metric_names
        self._row_width = report.width(len(self._metric_names))
        self._gather = AllGather(executables, self._row_width, np.float32, of_arrays=True)
        #: The groups that this worker has devices in, by number.
        self._local = {
            number: _LocalGroup(group, group.compile(executables))
            for number, group in enumerate(self._groups)
            if set(group.devices) & set(gang.local)
        }
        self._watcher = Watcher(
            self._schedule,
            self.tracker,
            {number: local.group.stages for number, local in self._local.items()},
            {
                number: tuple(names[d] for d in local.group.devices if d in gang.local)
                for number, local in self._local.items()
            },
        )
        #: The links to and from those groups, by the numbers of their source and their target.
        self._handovers = {
            pair: self._handover(*pair)
            for low in range(len(self._groups) - 1)
            for pair in ((low, low + 1), (low + 1, low))
            if self._local.keys() & pair
        }
        self._connected = False
        #: The steps in flight, by number.
        self._launched: dict[int, _Launched] = {}
        #: That of the last finished step.
        self._timing: Timing | None = None
        self._skips = Skips()

    @property
    def arrays(self) -> list[StateArray]:
        """The live state. The arrays of other workers' stages are only shapes."""
        leaves, found = self._plan.manifest.leaves, {}
        for number, group in enumerate(self._groups):
            for own_index, index in enumerate(group.state_indices):
                leaf = leaves[index]
                found[index] = (
                    self._local[number].state[own_index]
                    if number in self._local
                    else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=group.replicated)
                )
        return [found[index] for index in range(len(leaves))]

    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        for local in self._local.values():
            group = local.group
            own = [arrays[index] for index in group.state_indices]
            local.state = self._place_state(
                group, own[: group.param_count], own[group.param_count :]
            )
            local.sums = [_zeros(shape, group.replicated) for shape in group.sums]
            local.guard = _guard(group, Guard.WATCHING)
        self._plan.batches.expect_steps(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        if not self._connected:
            self._connect()
        self._launch_step(step, self._batch, ballot)

    def finish(self, step: int) -> StepResult:
        launched = self._launched.pop(step)
        self._timing = launched.timing.result()
        rows = np.asarray(launched.rows.addressable_data(0), np.float64)
        reports = report.from_rows(rows, len(self._groups[0].devices))
        totals, weights = reports.metric_sums.T
        means = (totals / np.where(weights == 0, 1, weights)).tolist()
        if is_bad := _is_halted(launched):
            self._skip(step, launched.rows, means[0], reports.gradient_squares.sum())
        self._skips.note(step, skipped=is_bad)
        metrics = finite_metrics(zip(self._metric_names, means, strict=True))
        tasks = [2 * self.partitions] * len(self._groups)
        metrics["bubble"] = bubble(tasks, float(reports.last_cycle.max()))
        metrics["bubble_time"] = bubble(reports.busy_s.tolist(), float(reports.step_s.max()))
        # Stages differ in size, so a worker that takes longer than another is no straggler.
        return StepResult(metrics, reports.ballots, partition_s=0.0, warnings=self._skips.warnings)

    def has_data(self, timeout_s: float) -> bool:
        return self._batches.is_ready(timeout_s)

    def has_result(self, step: int) -> bool:
        launched = self._launched[step]
        return all(map(is_ready, launched.guards)) and not _is_halted(launched)

    def _launch_step(self, step: int, batch: _Batch, ballot: Sequence[float]) -> None:
        for local in self._local.values():
            local.progress = _Progress(_zeros(_cycle_shape(local.group), local.group.by_rows))
        for partition, leaves in enumerate(batch.get(0, ())):
            progress = self._local[0].progress
            progress.ready[Task(0, partition, backward=False)] = _Input(leaves, progress.cycle)
        cycles: list[list[LaunchedTask]] = []
        for cycle in self._schedule.cycles:
            own = {t: self._launch(step, t, batch) for t in cycle if t.group in self._local}
            for task in cycle:
                self._pass_on(task, own[task][1] if task in own else None)
            cycles.append([launched for launched, _ in own.values()])
        timing = self._watcher.follow(step, cycles)
        # Times are known only afterwards, so each step but a generation's first has earlier ones.
        rows = self._gather_reports(ballot, self._timing or timing.result())
        self._update(rows)
        guards = [local.guard for local in self._local.values()]
        self._launched[step] = _Launched(batch, ballot, timing, rows, guards)

    def _gather_reports(self, ballot: Sequence[float], timing: Timing) -> jax.Array:
        shards: list[jax.Array] = []
        for number, local in self._local.items():
            group, progress = local.group, local.progress
            row = np.array([*ballot, timing.busy_s[number], timing.step_s], np.float32)
            from_host = sharding.place(np.tile(row, (len(group.devices), 1)), group.by_rows)
            arguments = from_host, progress.cycle, local.sums, progress.metric_sums
            shards += [s.data for s in local.programs["report"](*arguments).addressable_shards]
        return self._gather.of_shards(shards)

    def _update(self, rows: jax.Array) -> None:
        for local in self._local.values():
            group = local.group
            own = [s.data for s in rows.addressable_shards if s.device in group.devices]
            seen = jax.make_array_from_single_device_arrays(rows.shape, group.replicated, own)
            update = local.programs["update"]
            local.state, local.sums, local.guard = update(
                local.state, local.sums, seen, local.guard
            )

    def _skip(self, step: int, rows: jax.Array, loss: float, gradient_squares: float) -> None:
        """Go on from a step that is not finite, or raise a `WorkerFault` if it has diverged.

        The state is still as it was before that step, so the later steps in flight are taken again.
        """
        if math.isfinite(gradient_squares) or not (
            self._skips.may_skip and self._optimizer_skips(loss)
        ):
            raise self._skips.fault(step, loss, "the gradient")
        for local in self._local.values():
            local.guard = _guard(local.group, Guard.EXCUSED)
        self._update(rows)
        for number, later in list(self._launched.items()):
            self._launch_step(number, later.batch, later.ballot)

    def _optimizer_skips(self, loss: float) -> bool:
        """Whether all stages' optimizers keep their state finite when the gradients are not."""
        answers: dict[jax.Device, list[float]] = {}
        for local in self._local.values():
            if "trial" not in local.programs:
                local.programs |= local.group.compile(self._executables, ["trial"])
            given = np.array([math.nan, loss], np.float32)
            answer = local.programs["trial"](local.state, local.sums, given).addressable_data(0)
            answers |= dict.fromkeys(local.group.devices, [float(answer)] * self._row_width)
        return bool(self._gather([answers[device] for device in self._gang.local]).all())

    def _place_state(
        self, group: StageGroup, params: list[StateArray], opt_state: list[StateArray]
    ) -> list[jax.Array]:
        """Put a group's state on its devices. Arrays that are `None` are initialised there."""

        def own(made: PyTree) -> PyTree:
            return made[group.stages.start : group.stages.stop]

        shardings = [group.replicated] * len(params)
        layout, init = sharding.MeshLayout(group.mesh, shardings, group.by_rows), self._plan.init
        params = sharding.place_state(
            params, shardings, lambda: init.run(layout, self._executables, group.name, own)
        )
        init_opt_state = jax.jit(group.init_opt_state, out_shardings=group.replicated)
        shardings = [group.replicated] * len(opt_state)
        return params + sharding.place_state(opt_state, shardings, lambda: init_opt_state(params))

    def _load(self, step: int) -> _Batch:
        """Read each micro-batch's leaves, by group. Only the first and the last need any."""
        batches, size = self._plan.batches, self._plan.program.batch_size // self.partitions

        def partition(group: StageGroup, first: int) -> list[jax.Array]:
            def read(rows: range) -> PyTree:
                return batches.read(step, range(first + rows.start, first + rows.stop))

            return sharding.global_batch(read, size, [group.by_rows] * fields)

        fields = len(jax.tree.leaves(batches.shapes))
        return {
            number: [partition(local.group, index * size) for index in range(self.partitions)]
            for number, local in self._local.items()
            if local.group.is_first or local.group.is_last
        }

    def _launch(self, step: int, task: Task, batch: _Batch) -> tuple[LaunchedTask, list[jax.Array]]:
        """Returns the task's result too."""
        local = self._local[task.group]
        group, progress = local.group, local.progress
        given, made_in = progress.ready.pop(task)
        cycles, params = [progress.cycle, made_in], local.state[: group.param_count]
        samples = batch[task.group][task.partition] if group.is_last else []
        rest = samples, np.array([step, task.partition], np.uint32)
        if task.backward:
            inputs = progress.kept.pop(task.partition)
            progress.cycle, (local.sums, result) = local.programs["backward"](
                cycles, local.sums, given, params, inputs, *rest
            )
        else:
            progress.kept[task.partition] = given
            progress.cycle, result = local.programs["forward"](cycles, params, given, *rest)
        return LaunchedTask(task, cycles, progress.cycle), list(result)

    def _pass_on(self, task: Task, result: list[jax.Array] | None) -> None:
        """Hand a task's result to the task after it. `result` is `None` if it ran elsewhere."""
        following, local = self._schedule.after(task), self._local.get(task.group)
        if following is None:
            return
        if following.group == task.group and local:
            # The last group turns round: its backward pass starts from its own loss.
            local.progress.metric_sums += result or ()
            local.progress.ready[following] = _Input([], local.progress.cycle)
        elif handover := self._handovers.get((task.group, following.group)):
            message = [*(result or ()), local.progress.cycle] if local else None
            if received := handover(message):
                ready = self._local[following.group].progress.ready
                ready[following] = _Input(received[:-1], received[-1])

    def _message_shapes(self, source: int, target: int) -> list[jax.ShapeDtypeStruct]:
        """The shapes of what one group sends a neighbour. The last array holds the cycle."""
        group = self._groups[source]
        arrays = group.outputs if target > source else differentiable(group.inputs)
        return [*arrays, _cycle_shape(group)]

    def _handover(self, source: int, target: int) -> Handover:
        one, other = self._groups[source], self._groups[target]
        name = f"{one.name}-to-{other.name}"
        shapes = self._message_shapes(source, target)
        return Handover(self._executables, name, shapes, one.by_rows, other.by_rows)

    def _connect(self) -> None:
        """Open every connection before the first task, by sending zeros over it.

        Gloo connects at first use, and would time out on a group that is still busy by then.
        """
        for (source, target), handover in self._handovers.items():
            rows = self._groups[source].by_rows
            blanks = [_zeros(shape, rows) for shape in self._message_shapes(source, target)]
            jax.block_until_ready(handover(blanks if source in self._local else None))
        self._gather([[0] * self._row_width] * len(self._gang.local))
        self._connected = True


def _zeros(like: jax.ShapeDtypeStruct, spread: jax.sharding.NamedSharding) -> jax.Array:
    return sharding.place(np.zeros(like.shape, like.dtype), spread)


def _cycle_shape(group: StageGroup) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct((len(group.devices),), np.int32)


def _guard(group: StageGroup, guard: Guard) -> jax.Array:
    return sharding.place(np.array(guard, np.int32), group.replicated)


def _is_halted(launched: _Launched) -> bool:
    return bool(np.asarray(launched.guards[0].addressable_data(0)) == Guard.HALTED)
