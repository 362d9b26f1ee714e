"""The interface to one pass of a `Map` over its data, as a job or as an evaluation."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from podyard_executor.worker.data.prefetch import Priority
from podyard_executor.worker.devices.collectives import AllGather
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.map import aggregates
from podyard_executor.worker.forms.map.traced import TracedMap
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state.arrays import HostArray


class Exchanged(NamedTuple):
    """What every worker knows of a batch once all have shared their parts of it."""

    #: The ballots of all devices, one in each row.
    ballots: HostArray
    #: The record of each partition, in order.
    records: HostArray
    #: These two mean what they do in a `StepResult`.
    shares: Sequence[int] | None = None
    partition_s: float | None = None


class Pass(ABC):
    """One worker's part in a pass. `compute` and `exchange` launch a batch; `finish` reads it."""

    #: How many batches should be in flight when another is launched, to keep the devices busy.
    lead: int

    def __init__(self, traced: TracedMap, gang: Gang, executables: Executables, rows: int) -> None:
        self._traced, self._gang, self._executables, self._rows = traced, gang, executables, rows
        self.partitions = -(-traced.batch_size // rows)
        self.tracker = PartitionTracker(self.samples)
        self._format = aggregates.RecordFormat(traced.columns, rows)
        self._priority = Priority.NORMAL if traced.name else Priority.HIGH
        #: An all-gather is compiled for each length of message.
        self._gathers: dict[int, AllGather] = {}

    def samples(self, step: int, partition: int) -> range:
        """The samples in one partition of a batch."""
        return self._traced.samples(step, partition * self._rows, (partition + 1) * self._rows)

    @abstractmethod
    def start(self, steps: range) -> None:
        """Begin to read these batches."""

    @abstractmethod
    def compute(self, step: int, states: Sequence[list[jax.Array]]) -> None:
        """Do the part of a batch that needs no other worker.

        `states` has the state's arrays once for each local device, or just once as global arrays.
        """

    @abstractmethod
    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        """Launch what all workers do together."""

    @abstractmethod
    def finish(self, step: int) -> Exchanged:
        """Wait for the oldest batch. Unless it `has_result`, all workers must finish it now."""

    @abstractmethod
    def has_data(self, timeout_s: float) -> bool:
        """As for a `Runner`."""

    @abstractmethod
    def has_result(self, step: int) -> bool:
        """As for a `Runner`."""

    def _all_gather(self, messages: Sequence[bytes], size: int) -> jax.Array | HostArray:
        """Start to send at most `size` bytes from each local device: a row of words for each."""
        words = -(-size // 4)
        if words not in self._gathers:
            self._gathers[words] = AllGather(self._executables, words, np.uint32)
        mine = [np.frombuffer(message.ljust(4 * words, b"\0"), np.uint32) for message in messages]
        return self._gathers[words].launch(mine)
