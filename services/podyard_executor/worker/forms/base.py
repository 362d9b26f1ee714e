"""The interface between the worker's loop and a form of program, such as `Train`.

A form supplies a `Plan` and a `Runner`. Recovery, resizing, checkpoints and progress reports are
the loop's work, and are the same for every form.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state.arrays import Leaf, Manifest, PyTree, StateArray
from podyard_proto.hosts import Phase
from podyard_proto.job import JobSpec
from podyard_proto.output import Outcome
from podyard_shared.programs import Every

#: A step's metrics by name. `None` stands for a value that is not finite.
Metrics = dict[str, float | None]
#: No message can count further.
MOST_STEPS = 2**31 - 1


class Ballot(NamedTuple):
    """One worker's votes in a step. A single worker's yes decides each of them for all."""

    stop: bool
    checkpoint: bool
    #: Vetoes a snapshot, because this worker took its last one too recently for what that cost.
    busy: bool
    #: Its steps are long, so the gang had better not run ahead: that would delay a stop.
    slow: bool
    #: Its part of the job's stream is about to end; see `SharedStream`.
    dry: bool = False
    #: Asks for a vote in every step. With very short steps, a worker can do with fewer.
    every_step: bool = True


VOTES = len(Ballot._fields)
#: The length of a ballot to which a device has added its time for one partition, as in `Train`.
TIMED_VOTES = VOTES + 1


def finite_metrics(named_values: Iterable[tuple[str, float]]) -> Metrics:
    """Replace NaN and infinity, which JSON cannot carry, with `None`."""
    return {name: value if math.isfinite(value) else None for name, value in named_values}


@dataclass(frozen=True)
class StepResult:
    """What one finished step has to report."""

    metrics: Metrics
    #: The workers' ballots, in rows. There are no rows if the step had no vote.
    ballots: NDArray[np.floating]
    #: How many partitions each of the gang's devices computed. It is `None` where all devices
    #: work on every partition together.
    shares: Sequence[int] | None = None
    #: This worker's time for one partition. It is `None` where all devices compute together.
    partition_s: float | None = None
    outcome: Outcome = "success"
    #: Messages for the job's status, by topic.
    warnings: Mapping[str, str] = field(default_factory=dict)
    #: How long this worker took to read the step's data, if it has no `partition_s`.
    reading_s: float = 0.0

    def own_time(self, step_s: float) -> float:
        """The time by which this worker is compared with its peers, to find stragglers.

        Where devices compute together, only reading is a host's own. Reading that is over well
        within a step holds nobody up, so all such times count as the same.
        """
        return max(self.reading_s, step_s / 4) if self.partition_s is None else self.partition_s


class Runner(ABC):
    """Takes a program's steps on one worker's devices.

    A step is three calls. `compute` and `exchange` launch it; between them the worker's loop lets a
    snapshot finish copying the state. `finish` waits for its result. Steps finish in order.
    """

    #: How many steps may still be in flight when another is launched. If any may, the devices must
    #: leave the state alone in every step after one that diverged.
    lead = 0
    #: The same for very short steps. If it is above 1, only one step in so many has a vote.
    short_step_lead = 1
    #: The number of partitions in one step.
    partitions: int = 1
    tracker: PartitionTracker

    @property
    @abstractmethod
    def arrays(self) -> list[StateArray]:
        """The live state, in the order of the plan's manifest, while no step is in flight."""

    @abstractmethod
    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        """Take a copy of the restored state, and start reading data."""

    @abstractmethod
    def compute(self, step: int) -> None:
        """Launch the part of the step that needs no other worker, and only reads the state."""

    @abstractmethod
    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        """Launch the part that all workers do together. It may donate the state.

        The ballot is empty in a step that has no vote; see `short_step_lead`.
        """

    @abstractmethod
    def finish(self, step: int) -> StepResult:
        """Wait for a step's result. Raises a `WorkerFault` if the step diverged."""

    def has_data(self, timeout_s: float) -> bool:
        """Whether the next step's data has been read within this time."""
        return True

    def has_result(self, step: int) -> bool:
        """Whether `finish` would return at once, with no fault and no help from other workers."""
        return False

    def device_phase(self) -> Phase | None:
        """What the devices are at, if that is known better than from the loop. For any thread."""
        return None

    def warnings(self) -> Mapping[str, str]:
        """What the job's status should say of the live state, even before a step is taken."""
        return {}

    def evaluates(self, finished: int, is_last: bool) -> bool:
        """Whether `evaluate` is due after this many steps. All workers must agree."""
        return False

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        """Returns more metrics for the last step. It calls `alive` to show that it is not hung."""
        return {}


class Plan(ABC):
    """A traced program: the shape of its state and the sizes that it can run at, on no device."""

    manifest: Manifest
    #: The batches that its steps take.
    batches: Batches | StreamBatches
    #: The shapes of the state's top-level trees, in the program's own types, by name.
    trees: Mapping[str, PyTree] = {}
    #: The metrics that each step has.
    metric_names: Sequence[str] = ()
    hooks: Sequence[Every] = ()
    #: The part of the state that `init_from` takes from a checkpoint.
    param_leaves: tuple[Leaf, ...]
    max_devices: int | None = None
    #: Set where the data decides how many steps there are: for a `Map`, or with `epochs`.
    steps: int | None = None
    #: The only numbers of devices that the program can use. It is empty if any number will do.
    device_counts: tuple[int, ...] = ()
    #: Whether each worker holds only its own shards of the state. The runner's `start` is then
    #: given arrays that are read when sliced, and whatever `initial` returned, on every worker.
    sharded = False
    #: Whether the result is promised to be the same to the bit at any size.
    exact = False

    def check_devices(self, count: int) -> None:  # noqa: B027
        """Raises `InvalidInput`, with the reason, if `count` is not among `device_counts`."""

    def compile_ahead(self, executables: Executables) -> None:  # noqa: B027
        """Compile what depends on the job's size, for this process's devices."""

    @abstractmethod
    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """The state before the first step, from `init` or from given parameters."""

    def use_cache(self, cache: SampleCache) -> None:  # noqa: B027
        """Read samples through the host's cache from now on, where they are read again."""

    @abstractmethod
    def check(self, spec: JobSpec) -> dict[str, object]:
        """For `podyard check`: read a first batch, and describe the program."""

    def step_flops(self) -> float:
        """The floating-point operations of one step across the whole job, or 0 if not known."""
        return 0
