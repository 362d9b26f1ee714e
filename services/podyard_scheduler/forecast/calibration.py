"""Intervals that hold four times in five, learnt from the misses of earlier ones."""

import heapq
import math
from collections.abc import Callable
from typing import NamedTuple

#: The share of jobs that should start beyond each end of their interval.
TAIL = 0.1
#: The most ends of intervals that await their check.
_WATCHED = 20_000
#: The bounds of an end's reach. More than 20 times off the estimate, an end would say nothing.
_MIN_REACH, _MAX_REACH = 0.05, math.log(20)
#: Steps stop shrinking after this many jobs, so that intervals follow a change of habits.
_SETTLED = 10_000

_LOW, _HIGH = 0, 1


class _Check(NamedTuple):
    """One end of an interval that a user was told, to be held against the job's real start."""

    time: float
    job_id: str
    #: `_LOW` or `_HIGH`.
    end: int
    #: How far the outcome moves the calibration.
    step: float


class Calibration:
    """Puts an 80% interval around an estimate, by online quantile tracking.

    Each end moves out after a miss and a ninth as far in after a hit, so it comes to rest where
    one job in ten falls beyond it. None of this is stored, so a restart begins afresh.

    `step` is how far the first job can move an end; the n-th moves it by `step / sqrt(n)`.
    `benchmarks/estimates.py` chooses it.
    """

    def __init__(self, step: float = 0.5) -> None:
        self._step = step
        #: The log of the ratio between each end and the estimate.
        self._reach = [1.0, 1.0]
        self._jobs = 0
        #: A heap of the ends of intervals whose time has not come.
        self._watched: list[_Check] = []

    def interval(self, seconds: float, spread: float) -> tuple[float, float]:
        """The low and high end. They close in where the prediction's scenarios nearly agree."""
        below, above = (reach * min(spread, 1) for reach in self._reach)
        return seconds * math.exp(-below), seconds * math.exp(above)

    def watch(self, job_id: str, now: float, low: float, high: float) -> None:
        """Note the interval that a job is given now, to check it when its ends pass."""
        if high > low + 1 and len(self._watched) < _WATCHED:
            self._jobs = min(self._jobs + 1, _SETTLED)
            step = self._step / math.sqrt(self._jobs)
            heapq.heappush(self._watched, _Check(now + low, job_id, _LOW, step))
            heapq.heappush(self._watched, _Check(now + high, job_id, _HIGH, step))

    def learn(self, now: float, start_of: Callable[[str], float | None]) -> None:
        """Check the ends that have passed.

        `start_of` gives a job's start: infinite while it waits, and `None` if it never will start.
        """
        while self._watched and self._watched[0].time <= now:
            time, job_id, end, step = heapq.heappop(self._watched)
            if (start := start_of(job_id)) is not None:
                missed = start <= time if end == _LOW else start > time
                reach = self._reach[end] * math.exp(step * (missed - TAIL))
                self._reach[end] = min(_MAX_REACH, max(_MIN_REACH, reach))
