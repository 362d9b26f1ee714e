"""For `Train`: the fields of a batch that every partition's loss sees whole."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from podyard_executor.worker.data import distribution
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.dealer import Loaded
from podyard_executor.worker.devices.collectives import AllGather
from podyard_executor.worker.devices.executables import Executables
from podyard_shared.programs import Train


class WholeFields:
    def __init__(self, program: Train, batches: Batches) -> None:
        self._batches, self._partitions = batches, range(program.partitions)
        ways = distribution.ways(program.distribution, batches.shapes)
        self._broadcast = [field for field, way in enumerate(ways) if way == "broadcast"]
        self._gathered = [field for field, way in enumerate(ways) if way == "all_gather"]
        self._gathers: dict[int, AllGather] = {}
        parts, wholes = map(
            jax.tree.leaves, (batches.shapes, batches.shapes_of(program.batch_size))
        )
        #: The leaves of what the loss is given.
        self.shapes = [(parts if way == "scatter" else wholes)[i] for i, way in enumerate(ways)]

    def load(self, step: int, partitions: range) -> Loaded:
        """With the broadcast fields whole."""
        return self._read(step, partitions, self._broadcast)

    def load_alone(self, step: int, partitions: range) -> Loaded:
        """With no need of `gather`."""
        return self._read(step, partitions, self._broadcast + self._gathered)

    def gather(self, executables: Executables, runs: Sequence[range], loaded: Loaded) -> Loaded:
        """Makes the all-gathered fields whole. `runs` has every device's partitions."""
        if not self._gathered:
            return loaded
        gang, longest = executables.gang, max(map(len, runs))
        parts = jax.tree.leaves(self._batches.shapes)
        record = np.dtype(
            [(str(i), f"V{parts[i].size * parts[i].dtype.itemsize}") for i in self._gathered]
        )
        if longest not in self._gathers:
            self._gathers[longest] = AllGather(executables, longest * record.itemsize, np.uint8)
            gang.barrier("gather")  # Gloo gives up on a peer that is still loading after 30 s.
        rows = np.zeros((len(gang.local), longest), record)
        for row, device in zip(rows, gang.local, strict=True):
            for at, partition in enumerate(runs[gang.devices.index(device)]):
                leaves = jax.tree.leaves(loaded[partition])
                row[at] = tuple(leaves[field].tobytes() for field in self._gathered)
        received = self._gathers[longest](list(rows.view(np.uint8))).view(record)
        records = np.concatenate([row[: len(run)] for row, run in zip(received, runs, strict=True)])
        wholes = {
            i: np.frombuffer(records[str(i)].tobytes(), parts[i].dtype).reshape(
                self.shapes[i].shape
            )
            for i in self._gathered
        }
        return {partition: _with(batch, wholes) for partition, batch in loaded.items()}

    def _read(self, step: int, partitions: range, fields: Sequence[int]) -> Loaded:
        if not fields:
            return self._batches.load(step, partitions)
        loaded = self._batches.load(step, self._partitions)
        leaves = [jax.tree.leaves(batch) for batch in loaded.values()]
        wholes = {field: np.concatenate([own[field] for own in leaves]) for field in fields}
        return {partition: _with(loaded[partition], wholes) for partition in partitions}


def _with(batch: Any, wholes: dict[int, Any]) -> list[Any]:
    return [wholes.get(field, leaf) for field, leaf in enumerate(jax.tree.leaves(batch))]
