"""A `Map`'s pass over a replicated state: each device computes whole partitions."""

from collections.abc import Sequence

import jax
import numpy as np

from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.dispatch import Dispatcher
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.map.passes import Exchanged, Pass
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.state.arrays import HostArray

#: The leaves of the output of each partition in a run, or `None` for one that failed or is empty.
_Outputs = dict[int, list[jax.Array] | None]


class DevicePass(Pass):
    """Every device holds the whole state, and computes a run of partitions."""

    def __init__(self, traced: TracedMap, gang: Gang, executables: Executables) -> None:
        super().__init__(traced, gang, executables, traced.partition_rows(len(gang.devices)))
        self._fn = traced.device_executables(self._rows, executables)
        self._dispatcher = Dispatcher(
            gang, self.partitions, self._load, self.tracker, self._priority
        )
        #: The records of each local device's run, from `compute` until `exchange`.
        self._local_records: list[bytes] = []

    def start(self, steps: range) -> None:
        self._dispatcher.start(steps)

    def compute(self, step: int, states: Sequence[list[jax.Array]]) -> None:
        def launch(device: int, run: range, batches: PartitionData) -> _Outputs:
            outputs: _Outputs = dict.fromkeys(run)
            for partition in run:
                self.tracker.processing(partition)
                if (batch := batches.get(partition)) is not None:
                    with self._traced.tolerating_failure(self.samples(step, partition)):
                        outputs[partition] = self._fn[device](
                            states[device], jax.tree.leaves(batch)
                        )
            return outputs

        def finish(outputs: _Outputs) -> bytes:
            return b"".join(self._record(step, *item).tobytes() for item in outputs.items())

        computing = self._dispatcher.launch(step, launch, finish)
        self._local_records = self._dispatcher.collect(computing)

    def exchange(self, step: int, ballot: Sequence[float]) -> Exchanged:
        dispatcher, record_bytes = self._dispatcher, self._format.dtype.itemsize
        shares = [len(run) for run in dispatcher.runs]
        # A device's message is a header, of the ballot and the device's cost, then its records.
        headers = [np.array([*ballot, cost], np.float32).tobytes() for cost in dispatcher.costs]
        header_bytes = len(headers[0])
        messages = [a + b for a, b in zip(headers, self._local_records, strict=True)]
        received = self._all_gather(messages, header_bytes + max(shares) * record_bytes)
        votes = received[:, :header_bytes].copy().view(np.float32)
        bodies = [
            row[header_bytes:][: count * record_bytes]
            for row, count in zip(received, shares, strict=True)
        ]
        dispatcher.rebalance(votes[:, -1].tolist(), from_step=step + 1)
        records = np.concatenate(bodies).view(self._format.dtype)
        return Exchanged(votes[:, :-1], records, shares, max(dispatcher.costs))

    def _load(self, step: int, partitions: range) -> PartitionData:
        by_partition = {partition: self.samples(step, partition) for partition in partitions}
        return {
            p: self._traced.read(samples, self._rows)
            for p, samples in by_partition.items()
            if samples
        }

    def _record(self, step: int, partition: int, outputs: list[jax.Array] | None) -> HostArray:
        if not (samples := self.samples(step, partition)):
            return self._format.blank(0)
        if outputs is not None:
            with self._traced.tolerating_failure(samples):
                return self._format.from_outputs(outputs, range(len(samples)))
        self.tracker.failed(partition)
        return self._format.blank(len(samples), failed=True)
