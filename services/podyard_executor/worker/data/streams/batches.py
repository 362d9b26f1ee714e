"""From a stream's shards to the rows of each step's batch."""

import contextlib
import functools
import pickle
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import jax
import numpy as np

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches, PartitionData
from podyard_executor.worker.data.fields import Fields
from podyard_executor.worker.data.fingerprint import Fingerprint
from podyard_executor.worker.data.prefetch import Priority, reader
from podyard_executor.worker.data.streams.iterators import ShardIterator, open_shard
from podyard_executor.worker.data.streams.probe import position_of, probe
from podyard_executor.worker.reporting.stopwatch import stopwatch
from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Step, Stream, Train

_MOST_THREADS = 16
#: A generation's first steps are always waited for, so those are read in threads from the start.
_FIRST_STEPS = 4
#: After a later step has had to wait, threads are used for this many. They are not used all the
#: time because each competes with the worker's loop for Python's lock.
_THREADED_STEPS = 1000
#: A position is kept for this many steps, which is more than reading ever runs ahead.
_KEPT_POSITIONS = 16


class ShardEnded(Exception):
    """A shard has too few samples left for a step."""


@dataclass
class _Shard:
    """One shard that this worker reads."""

    number: int
    #: The step whose rows the iterator gives next.
    next_step: int
    iterator: ShardIterator | None = None
    #: The rows that have been read ahead, by step.
    rows: dict[int, PyTree] = field(default_factory=dict)
    #: By the number of steps finished.
    positions: dict[int, bytes] = field(default_factory=dict)
    #: Why `next_step` has no rows. It is raised only if that step is taken.
    error: Exception | None = None


class StreamBatches:
    """A program's batches, where its data is a `Stream`. Runners use it as they do `Batches`.

    Steps must be loaded in order, and with the same rows each time: a worker opens the shards that
    its first step needs, and keeps them for the generation.
    """

    shuffles = False

    def __init__(self, program: Train | Step, stream: Stream, seed: int) -> None:
        self.seed, self._stream, self._transform = seed, stream, program.transform
        partitions = int(getattr(program, "partitions", 1))
        self._batch_size = int(program.batch_size)
        self.shards = int(stream.shards or partitions)
        self._partition_rows = self._batch_size // partitions
        self._shard_rows = self._batch_size // self.shards
        findings = probe(stream, self.shards, functools.partial(self._transformed, 0))
        self._fields, self._warnings = Fields(findings.example, 0), findings.warnings
        #: The shapes of one partition.
        self.shapes = self.shapes_of(self._partition_rows)
        self.fingerprint = Fingerprint(0, findings.digest)
        #: Held while shards are read: by the reader thread, or by a loop that has caught up.
        self._reading = threading.Lock()
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "stream")
        self._open: dict[int, _Shard] = {}
        self._knows_shards = False
        self._first_step, self._threaded_until = 0, _FIRST_STEPS
        self._first_positions: Sequence[bytes] = ()

    def seek(self, step: int, positions: Sequence[bytes]) -> None:
        """Go on after `step` steps, from every shard's position. With none, from the beginning."""
        if step and len(positions) != self.shards:
            raise InvalidInput(f"the state of step {step} does not say where the stream stands")
        _wait_for_reader()
        self._first_step, self._first_positions, self._open = step, positions, {}
        self._threaded_until, self._knows_shards = step + _FIRST_STEPS, False

    def positions(self, finished: int) -> dict[int, bytes]:
        """Where this worker's shards stand after that many steps, however far it has read."""
        return {number: shard.positions[finished] for number, shard in self._open.items()}

    def first_missing(self, last_step: int) -> tuple[int, int] | None:
        """The first step, up to `last_step`, that a shard here cannot fill; and that shard.

        It waits until they have been read that far. Loading must have been started.
        """
        with stopwatch.timing("data"):
            if not self._knows_shards:
                _wait_for_reader()  # Only loading shows which shards are this worker's.
                self._knows_shards = True
            if self._behind(last_step):
                self._read_through(last_step)
        ends = (
            (shard.next_step, shard.number)
            for shard in self._open.values()
            if isinstance(shard.error, ShardEnded) and shard.next_step <= last_step
        )
        return min(ends, default=None)

    def warnings(self) -> dict[str, str]:
        rounding = self._fields.rounding_warning
        return self._warnings | ({"rounding": rounding} if rounding else {})

    def shapes_of(self, rows: int) -> PyTree:
        return self._fields.shapes(rows)

    def expect_steps(self, steps: int) -> None:
        """A stream is never cached, so the job's length does not matter."""

    def use_cache(self, cache: SampleCache) -> None:
        """A stream has no index by which a sample could be found again."""

    def load(self, step: int, partitions: range) -> PartitionData:
        """Read some partitions of a step's batch."""
        size = self._partition_rows
        # This opens all their shards together.
        self._shards_for(step, range(partitions.start * size, partitions.stop * size))
        return {at: self.read(step, range(at * size, (at + 1) * size)) for at in partitions}

    def read(self, step: int, rows: range) -> PyTree:
        """Read some rows of a step's batch."""
        shards, parts = self._shards_for(step, rows), []
        for shard in shards:
            shard.rows.pop(step - 1, None)
            if step not in shard.rows:
                raise shard.error or AssertionError(f"step {step} is loaded out of order")
            parts.append(shard.rows[step])
        first = rows.start - shards[0].number * self._shard_rows
        return jax.tree.map(lambda *own: np.concatenate(own)[first : first + len(rows)], *parts)

    def indices(self, step: int, partition: int) -> list[int]:
        """A stream's samples are known by their places in the job's batches."""
        first = step * self._batch_size + partition * self._partition_rows
        return list(range(first, first + self._partition_rows))

    def _shards_for(self, step: int, rows: range) -> list[_Shard]:
        """The shards that fill these rows, once they have been read as far as `step`."""
        numbers = range(rows.start // self._shard_rows, (rows.stop - 1) // self._shard_rows + 1)
        if new := [number for number in numbers if number not in self._open]:
            self._open = self._open | {number: _Shard(number, self._first_step) for number in new}
        self._read_through(step)
        return [self._open[number] for number in numbers]

    def _behind(self, step: int) -> list[_Shard]:
        return [s for s in self._open.values() if s.next_step <= step and not s.error]

    def _read_through(self, step: int) -> None:
        """Each shard is read in order by one thread at a time, so threads change no batch."""
        with self._reading:
            if not (behind := self._behind(step)):
                return
            # `make` is called for one shard at a time, so it need not be safe for threads.
            for shard in behind:
                if shard.iterator is None:
                    with _keeping_error(shard):
                        shard.iterator = self._open_iterator(shard.number)
            is_threaded = len(behind) > 1 and step < self._threaded_until
            read = functools.partial(self._read_shard_through, step)
            list(self._threads.map(read, behind) if is_threaded else map(read, behind))
            if stopwatch.time_in("data") and step >= self._first_step + _FIRST_STEPS:
                self._threaded_until = step + _THREADED_STEPS

    def _read_shard_through(self, last_step: int, shard: _Shard) -> None:
        if (iterator := shard.iterator) is None:
            return
        with _keeping_error(shard):
            if self._first_positions and shard.next_step == self._first_step:
                iterator.set_state(pickle.loads(self._first_positions[shard.number]))
            for step in range(shard.next_step, last_step + 1):
                first = step * self._batch_size + shard.number * self._shard_rows
                shard.rows[step] = self._fields.stack(self._take(iterator, first), self._shard_rows)
                shard.positions[step + 1] = position_of(iterator, self.shards)
                shard.positions.pop(step + 1 - _KEPT_POSITIONS, None)
                shard.next_step = step + 1

    def _open_iterator(self, number: int) -> ShardIterator:
        iterator = open_shard(self._stream, number, self.shards)
        others = (other.iterator for other in self._open.values())
        if any(other and other.source is iterator.source for other in others):
            raise InvalidInput("the stream's `make` must return a new iterator for each shard")
        return iterator

    def _take(self, iterator: ShardIterator, first: int) -> Iterator[tuple[int, PyTree]]:
        """One step's samples of a shard, each with its index."""
        for index in range(first, first + self._shard_rows):
            try:
                sample = next(iterator)
            except StopIteration:
                raise ShardEnded from None
            yield index, self._transformed(index, sample)

    def _transformed(self, index: int, sample: PyTree) -> PyTree:
        if self._transform is None:
            return sample
        # A transform that works in place must not change what the stream gives later.
        sample = jax.tree.map(lambda x: np.array(x) if isinstance(x, np.ndarray) else x, sample)
        return self._transform(sample, np.random.default_rng([self.seed, 0, index]))


def batches_of(
    program: Train | Step, seed: int, partitions: int | None = None
) -> Batches | StreamBatches:
    """The batches of a form that takes either kind of data."""
    if isinstance(program.data, Stream):
        return StreamBatches(program, program.data, seed)
    return Batches(program, seed, partitions)


@contextlib.contextmanager
def _keeping_error(shard: _Shard) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"while reading shard {shard.number} for step {shard.next_step + 1}")
        shard.error = error


def _wait_for_reader() -> None:
    """Returns once the reader thread has served all that it has been asked for."""
    reader().submit(lambda: None, Priority.LOW).future.result()
