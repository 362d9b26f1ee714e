"""The steps of a `Train` program on one worker's devices."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

import jax
import numpy as np
from jax.typing import ArrayLike

from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.dispatch import Computing, Dispatcher
from podyard_executor.worker.data.prefetch import Priority, reader
from podyard_executor.worker.data.streams.batches import StreamBatches
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.reduction import Buckets, Reduction
from podyard_executor.worker.forms.base import (
    TIMED_VOTES,
    Metrics,
    Runner,
    StepResult,
    finite_metrics,
)
from podyard_executor.worker.forms.divergence import Skips
from podyard_executor.worker.forms.evaluation import Evaluator
from podyard_executor.worker.forms.map.device_pass import DevicePass
from podyard_executor.worker.forms.train import accumulation
from podyard_executor.worker.forms.train.corruption_check import CorruptionCheck
from podyard_executor.worker.forms.train.plan import TrainPlan
from podyard_executor.worker.forms.train.replica import Replica
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state.arrays import StateArray
from podyard_proto.hosts import Phase
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput


@dataclass
class _Launched:
    """A step in flight. `compute` fills in the first field, and `exchange` the others."""

    computing: Computing[object]
    ballots: ArrayLike = 0
    #: `Updated.summary`, once the first local device has it.
    summary: Future[list[float]] | None = None

    @property
    def is_done(self) -> bool:
        return self.summary is not None and self.summary.done()


class TrainRunner(Runner):
    """Trains on one worker's devices, each of which holds a copy of the whole state."""

    lead = 1

    def __init__(
        self, plan: TrainPlan, spec: JobSpec, gang: Gang, executables: Executables
    ) -> None:
        self._plan, self._gang = plan, gang
        self.partitions = plan.program.partitions
        if len(gang.devices) > self.partitions:
            raise InvalidInput(
                f"the job has {len(gang.devices)} devices but only {self.partitions} partitions"
            )
        plan.check_spec(spec)
        self.tracker = PartitionTracker(plan.batches.indices)
        self._dispatcher = Dispatcher(gang, self.partitions, plan.fields.load, self.tracker)
        self._gather = functools.partial(plan.fields.gather, executables)
        self._corruption_check = CorruptionCheck(
            gang, self._dispatcher.runs, spec.verify_every, self._compute_again
        )
        self._replicas = Replica.on_each_device(plan, executables)
        self._make_reduction = functools.partial(
            Reduction, gang, executables, buckets=plan.buckets, votes=TIMED_VOTES, exact=plan.exact
        )
        self._reduce = self._make_reduction(self._dispatcher.runs)
        self._evaluator = Evaluator(
            plan.evaluations,
            plan.program.eval_every,
            gang,
            lambda traced: DevicePass(traced, gang, executables),
        )
        #: For each local device, the sums of its own partitions, from `compute` to `exchange`.
        self._sums: list[list[Buckets]] = []
        #: The steps in flight, by number.
        self._launched: dict[int, _Launched] = {}
        self._skips = Skips()

    @property
    def arrays(self) -> list[StateArray]:
        return self._replicas[0].arrays

    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        self._plan.batches.expect_steps(steps.stop)
        self._dispatcher.start(steps)
        for replica in self._replicas:
            replica.load(arrays)
        jax.block_until_ready([replica.arrays for replica in self._replicas])

    def compute(self, step: int) -> None:
        launch = functools.partial(self._sum_run, step)
        computing = self._dispatcher.launch(step, launch, jax.block_until_ready, self._gather)
        self._launched[step] = _Launched(computing)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        """Add up all gradients, and update. A ballot carries its device's cost as a last vote."""
        dispatcher, launched = self._dispatcher, self._launched[step]
        if dispatcher.runs != self._reduce.runs:
            self._corruption_check.assign(dispatcher.runs)
            self._reduce = self._make_reduction(dispatcher.runs)
        self._corruption_check.compare(step, self._wait_for_launched)
        sums, self._sums = self._sums, []
        for replica, own in zip(self._replicas, sums, strict=True):
            own += [replica.take_spare() for _ in range(self._reduce.sums_per_device - len(own))]
        launched.ballots, totals = self._reduce(sums, [[*ballot, c] for c in dispatcher.costs])
        summaries = []
        for device, (replica, own) in enumerate(zip(self._replicas, sums, strict=True)):
            replica.spares += own[1:]
            read = functools.partial(_as_list, replica.update(totals[device]))
            summaries.append(dispatcher.wait_in_background(device, read))
        launched.summary = summaries[0]

    def finish(self, step: int) -> StepResult:
        launched = self._launched[step]
        assert launched.summary
        self._dispatcher.collect(launched.computing)
        is_good, is_skipped, *means = launched.summary.result()
        if not is_good:
            raise self._skips.fault(step, means[0])
        del self._launched[step]
        self._skips.note(step, skipped=bool(is_skipped))
        votes = np.asarray(launched.ballots)
        # A stream's shards are open where they are, and cannot follow a partition elsewhere.
        if not isinstance(self._plan.batches, StreamBatches):
            self._dispatcher.rebalance(votes[:, -1].tolist(), from_step=step + 1 + self.lead)
        return StepResult(
            finite_metrics(zip(self._plan.metric_names, means, strict=True)),
            votes[:, :-1],
            launched.computing.shares,
            max(self._dispatcher.costs),
            warnings=self._skips.warnings,
        )

    def has_data(self, timeout_s: float) -> bool:
        return self._dispatcher.has_data(timeout_s)

    def has_result(self, step: int) -> bool:
        summary = self._launched[step].summary
        return bool(summary and summary.done() and summary.result()[0])

    def device_phase(self) -> Phase | None:
        for launched in list(self._launched.values()):
            if not launched.is_done:
                return "reducing" if launched.computing.is_done else "computing"
        return None

    def evaluates(self, finished: int, is_last: bool) -> bool:
        return self._evaluator.due(finished, is_last)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        models = [replica.arrays[: self._plan.model_size] for replica in self._replicas]
        return self._evaluator.run(models, alive)

    def _sum_run(self, step: int, device: int, run: range, batches: PartitionData) -> jax.Array:
        """Launch a device's run, and keep its sums. Returns an array that is ready when it ends."""
        replica = self._replicas[device]

        def gradient(partition: int) -> Buckets:
            self.tracker.processing(partition)
            result = replica.gradient(step, partition, batches[partition])
            self._corruption_check.observe(step, partition, result)
            return result

        self._sums.append(
            accumulation.in_fixed_order(run, self.partitions, gradient, replica.add)
            if self._plan.exact
            else accumulation.one_by_one(run, gradient, replica.add)
        )
        return replica.marker

    def _wait_for_launched(self) -> None:
        for launched in self._launched.values():
            if launched.summary:
                launched.summary.result()

    def _compute_again(self, step: int, partition: int) -> Buckets:
        """Read and compute any partition on the first local device, for the corruption check."""
        load = functools.partial(
            self._plan.fields.load_alone, step, range(partition, partition + 1)
        )
        batches = reader().submit(load, Priority.HIGH).future.result()
        return self._replicas[0].gradient(step, partition, batches[partition])


def _as_list(array: jax.Array) -> list[float]:
    values: list[float] = np.asarray(array).tolist()
    return values
