"""The steps of a `Pipeline` program on one worker's devices.

Every worker walks the same schedule and does its own part of it, so no two can wait for each other.
A group waits only for its neighbours, until all meet to share their reports and ballots.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.collectives import AllGather, Handover
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.base import VOTES, Runner, StepResult, finite_metrics
from podyard_executor.worker.forms.divergence import Skips
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.pipeline.report import GroupReport
from podyard_executor.worker.forms.pipeline.schedule import Schedule, Task, bubble
from podyard_executor.worker.forms.pipeline.stages import StageGroup, differentiable
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_executor.worker.state.arrays import PyTree, StateArray
from podyard_proto.output import Stage, StageState


class _Input(NamedTuple):
    """What a task is given: activations for a forward pass, cotangents for a backward one."""

    arrays: list[jax.Array]
    #: The cycle in which the arrays were computed, or 0 if they were read from the data.
    cycle: int


@dataclass
class _Progress:
    """A group's progress through one step."""

    #: The inputs of the tasks that are ready to run.
    ready: dict[Task, _Input] = field(default_factory=dict)
    #: The forward pass's inputs, which the backward pass needs again, by partition.
    kept: dict[int, list[jax.Array]] = field(default_factory=dict)
    #: The metrics' sums for each micro-batch so far. Only the last group has any.
    metric_sums: list[jax.Array] = field(default_factory=list)
    tasks: int = 0
    cycle: int = 0
    busy_s: float = 0


@dataclass
class _LocalGroup:
    """A group that has at least one of this worker's devices, with its executables and state."""

    group: StageGroup
    programs: dict[str, Executable]
    #: The names of this worker's devices in the group.
    devices: tuple[str, ...]
    state: list[jax.Array] = field(default_factory=list)
    #: The gradients of this step's micro-batches so far, added up.
    sums: list[jax.Array] = field(default_factory=list)
    progress: _Progress = field(default_factory=_Progress)


class PipelineRunner(Runner):
    """Runs the tasks of the groups that this worker has devices in.

    Groups wait for each other all through a step, so the whole schedule runs within `exchange`.
    """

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
        self._row_width = VOTES + GroupReport.width(len(self._metric_names))
        self._gather = AllGather(executables, self._row_width, np.float32)
        #: The groups that this worker has devices in, by number.
        self._local = {
            number: _LocalGroup(
                group, group.compile(executables), tuple(map(names.__getitem__, own))
            )
            for number, group in enumerate(self._groups)
            if (own := [device for device in group.devices if device in gang.local])
        }
        #: The links to and from those groups, by the numbers of their source and their target.
        self._handovers = {
            pair: self._handover(*pair)
            for low in range(len(self._groups) - 1)
            for pair in ((low, low + 1), (low + 1, low))
            if self._local.keys() & pair
        }
        self._connected = False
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
        self._plan.batches.expect_steps(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()
        for local in self._local.values():
            local.progress = _Progress()
            self._track_stages(local, "idle")
        for partition, leaves in enumerate(self._batch.get(0, ())):
            self._make_ready(step, Task(0, partition, backward=False), leaves, 0)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        if not self._connected:
            self._connect()
        began = time.monotonic()
        for cycle in self._schedule.cycles:
            results = self._run(step, [task for task in cycle if task.group in self._local])
            for task in cycle:
                self._pass_on(step, task, results.get(task))
        rows: dict[jax.Device, list[float]] = {}
        for local in self._local.values():
            row = [*ballot, *self._report(local, began).to_row()]
            rows |= dict.fromkeys(local.group.devices, row)
        gathered = self._gather([rows[device] for device in self._gang.local])
        one_of_each_group = gathered[:: len(self._groups[0].devices), VOTES:]
        self._reports = [GroupReport.from_row(row) for row in one_of_each_group.tolist()]
        self._ballots = gathered[:, :VOTES]

    def finish(self, step: int) -> StepResult:
        reports = self._reports
        totals, weights = reports[-1].metric_sums.T
        weights[weights == 0] = 1  # The batch may be nothing but padding.
        means, scale = (totals / weights).tolist(), 1 / weights[0]
        norm = sum(report.gradient_squares for report in reports) ** 0.5 * scale
        if is_bad := not (math.isfinite(means[0]) and math.isfinite(norm)):
            if math.isfinite(norm) or not (
                self._skips.may_skip and self._optimizer_skips(means[0])
            ):
                raise self._skips.fault(step, means[0], "the gradient")
            scale = math.nan  # Each stage has its own optimizer, and all must skip together.
        elif (most := self._plan.program.clip_norm) and norm > most:
            scale *= most / norm
        self._skips.note(step, skipped=is_bad)
        scale_and_loss = np.array([scale, means[0]], np.float32)
        for local in self._local.values():
            update = local.programs["update"]
            local.state, local.sums = update(local.state, local.sums, scale_and_loss)
        metrics = finite_metrics(zip(self._metric_names, means, strict=True))
        metrics["bubble"] = bubble([r.tasks for r in reports], max(r.last_cycle for r in reports))
        metrics["bubble_time"] = bubble([r.busy_s for r in reports], max(r.step_s for r in reports))
        # Stages differ in size, so a worker that takes longer than another is no straggler.
        return StepResult(metrics, self._ballots, partition_s=0.0, warnings=self._skips.warnings)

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

    def _load(self, step: int) -> dict[int, list[list[jax.Array]]]:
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

    def _run(self, step: int, tasks: list[Task]) -> dict[Task, list[jax.Array]]:
        """Run this worker's tasks of one cycle side by side, and wait for them."""
        results, began = {}, {}
        for task in tasks:
            local = self._local[task.group]
            self._track_stages(local, "running")
            self.tracker.processing(self._schedule.number(task))
            began[task] = time.monotonic()
            results[task] = self._launch(step, task, local)
        for task in tasks:
            local = self._local[task.group]
            jax.block_until_ready((results[task], local.sums))
            local.progress.busy_s += time.monotonic() - began[task]
            local.progress.tasks += 1
            self.tracker.complete([self._schedule.number(task)])
            is_done = local.progress.tasks == 2 * self.partitions
            self._track_stages(local, "complete" if is_done else "idle")
        return results

    def _launch(self, step: int, task: Task, local: _LocalGroup) -> list[jax.Array]:
        group, progress = local.group, local.progress
        given, made_in = progress.ready.pop(task)
        progress.cycle = max(progress.cycle, made_in) + 1
        params = local.state[: group.param_count]
        counter = np.array([step, task.partition], np.uint32)
        batch = self._batch[task.group][task.partition] if group.is_last else []
        if task.backward:
            inputs = progress.kept.pop(task.partition)
            backward = local.programs["backward"]
            local.sums, result = backward(local.sums, given, params, inputs, batch, counter)
        else:
            progress.kept[task.partition] = given
            result = local.programs["forward"](params, given, batch, counter)
        return list(result)

    def _pass_on(self, step: int, task: Task, result: list[jax.Array] | None) -> None:
        """Hand a task's result to the task after it. `result` is `None` if it ran elsewhere."""
        following, local = self._schedule.after(task), self._local.get(task.group)
        if following is None:
            return
        if following.group == task.group and local:
            # The last group turns round: its backward pass starts from its own loss.
            local.progress.metric_sums += result or ()
            self._make_ready(step, following, [], local.progress.cycle)
        elif handover := self._handovers.get((task.group, following.group)):
            # The cycle's number travels with the result, so that the reported bubble is measured
            # from what really happened, not read off the schedule.
            message = None
            if local:
                message = [*(result or ()), _cycle_array(local.group, local.progress.cycle)]
            if received := handover(message):
                cycle = int(np.asarray(received[-1].addressable_data(0))[0])
                self._make_ready(step, following, received[:-1], cycle)

    def _make_ready(self, step: int, task: Task, arrays: list[jax.Array], cycle: int) -> None:
        local, schedule = self._local[task.group], self._schedule
        local.progress.ready[task] = _Input(arrays, cycle)
        needs = [schedule.number(before)] if (before := schedule.before(task)) else []
        self.tracker.ready(
            step,
            schedule.number(task),
            local.devices[0],
            needs,
            stage=local.group.stages.start,
            backward=task.backward,
        )

    def _report(self, local: _LocalGroup, began: float) -> GroupReport:
        progress, step_s = local.progress, time.monotonic() - began
        on_device = local.programs["squares"](local.sums, np.zeros(2, np.uint32))
        metric_sums = np.zeros((len(self._metric_names), 2))
        for part in progress.metric_sums:
            metric_sums += np.asarray(part.addressable_data(0))
        squares = float(np.asarray(on_device.addressable_data(0)))
        return GroupReport(
            progress.tasks, progress.cycle, progress.busy_s, step_s, squares, metric_sums
        )

    def _message_shapes(self, source: int, target: int) -> list[jax.ShapeDtypeStruct]:
        """The shapes of what one group sends a neighbour. The last array holds the cycle."""
        group = self._groups[source]
        cycle = jax.ShapeDtypeStruct((len(group.devices),), np.int32)
        return [*(group.outputs if target > source else differentiable(group.inputs)), cycle]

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

    def _track_stages(self, local: _LocalGroup, state: StageState) -> None:
        for stage in local.group.stages:
            self.tracker.stages[stage] = Stage(stage, state, local.devices)


def _zeros(like: jax.ShapeDtypeStruct, spread: jax.sharding.NamedSharding) -> jax.Array:
    return sharding.place(np.zeros(like.shape, like.dtype), spread)


def _cycle_array(group: StageGroup, cycle: int) -> jax.Array:
    return sharding.place(np.full(len(group.devices), cycle, np.int32), group.by_rows)
