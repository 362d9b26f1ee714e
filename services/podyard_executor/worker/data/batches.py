"""From a dataset to the arrays of a step's partitions."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data import fingerprint, shuffle, sources
from podyard_executor.worker.data.fields import Fields
from podyard_executor.worker.data.samples import Samples
from podyard_executor.worker.data.shuffle import SampleId
from podyard_executor.worker.state.arrays import PyTree
from podyard_shared.programs import Map, Pipeline, Step, Stream, Train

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
        assert not isinstance(program.data, Stream)
        self.seed = seed
        self._transform, self._batch_size = program.transform, int(program.batch_size)
        self.shuffles = getattr(program, "shuffle", False)
        self.samples = Samples(program.data, name)
        self._may_be_columns = sources.may_be_columns(program.data, self._batch_size)
        self._rows = self._batch_size // int(partitions or getattr(program, "partitions", 1))
        #: These let `indices` answer without shuffling again, which would slow the steps down.
        self._recent = collections.deque[_RecentRead](maxlen=8)
        self._fields = Fields(self._sample(0, example), example)
        #: The shapes of one partition.
        self.shapes = self.shapes_of(self._rows)
        # The fingerprint is taken as the program loads, so that a forked worker need read nothing.
        first = self._choose(0, range(min(self._batch_size, fingerprint.STORED_SAMPLES)))
        self.fingerprint = fingerprint.take(self.samples, [index for _, index in first])

    def warnings(self) -> dict[str, str]:
        """What the job's status should say of the samples that have been read, by topic."""
        found = {"rounding": self._fields.rounding_warning}
        if (index := self.fingerprint.unstable_index) is not None:
            found["unstable"] = (
                f"reading sample {index} twice gave different items, so hosts may repeat each "
                "other's samples, and the result depends on the job's size and restarts; make an "
                "index decide its item, and put randomness in `transform`"
            )
        if self._may_be_columns:
            found["columns"] = (
                f"it is a list of only {self.samples.length} samples; if those are columns, pass "
                'them as a dict, such as {"x": x, "y": y}'
            )
        return {topic: text for topic, text in found.items() if text}

    def shapes_of(self, rows: int) -> PyTree:
        """The shapes of this many samples, stacked."""
        return self._fields.shapes(rows)

    def expect_steps(self, steps: int) -> None:
        """Turn the cache off for a job that ends within its first epoch, and so rereads nothing."""
        self.samples.worth_caching &= steps * self._batch_size > self.samples.length

    def use_cache(self, cache: SampleCache) -> None:
        self.samples.use_cache(cache)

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
        samples = ((index, self._sample(epoch, index)) for epoch, index in chosen)
        return self._fields.stack(samples, rows or len(chosen))

    def _choose(self, step: int, rows: range) -> list[SampleId]:
        first = step * self._batch_size
        positions = range(first + rows.start, first + rows.stop)
        return shuffle.samples(self.seed, self.samples.length, positions, shuffle=self.shuffles)

    def _sample(self, epoch: int, index: int) -> PyTree:
        try:
            sample = self.samples.get(index)
            if self._transform is None:
                return sample
            # A transform that works in place must not change what later epochs read.
            sample = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, sample)
            return self._transform(sample, np.random.default_rng([self.seed, epoch, index]))
        except Exception as error:
            error.add_note(f"while reading sample {index}")
            raise
