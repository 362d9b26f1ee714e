"""What each group of a pipeline tells the others at the end of a step."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray


class GroupReport(NamedTuple):
    """One group's account of a step. It travels as a row of floats, after the worker's ballot."""

    tasks: float
    #: The cycle in which the group's last task ran, counted from 1.
    last_cycle: float
    busy_s: float
    step_s: float
    #: The sum of the squares of the group's gradients, for the global norm.
    gradient_squares: float
    #: A total and a weight for each metric. They are zeros in every group but the last.
    metric_sums: NDArray[np.float64]

    @classmethod
    def width(cls, metrics: int) -> int:
        """The length of a row."""
        return len(cls._fields) - 1 + 2 * metrics

    @classmethod
    def from_row(cls, row: Sequence[float]) -> Self:
        tasks, last_cycle, busy_s, step_s, squares, *sums = row
        return cls(tasks, last_cycle, busy_s, step_s, squares, np.reshape(sums, (-1, 2)))

    def to_row(self) -> list[float]:
        *scalars, _ = self
        return [*scalars, *self.metric_sums.flat]
