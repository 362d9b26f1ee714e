"""The search behind the `throughput` and `cost` policies: which size to try next, and why.

Each size is measured once, so the search ends, and a job never goes back and forth. Speed is not
smooth in size (a new rack or an uneven deal of partitions makes a dip), so one bad size does not
end the search in a direction; two in a row do.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from podyard_shared.wording import counted

#: What a size must gain over the best so far to be worth its extra hosts, or the move.
GAIN = 1.02
#: A size must meet a deadline with this much to spare before the job moves to it.
_DEADLINE_MARGIN = 1.01
#: A size this near the needed speed may have a neighbour that reaches it.
_NEAR = 0.9
#: How much more efficient than the best so far a size is allowed to turn out.
_MOST_EFFICIENCY_GAIN = 1.5
#: Sizes closer together than this are not worth telling apart.
_RESOLUTION = 1.07


@dataclass(frozen=True)
class Goal:
    """What to search for: with no price the fastest size, and with one the cheapest fast enough."""

    #: The price of one worker.
    price_per_hour: float | None = None
    #: The speed that meets the deadline, in steps a second.
    needed: float = 0.0


@dataclass(frozen=True)
class Choice:
    """The size to ask for, and why. A `trial` is wanted only to be measured."""

    workers: int
    reason: str
    trial: bool = False


class _Merit(NamedTuple):
    """How good a measured size is. Merits compare as tuples, and the greater is better."""

    #: Whether the goal is a low cost, and the size is fast enough for it.
    by_cost: bool
    #: Steps a second: for each worker if `by_cost`, and otherwise in all.
    score: float


def needed_speed(
    steps: float, done: float, deadline: float, spent: float, cooldown: float
) -> float:
    """The steps a second that meet the deadline.

    It never falls below its value at the start, since spending each lead on a smaller size would
    make the job flap. It aims a little early, since falling behind is noticed only once a cooldown.
    """
    left = deadline - spent
    return max(steps / deadline, (steps - done) / max(left - 2 * cooldown, left / 2, 1e-3))


def useful_sizes(legal: Sequence[int], most: int | None) -> list[int]:
    """The legal sizes worth trying, if the job's work divides among `most` workers at most.

    A step lasts as long as its busiest worker, so of the sizes with one load only the least is
    kept.
    """
    if most is None:
        return list(legal)
    by_load = {-(-most // size): size for size in reversed(legal) if size <= most}
    return sorted(by_load.values())


def choose(goal: Goal, sizes: Sequence[int], speeds: Mapping[int, float], current: int) -> Choice:
    """The size to try next, or the best one if the search is over.

    `speeds` has the steps a second of each measured size, including the current one. A speed of 0
    marks a size that the job cannot get.
    """
    sizes = sorted(size for size in {*sizes, current} if speeds.get(size) != 0)
    known = [size for size in sizes if size in speeds]

    def merit(size: int) -> _Merit:
        speed = speeds[size]
        if goal.price_per_hour is None or speed < goal.needed * (
            1 if size == current else _DEADLINE_MARGIN
        ):
            return _Merit(False, speed)
        return _Merit(True, speed / size)

    # Of the sizes that are about as good as the best, the current one, else the smallest.
    top = max(known, key=merit)
    as_good = [
        size
        for size in known
        if _Merit(merit(size).by_cost, merit(size).score * GAIN) >= merit(top)
    ]
    best = as_good[0] if goal.price_per_hour is None or current not in as_good else current
    if merit(top).by_cost:
        # A size that would be too slow even if it were far more efficient is not worth a try.
        sizes = [
            size for size in sizes if size * merit(top).score * _MOST_EFFICIENCY_GAIN >= goal.needed
        ]
    trial = _next_trial(sizes, known, top, seek_cheaper=merit(top).by_cost)
    if not trial and merit(top).by_cost:
        # The cheapest is often the smallest that is fast enough, even beyond a dip.
        least = min(size for size in known if speeds[size] >= _NEAR * goal.needed)
        slow = max((size for size in known if size < least), default=least)
        below = max((size for size in known if size < top), default=top)
        trial = _nearest(sizes, (slow + least) / 2, slow, least)
        if not trial and not merit(below).by_cost:
            trial = _nearest(sizes, below, least, below)
    if trial:
        return Choice(
            trial,
            f"trying {trial} workers; the best so far is {_describe(goal, best, speeds)}",
            trial=True,
        )
    if goal.price_per_hour is None:
        why = "no other size is faster"
    elif not goal.needed:
        why = "no other size is cheaper"
    elif merit(best).by_cost:
        why = f"the cheapest that meets the deadline, which needs {goal.needed:.3g} steps/s"
    else:
        why = f"the fastest, though the deadline needs {goal.needed:.3g} steps/s"
    return Choice(best, f"{_describe(goal, best, speeds)}: {why}")


def _next_trial(
    sizes: Sequence[int], known: Sequence[int], top: int, *, seek_cheaper: bool
) -> int | None:
    """An unmeasured size: by exponential search outwards, then by bisection around the best."""
    above = [size for size in known if size > top]
    below = [size for size in known if size < top]
    # The promising direction goes first, and ends after two worse sizes; the other after one.
    larger = smaller = None
    if sum(size >= 1.5 * top for size in above) < (1 if seek_cheaper else 2):
        larger = _nearest(sizes, known[-1] * 2, known[-1], math.inf)
    if sum(size <= top / 1.5 for size in below) < (2 if seek_cheaper else 1):
        smaller = _nearest(sizes, known[0] / 2, 0, known[0])
    if trial := (smaller or larger) if seek_cheaper else (larger or smaller):
        return trial
    gaps = [(top, above[0])] if above else []
    gaps += [(below[-1], top)] if below else []
    for low, high in sorted(gaps, key=lambda gap: gap[0] / gap[1]):
        if high / low > _RESOLUTION and (trial := _nearest(sizes, (low + high) / 2, low, high)):
            return trial
    return None


def _nearest(sizes: Sequence[int], aim: float, low: float, high: float) -> int | None:
    """Of the sizes strictly between `low` and `high`, the nearest to `aim` by ratio."""
    between = [size for size in sizes if low < size < high]
    return min(between, key=lambda size: abs(math.log(size / aim)), default=None)


def _describe(goal: Goal, size: int, speeds: Mapping[int, float]) -> str:
    text = f"{counted(size, 'worker')} at {speeds[size]:.3g} steps/s"
    if goal.price_per_hour is None:
        return text
    return f"{text}, costing {goal.price_per_hour * size / speeds[size] / 3.6:.3g} per 1,000 steps"
