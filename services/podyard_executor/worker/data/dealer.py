"""Dealing a step's partitions to this worker's devices: reading, timing and tracking them."""

import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from podyard_executor.worker.data.balance import Balancer
from podyard_executor.worker.data.prefetch import Prefetch, Priority
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names

T = TypeVar("T")
#: By partition.
Loaded = dict[int, Any]


class Dealer:
    def __init__(
        self,
        gang: Gang,
        partitions: int,
        load: Callable[[int, range], Loaded],
        tracker: PartitionTracker,
        priority: Priority = Priority.HIGH,
    ) -> None:
        self._gang, self._load, self._tracker, self._priority = gang, load, tracker, priority
        self._balancer = Balancer(partitions, len(gang.devices))
        self._places = [gang.devices.index(device) for device in gang.local]
        self._names = device_names(gang.devices, gang.peers)
        self._waiters = ThreadPoolExecutor(len(gang.local), "device")
        #: Of all the gang's devices.
        self.runs = self._balancer.runs
        #: Each local device's time for one partition of the last step.
        self.costs: list[float] = []

    @property
    def local_runs(self) -> list[range]:
        return [self.runs[place] for place in self._places]

    def start(self, steps: range) -> None:
        mine = range(self.local_runs[0].start, self.local_runs[-1].stop)
        self._steps = steps
        self._batches = Prefetch(lambda step: self._load(step, mine), steps, self._priority)

    def compute(
        self,
        step: int,
        launch: Callable[[int, range, Loaded], Any],
        finish: Callable[[Any], T],
        gather: Callable[[list[range], Loaded], Loaded] = lambda _, loaded: loaded,
    ) -> list[T]:
        """`launch` starts a local device's run, and `finish` waits for what that returned.

        `gather` may add to the batches from other workers', outside the time that counts.
        """
        batches, runs = gather(self.runs, self._batches.take()), self.local_runs
        for place, run in zip(self._places, runs, strict=True):
            for partition in run:
                self._tracker.ready(step, partition, self._names[place])

        def wait(launched: Any, run: range, began: float) -> tuple[T, float]:
            result = finish(launched)
            self._tracker.complete(run)
            return result, (time.monotonic() - began) / max(len(run), 1)

        waiting = []
        for device, run in enumerate(runs):
            began = time.monotonic()
            launched = launch(device, run, batches)
            if device < len(runs) - 1:
                waiting.append(self._waiters.submit(wait, launched, run, began))
        last = wait(launched, run, began)
        ends = [*(future.result() for future in waiting), last]
        # Reading overlaps computing, so the slower sets the pace. One reader feeds all devices.
        reading_s = self._batches.seconds * len(runs) / max(len(batches), 1)
        self.costs = [max(seconds, reading_s) for _, seconds in ends]
        return [result for result, _ in ends]

    def rebalance(self, step: int, costs: Sequence[float]) -> bool:
        """Take all devices' costs in a step. Returns whether later steps are dealt otherwise."""
        if step + 1 == self._steps.stop or not self._balancer.observe(costs):
            return False
        self.runs = self._balancer.runs
        self._batches.close()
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
