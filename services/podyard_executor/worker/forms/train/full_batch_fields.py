"""For `Train`: the fields of a batch that every partition's loss sees whole."""

from collections.abc import Sequence

import jax
import numpy as np

from podyard_executor.worker.data import distribution
from podyard_executor.worker.data.batches import Batches, PartitionData
from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.collectives import AllGather
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.state.arrays import HostArray, PyTree
from podyard_shared.programs import Train


class FullBatchFields:
    """Loads partitions in which some fields have all of the batch's rows.

    Every worker reads a "broadcast" field whole. It reads only its own rows of an "all_gather"
    field, and `gather` fetches the others.
    """

    def __init__(self, program: Train, batches: Batches | StreamBatches) -> None:
        self._batches, self._partitions = batches, range(program.partitions)
        modes = distribution.modes(program.distribution, batches.shapes)
        self._broadcast = [field for field, mode in enumerate(modes) if mode == "broadcast"]
        self._gathered = [field for field, mode in enumerate(modes) if mode == "all_gather"]
        self._gathers: dict[int, AllGather] = {}
        partial = jax.tree.leaves(batches.shapes)
        full = jax.tree.leaves(batches.shapes_of(program.batch_size))
        #: The shapes of the leaves that the loss is given.
        self.shapes = [(partial if mode == "scatter" else full)[i] for i, mode in enumerate(modes)]

    def load(self, step: int, partitions: range) -> PartitionData:
        """Read partitions with their broadcast fields complete. `gather` completes the rest."""
        return self._read(step, partitions, self._broadcast)

    def load_alone(self, step: int, partitions: range) -> PartitionData:
        """Read partitions with all fields complete, for a worker that computes one by itself."""
        return self._read(step, partitions, self._broadcast + self._gathered)

    def gather(
        self, executables: Executables, runs: Sequence[range], loaded: PartitionData
    ) -> PartitionData:
        """Complete the all-gathered fields, with all workers. `runs` has every device's run."""
        if not self._gathered:
            return loaded
        gang, longest = executables.gang, max(map(len, runs))
        parts = jax.tree.leaves(self._batches.shapes)
        # One record holds the raw bytes of one partition's all-gathered fields.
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
        full_fields = {
            i: np.frombuffer(records[str(i)].tobytes(), parts[i].dtype).reshape(
                self.shapes[i].shape
            )
            for i in self._gathered
        }
        return {
            partition: _replace_fields(batch, full_fields) for partition, batch in loaded.items()
        }

    def _read(self, step: int, partitions: range, fields: Sequence[int]) -> PartitionData:
        if not fields:
            return self._batches.load(step, partitions)
        loaded = self._batches.load(step, self._partitions)
        leaves = [jax.tree.leaves(batch) for batch in loaded.values()]
        full_fields = {field: np.concatenate([own[field] for own in leaves]) for field in fields}
        return {
            partition: _replace_fields(loaded[partition], full_fields) for partition in partitions
        }


def _replace_fields(batch: PyTree, full_fields: dict[int, HostArray]) -> list[HostArray]:
    """A partition's leaves, with some fields replaced by all of their rows."""
    return [full_fields.get(field, leaf) for field, leaf in enumerate(jax.tree.leaves(batch))]
