"""Running a program's `init` so that each device makes only its own shards."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import collective
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms import weights
from podyard_executor.worker.forms.initializer import UNTRACEABLE, Initializer
from podyard_executor.worker.state import arrays as states

Pick = Callable[[Any], Any]


class ShardedInit:
    def __init__(self, program: Any, seed: int, memo: Path | None = None) -> None:
        """Of any program that has `init` and `weights`, and perhaps a `mesh`."""
        self._weights = () if program.weights is None else (program.weights,)
        self._shapes = tuple(map(weights.shapes, self._weights))
        with jax.sharding.use_abstract_mesh(sharding.abstract_mesh(getattr(program, "mesh", {}))):
            self._init = Initializer(program, seed, memo)
        #: What `init` returns, as shapes.
        self.like = self._init.shapes

    def lower(self, layout: MeshLayout, pick: Pick = lambda made: made) -> Any:
        """The weights are given no sharding, so the compiler finds them one from the state's."""
        structure = jax.tree.structure(self._shapes)

        def init(arrays: list[Any]) -> list[Any]:
            made = states.to_arrays(pick(self._init.call(*jax.tree.unflatten(structure, arrays))))
            return [jnp.asarray(array, jnp.result_type(array)) for array in made]

        with jax.set_mesh(layout.mesh):
            return jax.jit(init, out_shardings=layout.shardings).lower(
                jax.tree.leaves(self._shapes)
            )

    def run(
        self,
        layout: MeshLayout,
        executables: Executables,
        part: str = "",
        pick: Pick = lambda made: made,
    ) -> list[Any]:
        """On all workers; or on some, for a named `part`, which `pick` takes from the whole."""
        try:
            lowered = self.lower(layout, pick)
        except UNTRACEABLE:
            # Such an `init` makes the whole state on every host, for a moment.
            made = states.to_arrays(pick(self._init()))
            return [
                sharding.place(np.asarray(array, jnp.result_type(array)), spread)
                for array, spread in zip(made, layout.shardings, strict=True)
            ]
        compiled: Any = executables.for_mesh(
            f"init{part}", layout.mesh, lowered.compile, shared=not part
        )
        arrays = []
        for pretrained in self._weights:
            arrays = weights.read_shards(pretrained, compiled.input_shardings[0][0])
        if not part:
            executables.gang.barrier("init")
        with collective():
            state: list[Any] = jax.block_until_ready(compiled(arrays))
        return state
