"""A `Map`'s pass over a sharded state: all devices compute each batch together."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang, collective
from podyard_executor.worker.devices.sharding import MeshLayout
from podyard_executor.worker.forms.map.passes import Exchanged, MapTask, Pass
from podyard_executor.worker.reporting.partitions import device_names
from podyard_executor.worker.state.arrays import Array


def describe(task: MapTask, layout: MeshLayout) -> None:
    """Trace it for an abstract mesh."""
    with jax.sharding.use_abstract_mesh(layout.mesh):
        jax.eval_shape(task.call, *_arguments(task, layout))


def executable(task: MapTask, layout: MeshLayout, executables: Executables) -> Executable:
    def build() -> Any:
        with jax.set_mesh(layout.mesh):
            jitted = jax.jit(task.call, out_shardings=layout.replicated)
            return jitted.lower(*_arguments(task, layout)).compile()

    return executables.for_mesh(task.label, layout.mesh, build)


def _padded_size(task: MapTask, layout: MeshLayout) -> int:
    axes = jax.tree.leaves(tuple(layout.batch.spec))
    return task.batch_size + -task.batch_size % math.prod(layout.mesh.shape[a] for a in axes)


def _arguments(task: MapTask, layout: MeshLayout) -> tuple[list[Any], list[Any]]:
    batch = jax.tree.leaves(task.batches.shapes_of(_padded_size(task, layout)))
    return (
        [a.update(sharding=s) for a, s in zip(task.arrays, layout.shardings, strict=True)],
        [leaf.update(sharding=layout.batch) for leaf in batch],
    )


class MeshPass(Pass):
    """Here a partition is only what is skipped together, if one of its samples cannot be read."""

    def __init__(
        self, task: MapTask, gang: Gang, executables: Executables, layout: MeshLayout
    ) -> None:
        super().__init__(task, gang, executables, task.rows())
        self._layout, self._size = layout, _padded_size(task, layout)
        self._fn = executable(task, layout, executables)
        self._device = device_names(gang.devices, gang.peers)[gang.devices.index(gang.local[0])]

    def start(self, steps: range) -> None:
        self._batches = Prefetch(self._load, steps, self._priority)

    def compute(self, step: int, states: Sequence[list[Any]]) -> None:
        self._state = states[0]
        self._batch, self._failed = self._batches.take()
        for partition in range(self.partitions):
            self.tracker.ready(step, partition, self._device)

    def exchange(self, step: int, ballot: Sequence[float]) -> Exchanged:
        for partition in range(self.partitions):
            self.tracker.processing(partition)
        with collective():
            results = jax.block_until_ready(self._fn(self._state, self._batch))
            outputs = [np.asarray(result.addressable_data(0)) for result in results]
        message = np.array([*ballot, *self._failed], np.float32).tobytes()
        heard = self._share([message] * len(self._gang.local), len(message)).view(np.float32)
        records = []
        for partition, failed in enumerate(heard[:, len(ballot) :].max(axis=0)):
            first, count = partition * self._rows, len(self.span(step, partition))
            if failed:
                self.tracker.failed(partition)
                records.append(self._records.blank(count, failed=True))
            else:
                records.append(self._records.of(outputs, range(first, first + count)))
        self.tracker.complete(range(self.partitions))
        return Exchanged(heard[:, : len(ballot)], np.concatenate(records))

    def _load(self, step: int) -> tuple[list[Any], list[bool]]:
        task, failed = self._task, [False] * self.partitions

        def read(rows: range) -> list[Array]:
            """Zeros stand for the samples that are missing."""
            shapes = jax.tree.leaves(task.batches.shapes_of(len(rows)))
            columns = [np.zeros(leaf.shape, leaf.dtype) for leaf in shapes]
            for partition in range(self.partitions):
                start = max(rows.start, partition * self._rows)
                stop = min(rows.stop, (partition + 1) * self._rows)
                if span := task.span(step, start, stop):
                    part = task.read(span, len(span))
                    failed[partition] |= part is None
                    for column, leaf in zip(columns, jax.tree.leaves(part), strict=False):
                        column[start - rows.start :][: len(span)] = leaf
            return columns

        fields = len(jax.tree.leaves(task.batches.shapes))
        return sharding.global_batch(read, self._size, [self._layout.batch] * fields), failed
