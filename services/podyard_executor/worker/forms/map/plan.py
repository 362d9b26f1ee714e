"""A `Map` as a job: each batch is a step, and the result so far is part of the state."""

import os
from collections.abc import Sequence
from pathlib import Path

import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.sharding import MeshSpec
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.map.result import MapResult
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.forms.sharded_initializer import ShardedInitializer
from podyard_executor.worker.state.arrays import (
    HostArray,
    Manifest,
    PyTree,
    StateArray,
    describe,
    to_arrays,
)
from podyard_proto.job import JobSpec
from podyard_shared.programs import Map


class MapPlan(Plan):
    """The plan of a `Map` job. Its state is what `init` returned, then the result so far."""

    def __init__(self, traced: TracedMap, param_shapes: PyTree) -> None:
        self.traced, self.batches, self.steps = traced, traced.batches, traced.steps
        self.param_leaves = describe({"params": param_shapes})
        self.result = MapResult(traced.outputs, traced.columns, traced.length, traced.batch_size)
        recipe = {"batch_size": traced.batch_size, "samples": traced.length}
        # "gathers_N" tells `podyard.load` that column N has a row for each sample.
        recipe |= {f"gathers_{i}": 1 for i, c in enumerate(traced.columns) if c.kind == "gather"}
        self.manifest = Manifest(self.param_leaves + self.result.leaves, recipe)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.traced.check()
        return {
            "partitions": -(-self.traced.batch_size // self.traced.partition_rows()),
            "steps": self.steps,
        }

    def _empty_result(self) -> list[HostArray]:
        folder, job = os.environ["PODYARD_CHECKPOINT_DIR"], os.environ["PODYARD_JOB_ID"]
        return self.result.initial(f"{folder}/outputs-{job}")


class ReplicatedMapPlan(MapPlan):
    """The plan of a `Map` with no `mesh`, whose parameters every device holds whole."""

    exact = True

    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        self.init = Initializer(program, seed, memo)
        traced = TracedMap(program, self.init.shapes, seed)
        super().__init__(traced, self.init.shapes)
        self.max_devices = int(program.partitions or program.batch_size)

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        if params is None:
            params = to_arrays(self.init()) if self.param_leaves else []
        params = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(params, self.param_leaves, strict=True)
        ]
        return [*params, *self._empty_result()]


class ShardedMapPlan(MapPlan):
    """The plan of a `Map` with a `mesh`, over which its parameters are sharded."""

    sharded = True

    def __init__(self, program: Map, seed: int, memo: Path | None = None) -> None:
        assert program.mesh is not None
        self.init = ShardedInitializer(program, seed, memo)
        param_shapes = self.init.shapes
        self.mesh_spec = MeshSpec(
            program.mesh, program.sharding, param_shapes, program.batch_size, program.batch_axes
        )
        self.device_counts = self.mesh_spec.device_counts
        self.max_devices = self.device_counts[-1]
        smallest = self.mesh_spec.abstract(self.device_counts[0])
        traced = TracedMap(program, param_shapes, seed, layout=smallest)
        super().__init__(traced, param_shapes)

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """`None` stands for an array that the runner takes from `init`."""
        return [*(params or [None] * len(self.param_leaves)), *self._empty_result()]

    def check_devices(self, count: int) -> None:
        self.mesh_spec.abstract(count)

    def compile_ahead(self, executables: Executables) -> None:
        self.traced.mesh_executable(self.mesh_spec.bind(executables.gang), executables)
