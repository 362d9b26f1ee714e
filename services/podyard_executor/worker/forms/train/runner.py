"""The steps of a `Train` program on one worker's devices."""

import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np

from podyard_executor.worker.data.batches import PartitionData
from podyard_executor.worker.data.dispatch import Dispatcher
from podyard_executor.worker.data.prefetch import Priority, reader
from podyard_executor.worker.devices import sum_order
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
from podyard_executor.worker.forms.train.corruption_check import CorruptionCheck
from podyard_executor.worker.forms.train.plan import PartitionGradient, TrainPlan, Updated
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_executor.worker.state.arrays import PyTree, StateArray
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput


class TrainRunner(Runner):
    """Trains on one worker's devices, each of which holds a copy of the whole state."""

    def __init__(
        self, plan: TrainPlan, spec: JobSpec, gang: Gang, executables: Executables
    ) -> None:
        self._plan, self._gang = plan, gang
        self.partitions = plan.program.partitions
        if len(gang.devices) > self.partitions:
            raise InvalidInput(
                f"the job has {len(gang.devices)} devices but only {self.partitions} partitions"
            )
        self.tracker = PartitionTracker(plan.batches.indices)
        self._dispatcher = Dispatcher(gang, self.partitions, plan.fields.load, self.tracker)
        self._gather = functools.partial(plan.fields.gather, executables)
        self._corruption_check = CorruptionCheck(
            gang, self._dispatcher.runs, spec.verify_every, self._compute_again
        )
        self._gradient = executables.for_each_device("gradient", plan.gradient)
        self._add = executables.for_each_device("add", plan.add)
        self._update = executables.for_each_device("update", plan.update)
        self._make_reduction = functools.partial(
            Reduction, gang, executables, buckets=plan.buckets, votes=TIMED_VOTES
        )
        self._reduce = self._make_reduction(self._dispatcher.runs)
        self._evaluator = Evaluator(
            plan.evaluations,
            plan.program.eval_every,
            spec.steps,
            gang,
            lambda traced: DevicePass(traced, gang, executables),
        )
        #: Each of these three has an entry for each local device: its state; the sums of its own
        #: partitions, from `compute` to `exchange`; and the job's total, from there to `update`.
        self._states: list[list[jax.Array]] = []
        self._sums: list[list[Buckets]] = []
        self._totals: list[Buckets] = []
        self._shares: list[int] = []
        self._skips = Skips()

    @property
    def arrays(self) -> list[StateArray]:
        return self._states[0]

    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        self._plan.batches.expect_steps(steps.stop)
        self._dispatcher.start(steps)
        self._states = [jax.device_put(list(arrays), device) for device in self._gang.local]
        jax.block_until_ready(self._states)

    def compute(self, step: int) -> None:
        launch = functools.partial(self._sum_run, step)
        self._sums = self._dispatcher.compute(step, launch, jax.block_until_ready, self._gather)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        """Add up all devices' gradients. Each ballot carries its device's cost as a last vote."""
        self._corruption_check.compare(step)
        sums, self._sums = self._sums, []
        dispatcher = self._dispatcher
        votes, self._totals = self._reduce(sums, [[*ballot, cost] for cost in dispatcher.costs])
        self._shares = [len(run) for run in dispatcher.runs]  # Before `rebalance` changes them.
        if dispatcher.rebalance(step, votes[:, -1].tolist()):
            self._corruption_check.assign(dispatcher.runs)
            self._reduce = self._make_reduction(dispatcher.runs)
        self._ballots = votes[:, :-1]

    def finish(self, step: int) -> StepResult:
        totals, self._totals = self._totals, []
        results: list[Updated] = [
            update(state, total, np.bool_(self._skips.may_skip))
            for update, state, total in zip(self._update, self._states, totals, strict=True)
        ]
        self._states = [result.state for result in results]
        means = np.asarray(results[0].metrics).tolist()
        if not results[0].is_good:
            raise self._skips.fault(step, means[0])
        self._skips.note(step, skipped=bool(results[0].is_skipped))
        metrics = finite_metrics(zip(self._plan.metric_names, means, strict=True))
        return StepResult(
            metrics,
            self._ballots,
            self._shares,
            max(self._dispatcher.costs),
            warnings=self._skips.warnings,
        )

    def evaluates(self, finished: int) -> bool:
        return self._evaluator.due(finished)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([s[: self._plan.model_size] for s in self._states], alive)

    def _sum_run(self, step: int, device: int, run: range, batches: PartitionData) -> list[Buckets]:
        """Compute a device's run. Returns the sum of each subtree of the sum order within it."""

        def partition(node: range) -> Buckets:
            self.tracker.processing(node.start)
            result = self._partition(device, step, node.start, batches[node.start])
            self._corruption_check.observe(step, node.start, result)
            return result

        nodes = sum_order.subtrees(range(self.partitions), run)
        return [sum_order.total(node, partition, self._add[device]) for node in nodes]

    def _partition(self, device: int, step: int, partition: int, batch: PyTree) -> Buckets:
        model = self._states[device][: self._plan.model_size]
        counter = np.array([step, partition], np.uint32)
        result: PartitionGradient = self._gradient[device](model, jax.tree.leaves(batch), counter)
        return result.buckets

    def _compute_again(self, step: int, partition: int) -> Buckets:
        """Read and compute any partition on the first local device, for the corruption check."""
        load = functools.partial(
            self._plan.fields.load_alone, step, range(partition, partition + 1)
        )
        batches = reader().submit(load, Priority.HIGH).future.result()
        return self._partition(0, step, partition, batches[partition])
