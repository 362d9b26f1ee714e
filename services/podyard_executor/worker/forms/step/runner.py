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
from podyard_executor.worker.devices.collectives import AllGather, is_ready
from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.forms.base import VOTES, Metrics, Runner, StepResult, finite_metrics
from podyard_executor.worker.forms.divergence import Skips
from podyard_executor.worker.forms.evaluation import Evaluator
from podyard_executor.worker.forms.map.mesh_pass import MeshPass
from podyard_executor.worker.forms.step.plan import Guard, StepOutputs, StepPlan
from podyard_executor.worker.reporting.partitions import PartitionTracker, device_names
from podyard_executor.worker.state.arrays import StateArray
from podyard_proto.job import JobSpec

_NO_BALLOTS = np.empty((0, VOTES), np.float32)


class _Launched(NamedTuple):
    """A step in flight, with what it takes to launch it again."""

    batch: list[jax.Array]
    #: Everybody's ballots, in rows.
    ballots: jax.Array | NDArray[np.float32]
    summary: jax.Array
    reading_s: float


class StepRunner(Runner):
    """Runs a `Step` program on one worker's part of the mesh.

    The user's step is one executable, which needs all workers. So `compute` only waits for data,
    and `exchange` launches all the work.
    """

    lead = 1
    short_step_lead = 16

    def __init__(self, plan: StepPlan, spec: JobSpec, gang: Gang, executables: Executables) -> None:
        self._plan, self._executables = plan, executables
        self._layout = plan.mesh_spec.bind(gang)
        self._run = plan.executable(self._layout, executables)
        self._batch_shardings = plan.batch_shardings(self._layout)
        # A vote is apart from the step, so that a step can go without one.
        self._gather_ballots = AllGather(executables, VOTES, np.float32)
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
        summary = self._launch(self._batch)
        own = [ballot] * len(self._executables.gang.local)
        ballots = self._gather_ballots.launch(own) if ballot else _NO_BALLOTS
        self._launched[step] = _Launched(self._batch, ballots, summary, self._batches.seconds)

    def finish(self, step: int) -> StepResult:
        metrics = self._metrics(step)
        if is_bad := not math.isfinite(loss := metrics.get("loss", 0)):
            self._skip(step, loss)
        launched = self._launched.pop(step)
        self._skips.note(step, skipped=is_bad)
        self.tracker.complete([0], step)
        return StepResult(
            finite_metrics(metrics.items()),
            np.asarray(launched.ballots),
            warnings=self._skips.warnings,
            reading_s=launched.reading_s,
        )

    def has_data(self, timeout_s: float) -> bool:
        return self._batches.is_ready(timeout_s)

    def has_result(self, step: int) -> bool:
        launched = self._launched[step]
        has_arrived = is_ready(launched.summary) and is_ready(launched.ballots)
        return has_arrived and math.isfinite(self._metrics(step).get("loss", 0))

    def evaluates(self, finished: int, is_last: bool) -> bool:
        return self._evaluator.due(finished, is_last)

    def evaluate(self, finished: int, alive: Callable[[], None]) -> Metrics:
        return self._evaluator.run([self._state], alive)

    def _launch(self, batch: list[jax.Array]) -> jax.Array:
        """Launch the next step, and return its `StepOutputs.summary`."""
        outputs = StepOutputs._make(self._run(self._state, batch, self._control))
        self._state, self._control = outputs.state, outputs.control
        return outputs.summary

    def _metrics(self, step: int) -> dict[str, float]:
        """Wait for a step's metrics."""
        summary = np.asarray(self._launched[step].summary.addressable_data(0))
        return dict(zip(self._plan.metric_names, summary.tolist(), strict=True))

    def _skip(self, step: int, loss: float) -> None:
        """Go on from a step whose loss is not finite, or raise a `WorkerFault` if it has diverged.

        The state is still as it was before that step, so all steps in flight are taken again.
        """
        self._control = self._place_control(step, Guard.EXCUSED)
        arguments = self._state, self._launched[step].batch, self._control
        if not (self._skips.may_skip and self._trial(*arguments).addressable_data(0)):
            raise self._skips.fault(step, loss)
        for number, launched in list(self._launched.items()):
            self._launched[number] = launched._replace(summary=self._launch(launched.batch))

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
