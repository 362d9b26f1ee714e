"""A `Map`'s pass over a replicated state: each device computes whole partitions."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
import numpy as np

from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.dispatch import Computing, Dispatcher
from podyard_executor.worker.devices.collectives import is_ready
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.map.passes import Exchanged, Pass
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.state.arrays import HostArray

#: The leaves of the output of each partition in a run, or `None` for one that failed or is empty.
_Outputs = dict[int, list[jax.Array] | None]


@dataclass
class _Launched:
    """A batch in flight."""

    #: It gives the records of each local device's run.
    computing: Computing[bytes]
    ballot: Sequence[float] = ()
    #: Every device's message, once the records are being shared.
    messages: jax.Array | HostArray | None = None


class DevicePass(Pass):
    """Every device holds the whole state, and computes a run of partitions.

    A batch's records are made on the host, and shared by a collective that the devices queue behind
    the next batch. So its result is read two batches late.
    """

    lead = 2

    def __init__(self, traced: TracedMap, gang: Gang, executables: Executables) -> None:
        super().__init__(traced, gang, executables, traced.partition_rows(len(gang.devices)))
        self._fn = traced.device_executables(self._rows, executables)
        self._dispatcher = Dispatcher(
            gang, self.partitions, self._load, self.tracker, self._priority
        )
        #: The batches in flight, by number.
        self._launched: dict[int, _Launched] = {}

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

        self._launched[step] = _Launched(self._dispatcher.launch(step, launch, finish))

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        self._launched[step].ballot = ballot
        if step - 1 in self._launched:
            self._share(self._launched[step - 1])

    def finish(self, step: int) -> Exchanged:
        launched, dispatcher = self._launched.pop(step), self._dispatcher
        received = np.asarray(self._share(launched)).view(np.uint8)
        header_bytes, shares = 4 * (len(launched.ballot) + 1), launched.computing.shares
        votes = received[:, :header_bytes].copy().view(np.float32)
        bodies = [
            row[header_bytes:][: count * self._format.dtype.itemsize]
            for row, count in zip(received, shares, strict=True)
        ]
        dispatcher.rebalance(votes[:, -1].tolist(), from_step=step + 1 + self.lead)
        records = np.concatenate(bodies).view(self._format.dtype)
        return Exchanged(votes[:, :-1], records, shares, max(dispatcher.costs))

    def has_data(self, timeout_s: float) -> bool:
        return self._dispatcher.has_data(timeout_s)

    def has_result(self, step: int) -> bool:
        messages = self._launched[step].messages
        return messages is not None and is_ready(messages)

    def _share(self, launched: _Launched) -> jax.Array | HostArray:
        """Wait for a batch's own records and start to share them, unless that has been done."""
        if launched.messages is None:
            records, costs = self._dispatcher.collect(launched.computing), self._dispatcher.costs
            # A device's message is a header, of the ballot and the device's cost, then its records.
            headers = [np.array([*launched.ballot, cost], np.float32).tobytes() for cost in costs]
            size = len(headers[0]) + max(launched.computing.shares) * self._format.dtype.itemsize
            messages = [a + b for a, b in zip(headers, records, strict=True)]
            launched.messages = self._all_gather(messages, size)
        return launched.messages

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
        self.tracker.failed(partition, step)
        return self._format.blank(len(samples), failed=True)
