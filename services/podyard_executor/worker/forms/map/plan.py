"""A `Map` as a job: each batch is a step, and the result so far is part of the state."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.sharding import Arrangement
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.map import mesh_pass
from podyard_executor.worker.forms.map.passes import MapTask
from podyard_executor.worker.forms.map.result import MapResult
from podyard_executor.worker.forms.sharded_initializer import ShardedInit
from podyard_executor.worker.state import arrays as states
from podyard_executor.worker.state.arrays import Array
from podyard_proto.job import JobSpec
from podyard_shared.programs import Map


class MapPlan(Plan):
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


class ReplicatedMapPlan(MapPlan):
    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        self.init = Initializer(program, seed, memo)
        task = MapTask(program, self.init.shapes, seed)
        task.trace(task.rows())
        super().__init__(task, self.init.shapes)
        self.max_devices = int(program.partitions or program.batch_size)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        if params is None:
            params = states.to_arrays(self.init()) if self.param_leaves else []
        params = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(params, self.param_leaves, strict=True)
        ]
        return [*params, *self._no_result()]


class ShardedMapPlan(MapPlan):
    sharded = True

    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        assert program.mesh is not None
        self.init = ShardedInit(program, seed, memo)
        like = self.init.like
        self.arrangement = Arrangement(
            program.mesh, program.sharding, like, program.batch_size, program.batch_axes
        )
        self.device_counts = self.arrangement.device_counts
        self.max_devices = self.device_counts[-1]
        task = MapTask(program, like, seed)
        mesh_pass.describe(task, self.arrangement.abstract(self.device_counts[0]))
        super().__init__(task, like)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """`None` stands for an array that the runner takes from `init`."""
        return [*(params or [None] * len(self.param_leaves)), *self._no_result()]

    def check_devices(self, count: int) -> None:
        self.arrangement.abstract(count)

    def compile_ahead(self, executables: Executables) -> None:
        mesh_pass.executable(self.task, self.arrangement.bind(executables.gang), executables)
