"""A `Map` as a job: each batch is a step, and the result so far is part of the state."""

import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.sharding import Arrangement
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms.base import Metrics, Plan, Runner
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.map import mesh_pass
from podyard_executor.worker.forms.map.mesh_pass import MeshPass
from podyard_executor.worker.forms.map.passes import DevicePass, MapTask, Pass
from podyard_executor.worker.forms.map.result import MapResult
from podyard_executor.worker.forms.sharded_initializer import ShardedInit
from podyard_executor.worker.state import arrays as states
from podyard_executor.worker.state.arrays import Array
from podyard_proto.job import JobSpec
from podyard_shared.programs import Map


def plan_map(program: Map, seed: int, memo: Path | None = None) -> Plan:
    return (ShardedMapPlan if program.mesh else MapPlan)(program, seed, memo)


class _AnyMapPlan(Plan):
    def __init__(self, task: MapTask, like: Any) -> None:
        """`task` has been traced."""
        self.task, self.steps = task, task.steps
        task.batches.samples.worth_caching = False  # No sample is read twice.
        self.param_leaves = states.describe({"params": like})
        self.result = MapResult(task.outputs, task.columns, task.length, task.batch_size)
        recipe = {"batch_size": task.batch_size, "samples": task.length}
        recipe |= {f"gathers_{i}": 1 for i, c in enumerate(task.columns) if c.kind == "gather"}
        self.manifest = states.Manifest(self.param_leaves + self.result.leaves, recipe)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.task.check()
        return {"partitions": -(-self.task.batch_size // self.task.rows()), "steps": self.steps}

    def _no_result(self) -> list[Array]:
        folder, job = os.environ["PODYARD_CHECKPOINT_DIR"], os.environ["PODYARD_JOB_ID"]
        return self.result.initial(f"{folder}/outputs-{job}")


class MapPlan(_AnyMapPlan):
    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        self._init = Initializer(program, seed, memo)
        task = MapTask(program, self._init.shapes, seed)
        task.trace(task.rows())
        super().__init__(task, self._init.shapes)
        self.max_devices = int(program.partitions or program.batch_size)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        if params is None:
            params = states.to_arrays(self._init()) if self.param_leaves else []
        params = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(params, self.param_leaves, strict=True)
        ]
        return [*params, *self._no_result()]

    def runner(self, spec: JobSpec, gang: Gang, executables: Executables) -> Runner:
        def place(arrays: Sequence[Any]) -> list[list[Any]]:
            return [jax.device_put(list(arrays), device) for device in gang.local]

        return MapRunner(self, gang, DevicePass(self.task, gang, executables), place)


class ShardedMapPlan(_AnyMapPlan):
    sharded = True

    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        assert program.mesh is not None
        self._init = ShardedInit(program, seed, memo)
        like = self._init.like
        self._arrangement = Arrangement(
            program.mesh, program.sharding, like, program.batch_size, program.batch_axes
        )
        self.device_counts = self._arrangement.device_counts
        self.max_devices = self.device_counts[-1]
        task = MapTask(program, like, seed)
        mesh_pass.describe(task, self._arrangement.abstract(self.device_counts[0]))
        super().__init__(task, like)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """`None` stands for an array that the runner takes from `init`."""
        return [*(params or [None] * len(self.param_leaves)), *self._no_result()]

    def runner(self, spec: JobSpec, gang: Gang, executables: Executables) -> Runner:
        layout = self._arrangement.bind(gang)

        def place(arrays: Sequence[Any]) -> list[list[Any]]:
            init = functools.partial(self._init.run, layout, executables)
            return [sharding.start(arrays, layout.shardings, init)]

        return MapRunner(self, gang, MeshPass(self.task, gang, executables, layout), place)

    def check_devices(self, count: int) -> None:
        self._arrangement.abstract(count)

    def compile_ahead(self, executables: Executables) -> None:
        mesh_pass.executable(self.task, self._arrangement.bind(executables.gang), executables)


class MapRunner(Runner):
    def __init__(
        self,
        plan: _AnyMapPlan,
        gang: Gang,
        part: Pass,
        place: Callable[[Sequence[Any]], list[list[Any]]],
    ) -> None:
        """`place` puts the state on the devices, in the form that the pass takes."""
        self._place = place
        self._plan, self._gang, self._pass, self._result = plan, gang, part, plan.result
        self.partitions, self.tracker = part.partitions, part.tracker
        self._states: list[list[Any]] = []

    @property
    def arrays(self) -> list[Any]:
        return [*self._states[0], *self._result.arrays]

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        count = len(self._plan.param_leaves)
        self._result.restore(arrays[count:])
        self._states = jax.block_until_ready(self._place(arrays[:count]))
        self._pass.start(steps)
        self._warn()

    def compute(self, step: int) -> None:
        if self._gang.rank == 0:
            self._result.write_if_full()
        self._pass.compute(step, self._states)

    def exchange(self, step: int, ballot: Sequence[float]) -> Array:
        ballots, self._records = self._pass.exchange(step, ballot)
        self.shares, self.partition_s = self._pass.shares, self._pass.partition_s
        return ballots

    def update(self, step: int) -> Metrics:
        self.outcome = self._result.add(self._records)
        totals, task = self._result.totals, self._plan.task
        if totals.skipped == task.length:
            raise Fault("fatal", "every partition failed; the log says why")
        self._warn()
        skipped = (
            {"failed_samples": float(totals.skipped)} if task.program.tolerate_failures else {}
        )
        return totals.metrics() | skipped

    def _warn(self) -> None:
        if self._result.totals.skipped:
            # With no count, so that the job's status does not change at every bad partition.
            text = "the result is partial: some samples were skipped; podyard.load lists them"
            self.warnings = {"skipped": text}
