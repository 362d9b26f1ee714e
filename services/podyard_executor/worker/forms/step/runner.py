"""The steps of a `Step` program on one worker's devices."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from podyard_executor.worker.data.prefetch import Prefetch
from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.base import VOTES, Metrics, Runner, StepResult, finite_metrics
from podyard_executor.worker.forms.divergence import Skips
from podyard_executor.worker.forms.evaluation import Evaluator
from podyard_executor.worker.forms.map.mesh_pass import MeshPass
from podyard_executor.worker.forms.step.plan import StepPlan
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_executor.worker.state.arrays import StateArray
from podyard_proto.job import JobSpec


class StepRunner(Runner):
    """Runs a `Step` program on one worker's part of the mesh.

    The user's step and the vote are one executable, which needs all workers. So `compute` only
    waits for data, `exchange` does the work, and `update` only reads the metrics.
    """

    donates_early = True

    def __init__(self, plan: StepPlan, spec: JobSpec, gang: Gang, executables: Executables) -> None:
        self._plan, self._executables = plan, executables
        self._layout = plan.mesh_spec.bind(gang)
        self._run = plan.executable(self._layout, executables)
        self._batch_shardings = plan.batch_shardings(self._layout)
        self._ballots = functools.lru_cache(16)(self._place_ballot)
        self.tracker = PartitionTracker(plan.batches.indices)
        self._device = device_names(gang.devices, gang.peers)[gang.devices.index(gang.local[0])]
        self._evaluator = Evaluator(
            plan.evaluations,
            plan.program.eval_every,
            spec.steps,
            gang,
            lambda traced: MeshPass(traced, gang, executables, self._layout),
        )
        self._state: list[jax.Array] = []
        self._batch: list[jax.Array] = []
        self._metrics: dict[str, jax.Array] = {}
        self._skips = Skips()

    @property
    def arrays(self) -> list[StateArray]:
        return self._state

    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        self._state = sharding.place_state(
            arrays,
            self._layout.shardings,
            lambda: self._plan.init.run(self._layout, self._executables),
        )
        self._plan.batches.expect_steps(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()
        self.tracker.ready(step, 0, self._device)

    def exchange(self, step: int, ballot: Sequence[float]) -> NDArray[np.float32]:
        self.tracker.processing(0)
        self._state, self._metrics, votes = jax.block_until_ready(
            self._run(
                self._state, self._batch, np.uint32(step), self._ballots(tuple(ballot)), np.False_
            )
        )
        return np.asarray(votes.addressable_data(0))

    def update(self, step: int) -> StepResult:
        metrics = {
            name: float(np.asarray(x.addressable_data(0))) for name, x in self._metrics.items()
        }
        if is_bad := not math.isfinite(loss := metrics.get("loss", 0)):
            arguments = self._state, self._batch, np.uint32(step)
            if not (self._skips.may_skip and self._trial(*arguments).addressable_data(0)):
                raise self._skips.fault(step, loss)
            self._state = self._run(*arguments, self._ballots((0,) * VOTES), np.True_).state
        self._skips.note(step, skipped=is_bad)
        self.tracker.complete([0])
        return StepResult(finite_metrics(metrics.items()), warnings=self._skips.warnings)

    def evaluates(self, finished: int) -> bool:
        return self._evaluator.due(finished)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([self._state], alive)

    @functools.cached_property
    def _trial(self) -> Executable:
        """It is compiled at first use, since most jobs never have a loss that is not finite."""
        trial = self._plan.trial_executable(self._layout, self._executables)
        self._executables.gang.barrier("trial")
        return trial

    def _load(self, step: int) -> list[jax.Array]:
        read = functools.partial(self._plan.batches.read, step)
        return sharding.global_batch(read, self._plan.program.batch_size, self._batch_shardings)

    def _place_ballot(self, ballot: tuple[float, ...]) -> jax.Array:
        """Put a copy of this worker's ballot on each of its devices."""
        shape = self._plan.ballots(self._layout)
        rows = np.tile(np.array(ballot, shape.dtype), (shape.shape[0], 1))
        return sharding.place(rows, shape.sharding)
