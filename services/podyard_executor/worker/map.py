"""A `Map` as a job: each batch is a step, and the result so far is part of the state."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker import state as states
from podyard_executor.worker.executables import Executables
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms import Metrics, Plan, Runner
from podyard_executor.worker.gang import Gang
from podyard_executor.worker.initial import Initializer
from podyard_executor.worker.passes import DevicePass, Pass, Task
from podyard_executor.worker.results import Result
from podyard_executor.worker.state import Array
from podyard_proto.job import JobSpec
from podyard_shared.programs import Map


class MapPlan(Plan):
    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        self._init = Initializer(program, seed, memo)
        task = self.task = Task(program, self._init.shapes, seed)
        task.batches.samples.worth_caching = False  # No sample is read twice.
        task.describe(task.rows())
        self.steps = task.steps
        self.max_devices = int(program.partitions or program.batch_size)
        self.param_leaves = states.describe({"params": self._init.shapes})
        self.result = Result(task.outputs, task.columns, task.length, task.batch_size)
        recipe = {"batch_size": task.batch_size, "samples": task.length}
        recipe |= {f"gathers_{i}": 1 for i, c in enumerate(task.columns) if c.kind == "gather"}
        self.manifest = states.Manifest(self.param_leaves + self.result.leaves, recipe)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        if params is None:
            params = states.to_arrays(self._init()) if self.param_leaves else []
        params = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(params, self.param_leaves, strict=True)
        ]
        folder, job = os.environ["PODYARD_CHECKPOINT_DIR"], os.environ["PODYARD_JOB_ID"]
        return [*params, *self.result.initial(f"{folder}/outputs-{job}")]

    def runner(self, spec: JobSpec, gang: Gang, executables: Executables, votes: int) -> Runner:
        return MapRunner(self, gang, DevicePass(self.task, gang, executables))

    def check(self, spec: JobSpec) -> dict[str, object]:
        task = self.task
        task.read(task.span(0, 0, task.batch_size), task.batch_size)
        return {"partitions": -(-task.batch_size // task.rows()), "steps": task.steps}


class MapRunner(Runner):
    def __init__(self, plan: MapPlan, gang: Gang, part: Pass) -> None:
        self._plan, self._gang, self._pass, self._result = plan, gang, part, plan.result
        self.partitions, self.tracker = part.partitions, part.tracker
        self._states: list[list[Any]] = []

    @property
    def arrays(self) -> list[Any]:
        return [*self._states[0], *self._result.arrays]

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        count = len(self._plan.param_leaves)
        self._pass.start(steps)
        self._result.restore(arrays[count:])
        self._states = [jax.device_put(list(arrays[:count]), d) for d in self._gang.local]
        jax.block_until_ready(self._states)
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
