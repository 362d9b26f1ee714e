"""The steps of a `Pipeline` program on one worker's devices.

Every worker walks the same schedule and does its own part of it, so no two can wait for each other.
A group waits only for its neighbours, until all meet to add up the step's figures and votes.
"""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.collectives import AllGather, Handover
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang, collective
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms.base import VOTES, Runner, StepResult
from podyard_executor.worker.forms.pipeline.plan import PipelinePlan
from podyard_executor.worker.forms.pipeline.schedule import Schedule, Task, bubble
from podyard_executor.worker.forms.pipeline.stages import Group, floats
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_proto.output import Stage, StageState

#: What a group says of a step, before its metrics: tasks, last slot, busy time, time, squares.
_FIGURES = 5


@dataclass
class _Work:
    """A group's progress through one step."""

    #: By task: what it is given, and the slot in which that was made.
    given: dict[Task, tuple[list[Any], int]] = field(default_factory=dict)
    #: By partition: the inputs that the backward pass needs again.
    kept: dict[int, list[Any]] = field(default_factory=dict)
    tallies: list[Any] = field(default_factory=list)
    tasks: int = 0
    slot: int = 0
    busy_s: float = 0


@dataclass
class _Local:
    """A group that has a device of this worker's."""

    group: Group
    programs: dict[str, Executable]
    devices: tuple[str, ...]
    state: list[Any] = field(default_factory=list)
    sums: list[Any] = field(default_factory=list)
    work: _Work = field(default_factory=_Work)


class PipelineRunner(Runner):
    def __init__(self, plan: PipelinePlan, gang: Gang, executables: Executables) -> None:
        self._plan, self._gang, self._executables = plan, gang, executables
        self.partitions = int(plan.program.partitions)
        with sharding.explained(plan.device_counts):
            self._groups = plan.groups(gang.devices)
        self._schedule = Schedule(len(self._groups), self.partitions)
        self.tracker = PartitionTracker(
            lambda step, n: plan.batches.indices(step, n % self.partitions)
        )
        names = dict(zip(gang.devices, device_names(gang.devices, gang.peers), strict=True))
        self._gather = AllGather(executables, VOTES + _FIGURES + 2 * len(plan.metrics), np.float32)
        self._local = {
            number: _Local(group, group.compile(executables), tuple(map(names.__getitem__, own)))
            for number, group in enumerate(self._groups)
            if (own := [device for device in group.devices if device in gang.local])
        }
        self._handovers = {
            pair: self._handover(*pair)
            for low in range(len(self._groups) - 1)
            for pair in ((low, low + 1), (low + 1, low))
            if self._local.keys() & pair
        }
        self._connected = False

    @property
    def arrays(self) -> list[Any]:
        """Those of other workers' stages are mere shapes."""
        leaves, found = self._plan.manifest.leaves, {}
        for number, group in enumerate(self._groups):
            for at, place in enumerate(group.places):
                leaf = leaves[place]
                found[place] = (
                    self._local[number].state[at]
                    if number in self._local
                    else jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=group.whole)
                )
        return [found[place] for place in range(len(leaves))]

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        for local in self._local.values():
            group = local.group
            own = [arrays[place] for place in group.places]
            local.state = self._state_of(group, own[: group.parameters], own[group.parameters :])
            local.sums = [_zeros(like, group.whole) for like in group.sums]
        self._plan.batches.expect(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()
        for local in self._local.values():
            local.work = _Work()
            self._show(local, "idle")
        for partition, leaves in enumerate(self._batch.get(0, ())):
            self._give(step, Task(0, partition, backward=False), leaves, 0)

    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[Any]:
        with collective():
            if not self._connected:
                self._connect()
            began = time.monotonic()
            for slot in self._schedule.slots:
                results = self._run(step, [task for task in slot if task.group in self._local])
                for task in slot:
                    self._pass_on(step, task, results.get(task))
            rows = {
                device: [*ballot, *figures]
                for local in self._local.values()
                for figures in [self._figures(local, began)]
                for device in local.group.devices
            }
        gathered = self._gather([rows[device] for device in self._gang.local])
        self._said = gathered[:: len(self._groups[0].devices), VOTES:].astype(float)
        return gathered[:, :VOTES]

    def update(self, step: int) -> StepResult:
        tasks, slots, busy_s, step_s, squares = self._said[:, :_FIGURES].T.tolist()
        totals, weights = self._said[-1, _FIGURES:].reshape(-1, 2).T
        weights[weights == 0] = 1  # A batch of nothing but padding.
        means, scale = (totals / weights).tolist(), 1 / weights[0]
        if not math.isfinite(means[0]) or not math.isfinite(norm := sum(squares) ** 0.5 * scale):
            what = "the gradient" if math.isfinite(means[0]) else f"the loss ({means[0]})"
            raise Fault("diverged", f"{what} of step {step + 1} is non-finite")
        if (most := self._plan.program.clip_norm) and norm > most:
            scale *= most / norm
        for local in self._local.values():
            given = np.array([scale, means[0]], np.float32)
            local.state, local.sums = local.programs["update"](local.state, local.sums, given)
        named = zip(self._plan.metrics, means, strict=True)
        metrics = {name: value if math.isfinite(value) else None for name, value in named} | {
            "bubble": bubble(tasks, max(slots)),
            "bubble_time": bubble(busy_s, max(step_s)),
        }
        # Stages differ in size, so a worker that takes longer than another is no straggler.
        return StepResult(metrics, partition_s=0.0)

    def _state_of(self, group: Group, params: list[Any], opt_state: list[Any]) -> list[Any]:
        def own(made: Any) -> Any:
            return made[group.stages.start : group.stages.stop]

        wholes = [group.whole] * len(params)
        layout, init = sharding.MeshLayout(group.mesh, wholes, group.rows), self._plan.init
        params = sharding.start(
            params, wholes, lambda: init.run(layout, self._executables, group.name, own)
        )
        complete = jax.jit(group.opt_state, out_shardings=group.whole)
        wholes = [group.whole] * len(opt_state)
        return params + sharding.start(opt_state, wholes, lambda: complete(params))

    def _load(self, step: int) -> dict[int, list[list[Any]]]:
        """For the first group and the last, each partition's leaves."""
        batches, size = self._plan.batches, self._plan.program.batch_size // self.partitions

        def partition(group: Group, first: int) -> list[Any]:
            def read(rows: range) -> Any:
                return batches.read(step, range(first + rows.start, first + rows.stop))

            return sharding.global_batch(read, size, [group.rows] * fields)

        fields = len(jax.tree.leaves(batches.shapes))
        return {
            number: [partition(local.group, index * size) for index in range(self.partitions)]
            for number, local in self._local.items()
            if local.group.is_first or local.group.is_last
        }

    def _run(self, step: int, tasks: list[Task]) -> dict[Task, list[Any]]:
        """One slot's tasks, side by side."""
        results, began = {}, {}
        for task in tasks:
            local = self._local[task.group]
            self._show(local, "running")
            self.tracker.processing(self._schedule.number(task))
            began[task] = time.monotonic()
            results[task] = self._launch(step, task, local)
        for task in tasks:
            local = self._local[task.group]
            jax.block_until_ready((results[task], local.sums))
            local.work.busy_s += time.monotonic() - began[task]
            local.work.tasks += 1
            self.tracker.complete([self._schedule.number(task)])
            self._show(local, "complete" if local.work.tasks == 2 * self.partitions else "idle")
        return results

    def _launch(self, step: int, task: Task, local: _Local) -> list[Any]:
        group, work = local.group, local.work
        given, made_in = work.given.pop(task)
        work.slot = max(work.slot, made_in) + 1
        params, at = local.state[: group.parameters], np.array([step, task.partition], np.uint32)
        batch = self._batch[task.group][task.partition] if group.is_last else []
        if task.backward:
            inputs = work.kept.pop(task.partition)
            backward = local.programs["backward"]
            local.sums, result = backward(local.sums, given, params, inputs, batch, at)
        else:
            work.kept[task.partition] = given
            result = local.programs["forward"](params, given, batch, at)
        return list(result)

    def _pass_on(self, step: int, task: Task, result: list[Any] | None) -> None:
        following, local = self._schedule.after(task), self._local.get(task.group)
        if following is None:
            return
        if following.group == task.group and local:
            local.work.tallies += result or ()
            self._give(step, following, [], local.work.slot)
        elif handover := self._handovers.get((task.group, following.group)):
            # The slot travels with the result, so the bubble is that of what really happened.
            stamped = [*(result or ()), _stamp(local.group, local.work.slot)] if local else None
            if received := handover(stamped):
                slot = int(np.asarray(received[-1].addressable_data(0))[0])
                self._give(step, following, received[:-1], slot)

    def _give(self, step: int, task: Task, arrays: list[Any], slot: int) -> None:
        local, schedule = self._local[task.group], self._schedule
        local.work.given[task] = arrays, slot
        needs = [schedule.number(before)] if (before := schedule.before(task)) else []
        where = {"stage": local.group.stages.start, "backward": task.backward}
        self.tracker.ready(step, schedule.number(task), local.devices[0], needs, **where)

    def _figures(self, local: _Local, began: float) -> list[float]:
        work, seconds = local.work, time.monotonic() - began
        squares = local.programs["squares"](local.sums, np.zeros(2, np.uint32))
        tally = np.zeros((len(self._plan.metrics), 2))
        for part in work.tallies:
            tally += np.asarray(part.addressable_data(0))
        mine = float(np.asarray(squares.addressable_data(0)))
        return [work.tasks, work.slot, work.busy_s, seconds, mine, *tally.flat]

    def _passed(self, source: int, target: int) -> list[Any]:
        group = self._groups[source]
        stamp = jax.ShapeDtypeStruct((len(group.devices),), np.int32)
        return [*(group.outputs if target > source else floats(group.inputs)), stamp]

    def _handover(self, source: int, target: int) -> Handover:
        one, other = self._groups[source], self._groups[target]
        name = f"{one.name}-to-{other.name}"
        return Handover(self._executables, name, self._passed(source, target), one.rows, other.rows)

    def _connect(self) -> None:
        """Now, since Gloo would not wait for a group that is busy with its first micro-batch."""
        for (source, target), handover in self._handovers.items():
            rows = self._groups[source].rows
            blanks = [_zeros(like, rows) for like in self._passed(source, target)]
            jax.block_until_ready(handover(blanks if source in self._local else None))
        self._gather(
            [[0] * (VOTES + _FIGURES + 2 * len(self._plan.metrics))] * len(self._gang.local)
        )
        self._connected = True

    def _show(self, local: _Local, state: StageState) -> None:
        for stage in local.group.stages:
            self.tracker.stages[stage] = Stage(stage, state, local.devices)


def _zeros(like: Any, spread: Any) -> Any:
    return sharding.place(np.zeros(like.shape, like.dtype), spread)


def _stamp(group: Group, slot: int) -> Any:
    return sharding.place(np.full(len(group.devices), slot, np.int32), group.rows)
