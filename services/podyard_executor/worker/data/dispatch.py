"""Running a step's partitions on this worker's devices: reading, timing and tracking them."""

import functools
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Generic, TypeVar

from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.prefetch import Prefetch, Priority
from podyard_executor.worker.data.straggler_balancing import Balancer
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names

Launched = TypeVar("Launched")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Computing(Generic[Result]):
    """A step's partitions on this worker's devices, from when they are launched."""

    #: The number of partitions of each of the gang's devices.
    shares: list[int]
    #: For each local device, its result and its cost.
    outcomes: list[Future[tuple[Result, float]]]

    @property
    def is_done(self) -> bool:
        return all(outcome.done() for outcome in self.outcomes)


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
        #: Each device is awaited by a thread of its own, so that its time is not another's.
        self._waiters = [ThreadPoolExecutor(1, "device") for _ in gang.local]
        #: When each local device was last seen to end a piece of work.
        self._free_at = [0.0] * len(gang.local)
        #: The run of each of the gang's devices, in the step that was last launched.
        self.runs = self._balancer.runs
        #: The runs that later steps will have, by the first such step.
        self._changes: dict[int, list[range]] = {}
        #: The cost of each local device in the step that was last collected.
        self.costs = [0.0] * len(gang.local)

    @property
    def local_runs(self) -> list[range]:
        return [self.runs[index] for index in self._local_indices]

    def start(self, steps: range) -> None:
        """Begin to read this worker's partitions of these steps."""
        own = range(self.local_runs[0].start, self.local_runs[-1].stop)
        self._steps = steps
        self._prefetch = Prefetch(lambda step: self._load(step, own), steps, self._priority)

    def has_data(self, timeout_s: float) -> bool:
        return self._prefetch.is_ready(timeout_s)

    def launch(
        self,
        step: int,
        launch: Callable[[int, range, PartitionData], Launched],
        finish: Callable[[Launched], Result],
        gather: Callable[[list[range], PartitionData], PartitionData] = lambda _, data: data,
    ) -> Computing[Result]:
        """Start the local devices' runs side by side. It waits for data, but not for the devices.

        `launch(device, run, data)` starts a run, and `finish` waits, on another thread, for what
        `launch` returned. Before that, `gather` may complete the data with other workers'; its time
        is not a cost.
        """
        if step in self._changes:
            self.runs = self._changes.pop(step)
            self._prefetch.close()
            self.start(range(step, self._steps.stop))
        data, runs = gather(self.runs, self._prefetch.take()), self.local_runs
        for index, run in zip(self._local_indices, runs, strict=True):
            for partition in run:
                self._tracker.ready(step, partition, self._names[index])
        # Reading overlaps computing, so the slower sets the pace. One reader feeds all devices.
        reading_s = self._prefetch.seconds * len(runs) / max(len(data), 1)

        def wait(device: int, launched: Launched, launched_at: float) -> tuple[Result, float]:
            began = max(launched_at, self._free_at[device])
            result = finish(launched)
            self._tracker.complete(runs[device], step)
            computing_s = (time.monotonic() - began) / max(len(runs[device]), 1)
            return result, max(computing_s, reading_s)

        outcomes = []
        for device, run in enumerate(runs):
            launched_at = time.monotonic()
            waiting = functools.partial(wait, device, launch(device, run, data), launched_at)
            outcomes.append(self.wait_in_background(device, waiting))
        return Computing([len(run) for run in self.runs], outcomes)

    def wait_in_background(self, device: int, wait: Callable[[], Result]) -> Future[Result]:
        """Have a device's thread wait for some work on it, so that it is no cost of a later run."""

        def wait_and_note() -> Result:
            result = wait()
            self._free_at[device] = time.monotonic()
            return result

        return self._waiters[device].submit(wait_and_note)

    def collect(self, computing: Computing[Result]) -> list[Result]:
        """Wait for each local device's result, and note its cost."""
        outcomes = [outcome.result() for outcome in computing.outcomes]
        self.costs = [cost for _, cost in outcomes]
        return [result for result, _ in outcomes]

    def rebalance(self, costs: Sequence[float], from_step: int) -> None:
        """Note all devices' costs. Any new runs begin at `from_step`, which nobody has launched."""
        if from_step >= self._steps.stop or not any(costs) or not self._balancer.observe(costs):
            return
        runs = self._changes[from_step] = self._balancer.runs
        if self._gang.rank == 0:
            slowest = max(range(len(costs)), key=costs.__getitem__)
            print(
                f"podyard: dealt the partitions again after step {from_step}: the slowest device, "
                f"{self._names[slowest]}, takes {costs[slowest] * 1000:.0f} ms for one and now "
                f"has {len(runs[slowest])} of {runs[-1].stop}",
                file=sys.stderr,
            )
