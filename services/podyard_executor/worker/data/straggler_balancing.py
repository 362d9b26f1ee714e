"""Giving a slow device fewer partitions. Workers all see the same times, so they all agree."""

import heapq
import itertools
from collections.abc import Sequence

from podyard_executor.worker.devices import sum_order

#: The number of steps between two decisions.
_WINDOW = 8
#: An uneven assignment must shorten the step by this share. A return to the even one needs less.
_LEAST_GAIN = 0.2
_LEAST_GAIN_BACK = 0.05
#: A change costs a compilation, so it is put off until this much time has been lost for want of
#: it. That time doubles after each change, so that a flapping device causes few of them.
_FIRST_PATIENCE_S = 1.0
_MOST_PATIENCE_S = 60.0


class Balancer:
    """Decides how many partitions each device computes, from the devices' recent costs."""

    def __init__(self, partitions: int, devices: int) -> None:
        self._even = [len(run) for run in sum_order.even_runs(partitions, devices)]
        #: The number of partitions of each device.
        self.counts = self._even
        self._window: list[Sequence[float]] = []
        self._lost_s = 0.0
        self._patience_s = _FIRST_PATIENCE_S

    @property
    def runs(self) -> list[range]:
        edges = itertools.accumulate(self.counts, initial=0)
        return list(itertools.starmap(range, itertools.pairwise(edges)))

    def observe(self, costs: Sequence[float]) -> bool:
        """Take each device's time for one partition of a step. Returns whether `runs` changed."""
        if len(self.counts) == 1 or sum(self.counts) <= len(self.counts):
            return False
        self._window.append(costs)
        if len(self._window) < _WINDOW:
            return False
        # Take the lower quartile: a slow device is slow even in its better steps, and a noisy
        # one is not.
        usual: list[float] = [
            sorted(times)[_WINDOW // 4] for times in zip(*self._window, strict=True)
        ]
        self._window = []

        def step_s(counts: Sequence[int]) -> float:
            return max(count * cost for count, cost in zip(counts, usual, strict=True))

        best = _fastest(sum(self.counts), usual)
        if step_s(best) >= (1 - _LEAST_GAIN) * step_s(self._even):
            best = self._even
        gain = step_s(self.counts) - step_s(best)
        if gain <= (_LEAST_GAIN_BACK if best is self._even else _LEAST_GAIN) * step_s(self.counts):
            self._lost_s = 0.0
            return False
        self._lost_s += gain * _WINDOW
        if self._lost_s < self._patience_s:
            return False
        self.counts, self._lost_s = best, 0.0
        self._patience_s = min(2 * self._patience_s, _MOST_PATIENCE_S)
        return True


def _fastest(partitions: int, costs: Sequence[float]) -> list[int]:
    """The counts that end a step soonest, by greedy list scheduling.

    Every device keeps one partition, or nobody would see that a slow one has recovered.
    """
    counts = [1] * len(costs)
    ends = [(2 * cost, device) for device, cost in enumerate(costs)]
    heapq.heapify(ends)
    for _ in range(partitions - len(costs)):
        _, device = ends[0]
        counts[device] += 1
        heapq.heapreplace(ends, ((counts[device] + 1) * costs[device], device))
    return counts
