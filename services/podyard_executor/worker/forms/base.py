"""What the runtime needs of a form of program, such as `Train`.

A form is a `Plan`, which is made before any backend is open, and a `Runner`, which takes steps on
one worker's devices. Recovery, resizing, checkpoints and progress are the runtime's.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state.arrays import Leaf, Manifest
from podyard_proto.job import JobSpec
from podyard_proto.output import Outcome

#: `None` stands for a value that is not finite.
Metrics = dict[str, float | None]


class Ballot(NamedTuple):
    """One worker's vote carries each."""

    stop: bool
    checkpoint: bool
    #: A veto on a snapshot, from a worker whose last one has not yet been paid for.
    busy: bool


VOTES = len(Ballot._fields)
#: In `Train`, each device adds its time for a partition.
TIMED_VOTES = VOTES + 1


@dataclass(frozen=True)
class StepResult:
    """What one finished step has to report."""

    metrics: Metrics
    #: How many partitions each of the gang's devices computed. It is `None` where all devices
    #: work on every partition together.
    shares: Sequence[int] | None = None
    #: This worker's time for one partition, by which stragglers are found. It is `None` where the
    #: time that `compute` took is the best measure.
    partition_s: float | None = None
    outcome: Outcome = "success"
    #: Messages for the job's status, by topic.
    warnings: Mapping[str, str] = field(default_factory=dict)


class Runner(ABC):
    """Takes a program's steps on one worker's devices.

    A step is three calls: `compute`, `exchange`, `update`. They are apart because the worker's loop
    acts between them: it reports the phase, and it lets a snapshot finish copying the state before
    a call donates the state's buffers to JAX.
    """

    #: Whether `exchange` donates the state. If not, only `update` does.
    donates_early = False
    #: The number of partitions in one step.
    partitions: int = 1
    tracker: PartitionTracker

    @property
    @abstractmethod
    def arrays(self) -> list[Any]:
        """The live state, in the order of the plan's manifest."""

    @abstractmethod
    def start(self, arrays: Sequence[Any], steps: range) -> None:
        """Take a copy of the restored state, and start reading data."""

    @abstractmethod
    def compute(self, step: int) -> None:
        """What this worker can do without waiting for another."""

    @abstractmethod
    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[Any]:
        """Returns everybody's ballots, one a row."""

    @abstractmethod
    def update(self, step: int) -> StepResult:
        """Finish the step, so that `arrays` is the state after it."""

    def warnings(self) -> Mapping[str, str]:
        """What the job's status should say of the live state, even before a step is taken."""
        return {}

    def evaluates(self, finished: int) -> bool:
        """Whether `evaluate` is due after this many steps. All workers must agree."""
        return False

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        """Joins the metrics of the step just taken. Calling `alive` shows that it is not hung."""
        return {}


class Plan(ABC):
    manifest: Manifest
    #: The part of the state that `init_from` takes from a checkpoint.
    param_leaves: tuple[Leaf, ...]
    max_devices: int | None = None
    #: Set by a form that decides for itself how many steps it takes.
    steps: int | None = None
    #: The only numbers of devices that it can use, if not any will do.
    device_counts: tuple[int, ...] = ()
    #: Whether each worker holds only its own shards of the state. The runner's `start` is then
    #: given arrays that are read when sliced, and whatever `initial` returned, on every worker.
    sharded = False

    def check_devices(self, count: int) -> None:  # noqa: B027
        """Raises `InvalidInput` with the reason why a number is not among `device_counts`."""

    def compile_ahead(self, executables: Executables) -> None:  # noqa: B027
        """Compile what depends on the job's size, for this process's devices."""

    @abstractmethod
    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """The state before the first step, from `init` or from given parameters."""

    def use_cache(self, cache: SampleCache) -> None:  # noqa: B027
        """Read samples through the host's cache from now on, where they are read again."""

    @abstractmethod
    def check(self, spec: JobSpec) -> dict[str, object]:
        """For `podyard check`: read a first batch, and describe the program."""

    def step_flops(self) -> float:
        """Of one whole step; 0 is unknown."""
        return 0
