"""Running a program's `init` so that each device makes only its own shards."""

from collections.abc import Callable
from pathlib import Path
from typing import cast

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms import weights
from podyard_executor.worker.forms.initializer import UNTRACEABLE, Initializer
from podyard_executor.worker.state.arrays import PyTree, to_arrays
from podyard_shared.programs import Map, Pipeline, Step

#: Takes a part of what `init` returns, such as one pipeline stage's parameters.
Select = Callable[[PyTree], PyTree]


class ShardedInitializer:
    """A program's `init`, compiled over a mesh so that no host needs room for the whole state."""

    def __init__(self, program: Step | Pipeline | Map, seed: int, memo: Path | None = None) -> None:
        self._weights = () if program.weights is None else (program.weights,)
        self._weight_shapes = tuple(map(weights.shapes, self._weights))
        with jax.sharding.use_abstract_mesh(sharding.abstract_mesh(getattr(program, "mesh", {}))):
            self._init = Initializer(program, seed, memo)
        #: The shapes of what `init` returns.
        self.shapes = self._init.shapes

    def lower(self, layout: MeshLayout, select: Select = lambda made: made) -> jax.stages.Lowered:
        """The weights are given no sharding, so the compiler finds them one from the state's."""
        structure = jax.tree.structure(self._weight_shapes)

        def init(arrays: list[jax.Array]) -> list[jax.Array]:
            made = to_arrays(select(self._init.call(*jax.tree.unflatten(structure, arrays))))
            return [jnp.asarray(array, jnp.result_type(array)) for array in made]

        with jax.set_mesh(layout.mesh):
            return jax.jit(init, out_shardings=layout.shardings).lower(
                jax.tree.leaves(self._weight_shapes)
            )

    def run(
        self,
        layout: MeshLayout,
        executables: Executables,
        part: str = "",
        select: Select = lambda made: made,
    ) -> list[jax.Array]:
        """Make the state, as global arrays. All workers must call this together.

        With a `part`, which names what `select` takes, only the workers in `layout` call it.
        """
        try:
            lowered = self.lower(layout, select)
        except UNTRACEABLE:
            # An `init` that cannot be traced makes the whole state on every host, for a moment.
            made = to_arrays(select(self._init()))
            return [
                sharding.place(np.asarray(array, jnp.result_type(array)), spread)
                for array, spread in zip(made, layout.shardings, strict=True)
            ]
        compiled = executables.for_mesh(
            f"init{part}", layout.mesh, lowered.compile, shared=not part
        )
        arrays = []
        for pretrained in self._weights:
            (weight_shardings,), _ = cast(jax.stages.Compiled, compiled).input_shardings
            arrays = weights.read_shards(pretrained, weight_shardings)
        if not part:
            executables.gang.barrier("init")
        state: list[jax.Array] = jax.block_until_ready(compiled(arrays))
        return state
