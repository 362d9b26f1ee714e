"""The programs of one group of a pipeline's devices, which holds one stage or several in a row.

They take and give flat lists of arrays. Only a micro-batch's input is kept from the forward pass,
and the backward pass computes the rest again.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.forms import tracing
from podyard_executor.worker.state import arrays as states

if TYPE_CHECKING:
    from podyard_executor.worker.forms.pipeline.plan import PipelinePlan

PROGRAMS = ("forward", "backward", "squares", "update")


def floats(arrays: Sequence[Any]) -> list[Any]:
    """Those that have a gradient. A mask may be passed along with them."""
    return [array for array in arrays if jnp.issubdtype(array.dtype, jnp.inexact)]


class Group:
    """Every device has the stages' parameters, and an equal share of a micro-batch's rows."""

    def __init__(self, plan: "PipelinePlan", stages: range, devices: Sequence[Any]) -> None:
        self._plan, self.stages, self.devices = plan, stages, devices
        self.name = f"stages-{stages.start}-{stages.stop}"
        self.is_first, self.is_last = stages.start == 0, stages.stop == len(plan.params)
        self.mesh = Mesh(np.array(devices), ("rows",))
        self.whole = NamedSharding(self.mesh, PartitionSpec())
        self.rows = NamedSharding(self.mesh, PartitionSpec("rows"))
        self._params = plan.params[stages.start : stages.stop]
        self._like = self._params, plan.opt_states[stages.start : stages.stop]
        #: Where its arrays are in the whole state. The parameters come first.
        self.places = [i for i, leaf in enumerate(plan.manifest.leaves) if leaf.path[1] in stages]
        self.parameters = len(jax.tree.leaves(self._params))
        self.inputs = jax.tree.leaves(plan.inputs[stages.start])
        self.outputs = [] if self.is_last else jax.tree.leaves(plan.inputs[stages.stop])
        #: The gradients of a step's micro-batches are added up in these.
        self.sums = [
            jax.ShapeDtypeStruct(x.shape, jnp.result_type(np.float32, x.dtype))
            for x in jax.tree.leaves(self._params)
        ]

    def compile(self, executables: Executables) -> dict[str, Executable]:
        return {
            name: executables.for_mesh(
                f"{self.name}-{name}",
                self.mesh,
                lambda name=name: self.lower(name).compile(),  # type: ignore[misc]
                shared=False,
            )
            for name in PROGRAMS
        }

    def lower(self, name: str) -> Any:
        def on(sharding: NamedSharding, arrays: Sequence[Any]) -> list[Any]:
            return [
                jax.ShapeDtypeStruct(x.shape, jnp.dtype(x.dtype), sharding=sharding) for x in arrays
            ]

        whole, rows, plan = self.whole, self.rows, self._plan
        state = on(whole, [plan.manifest.leaves[place] for place in self.places])
        sums, pair = on(whole, self.sums), jax.ShapeDtypeStruct((2,), np.uint32, sharding=whole)
        batch = on(rows, jax.tree.leaves(plan.inputs[0]) if self.is_last else [])
        task = state[: self.parameters], on(rows, self.inputs), batch, pair
        match name:
            case "forward":
                outputs = whole if self.is_last else rows
                return jax.jit(self._forward, out_shardings=outputs).lower(*task)
            case "backward":
                backward = jax.jit(self._backward, donate_argnums=0, out_shardings=(whole, rows))
                return backward.lower(sums, on(rows, floats(self.outputs)), *task)
            case "squares":
                return jax.jit(_squares, out_shardings=whole, keep_unused=True).lower(sums, pair)
        update = jax.jit(self._update, donate_argnums=(0, 1), out_shardings=whole, keep_unused=True)
        return update.lower(state, sums, pair.update(dtype=np.float32))

    def opt_state(self, params: list[Any]) -> list[Any]:
        trees = states.from_arrays(self._params, params)
        return states.to_arrays([self._plan.optimizer.init(tree) for tree in trees])

    def _forward(self, params: list[Any], inputs: list[Any], batch: list[Any], at: Any) -> Any:
        """The next group's inputs; from the last, the total and the weight of each metric."""
        plan = self._plan
        x = jax.tree.unflatten(jax.tree.structure(plan.inputs[self.stages.start]), inputs)
        for stage, own in zip(self.stages, states.from_arrays(self._params, params), strict=True):
            x = plan.program.stages[stage](own, x, tracing.step_key(plan.seed, *at, stage))
        if not self.is_last:
            return jax.tree.leaves(x)
        return [plan.tally(x, jax.tree.unflatten(jax.tree.structure(plan.inputs[0]), batch))]

    def _backward(
        self,
        sums: list[Any],
        cotangents: list[Any],
        params: list[Any],
        inputs: list[Any],
        batch: list[Any],
        at: Any,
    ) -> tuple[list[Any], list[Any]]:
        def outputs(params: list[Any], varied: list[Any]) -> list[Any]:
            rest = iter(varied)
            mixed = [next(rest) if varied and floats([x]) else x for x in inputs]
            result = self._forward(params, mixed, batch, at)
            return [result[0][0, 0]] if self.is_last else floats(result)

        values, pull = jax.vjp(outputs, params, [] if self.is_first else floats(inputs))
        gradients, passed = pull([jnp.ones_like(values[0])] if self.is_last else cotangents)
        return [total + new for total, new in zip(sums, gradients, strict=True)], passed

    def _update(self, arrays: list[Any], sums: list[Any], given: Any) -> Any:
        """`given` is the gradient's scale and the loss. The sums come back as zeros."""
        scaled = [
            (total * given[0]).astype(x.dtype) for total, x in zip(sums, arrays, strict=False)
        ]
        params, opt_states = states.from_arrays(self._like, arrays)
        for i, gradients in enumerate(states.from_arrays(self._params, scaled)):
            updates, opt_states[i] = self._plan.optimizer.update(
                gradients, opt_states[i], params[i], value=given[1]
            )
            params[i] = optax.apply_updates(params[i], updates)
        after = states.to_arrays((params, opt_states))
        kept = [jnp.asarray(new, old.dtype) for new, old in zip(after, arrays, strict=True)]
        return kept, [jnp.zeros_like(total) for total in sums]


def _squares(sums: list[Any], _: Any) -> Any:
    """The second argument keeps a stage with no parameters on its devices."""
    return sum((jnp.sum(total**2) for total in sums), jnp.zeros(()))
