"""A `Pipeline` program: its stages' shapes, and how they are assigned to a number of devices."""

import itertools
from collections.abc import Sequence
from pathlib import Path

import jax

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.forms import flops
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.pipeline.stages import StageGroup
from podyard_executor.worker.forms.pipeline.traced import TracedPipeline
from podyard_executor.worker.forms.sharded_initializer import ShardedInitializer
from podyard_executor.worker.state.arrays import StateArray
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Pipeline


class PipelinePlan(Plan):
    """A traced `Pipeline`, and the rule that divides a job's devices into groups for its stages."""

    sharded = True
    batches: Batches

    def __init__(self, program: Pipeline, seed: int, memo: Path | None = None) -> None:
        self.program = program
        self.batches = Batches(program, seed)
        self.init = ShardedInitializer(program, seed, memo)
        self.traced = TracedPipeline(program, seed, self.init.shapes, self.batches.shapes)
        self.manifest, self.param_leaves = self.traced.manifest, self.traced.param_leaves
        self.trees = {"params": self.traced.params, "opt_state": self.traced.opt_states}
        self.metric_names = self.traced.metric_names
        count, self._rows = len(program.stages), self.traced.micro_batch_rows
        # A group's devices split a micro-batch's rows equally.
        widths = [width for width in range(1, self._rows + 1) if self._rows % width == 0]
        self.device_counts = (*range(1, count), *(count * width for width in widths))
        self.max_devices = self.device_counts[-1]

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """`None` stands for an array that the runner makes."""
        return [*(params or ()), *[None] * (len(self.manifest.leaves) - len(params or ()))]

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.samples.use_cache(cache)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.load(0, range(self.program.partitions))
        return {"partitions": self.program.partitions, "stages": len(self.program.stages)}

    def step_flops(self) -> float:
        """A backward pass counts as two forward passes. Recomputed activations do not count."""
        return 3 * flops.count(self.traced.forward_jaxpr) * self.program.partitions

    def check_devices(self, count: int) -> None:
        stages = len(self.program.stages)
        if count > stages and count % stages:
            raise InvalidInput(f"{stages} stages cannot have equal shares of {count} devices")
        if count not in self.device_counts:
            raise InvalidInput(
                f"a partition's {self._rows} samples cannot be split over a stage's "
                f"{count // stages} devices"
            )

    def compile_ahead(self, executables: Executables) -> None:
        for group in self.groups(executables.gang.devices):
            group.compile(executables)

    def groups(self, devices: Sequence[jax.Device]) -> list[StageGroup]:
        """Divide devices among the stages. With too few, neighbouring stages share a device."""
        self.check_devices(len(devices))
        if (
            devices[0].platform == "tpu"
            and len({getattr(d, "slice_index", 0) for d in devices}) > 1
        ):
            raise InvalidInput(
                "a Pipeline needs a single slice, since a TPU program cannot leave a slice out"
            )
        stages = len(self.program.stages)
        count = min(len(devices), stages)
        width, edges = len(devices) // count, [i * stages // count for i in range(count + 1)]
        return [
            StageGroup(self.traced, range(*ends), devices[i * width : (i + 1) * width], count)
            for i, ends in enumerate(itertools.pairwise(edges))
        ]
