"""A `Step` program: checked against an abstract mesh here, and compiled for each size it meets."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import distribution
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.sharding import Arrangement, MeshLayout
from podyard_executor.worker.forms import evaluation, flops, tracing
from podyard_executor.worker.forms.base import VOTES, Plan
from podyard_executor.worker.forms.sharded_initializer import ShardedInit
from podyard_executor.worker.state import arrays as states
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Step


class StepPlan(Plan):
    sharded = True

    def __init__(self, program: Step, seed: int, memo: Path | None = None) -> None:
        self.program, self._seed = program, seed
        self.batches = Batches(program, seed, 1)
        self._ways = distribution.ways(program.distribution, self.batches.shapes)
        self.init = ShardedInit(program, seed, memo)
        self.like = self.init.like
        leaves = states.describe({"state": self.like})
        if not leaves:
            raise InvalidInput("init returned no arrays")
        self.manifest = states.Manifest(leaves, {"batch_size": int(program.batch_size)})
        self.param_leaves = tuple(x for x in leaves if x.path[1:2] == ("params",)) or leaves
        self.arrangement = Arrangement(
            program.mesh, program.sharding, self.like, program.batch_size, program.batch_axes
        )
        self.device_counts = self.arrangement.device_counts
        self.max_devices = self.device_counts[-1]
        #: Known once the step is traced.
        self.metrics: list[str] = []
        self._trace_once(self.device_counts[0])
        least = self.arrangement.abstract(self.device_counts[0])
        self.evaluations = evaluation.trace(program, self.like, seed, least)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """`None` stands for an array that the runner takes from `init`."""
        given = dict(zip(self.param_leaves, params or (), strict=False))
        return [given.get(leaf) for leaf in self.manifest.leaves]

    def step_flops(self) -> float:
        return flops.count(self._jaxpr)

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.samples.use_cache(cache)
        for task in self.evaluations:
            task.batches.samples.use_cache(cache)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.read(0, range(self.program.batch_size))
        for task in self.evaluations:
            task.check()
        return {}

    def check_devices(self, count: int) -> None:
        self.arrangement.abstract(count)

    def compile_ahead(self, executables: Executables) -> None:
        self.executable(self.arrangement.bind(executables.gang), executables)

    def executable(self, layout: MeshLayout, executables: Executables) -> Executable:
        return executables.for_mesh("step", layout.mesh, lambda: self.lower(layout).compile())

    def lower(self, layout: MeshLayout) -> Any:
        """`(state, batch, step number, ballots) -> (state, metrics, votes)`."""
        with jax.set_mesh(layout.mesh):
            outputs = layout.shardings, layout.replicated, layout.replicated
            jitted = jax.jit(self._step, donate_argnums=0, out_shardings=outputs)
            return jitted.lower(*self._arguments(layout))

    def batch_shardings(self, layout: MeshLayout) -> list[NamedSharding]:
        return [layout.replicated if way == "broadcast" else layout.batch for way in self._ways]

    def ballots(self, layout: MeshLayout) -> jax.ShapeDtypeStruct:
        """A row for each device."""
        spread = NamedSharding(layout.mesh, PartitionSpec(layout.mesh.axis_names))
        return jax.ShapeDtypeStruct((layout.mesh.size, VOTES), np.float32, sharding=spread)

    def _trace_once(self, count: int) -> None:
        layout = self.arrangement.abstract(count)
        with jax.sharding.use_abstract_mesh(layout.mesh):
            self._jaxpr = jax.jit(self._step).trace(*self._arguments(layout)).jaxpr

    def _arguments(self, layout: MeshLayout) -> tuple[Any, ...]:
        def spread(leaves: Sequence[Any], shardings: Sequence[NamedSharding]) -> list[Any]:
            return [
                jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype), sharding=sharding)
                for leaf, sharding in zip(leaves, shardings, strict=True)
            ]

        return (
            spread(self.manifest.leaves, layout.shardings),
            spread(jax.tree.leaves(self.batches.shapes), self.batch_shardings(layout)),
            jax.ShapeDtypeStruct((), np.uint32, sharding=layout.replicated),
            self.ballots(layout),
        )

    def _step(self, arrays: list[Any], batch: list[Any], step: Any, ballots: Any) -> Any:
        fields = [
            jax.lax.with_sharding_constraint(field, PartitionSpec())
            if way == "all_gather"
            else field
            for field, way in zip(batch, self._ways, strict=True)
        ]
        result = self.program.step(
            states.from_arrays(self.like, arrays),
            jax.tree.unflatten(jax.tree.structure(self.batches.shapes), fields),
            tracing.step_key(self._seed, step),
        )
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidInput(f"step must return (state, metrics), not a {type(result).__name__}")
        after, metrics = self._arrays_of(result[0]), result[1]
        named = (
            metrics if isinstance(metrics, dict) else {} if metrics is None else {"loss": metrics}
        )
        values = {
            name: jnp.asarray(total) / jnp.where(weight == 0, 1, weight)
            for name, (total, weight) in tracing.means(named).items()
        }
        self.metrics = list(values)
        if "loss" in values:
            # The old state is donated, so only here can it be kept from a step that diverges.
            finite = jnp.isfinite(values["loss"])
            after = [
                new if new is old else jnp.where(finite, new, old)
                for new, old in zip(after, arrays, strict=True)
            ]
        return after, list(values.values()), ballots.max(axis=0, keepdims=True)

    def _arrays_of(self, state: Any) -> list[Any]:
        """Raises `InvalidInput` unless the state is just like the one that `init` made."""
        before, after = (
            {"state" + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}
            for tree in (self.like, state)
        )
        rule = "step must not change the state's structure, but"
        for name in [*before, *after]:
            if name not in before or name not in after:
                raise InvalidInput(f"{rule} it {'drops' if name in before else 'adds'} {name}")
        if list(before) != list(after):
            raise InvalidInput(f"{rule} it changes the order of its fields")
        arrays = []
        for name, old in before.items():
            new = after[name] if states.is_key(after[name]) else jnp.asarray(after[name])
            if getattr(new, "weak_type", False) and new.dtype.kind == old.dtype.kind:
                new = new.astype(old.dtype)
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise InvalidInput(
                    f"{rule} {name} goes in as {old.dtype}{list(old.shape)} and comes out as "
                    f"{new.dtype}{list(new.shape)}"
                )
            arrays.append(new)
        return states.to_arrays(arrays)
