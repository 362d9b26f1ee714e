"""A `Map`'s pass over a sharded state: all devices compute each batch together."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.collectives import is_ready
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms.map.passes import Exchanged, Pass
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.reporting.partitions import device_names
from podyard_executor.worker.state.arrays import HostArray


class _Batch(NamedTuple):
    leaves: list[jax.Array]
    #: For each partition, whether this worker failed to read one of its samples.
    failed: list[bool]


class _Launched(NamedTuple):
    outputs: list[jax.Array]
    #: From each device: its ballot, and its worker's `_Batch.failed`.
    messages: jax.Array | HostArray


class MeshPass(Pass):
    """All devices hold the state between them, and compute each batch in one executable.

    Partitions are not units of work here. They only say which samples are skipped together.
    """

    lead = 1

    def __init__(
        self, traced: TracedMap, gang: Gang, executables: Executables, layout: MeshLayout
    ) -> None:
        super().__init__(traced, gang, executables, traced.partition_rows())
        self._layout, self._size = layout, traced.padded_batch_size(layout)
        self._fn = traced.mesh_executable(layout, executables)
        self._device = device_names(gang.devices, gang.peers)[gang.devices.index(gang.local[0])]
        #: The batches in flight, by number.
        self._launched: dict[int, _Launched] = {}

    def start(self, steps: range) -> None:
        self._batches = Prefetch(self._load, steps, self._priority)

    def compute(self, step: int, states: Sequence[list[jax.Array]]) -> None:
        self._state = states[0]
        self._batch = self._batches.take()
        for partition in range(self.partitions):
            self.tracker.ready(step, partition, self._device)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        for partition in range(self.partitions):
            self.tracker.processing(partition)
        outputs = [x.addressable_data(0) for x in self._fn(self._state, self._batch.leaves)]
        # Every worker has all outputs, but knows only of the samples that it failed to read.
        message = np.array([*ballot, *self._batch.failed], np.float32).tobytes()
        messages = self._all_gather([message] * len(self._gang.local), len(message))
        self._launched[step] = _Launched(outputs, messages)

    def finish(self, step: int) -> Exchanged:
        launched = self._launched.pop(step)
        outputs = [np.asarray(output) for output in launched.outputs]
        received = np.asarray(launched.messages).view(np.float32)
        records = []
        for partition, failed in enumerate(received[:, -self.partitions :].max(axis=0)):
            first, count = partition * self._rows, len(self.samples(step, partition))
            if failed:
                self.tracker.failed(partition, step)
                records.append(self._format.blank(count, failed=True))
            else:
                records.append(self._format.from_outputs(outputs, range(first, first + count)))
        self.tracker.complete(range(self.partitions), step)
        return Exchanged(received[:, : -self.partitions], np.concatenate(records))

    def has_data(self, timeout_s: float) -> bool:
        return self._batches.is_ready(timeout_s)

    def has_result(self, step: int) -> bool:
        launched = self._launched[step]
        return all(map(is_ready, [*launched.outputs, launched.messages]))

    def _load(self, step: int) -> _Batch:
        traced, failed = self._traced, [False] * self.partitions

        def read(rows: range) -> list[HostArray]:
            """Read some rows of the batch. Zeros stand for padding and for skipped samples."""
            shapes = jax.tree.leaves(traced.batches.shapes_of(len(rows)))
            columns = [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes]
            for partition in range(self.partitions):
                start = max(rows.start, partition * self._rows)
                stop = min(rows.stop, (partition + 1) * self._rows)
                if samples := traced.samples(step, start, stop):
                    part = traced.read(samples, len(samples))
                    failed[partition] |= part is None
                    for column, leaf in zip(columns, jax.tree.leaves(part), strict=False):
                        column[start - rows.start :][: len(samples)] = leaf
            return columns

        fields = len(jax.tree.leaves(traced.batches.shapes))
        leaves = sharding.global_batch(read, self._size, [self._layout.batch] * fields)
        return _Batch(leaves, failed)
