"""The steps of a `Step` program on one worker's devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang, collective
from podyard_executor.worker.faults import Fault
from podyard_executor.worker.forms.base import Metrics, Runner, StepResult
from podyard_executor.worker.forms.evaluation import Evaluator
from podyard_executor.worker.forms.map.mesh_pass import MeshPass
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_proto.job import JobSpec


class StepRunner(Runner):
    """The user's step and the workers' votes are one program, so all of it is the exchange."""

    donates_early = True

    def __init__(self, plan: StepPlan, spec: JobSpec, gang: Gang, executables: Executables) -> None:
        self._plan, self._executables = plan, executables
        self.layout = plan.arrangement.bind(gang)
        self._run = plan.executable(self.layout, executables)
        self._batch_shardings = plan.batch_shardings(self.layout)
        self._ballots = functools.lru_cache(16)(self._spread_ballot)
        self.tracker = PartitionTracker(plan.batches.indices)
        self._device = device_names(gang.devices, gang.peers)[gang.devices.index(gang.local[0])]
        self._evaluator = Evaluator(
            plan.evaluations,
            plan.program.eval_every,
            spec.steps,
            gang,
            lambda task: MeshPass(task, gang, executables, self.layout),
        )
        self._state: list[Any] = []
        self._batch: list[Any] = []
        self._metrics: list[Any] = []

    @property
    def arrays(self) -> list[Any]:
        return self._state

    def start(self, arrays: Sequence[Any], steps: range) -> None:
        self._state = sharding.start(
            arrays,
            self.layout.shardings,
            lambda: self._plan.init.run(self.layout, self._executables),
        )
        self._plan.batches.expect(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()
        self.tracker.ready(step, 0, self._device)

    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[Any]:
        self.tracker.processing(0)
        with collective():
            self._state, self._metrics, votes = jax.block_until_ready(
                self._run(self._state, self._batch, np.uint32(step), self._ballots(tuple(ballot)))
            )
        return np.asarray(votes.addressable_data(0))

    def update(self, step: int) -> StepResult:
        values = (float(np.asarray(metric.addressable_data(0))) for metric in self._metrics)
        metrics = dict(zip(self._plan.metrics, values, strict=True))
        if not math.isfinite(loss := metrics.get("loss", 0)):
            raise Fault("diverged", f"the loss ({loss}) of step {step + 1} is non-finite")
        self.tracker.complete([0])
        return StepResult({name: x if math.isfinite(x) else None for name, x in metrics.items()})

    def evaluates(self, finished: int) -> bool:
        return self._evaluator.due(finished)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([self._state], alive)

    def _load(self, step: int) -> list[Any]:
        read = functools.partial(self._plan.batches.read, step)
        return sharding.global_batch(read, self._plan.program.batch_size, self._batch_shardings)

    def _spread_ballot(self, ballot: tuple[float, ...]) -> Any:
        like = self._plan.ballots(self.layout)
        rows = np.tile(np.array(ballot, like.dtype), (like.shape[0], 1))
        return sharding.place(rows, like.sharding)
