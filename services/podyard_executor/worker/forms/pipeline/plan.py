"""A `Pipeline` program: its stages' shapes, and how they are dealt to a number of devices."""

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import partial_eval

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.forms import flops, tracing
from podyard_executor.worker.forms.base import Plan
from podyard_executor.worker.forms.pipeline.stages import Group
from podyard_executor.worker.forms.sharded_initializer import ShardedInit
from podyard_executor.worker.state import arrays as states
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Pipeline

_OWN_METRICS = ("bubble", "bubble_time")


class PipelinePlan(Plan):
    sharded = True

    def __init__(self, program: Pipeline, seed: int, memo: Path | None = None) -> None:
        self.program, self.seed = program, seed
        self.batches = Batches(program, seed)
        self.optimizer = optax.with_extra_args_support(program.optimizer)
        self.init = ShardedInit(program, seed, memo)
        count, self._rows = len(program.stages), int(program.batch_size // program.partitions)
        if not isinstance(self.init.like, list | tuple) or len(self.init.like) != count:
            raise InvalidInput(f"init must return a list of {count}: each stage's parameters")
        self.params = list(self.init.like)
        self.param_leaves = states.describe({"params": self.params})
        tracing.check_params(self.param_leaves)
        self.opt_states = [jax.eval_shape(self.optimizer.init, own) for own in self.params]
        self.manifest = states.Manifest(
            self.param_leaves + states.describe({"opt_state": self.opt_states}),
            {"partitions": int(program.partitions), "batch_size": int(program.batch_size)},
        )
        self._check_optimizer()
        #: What each stage is given, as shapes.
        self.inputs = [self.batches.shapes]
        #: "loss" first; known once that is traced.
        self.metrics: list[str] = []
        self._forward = jax.make_jaxpr(self._trace)(self.params, self.batches.shapes)
        widths = [width for width in range(1, self._rows + 1) if self._rows % width == 0]
        self.device_counts = (*range(1, count), *(count * width for width in widths))
        self.max_devices = self.device_counts[-1]

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """`None` stands for an array that the runner makes."""
        return [*(params or ()), *[None] * (len(self.manifest.leaves) - len(params or ()))]

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.samples.use_cache(cache)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.load(0, range(self.program.partitions))
        return {"partitions": self.program.partitions, "stages": len(self.params)}

    def step_flops(self) -> float:
        """The backward pass takes twice the forward's. What it computes again does not count."""
        return 3 * flops.count(self._forward) * self.program.partitions

    def check_devices(self, count: int) -> None:
        stages = len(self.params)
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

    def groups(self, devices: Sequence[Any]) -> list[Group]:
        """With fewer devices than stages, neighbours share one."""
        self.check_devices(len(devices))
        if (
            devices[0].platform == "tpu"
            and len({getattr(d, "slice_index", 0) for d in devices}) > 1
        ):
            raise InvalidInput(
                "a Pipeline needs a single slice, since a TPU program cannot leave a slice out"
            )
        stages = len(self.params)
        count = min(len(devices), stages)
        width, edges = len(devices) // count, [i * stages // count for i in range(count + 1)]
        return [
            Group(self, range(*ends), devices[i * width : (i + 1) * width])
            for i, ends in enumerate(itertools.pairwise(edges))
        ]

    def tally(self, output: Any, batch: Any) -> Any:
        """The total and the weight of each metric."""
        means = tracing.means_of_loss(self.program.loss(output, batch))
        for name in means.keys() & _OWN_METRICS:
            raise InvalidInput(f"a pipeline reports {name!r} itself; rename that metric")
        self.metrics = list(means)
        return jnp.array([[jnp.asarray(x, jnp.float32) for x in mean] for mean in means.values()])

    def _trace(self, params: list[Any], batch: Any) -> None:
        x = batch
        for number, (stage, own) in enumerate(zip(self.program.stages, params, strict=True)):
            x = stage(own, x, jax.random.key(0))
            if number + 1 == len(params):
                break
            for path, leaf in jax.tree.leaves_with_path(x):
                if getattr(leaf, "shape", ())[:1] != (self._rows,) or states.is_key(leaf):
                    raise InvalidInput(
                        f"stage {number} must pass on arrays with a row for each of a partition's "
                        f"{self._rows} samples, but its result{jax.tree_util.keystr(path)} has "
                        f"shape {jnp.shape(leaf)}"
                    )
            self.inputs.append(jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), x))
        self.tally(x, batch)

    def _check_optimizer(self) -> None:
        """One that looks across parameters would see one stage's, and so train another model."""

        def first_update(own: Any, others: Any) -> Any:
            both = [own, others]
            return self.optimizer.update(both, self.optimizer.init(both), both, value=0.0)[0][0]

        first, *rest = [own for own in self.params if jax.tree.leaves(own)]
        try:
            jaxpr = jax.make_jaxpr(first_update)(first, rest).jaxpr
        except Exception:
            return  # It takes only one stage's tree, so it was written for that.
        _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        if any(used[len(jax.tree.leaves(first)) :]):
            raise InvalidInput(
                "the optimizer looks at all parameters together, as clip_by_global_norm does, but "
                "each stage has only its own; to clip, use the Pipeline's clip_norm"
            )
