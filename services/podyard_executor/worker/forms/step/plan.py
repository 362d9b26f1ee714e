"""A `Step` program: checked against an abstract mesh here, and compiled for each size it meets."""

import enum
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import distribution
from podyard_executor.worker.data.streams.batches import batches_of
from podyard_executor.worker.devices.collectives import AllGather
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.sharding import MeshLayout, MeshSpec
from podyard_executor.worker.forms import divergence, evaluation, flops, tracing
from podyard_executor.worker.forms.base import VOTES, Plan
from podyard_executor.worker.forms.sharded_initializer import ShardedInitializer
from podyard_executor.worker.state.arrays import (
    Leaf,
    Manifest,
    PyTree,
    StateArray,
    describe,
    from_arrays,
    is_key,
    to_arrays,
)
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Step


class Guard(enum.IntEnum):
    """What a step may do to the state."""

    #: Change it, if the loss is finite.
    WATCHING = 0
    #: Nothing: an earlier loss was not finite, and the host has yet to see that.
    HALTED = 1
    #: Change it whatever the loss, since the user's step is known to skip this batch.
    EXCUSED = 2


class StepOutputs(NamedTuple):
    """What the compiled step returns."""

    state: list[jax.Array]
    #: The next step's `control`, so that it need not come from the host.
    control: jax.Array
    #: All that the host reads: the metrics.
    summary: jax.Array
    #: The keys are the metrics' names. A traced function can return text only in a structure.
    metric_names: OrderedDict[str, None]


class _StepArguments(NamedTuple):
    """The shapes and shardings of what the compiled step takes."""

    state: list[jax.ShapeDtypeStruct]
    batch: list[jax.ShapeDtypeStruct]
    #: The step's number, and its `Guard`.
    control: jax.ShapeDtypeStruct


class StepPlan(Plan):
    """A `Step` program, wrapped so that a step whose loss is not finite changes nothing."""

    sharded = True

    def __init__(self, program: Step, seed: int, memo: Path | None = None) -> None:
        self.program, self._seed = program, seed
        self.batches = batches_of(program, seed, 1)
        self._modes = distribution.modes(program.distribution, self.batches.shapes)
        self.init = ShardedInitializer(program, seed, memo)
        self._state_shapes = self.init.shapes
        self.trees = {"state": self._state_shapes}
        leaves = describe(self.trees)
        if not leaves:
            raise InvalidInput("init returned no arrays")
        self.manifest = Manifest(leaves, {"batch_size": int(program.batch_size)})
        self.param_leaves = tuple(x for x in leaves if x.path[1:2] == ("params",)) or leaves
        self.mesh_spec = MeshSpec(
            program.mesh,
            program.sharding,
            self._state_shapes,
            program.batch_size,
            program.batch_axes,
        )
        self.device_counts = self.mesh_spec.device_counts
        self.max_devices = self.device_counts[-1]
        # Tracing now finds mistakes in the step before the job is given any device.
        smallest = self.mesh_spec.abstract(self.device_counts[0])
        with jax.sharding.use_abstract_mesh(smallest.mesh):
            step = jax.jit(self._step).trace(*self._arguments(smallest))
        self._jaxpr, self.metric_names = step.jaxpr, list(step.out_info.metric_names)
        self.evaluations = evaluation.trace(program, self._state_shapes, seed, smallest)

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """`None` stands for an array that the runner takes from `init`."""
        given = dict(zip(self.param_leaves, params or (), strict=False))
        return [given.get(leaf) for leaf in self.manifest.leaves]

    def step_flops(self) -> float:
        return flops.count(self._jaxpr)

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.use_cache(cache)
        for traced in self.evaluations:
            traced.batches.samples.use_cache(cache)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.read(0, range(self.program.batch_size))
        for traced in self.evaluations:
            traced.check()
        return {}

    def check_devices(self, count: int) -> None:
        self.mesh_spec.abstract(count)

    def compile_ahead(self, executables: Executables) -> None:
        self.executable(self.mesh_spec.bind(executables.gang), executables)
        AllGather(executables, VOTES, np.float32, of_arrays=True)  # The runner's, for votes.

    def executable(self, layout: MeshLayout, executables: Executables) -> Executable:
        return executables.for_mesh("step", layout.mesh, lambda: self.lower(layout).compile())

    def lower(self, layout: MeshLayout) -> jax.stages.Lowered:
        """The step for one layout, ready to compile. It donates the state."""
        with jax.set_mesh(layout.mesh):
            outputs = StepOutputs._make((layout.shardings, *[layout.replicated] * 3))
            jitted = jax.jit(self._step, donate_argnums=0, out_shardings=outputs)
            return jitted.lower(*self._arguments(layout))

    def trial_executable(self, layout: MeshLayout, executables: Executables) -> Executable:
        """The program `(state, batch, control) -> whether the user's step skips that batch`.

        The step itself cannot afford to find out: it would hold the state twice until it knew.
        """

        def is_skipped(
            state: list[jax.Array], batch: list[jax.Array], control: jax.Array
        ) -> jax.Array:
            after, _ = self._call(state, batch, control[0])
            is_unharmed = divergence.stays_finite(state, after)
            return is_unharmed & divergence.leaves_some_unchanged(state, after)

        def build() -> jax.stages.Compiled:
            with jax.set_mesh(layout.mesh):
                jitted = jax.jit(is_skipped, out_shardings=layout.replicated)
                return jitted.lower(*self._arguments(layout)).compile()

        return executables.for_mesh("trial", layout.mesh, build)

    def batch_shardings(self, layout: MeshLayout) -> list[NamedSharding]:
        return [layout.replicated if mode == "broadcast" else layout.batch for mode in self._modes]

    def _arguments(self, layout: MeshLayout) -> _StepArguments:
        def with_shardings(
            leaves: Sequence[Leaf | jax.ShapeDtypeStruct], shardings: Sequence[NamedSharding]
        ) -> list[jax.ShapeDtypeStruct]:
            return [
                jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype), sharding=sharding)
                for leaf, sharding in zip(leaves, shardings, strict=True)
            ]

        return _StepArguments(
            with_shardings(self.manifest.leaves, layout.shardings),
            with_shardings(jax.tree.leaves(self.batches.shapes), self.batch_shardings(layout)),
            jax.ShapeDtypeStruct((2,), np.uint32, sharding=layout.replicated),
        )

    def _step(
        self, arrays: list[jax.Array], batch: list[jax.Array], control: jax.Array
    ) -> StepOutputs:
        step, guard = control
        after, values = self._call(arrays, batch, step)
        if "loss" in values:
            # The old state is donated, so only here can it be kept from a step that diverges.
            is_good = jnp.isfinite(values["loss"]) & (guard == Guard.WATCHING.value)
            is_good |= guard == Guard.EXCUSED.value
            after = [
                new if new is old else jnp.where(is_good, new, old)
                for new, old in zip(after, arrays, strict=True)
            ]
            guard = jnp.where(is_good, Guard.WATCHING.value, Guard.HALTED.value)
        summary = jnp.hstack([jnp.zeros(0, np.float32), *values.values()])
        control = jnp.array([step + 1, guard], np.uint32)
        return StepOutputs(after, control, summary, OrderedDict.fromkeys(values))

    def _call(
        self, arrays: list[jax.Array], batch: list[jax.Array], step: jax.Array
    ) -> tuple[list[jax.Array], OrderedDict[str, jax.Array]]:
        """Call the user's step. Returns the next state and the metrics."""
        fields = [
            jax.lax.with_sharding_constraint(field, PartitionSpec())
            if mode == "all_gather"
            else field
            for field, mode in zip(batch, self._modes, strict=True)
        ]
        result = self.program.step(
            from_arrays(self._state_shapes, arrays),
            jax.tree.unflatten(jax.tree.structure(self.batches.shapes), fields),
            tracing.step_key(self._seed, step),
        )
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise InvalidInput(f"step must return (state, metrics), not a {type(result).__name__}")
        after, metrics = self._arrays_of(result[0]), result[1]
        if not isinstance(metrics, dict):
            metrics = {} if metrics is None else {"loss": metrics}
        values = OrderedDict(
            (name, jnp.asarray(total) / jnp.where(weight == 0, 1, weight))
            for name, (total, weight) in tracing.means(metrics).items()
        )
        return after, values

    def _arrays_of(self, state: PyTree) -> list[jax.Array]:
        """Flatten the next state. Raises `InvalidInput` unless it has the shapes of the first."""
        before, after = (
            {"state" + jax.tree_util.keystr(path): x for path, x in jax.tree.leaves_with_path(tree)}
            for tree in (self._state_shapes, state)
        )
        rule = "step must not change the state's structure, but"
        for name in [*before, *after]:
            if name not in before or name not in after:
                raise InvalidInput(f"{rule} it {'drops' if name in before else 'adds'} {name}")
        if list(before) != list(after):
            raise InvalidInput(f"{rule} it changes the order of its fields")
        arrays = []
        for name, old in before.items():
            new = after[name] if is_key(after[name]) else jnp.asarray(after[name])
            if getattr(new, "weak_type", False) and new.dtype.kind == old.dtype.kind:
                new = new.astype(old.dtype)
            if (new.shape, new.dtype) != (old.shape, old.dtype):
                raise InvalidInput(
                    f"{rule} {name} goes in as {old.dtype}{list(old.shape)} and comes out as "
                    f"{new.dtype}{list(new.shape)}"
                )
            arrays.append(new)
        return to_arrays(arrays)
