"""Calling a program's `init` on one device, and knowing its shapes without calling it."""

import contextlib
import pickle
from pathlib import Path

import jax
import numpy as np

from podyard_executor.worker.forms import tracing, weights
from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import PyTree
from podyard_shared import atomic
from podyard_shared.programs import Map, Pipeline, Step, Train

#: What an `init` raises when it needs real numbers, as one that uses NumPy may.
UNTRACEABLE = jax.errors.JAXTypeError, jax.errors.JAXIndexError
#: An `init` with more constant elements than this is run without being compiled.
_MOST_CONSTANTS = 2**16


class Initializer:
    """A program's `init` with its seed and weights. Calling it makes the first state."""

    def __init__(
        self, program: Train | Step | Pipeline | Map, seed: int, memo: Path | None = None
    ) -> None:
        """The shapes are kept in the file `memo`, so that a later process need not run `init`."""
        self._program, self._seed = program, seed
        self._weights = () if program.weights is None else (program.weights,)
        #: The shapes of what `init` returns. A `Map` need not have an `init`.
        self.shapes: PyTree = self._find_shapes(memo) if program.init else None

    def __call__(self) -> PyTree:
        pretrained = [weights.read(source) for source in self._weights]
        with contextlib.suppress(*UNTRACEABLE):
            traced = jax.jit(self.call).trace(*pretrained)
            # Arrays that `init` read or made with NumPy would be compiled into the executable.
            if sum(np.size(constant) for constant in traced.jaxpr.consts) < _MOST_CONSTANTS:
                return traced.lower().compile()(*pretrained)
        return self.call(*pretrained)

    def call(self, *pretrained: PyTree) -> PyTree:
        """Call `init` as it is. `pretrained` is the weights, if the program has any."""
        assert self._program.init is not None
        made = self._program.init(jax.random.key(self._seed), *pretrained)
        for path, leaf in jax.tree.leaves_with_path(made):
            # JAX is about to narrow what NumPy made, and would wrap a value that does not fit.
            if isinstance(leaf, np.ndarray | np.number) and casts.is_numeric(leaf.dtype):
                casts.narrow_aloud(np.asarray(leaf), f"init's result{jax.tree_util.keystr(path)}")
        return made

    def _find_shapes(self, memo: Path | None) -> PyTree:
        if memo and memo.exists():
            return pickle.loads(memo.read_bytes())
        try:
            shapes = jax.eval_shape(self.call, *map(weights.shapes, self._weights))
        except UNTRACEABLE:
            shapes = jax.eval_shape(lambda tree: tree, self.call(*map(weights.read, self._weights)))
        shapes = tracing.shapes_of(shapes)
        with contextlib.suppress(OSError, TypeError, AttributeError, pickle.PicklingError):
            if memo:
                atomic.write(memo, pickle.dumps(shapes))
        return shapes
