"""The steps of a `Train` program on one worker's devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.data.dealer import Dealer, Loaded
from podyard_executor.worker.data.prefetch import Priority, reader
from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.devices.reduction import Buckets, Reduction
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms.base import TIMED_VOTES, Metrics, Runner, StepResult
from podyard_executor.worker.forms.evaluation import Evaluator
from podyard_executor.worker.forms.map.passes import DevicePass
from podyard_executor.worker.forms.train.audit import Audit
from podyard_executor.worker.forms.train.plan import TrainPlan
from podyard_executor.worker.reporting.partitions import PartitionTracker
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput


class TrainRunner(Runner):
    """A step is `compute`, `exchange`, `update`. Only `exchange` waits for the other workers."""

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
        self._dealer = Dealer(gang, self.partitions, plan.wholes.load, self.tracker)
        self._gather = functools.partial(plan.wholes.gather, executables)
        self._audit = Audit(gang, self._dealer.runs, spec.verify_every, self._compute_again)
        self._gradient = executables.for_each_device("gradient", plan.gradient)
        self._add = executables.for_each_device("add", plan.add)
        self._update = executables.for_each_device("update", plan.update)
        self._reduction = functools.partial(
            Reduction, gang, executables, buckets=plan.buckets, votes=TIMED_VOTES
        )
        self._reduce = self._reduction(self._dealer.runs)
        self._evaluator = Evaluator(
            plan.evaluations,
            plan.program.eval_every,
            spec.steps,
            gang,
            lambda task: DevicePass(task, gang, executables),
        )
        self._states: list[list[Any]] = []
        self._sums: list[list[Buckets]] = []
        self._totals: list[Buckets] = []
        self._shares: list[int] = []

    @property
    def arrays(self) -> list[Any]:
        """The live state. `update` donates it."""
        return self._states[0]

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        self._plan.batches.expect(steps.stop)
        self._dealer.start(steps)
        self._states = [jax.device_put(list(arrays), device) for device in self._gang.local]
        jax.block_until_ready(self._states)

    def compute(self, step: int) -> None:
        launch = functools.partial(self._sum_run, step)
        self._sums = self._dealer.compute(step, launch, jax.block_until_ready, self._gather)

    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[Any]:
        """Returns the ballots of all devices."""
        self._audit.compare(step)
        sums, self._sums = self._sums, []
        dealer = self._dealer
        votes, self._totals = self._reduce(sums, [[*ballot, cost] for cost in dealer.costs])
        self._shares = [len(run) for run in dealer.runs]  # Before they are dealt again.
        if dealer.rebalance(step, votes[:, -1].tolist()):
            self._audit.deal(dealer.runs)
            self._reduce = self._reduction(dealer.runs)
        return votes[:, :-1]

    def update(self, step: int) -> StepResult:
        totals, self._totals = self._totals, []
        results = [
            run(state, total)
            for run, state, total in zip(self._update, self._states, totals, strict=True)
        ]
        self._states = [state for state, _, _ in results]
        means, finite = np.asarray(results[0][1]).tolist(), np.asarray(results[0][2])
        if not finite:
            what = "the update" if math.isfinite(means[0]) else f"the loss ({means[0]})"
            raise Fault("diverged", f"{what} of step {step + 1} is non-finite")
        named = zip(self._plan.metrics, means, strict=True)
        metrics = {name: value if math.isfinite(value) else None for name, value in named}
        return StepResult(metrics, self._shares, max(self._dealer.costs))

    def evaluates(self, finished: int) -> bool:
        return self._evaluator.due(finished)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([s[: self._plan.model_size] for s in self._states], alive)

    def _sum_run(self, step: int, device: int, run: range, batches: Loaded) -> list[Buckets]:
        def partition(node: range) -> Buckets:
            self.tracker.processing(node.start)
            result = self._partition(device, step, node.start, batches[node.start])
            self._audit.witness(step, node.start, result)
            return result

        nodes = sum_order.subtrees(range(self.partitions), run)
        return [sum_order.total(node, partition, self._add[device]) for node in nodes]

    def _partition(self, device: int, step: int, partition: int, batch: Any) -> Buckets:
        model = self._states[device][: self._plan.model_size]
        counter = np.array([step, partition], np.uint32)
        result: Buckets = self._gradient[device](model, jax.tree.leaves(batch), counter)
        return result

    def _compute_again(self, step: int, partition: int) -> Buckets:
        load = functools.partial(
            self._plan.wholes.load_alone, step, range(partition, partition + 1)
        )
        batches = reader().submit(load, Priority.HIGH).future.result()
        return self._partition(0, step, partition, batches[partition])
