"""From a dataset to the arrays of a step's partitions, read ahead in the background."""

import queue
import threading
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import jax
import numpy as np

from podyard_executor.worker import order
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Train

T = TypeVar("T")

_STEPS_AHEAD = 2


class Batches:
    def __init__(self, program: Train, seed: int) -> None:
        self._program = program
        self._seed = seed
        # Indexing a JAX array would compile and run a program for every sample.
        is_array = isinstance(program.data, jax.Array)
        self._data = np.asarray(program.data) if is_array else program.data
        self._rows = program.batch_size // program.partitions
        self._structure: Any
        leaves, self._structure = jax.tree.flatten(self._sample(0, 0))
        arrays = [np.asarray(leaf) for leaf in leaves]
        for array in arrays:
            if array.dtype.kind in "OSU":
                raise InvalidInput(f"samples must hold numbers, but sample 0 holds {array!r:.80}")
        self._leaves = [
            jax.ShapeDtypeStruct((self._rows, *a.shape), jax.dtypes.canonicalize_dtype(a.dtype))
            for a in arrays
        ]
        #: Of one partition.
        self.shapes = jax.tree.unflatten(self._structure, self._leaves)

    def load(self, step: int, partitions: range) -> dict[int, Any]:
        first = step * self._program.batch_size
        positions = range(
            first + partitions.start * self._rows, first + partitions.stop * self._rows
        )
        chosen = order.samples(
            self._seed, len(self._data), positions, shuffle=self._program.shuffle
        )
        return {
            partition: self._stack(chosen[i * self._rows : (i + 1) * self._rows])
            for i, partition in enumerate(partitions)
        }

    def _sample(self, epoch: int, index: int) -> Any:
        sample = self._data[index]
        if transform := self._program.transform:
            return transform(sample, np.random.default_rng([self._seed, epoch, index]))
        return sample

    def _stack(self, chosen: list[tuple[int, int]]) -> Any:
        columns = [np.empty(leaf.shape, leaf.dtype) for leaf in self._leaves]
        for row, (epoch, index) in enumerate(chosen):
            leaves, structure = jax.tree.flatten(self._sample(epoch, index))
            if self._structure != structure:
                raise InvalidInput(
                    f"sample {index} is a {structure}, but sample 0 is a {self._structure}"
                )
            for column, leaf in zip(columns, map(np.asarray, leaves), strict=True):
                if leaf.shape != column.shape[1:]:
                    raise InvalidInput(
                        f"sample {index} has an array of shape {leaf.shape} where sample 0 has "
                        f"{column.shape[1:]}; pad the samples to one shape"
                    )
                if leaf.dtype.kind == "f" and column.dtype.kind in "biu":
                    raise InvalidInput(
                        f"sample {index} has {leaf.dtype} where sample 0 has {column.dtype}"
                    )
                column[row] = leaf
        return jax.tree.unflatten(self._structure, columns)


class Prefetch(Generic[T]):
    """Loads steps in order, a few ahead. An error is raised at the step that it belongs to."""

    def __init__(self, load: Callable[[int], T], steps: Iterable[int]) -> None:
        self._ready: queue.Queue[T | BaseException] = queue.Queue(_STEPS_AHEAD)
        threading.Thread(target=self._run, args=(load, steps), name="prefetch", daemon=True).start()

    def take(self) -> T:
        if isinstance(item := self._ready.get(), BaseException):
            raise item
        return item

    def _run(self, load: Callable[[int], T], steps: Iterable[int]) -> None:
        try:
            for step in steps:
                self._ready.put(load(step))
        except BaseException as error:
            self._ready.put(error)
