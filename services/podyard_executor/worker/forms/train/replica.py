"""One device's copy of a `Train` job's state, and the programs that run on it."""

from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from podyard_executor.worker.devices.executables import Executable, Executables
from podyard_executor.worker.devices.reduction import Buckets
from podyard_executor.worker.forms.train.optimizer_update import Updated
from podyard_executor.worker.forms.train.plan import PROGRAMS, PartitionGradient, TrainPlan
from podyard_executor.worker.state.arrays import PyTree, StateArray


class Replica:
    """Launches a plan's programs on one device, and never waits for them.

    A runtime may set aside a program's results as soon as it is queued. So every gradient is
    written into the buckets of a sum that is no longer needed, and the memory that a device takes
    does not grow with how far ahead the host is.
    """

    #: An array that is ready once the last gradient is. The buckets cannot tell: they get donated.
    marker: jax.Array

    def __init__(
        self, plan: TrainPlan, device: jax.Device, programs: dict[str, Executable]
    ) -> None:
        self._plan, self._device, self._programs = plan, device, programs
        self._changing: list[jax.Array] = []
        self._frozen: list[jax.Array] = []
        self._skips_in_a_row: jax.Array | None = None
        self.spares: list[Buckets] = []

    @classmethod
    def on_each_device(cls, plan: TrainPlan, executables: Executables) -> list[Self]:
        loaded = {name: executables.for_each_device(name, getattr(plan, name)) for name in PROGRAMS}
        return [
            cls(plan, device, {name: each[index] for name, each in loaded.items()})
            for index, device in enumerate(executables.gang.local)
        ]

    @property
    def arrays(self) -> list[jax.Array]:
        """The state, in the order of the plan's manifest."""
        return self._plan.frozen.join(self._changing, self._frozen)

    def load(self, arrays: Sequence[StateArray]) -> None:
        self._changing, self._frozen = self._plan.frozen.split(
            jax.device_put(list(arrays), self._device)
        )
        self._skips_in_a_row = jax.device_put(np.int32(0), self._device)

    def take_spare(self) -> Buckets:
        if self.spares:
            return self.spares.pop()
        zeros = [np.zeros(bucket.shape, bucket.dtype) for bucket in self._plan.buckets]
        buckets: Buckets = jax.device_put(zeros, self._device, may_alias=False)
        return buckets

    def gradient(self, step: int, partition: int, batch: PyTree) -> Buckets:
        result: PartitionGradient = self._programs["gradient"](
            self.take_spare(),
            self._changing[: self._plan.changing_model_size],
            self._frozen,
            jax.tree.leaves(batch),
            np.array([step, partition], np.uint32),
        )
        self.marker = result.marker
        return result.buckets

    def add(self, left: Buckets, right: Buckets) -> Buckets:
        """The sum of two sums, both of which are used up."""
        total: Buckets = self._programs["add"](left, right)
        self.spares.append(right)
        return total

    def update(self, total: Buckets) -> jax.Array:
        """Apply the sum of all partitions, which is used up. Returns `Updated.summary`."""
        result: Updated = self._programs["update"](self._changing, total, self._skips_in_a_row)
        self._changing, self._skips_in_a_row = result.state, result.skips_in_a_row
        self.spares.append(total)
        return result.summary
