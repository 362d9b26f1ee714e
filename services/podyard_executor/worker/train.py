"""The steps of a `Train` program on one worker's devices."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker import tree
from podyard_executor.worker.audit import Audit
from podyard_executor.worker.batches import Prefetch
from podyard_executor.worker.executables import Executables
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms import Runner
from podyard_executor.worker.gang import Gang
from podyard_executor.worker.reduction import Buckets, Reduction
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput

if TYPE_CHECKING:
    from podyard_executor.worker.plan import TrainPlan


class Trainer(Runner):
    """A step is `compute`, `exchange`, `update`. Only `exchange` waits for the other workers."""

    def __init__(
        self, plan: "TrainPlan", spec: JobSpec, gang: Gang, executables: Executables, votes: int
    ) -> None:
        self._plan, self._gang = plan, gang
        self.partitions = plan.program.partitions
        if len(gang.devices) > self.partitions:
            raise InvalidInput(
                f"the job has {len(gang.devices)} devices but only {self.partitions} partitions"
            )
        runs = tree.deal(self.partitions, len(gang.devices))
        self._runs = [runs[gang.devices.index(device)] for device in gang.local]
        #: How many partitions this worker computes one after another.
        self.depth = max(map(len, self._runs))
        self._audit = Audit(gang, runs, spec.verify_every, self._compute_again)
        self._gradient = executables.for_each_device("gradient", plan.gradient)
        self._add = executables.for_each_device("add", plan.add)
        self._update = executables.for_each_device("update", plan.update)
        self._reduce = Reduction(gang, executables, self.partitions, plan.buckets, votes)
        self._states: list[list[Any]] = []
        self._sums: list[list[Buckets]] = []
        self._totals: list[Buckets] = []

    @property
    def arrays(self) -> list[Any]:
        """The live state. `update` donates it."""
        return self._states[0]

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        mine = range(self._runs[0].start, self._runs[-1].stop)
        self._batches = Prefetch(lambda step: self._plan.batches.load(step, mine), steps)
        self._states = [jax.device_put(list(arrays), device) for device in self._gang.local]
        jax.block_until_ready(self._states)

    def compute(self, step: int) -> None:
        batches = self._batches.take()
        self._sums = [self._sum_run(i, step, batches) for i in range(len(self._runs))]
        jax.block_until_ready(self._sums)

    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[Any]:
        """Returns the ballots of all devices."""
        self._audit.compare(step)
        sums, self._sums = self._sums, []
        ballots, self._totals = self._reduce(sums, ballot)
        return ballots

    def update(self, step: int) -> dict[str, float | None]:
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
        return {name: value if math.isfinite(value) else None for name, value in named}

    def _sum_run(self, device: int, step: int, batches: dict[int, Any]) -> list[Buckets]:
        def partition(node: range) -> Buckets:
            result = self._partition(device, step, node.start, batches[node.start])
            self._audit.witness(step, node.start, result)
            return result

        nodes = tree.subtrees(range(self.partitions), self._runs[device])
        return [tree.total(node, partition, self._add[device]) for node in nodes]

    def _partition(self, device: int, step: int, partition: int, batch: Any) -> Buckets:
        params = self._states[device][: len(self._plan.param_leaves)]
        counter = np.array([step, partition], np.uint32)
        result: Buckets = self._gradient[device](params, jax.tree.leaves(batch), counter)
        return result

    def _compute_again(self, step: int, partition: int) -> Buckets:
        batches = self._plan.batches.load(step, range(partition, partition + 1))
        return self._partition(0, step, partition, batches[partition])
