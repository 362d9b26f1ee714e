"""The programs of one group of a pipeline's devices, which holds one stage or several in a row.

The programs take and give flat lists of arrays. Only a micro-batch's input is kept from the forward
pass, and the backward pass computes the activations again (rematerialisation).
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.forms import divergence, tracing
from podyard_executor.worker.forms.pipeline import report
from podyard_executor.worker.forms.pipeline.traced import TracedPipeline
from podyard_executor.worker.forms.step.plan import Guard
from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import Leaf, from_arrays, to_arrays

#: The executables of a group. "report" makes its rows of a step's `Reports`.
PROGRAMS = ("forward", "backward", "report", "update")


_Shaped = TypeVar("_Shaped", jax.Array, jax.ShapeDtypeStruct)


def differentiable(arrays: Sequence[_Shaped]) -> list[_Shaped]:
    """The arrays that have a gradient. Stages may pass on others too, such as a mask."""
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]


class StageGroup:
    """Some consecutive stages, and the devices that compute them.

    Every device has all of the stages' parameters, and an equal share of a micro-batch's rows.
    """

    def __init__(
        self, traced: TracedPipeline, stages: range, devices: Sequence[jax.Device], groups: int
    ) -> None:
        self._gang_size = groups * len(devices)
        self._traced, self.stages, self.devices = traced, stages, devices
        self.name = f"stages-{stages.start}-{stages.stop}"
        self.is_first, self.is_last = stages.start == 0, stages.stop == len(traced.params)
        self.mesh = Mesh(np.array(devices), ("rows",))
        self.replicated = NamedSharding(self.mesh, PartitionSpec())
        self.by_rows = NamedSharding(self.mesh, PartitionSpec("rows"))
        self._params = traced.params[stages.start : stages.stop]
        self._state_shapes = self._params, traced.opt_states[stages.start : stages.stop]
        #: The index in the job's state of each of this group's arrays. The parameters come first.
        #: A leaf's path begins with "params" or "opt_state", and then the number of its stage.
        self.state_indices = [
            i for i, leaf in enumerate(traced.manifest.leaves) if leaf.path[1] in stages
        ]
        self.param_count = len(jax.tree.leaves(self._params))
        self.inputs = jax.tree.leaves(traced.inputs[stages.start])
        self.outputs = [] if self.is_last else jax.tree.leaves(traced.inputs[stages.stop])
        #: The shapes of the arrays in which the gradients of a step's micro-batches are added up.
        self.sums = [
            jax.ShapeDtypeStruct(x.shape, jnp.result_type(np.float32, x.dtype))
            for x in jax.tree.leaves(self._params)
        ]

    def compile(
        self, executables: Executables, names: Sequence[str] = PROGRAMS
    ) -> dict[str, Executable]:
        return {
            name: executables.for_mesh(
                f"{self.name}-{name}",
                self.mesh,
                lambda name=name: self.lower(name).compile(),  # type: ignore[misc]
                shared=False,
            )
            for name in names
        }

    def lower(self, name: str) -> jax.stages.Lowered:
        """One of `PROGRAMS`, or "trial", ready to compile."""

        def sharded(
            sharding: NamedSharding, arrays: Sequence[Leaf | jax.ShapeDtypeStruct]
        ) -> list[jax.ShapeDtypeStruct]:
            return [
                jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype), sharding=sharding) for x in arrays
            ]

        replicated, by_rows, traced = self.replicated, self.by_rows, self._traced
        state = sharded(replicated, [traced.manifest.leaves[index] for index in self.state_indices])
        sums = sharded(replicated, self.sums)
        counter = jax.ShapeDtypeStruct((2,), np.uint32, sharding=replicated)
        batch = sharded(by_rows, jax.tree.leaves(traced.inputs[0]) if self.is_last else [])
        task = state[: self.param_count], sharded(by_rows, self.inputs), batch, counter
        cycle = jax.ShapeDtypeStruct((len(self.devices),), np.int32, sharding=by_rows)
        metrics = len(traced.metric_names)

        def floats(sharding: NamedSharding, *shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(shape, np.float32, sharding=sharding)

        match name:
            case "forward":
                outputs = by_rows, replicated if self.is_last else by_rows
                forward = jax.jit(_counting(self._forward), out_shardings=outputs)
                return forward.lower([cycle] * 2, *task)
            case "backward":
                backward = jax.jit(
                    _counting(self._backward),
                    donate_argnums=1,
                    out_shardings=(by_rows, (replicated, by_rows)),
                )
                cotangents = sharded(by_rows, differentiable(self.outputs))
                return backward.lower([cycle] * 2, sums, cotangents, *task)
            case "report":
                parts = jax.eval_shape(self._forward, *task) if self.is_last else []
                metric_sums = sharded(replicated, parts) * traced.program.partitions
                from_host = floats(by_rows, len(self.devices), report.FROM_HOST)
                to_rows = jax.jit(self._report, out_shardings=by_rows)
                return to_rows.lower(from_host, cycle, sums, metric_sums)
            case "trial":
                trial = jax.jit(self._trial, out_shardings=replicated, keep_unused=True)
                return trial.lower(state, sums, floats(replicated, 2))
        rows = floats(replicated, self._gang_size, report.width(metrics))
        guard = jax.ShapeDtypeStruct((), np.int32, sharding=replicated)
        update = jax.jit(
            self._update, donate_argnums=(0, 1), out_shardings=replicated, keep_unused=True
        )
        return update.lower(state, sums, rows, guard)

    def init_opt_state(self, params: list[jax.Array]) -> list[jax.Array]:
        trees = from_arrays(self._params, params)
        return to_arrays([self._traced.optimizer.init(tree) for tree in trees])

    def _forward(
        self,
        params: list[jax.Array],
        inputs: list[jax.Array],
        batch: list[jax.Array],
        counter: jax.Array,
    ) -> list[jax.Array]:
        """Returns the next group's inputs or, in the last group, the sums of each metric.

        `counter` holds the step and the partition. Only the last group is given the `batch`.
        """
        traced = self._traced
        x = jax.tree.unflatten(jax.tree.structure(traced.inputs[self.stages.start]), inputs)
        for stage, own in zip(self.stages, from_arrays(self._params, params), strict=True):
            x = traced.program.stages[stage](own, x, tracing.step_key(traced.seed, *counter, stage))
        if not self.is_last:
            return jax.tree.leaves(x)
        samples = jax.tree.unflatten(jax.tree.structure(traced.inputs[0]), batch)
        return [jnp.stack(list(traced.metric_sums(x, samples).values()))]

    def _backward(
        self,
        sums: list[jax.Array],
        cotangents: list[jax.Array],
        params: list[jax.Array],
        inputs: list[jax.Array],
        batch: list[jax.Array],
        counter: jax.Array,
    ) -> tuple[list[jax.Array], list[jax.Array]]:
        """Returns `sums` with this micro-batch's gradients added, and the inputs' cotangents."""

        def outputs(params: list[jax.Array], varied: list[jax.Array]) -> list[jax.Array]:
            """The forward pass as a function of only what is differentiated."""
            rest = iter(varied)
            mixed = [next(rest) if varied and differentiable([x]) else x for x in inputs]
            result = self._forward(params, mixed, batch, counter)
            if not self.is_last:
                return differentiable(result)
            (metric_sums,) = result
            return [metric_sums[0, 0]]  # The total of the first metric, which is the loss.

        values, pullback = jax.vjp(outputs, params, [] if self.is_first else differentiable(inputs))
        gradients, passed = pullback([jnp.ones_like(values[0])] if self.is_last else cotangents)
        return [total + new for total, new in zip(sums, gradients, strict=True)], passed

    def _report(
        self, from_host: jax.Array, cycle: jax.Array, sums: list[jax.Array], parts: list[jax.Array]
    ) -> jax.Array:
        """`parts` has the metrics' sums for each micro-batch. Only the last group has any."""
        metric_sums = sum(parts, jnp.zeros((len(self._traced.metric_names), 2)))
        return report.to_rows(from_host, cycle, sums, metric_sums)

    def _update(
        self, arrays: list[jax.Array], sums: list[jax.Array], rows: jax.Array, guard: jax.Array
    ) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
        """Returns the next state, zeroed sums and the next `Guard`, on which all groups agree."""
        reports = report.from_rows(rows, len(self.devices))
        total, weight = reports.metric_sums[0]
        scale = 1 / jnp.where(weight == 0, 1, weight)  # The batch may be nothing but padding.
        loss, norm = total * scale, jnp.sqrt(reports.gradient_squares.sum()) * scale
        if most := self._traced.program.clip_norm:
            scale *= jnp.minimum(1, most / norm)
        is_excused = guard == Guard.EXCUSED.value
        is_good = jnp.isfinite(loss) & jnp.isfinite(norm) & (guard == Guard.WATCHING.value)
        is_good |= is_excused
        # Each stage has its own optimizer, and all must skip together.
        after = self._apply(arrays, sums, jnp.where(is_excused, jnp.nan, scale), loss)
        kept = [jnp.where(is_good, new, old) for new, old in zip(after, arrays, strict=True)]
        guard = jnp.where(is_good, Guard.WATCHING.value, Guard.HALTED.value).astype(guard.dtype)
        return kept, [jnp.zeros_like(total) for total in sums], guard

    def _apply(
        self, arrays: list[jax.Array], sums: list[jax.Array], scale: jax.Array, loss: jax.Array
    ) -> list[jax.Array]:
        """Apply the optimizer to the scaled `sums`."""
        scaled = [(total * scale).astype(x.dtype) for total, x in zip(sums, arrays, strict=False)]
        params, opt_states = from_arrays(self._state_shapes, arrays)
        for i, gradients in enumerate(from_arrays(self._params, scaled)):
            updates, opt_states[i] = self._traced.optimizer.update(
                gradients, opt_states[i], params[i], value=loss
            )
            params[i] = optax.apply_updates(params[i], updates)
        after = to_arrays((params, opt_states))
        for new, index in zip(after, self.state_indices, strict=True):
            casts.check_fits(new, self._traced.manifest.leaves[index])
        return [jnp.asarray(new, old.dtype) for new, old in zip(after, arrays, strict=True)]

    def _trial(
        self, arrays: list[jax.Array], sums: list[jax.Array], scale_and_loss: jax.Array
    ) -> jax.Array:
        """Whether the state would stay finite through this update."""
        return divergence.stays_finite(arrays, self._apply(arrays, sums, *scale_and_loss))


def _counting(task: Callable[..., Any]) -> Callable[..., Any]:
    """The task, given the cycles of the two tasks that it waited for, and giving its own too.

    So the reported bubble is measured from what really happened, not read off the schedule.
    """
    return lambda cycles, *arguments: (jnp.maximum(*cycles) + 1, task(*arguments))
