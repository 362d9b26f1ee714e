"""Running a step's partitions on this worker's devices: reading, timing and tracking them."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from podyard_executor.worker.data.balance import Balancer
from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.prefetch import Prefetch, Priority
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names

Launched = TypeVar("Launched")
Result = TypeVar("Result")


class Dispatcher:
    """Assigns each device a run of partitions, and feeds and times the devices of this worker.

    The caller says what to compute. Every worker has a dispatcher, and all of them are told the
    same costs, so they agree on the assignment without talking.
    """

    def __init__(
        self,
        gang: Gang,
        partitions: int,
        load: Callable[[int, range], PartitionData],
        tracker: PartitionTracker,
        priority: Priority = Priority.HIGH,
    ) -> None:
        """`load(step, partitions)` reads data. It is called in the background, at `priority`."""
        self._gang, self._load, self._tracker, self._priority = gang, load, tracker, priority
        self._balancer = Balancer(partitions, len(gang.devices))
        self._local_indices = [gang.devices.index(device) for device in gang.local]
        self._names = device_names(gang.devices, gang.peers)
        self._waiters = ThreadPoolExecutor(len(gang.local), "device")
        #: The run of each of the gang's devices.
        self.runs = self._balancer.runs
        #: The cost of each local device in the last step.
        self.costs: list[float] = []

    @property
    def local_runs(self) -> list[range]:
        return [self.runs[index] for index in self._local_indices]

    def start(self, steps: range) -> None:
        """Begin to read this worker's partitions of these steps."""
        own = range(self.local_runs[0].start, self.local_runs[-1].stop)
        self._steps = steps
        self._prefetch = Prefetch(lambda step: self._load(step, own), steps, self._priority)

    def compute(
        self,
        step: int,
        launch: Callable[[int, range, PartitionData], Launched],
        finish: Callable[[Launched], Result],
        gather: Callable[[list[range], PartitionData], PartitionData] = lambda _, data: data,
    ) -> list[Result]:
        """Compute the local devices' runs side by side, and return each device's result.

        `launch(device, run, data)` starts a run, and `finish` waits for what `launch` returned.
        Before that, `gather` may complete the data with other workers'; its time is not a cost.
        """
        data, runs = gather(self.runs, self._prefetch.take()), self.local_runs
        for index, run in zip(self._local_indices, runs, strict=True):
            for partition in run:
                self._tracker.ready(step, partition, self._names[index])
        computing_s = [0.0] * len(runs)

        def wait(device: int, launched: Launched, began: float) -> Result:
            result = finish(launched)
            self._tracker.complete(runs[device])
            computing_s[device] = (time.monotonic() - began) / max(len(runs[device]), 1)
            return result

        # Each device is awaited by a thread of its own, so that its time is not another's. This
        # thread takes the last device, which spares a worker with one device any other thread.
        waiting = []
        for device, run in enumerate(runs):
            began = time.monotonic()
            launched = launch(device, run, data)
            if device < len(runs) - 1:
                waiting.append(self._waiters.submit(wait, device, launched, began))
        last = wait(device, launched, began)
        results = [*(future.result() for future in waiting), last]
        # Reading overlaps computing, so the slower sets the pace. One reader feeds all devices.
        reading_s = self._prefetch.seconds * len(runs) / max(len(data), 1)
        self.costs = [max(seconds, reading_s) for seconds in computing_s]
        return results

    def rebalance(self, step: int, costs: Sequence[float]) -> bool:
        """Note all devices' costs in a step. Returns whether `runs` changed for later steps."""
        if step + 1 == self._steps.stop or not self._balancer.observe(costs):
            return False
        self.runs = self._balancer.runs
        self._prefetch.close()
        self.start(range(step + 1, self._steps.stop))
        if self._gang.rank == 0:
            slowest = max(range(len(costs)), key=costs.__getitem__)
            print(
                f"podyard: dealt the partitions again after step {step + 1}: the slowest device, "
                f"{self._names[slowest]}, takes {costs[slowest] * 1000:.0f} ms for one and now "
                f"has {len(self.runs[slowest])} of {self.runs[-1].stop}",
                file=sys.stderr,
            )
        return True
