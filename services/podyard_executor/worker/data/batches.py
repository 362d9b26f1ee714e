"""From a dataset to the arrays of a step's partitions."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data import shuffle
from podyard_executor.worker.data.samples import Samples
from podyard_executor.worker.data.shuffle import SampleId
from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Map, Pipeline, Step, Train

#: The stacked samples of some partitions, by the partition's number.
PartitionData = dict[int, PyTree]


class _RecentRead(NamedTuple):
    """The samples that were chosen for consecutive rows of a step's batch."""

    step: int
    first_row: int
    chosen: list[SampleId]


class Batches:
    """A program's batches: it chooses each step's samples, then reads, checks and stacks them."""

    def __init__(
        self,
        program: Train | Step | Pipeline | Map,
        seed: int,
        partitions: int | None = None,
        *,
        name: str = "",
        example: int = 0,
    ) -> None:
        """Reads sample number `example`, whose shapes all other samples must have.

        `partitions` is the program's own number unless it is given. `name` tells a program's
        datasets apart in the sample cache.
        """
        self._seed, self._example = seed, example
        self._transform, self._batch_size = program.transform, int(program.batch_size)
        self._shuffle = getattr(program, "shuffle", False)
        self.samples = Samples(program.data, name)
        self._rows = self._batch_size // int(partitions or getattr(program, "partitions", 1))
        #: These let `indices` answer without shuffling again, which would slow the steps down.
        self._recent = collections.deque[_RecentRead](maxlen=8)
        self._structure: jax.tree_util.PyTreeDef
        named, self._structure = jax.tree.flatten_with_path(self._sample(0, example))
        self._names = [jax.tree_util.keystr(path) for path, _ in named]
        arrays = [np.asarray(leaf) for _, leaf in named]
        if not arrays:
            raise InvalidInput(f"sample {example} holds no arrays")
        for array in arrays:
            if array.dtype.kind in "OSU":
                raise InvalidInput(
                    f"samples must hold numbers, but sample {example} holds {array!r:.80}"
                )
        self._leaves = [(a.shape, jax.dtypes.canonicalize_dtype(a.dtype)) for a in arrays]
        #: The shapes of one partition.
        self.shapes = self.shapes_of(self._rows)

    def shapes_of(self, rows: int) -> PyTree:
        """The shapes of this many samples, stacked."""
        leaves = [jax.ShapeDtypeStruct((rows, *shape), dtype) for shape, dtype in self._leaves]
        return jax.tree.unflatten(self._structure, leaves)

    def expect_steps(self, steps: int) -> None:
        """Turn the cache off for a job that ends within its first epoch, and so rereads nothing."""
        self.samples.worth_caching &= steps * self._batch_size > self.samples.length

    def load(self, step: int, partitions: range) -> PartitionData:
        """Read some partitions of a step's batch."""
        size = self._rows
        chosen = self._choose(step, range(partitions.start * size, partitions.stop * size))
        self._recent.append(_RecentRead(step, partitions.start * size, chosen))
        return {
            partition: self.stack(chosen[i * size : (i + 1) * size])
            for i, partition in enumerate(partitions)
        }

    def read(self, step: int, rows: range) -> PyTree:
        """Read some rows of a step's batch."""
        return self.stack(self._choose(step, rows))

    def indices(self, step: int, partition: int) -> list[int]:
        """The index in the dataset of each of a partition's samples."""
        rows = range(partition * self._rows, (partition + 1) * self._rows)
        for at, first, chosen in tuple(self._recent):
            if at == step and first <= rows.start and rows.stop <= first + len(chosen):
                return [index for _, index in chosen[rows.start - first : rows.stop - first]]
        return [index for _, index in self._choose(step, rows)]

    def stack(self, chosen: Sequence[SampleId], rows: int | None = None) -> PyTree:
        """Read and stack the chosen samples. The last is repeated to make up `rows`."""
        columns = [np.empty((rows or len(chosen), *shape), dtype) for shape, dtype in self._leaves]
        for row, (epoch, index) in enumerate(chosen):
            leaves, structure = jax.tree.flatten(self._sample(epoch, index))
            if self._structure != structure:
                raise self._differs(index, f"is a {structure}", f"is a {self._structure}")
            for column, name, leaf in zip(columns, self._names, leaves, strict=True):
                array = np.asarray(leaf)
                if array.shape != column.shape[1:]:
                    raise self._differs(
                        index,
                        f"has an array{name and ' ' + name} of shape {array.shape}",
                        f"has {column.shape[1:]}; pad the samples to one shape",
                    )
                if array.dtype.kind in ("fcOSU" if column.dtype.kind in "biu" else "OSU"):
                    raise self._differs(index, f"has {array.dtype}", f"has {column.dtype}")
                column[row] = array
        for column in columns:
            column[len(chosen) :] = column[len(chosen) - 1]
        return jax.tree.unflatten(self._structure, columns)

    def _choose(self, step: int, rows: range) -> list[SampleId]:
        first = step * self._batch_size
        positions = range(first + rows.start, first + rows.stop)
        return shuffle.samples(self._seed, self.samples.length, positions, shuffle=self._shuffle)

    def _sample(self, epoch: int, index: int) -> PyTree:
        try:
            sample = self.samples.get(index)
            if self._transform is None:
                return sample
            # A transform that works in place must not change what later epochs read.
            sample = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, sample)
            return self._transform(sample, np.random.default_rng([self._seed, epoch, index]))
        except Exception as error:
            error.add_note(f"while reading sample {index}")
            raise

    def _differs(self, index: int, found: str, expected: str) -> InvalidInput:
        return InvalidInput(f"sample {index} {found} where sample {self._example} {expected}")
