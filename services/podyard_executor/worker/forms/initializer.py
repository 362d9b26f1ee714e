"""Calling a program's `init` on one device, and knowing its shapes without calling it."""

import contextlib
import pickle
from pathlib import Path
from typing import Any

import jax
import numpy as np

from podyard_executor.worker.forms import weights

#: What an `init` raises when it needs real numbers, as one that uses NumPy may.
UNTRACEABLE = jax.errors.JAXTypeError, jax.errors.JAXIndexError


class Initializer:
    def __init__(self, program: Any, seed: int, memo: Path | None = None) -> None:
        """`memo` is a file that spares a later process the call to `init`."""
        self._program, self._seed = program, seed
        self._given = () if program.weights is None else (program.weights,)
        self.shapes = self._recall(memo) if program.init else None

    def __call__(self) -> Any:
        given = [weights.read(given) for given in self._given]
        with contextlib.suppress(*UNTRACEABLE):
            traced = jax.jit(self.call).trace(*given)
            # Arrays that `init` read or made with NumPy would be compiled into the executable.
            if sum(np.size(constant) for constant in traced.jaxpr.consts) < 2**16:
                return traced.lower().compile()(*given)
        return self.call(*given)

    def call(self, *given: Any) -> Any:
        """`given` is the weights, if the program has any."""
        return self._program.init(jax.random.key(self._seed), *given)

    def _recall(self, memo: Path | None) -> Any:
        if memo and memo.exists():
            return pickle.loads(memo.read_bytes())
        try:
            shapes = jax.eval_shape(self.call, *map(weights.shapes, self._given))
        except UNTRACEABLE:
            shapes = jax.eval_shape(lambda tree: tree, self.call(*map(weights.read, self._given)))
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        with contextlib.suppress(OSError, TypeError, AttributeError, pickle.PicklingError):
            if memo:
                memo.with_suffix(".partial").write_bytes(pickle.dumps(shapes))
                memo.with_suffix(".partial").rename(memo)
        return shapes
