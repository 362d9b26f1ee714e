"""The steps of a `Step` program on one worker's devices."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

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
from podyard_executor.worker.forms.step.plan import Guard, StepPlan
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_executor.worker.state.arrays import StateArray
from podyard_proto.job import JobSpec


class _Launched(NamedTuple):
    """A step in flight, with what it takes to launch it again."""

    batch: list[jax.Array]
    ballots: jax.Array
    summary: jax.Array


class StepRunner(Runner):
    """Runs a `Step` program on one worker's part of the mesh.

    The user's step and the vote are one executable, which needs all workers. So `compute` only
    waits for data, and `exchange` launches all the work.
    """

    lead = 1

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
            gang,
            lambda traced: MeshPass(traced, gang, executables, self._layout),
        )
        self._state: list[jax.Array] = []
        self._batch: list[jax.Array] = []
        #: The steps in flight, by number.
        self._launched: dict[int, _Launched] = {}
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
        self._control = self._place_control(steps.start, Guard.WATCHING)
        self._plan.batches.expect_steps(steps.stop)
        self._batches = Prefetch(self._load, steps)

    def compute(self, step: int) -> None:
        self._batch = self._batches.take()
        self.tracker.ready(step, 0, self._device)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        self.tracker.processing(0)
        self._launch(step, self._batch, self._ballots(tuple(ballot)))

    def finish(self, step: int) -> StepResult:
        votes, metrics = self._read(step)
        if is_bad := not math.isfinite(loss := metrics.get("loss", 0)):
            self._skip(step, loss)
        del self._launched[step]
        self._skips.note(step, skipped=is_bad)
        self.tracker.complete([0], step)
        return StepResult(finite_metrics(metrics.items()), votes, warnings=self._skips.warnings)

    def has_data(self, timeout_s: float) -> bool:
        return self._batches.is_ready(timeout_s)

    def has_result(self, step: int) -> bool:
        is_ready = self._launched[step].summary.is_ready()  # type: ignore[attr-defined]
        return is_ready and math.isfinite(self._read(step)[1].get("loss", 0))

    def evaluates(self, finished: int, is_last: bool) -> bool:
        return self._evaluator.due(finished, is_last)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([self._state], alive)

    def _launch(self, step: int, batch: list[jax.Array], ballots: jax.Array) -> None:
        self._state, self._control, summary, _ = self._run(
            self._state, batch, self._control, ballots
        )
        self._launched[step] = _Launched(batch, ballots, summary)

    def _read(self, step: int) -> tuple[NDArray[np.floating], dict[str, float]]:
        """Wait for a step's votes, as one row, and its metrics."""
        summary = np.asarray(self._launched[step].summary.addressable_data(0))
        metrics = dict(zip(self._plan.metric_names, summary[VOTES:].tolist(), strict=True))
        return summary[None, :VOTES], metrics

    def _skip(self, step: int, loss: float) -> None:
        """Go on from a step whose loss is not finite, or raise a `Fault` if it has diverged.

        The state is still as it was before that step, so all steps in flight are taken again.
        """
        self._control = self._place_control(step, Guard.EXCUSED)
        arguments = self._state, self._launched[step].batch, self._control
        if not (self._skips.may_skip and self._trial(*arguments).addressable_data(0)):
            raise self._skips.fault(step, loss)
        for number, launched in list(self._launched.items()):
            self._launch(number, launched.batch, launched.ballots)

    def _place_control(self, step: int, guard: Guard) -> jax.Array:
        return sharding.place(np.array([step, guard], np.uint32), self._layout.replicated)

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
