"""The steps of a `Map` job on one worker's devices."""

import collections
import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence

import jax

from podyard_executor.worker.devices import sharding
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import Gang
from podyard_executor.worker.exit_reasons import WorkerFault
from podyard_executor.worker.forms.base import Runner, StepResult
from podyard_executor.worker.forms.map.device_pass import DevicePass
from podyard_executor.worker.forms.map.mesh_pass import MeshPass
from podyard_executor.worker.forms.map.passes import Pass
from podyard_executor.worker.forms.map.plan import MapPlan, ReplicatedMapPlan, ShardedMapPlan
from podyard_executor.worker.state.arrays import StateArray


class MapRunner(Runner):
    """Drives one pass over the data, a batch a step, and adds each batch to the result."""

    def __init__(self, plan: MapPlan, gang: Gang, data_pass: Pass) -> None:
        self._plan, self._gang, self._pass, self._result = plan, gang, data_pass, plan.result
        self.partitions, self.tracker = data_pass.partitions, data_pass.tracker
        self.lead = data_pass.lead
        self._states: list[list[jax.Array]] = []
        #: The steps that are launched and not yet in the result; those that are in it, unfinished.
        self._launched: collections.deque[int] = collections.deque()
        self._added: collections.deque[StepResult] = collections.deque()

    @property
    def arrays(self) -> list[StateArray]:
        return [*self._states[0], *self._result.arrays]

    def start(self, arrays: Sequence[StateArray], steps: range) -> None:
        count = len(self._plan.param_leaves)
        self._result.restore(arrays[count:])
        self._states = jax.block_until_ready(self._place(arrays[:count]))
        self._pass.start(steps)

    def compute(self, step: int) -> None:
        if self._result.is_full_after(step):
            # Rank 0 must write the rows before any worker can finish a step that replaces them.
            while self._launched:
                self._added.append(self._add_next())
            if self._gang.rank == 0:
                self._result.write_if_full()
        self._pass.compute(step, self._states)

    def exchange(self, step: int, ballot: Sequence[float]) -> None:
        self._pass.exchange(step, ballot)
        self._launched.append(step)

    def finish(self, step: int) -> StepResult:
        return self._added.popleft() if self._added else self._add_next()

    def has_data(self, timeout_s: float) -> bool:
        return self._pass.has_data(timeout_s)

    def has_result(self, step: int) -> bool:
        return bool(self._added) or self._pass.has_result(step)

    def _add_next(self) -> StepResult:
        """Wait for the oldest batch in flight, and add it to the result."""
        exchanged = self._pass.finish(self._launched.popleft())
        outcome = self._result.add(exchanged.records)
        totals, traced = self._result.totals, self._plan.traced
        if totals.skipped == traced.length:
            raise WorkerFault("fatal", "every partition failed; the log says why")
        metrics = totals.metrics()
        if traced.program.tolerate_failures:
            metrics["failed_samples"] = float(totals.skipped)
        return StepResult(
            metrics,
            exchanged.ballots,
            exchanged.shares,
            exchanged.partition_s,
            outcome,
            self.warnings(),
        )

    def warnings(self) -> Mapping[str, str]:
        if not self._result.totals.skipped:
            return {}
        # The text has no count, so that the job's status does not change at every bad partition.
        text = "the result is partial: some samples were skipped; podyard.load lists them"
        return {"skipped": text}

    @abstractmethod
    def _place(self, params: Sequence[StateArray]) -> list[list[jax.Array]]:
        """Put the parameters on the devices, in the form that `Pass.compute` takes."""


class ReplicatedMapRunner(MapRunner):
    """Runs a `Map` whose parameters fit on one device, so that each device has a copy."""

    def __init__(self, plan: ReplicatedMapPlan, gang: Gang, executables: Executables) -> None:
        super().__init__(plan, gang, DevicePass(plan.traced, gang, executables))

    def _place(self, params: Sequence[StateArray]) -> list[list[jax.Array]]:
        return [jax.device_put(list(params), device) for device in self._gang.local]


class ShardedMapRunner(MapRunner):
    """Runs a `Map` whose parameters are sharded over a mesh."""

    def __init__(self, plan: ShardedMapPlan, gang: Gang, executables: Executables) -> None:
        self._layout = plan.mesh_spec.bind(gang)
        self._init = functools.partial(plan.init.run, self._layout, executables)
        super().__init__(plan, gang, MeshPass(plan.traced, gang, executables, self._layout))

    def _place(self, params: Sequence[StateArray]) -> list[list[jax.Array]]:
        return [sharding.place_state(params, self._layout.shardings, self._init)]
