"""One pass of a `Map` over its data: as a job of its own, or as an evaluation."""

import contextlib
import functools
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.dealer import Dealer, Loaded
from podyard_executor.worker.data.prefetch import Priority
from podyard_executor.worker.devices.collectives import AllGather
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.map import aggregates
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state import arrays as states
from podyard_executor.worker.state.arrays import Array
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Map

_USUAL_PARTITIONS = 8
_MOST_STEPS = 2**31 - 1
#: With `tolerate_failures`, the shapes are those of the first of these samples that can be read.
_EXAMPLES = 1000


class MapTask:
    """A `Map`, traced for a state of given shapes."""

    def __init__(self, program: Map, like: Any, seed: int, name: str = "") -> None:
        self.program, self.name, self._like = program, name, like
        self.length, self.batch_size = len(program.data), int(program.batch_size)
        self.steps = -(-self.length // self.batch_size)
        if self.steps > _MOST_STEPS:
            raise InvalidInput(
                f"a Map makes one pass over its data, which has {self.length:,} samples; "
                "does it repeat for ever?"
            )
        self.batches = self._open(seed)
        #: The shapes of the state's arrays.
        self.arrays = jax.eval_shape(states.to_arrays, like)
        self.label = f"map-{name.encode().hex()}"
        self.trace = functools.cache(self._trace)

    @functools.cached_property
    def columns(self) -> list[aggregates.Column]:
        """Known once it has been traced."""
        return aggregates.columns_of(self.outputs, self.program.aggregate)

    def rows(self, devices: int = 1) -> int:
        """Of one partition."""
        return -(
            -self.batch_size // int(self.program.partitions or max(_USUAL_PARTITIONS, devices))
        )

    def span(self, step: int, start: int, stop: int) -> range:
        """The samples in some rows of a batch. There are fewer where the data ends."""
        return range(self.length)[step * self.batch_size :][: self.batch_size][start:stop]

    def read(self, span: range, rows: int) -> Any:
        """`None` if the samples are to be skipped."""
        with self.tolerating(span):
            return self.batches.stack([(0, index) for index in span], rows)
        return None

    def check(self) -> None:
        self.read(self.span(0, 0, self.batch_size), self.batch_size)

    @contextlib.contextmanager
    def tolerating(self, span: range) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            is_ours = isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error)
            if is_ours or not self.program.tolerate_failures:
                raise
            why = "; ".join([repr(error)[:300], *getattr(error, "__notes__", ())])
            print(f"podyard: skipped samples {span[0]} to {span[-1]}: {why}", file=sys.stderr)

    def call(self, arrays: list[Any], batch: list[Any]) -> list[Any]:
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)
        outputs = self.program.fn(states.from_arrays(self._like, arrays), samples)
        outputs = aggregates.per_row(outputs, len(batch[0]))
        self.outputs = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs)
        return jax.tree.leaves(outputs)

    def _trace(self, rows: int) -> Any:
        return jax.jit(self.call).trace(self.arrays, jax.tree.leaves(self.batches.shapes_of(rows)))

    def _open(self, seed: int) -> Batches:
        attempt = functools.partial(Batches, self.program, seed, 1, name=f"map/{self.name}")
        for example in range(min(self.length, _EXAMPLES) if self.program.tolerate_failures else 0):
            with contextlib.suppress(Exception):
                return attempt(example=example)
        return attempt()


class Exchanged(NamedTuple):
    """What every worker knows of a batch once all have shared their parts of it."""

    #: One row for each device.
    ballots: Array
    #: One for each partition, in order.
    records: Array
    #: These two mean what they do in a `StepResult`.
    shares: Sequence[int] | None = None
    partition_s: float | None = None


class Pass(ABC):
    """One worker's part. Only `exchange` waits for the other workers."""

    def __init__(self, task: MapTask, gang: Gang, executables: Executables, rows: int) -> None:
        self._task, self._gang, self._executables, self._rows = task, gang, executables, rows
        self.partitions = -(-task.batch_size // rows)
        self.tracker = PartitionTracker(self.span)
        self._records = aggregates.Records(task.columns, rows)
        self._priority = Priority.NORMAL if task.name else Priority.HIGH
        self._gathers: dict[int, AllGather] = {}

    def span(self, step: int, partition: int) -> range:
        return self._task.span(step, partition * self._rows, (partition + 1) * self._rows)

    @abstractmethod
    def start(self, steps: range) -> None: ...

    @abstractmethod
    def compute(self, step: int, states: Sequence[list[Any]]) -> None:
        """`states` has the state's arrays on each local device, or once as global arrays."""

    @abstractmethod
    def exchange(self, step: int, ballot: Sequence[float]) -> Exchanged:
        """Everybody's ballots, and the record of each partition."""

    def _share(self, messages: Sequence[bytes], size: int) -> Array:
        """From a message of at most `size` bytes on each local device, to all devices' bytes."""
        words = -(-size // 4)
        if words not in self._gathers:
            self._gathers[words] = AllGather(self._executables, words, np.uint32)
        mine = [np.frombuffer(message.ljust(4 * words, b"\0"), np.uint32) for message in messages]
        return self._gathers[words](mine).view(np.uint8)


class DevicePass(Pass):
    """Every device holds the whole state, and computes a run of partitions."""

    def __init__(self, task: MapTask, gang: Gang, executables: Executables) -> None:
        super().__init__(task, gang, executables, task.rows(len(gang.devices)))
        name = f"{task.label}-{self._rows}"
        self._fn = executables.for_each_device(name, task.trace(self._rows))
        self._dealer = Dealer(gang, self.partitions, self._load, self.tracker, self._priority)
        self._mine: list[bytes] = []

    def start(self, steps: range) -> None:
        self._dealer.start(steps)

    def compute(self, step: int, states: Sequence[list[Any]]) -> None:
        def launch(device: int, run: range, batches: Loaded) -> Loaded:
            outputs = dict.fromkeys(run)
            for partition in run:
                self.tracker.processing(partition)
                if (batch := batches.get(partition)) is not None:
                    with self._task.tolerating(self.span(step, partition)):
                        outputs[partition] = self._fn[device](
                            states[device], jax.tree.leaves(batch)
                        )
            return outputs

        def finish(outputs: Loaded) -> bytes:
            return b"".join(self._record(step, *item).tobytes() for item in outputs.items())

        self._mine = self._dealer.compute(step, launch, finish)

    def exchange(self, step: int, ballot: Sequence[float]) -> Exchanged:
        dealer, size = self._dealer, self._records.dtype.itemsize
        heads = [np.array([*ballot, cost], np.float32).tobytes() for cost in dealer.costs]
        at, shares = len(heads[0]), [len(run) for run in dealer.runs]
        messages = [head + records for head, records in zip(heads, self._mine, strict=True)]
        heard = self._share(messages, at + max(shares) * size)
        votes = heard[:, :at].copy().view(np.float32)
        bodies = [row[at : at + n * size] for row, n in zip(heard, shares, strict=True)]
        dealer.rebalance(step, votes[:, -1].tolist())
        records = np.concatenate(bodies).view(self._records.dtype)
        return Exchanged(votes[:, :-1], records, shares, max(dealer.costs))

    def _load(self, step: int, partitions: range) -> Loaded:
        spans = {partition: self.span(step, partition) for partition in partitions}
        return {p: self._task.read(span, self._rows) for p, span in spans.items() if span}

    def _record(self, step: int, partition: int, outputs: list[Any] | None) -> Array:
        if not (span := self.span(step, partition)):
            return self._records.blank(0)
        if outputs is not None:
            with self._task.tolerating(span):
                return self._records.of(outputs, range(len(span)))
        self.tracker.failed(partition)
        return self._records.blank(len(span), failed=True)
