"""The search behind the `throughput` and `cost` policies: which size to try next, and why.

Each size is measured once, so the search ends, and a job never goes back and forth. Speed is not
smooth in size (a new rack or an uneven deal of partitions makes a dip), so one bad size does not
end the search in a direction; two in a row do.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

#: What a size must gain over the best so far to be worth its extra hosts, or the move.
GAIN = 1.02
#: A size must meet a deadline with this much to spare before the job moves to it.
_SPARE = 1.01
#: A size this near the needed speed may have a neighbour that reaches it.
_NEAR = 0.9
#: How much more efficient than the best so far a size is allowed to turn out.
_HOPE = 1.5
#: Sizes closer together than this are not worth telling apart.
_RESOLUTION = 1.07


@dataclass(frozen=True)
class Goal:
    """Without a price, the most steps a second. With one, the cheapest step that is fast enough."""

    #: Of one worker.
    price_per_hour: float | None = None
    #: In steps a second.
    needed: float = 0.0


@dataclass(frozen=True)
class Choice:
    workers: int
    reason: str
    trial: bool = False


def needed_speed(
    steps: float, done: float, deadline: float, spent: float, cooldown: float
) -> float:
    """Never less than at the start: spending each lead on a smaller size would be flapping.

    It aims a little early, since a job that falls behind is only noticed once a cooldown.
    """
    left = deadline - spent
    return max(steps / deadline, (steps - done) / max(left - 2 * cooldown, left / 2, 1e-3))


def useful_sizes(legal: Sequence[int], most: int | None) -> list[int]:
    """A step lasts as long as its fullest worker, so a size that unloads none is of no use."""
    if most is None:
        return list(legal)
    by_load = {-(-most // size): size for size in reversed(legal) if size <= most}
    return sorted(by_load.values())


def choose(goal: Goal, sizes: Sequence[int], speeds: Mapping[int, float], current: int) -> Choice:
    """`speeds` is in steps a second, with the current size; 0 marks one that is not to be had."""
    sizes = sorted(size for size in {*sizes, current} if speeds.get(size) != 0)
    known = [size for size in sizes if size in speeds]

    def merit(size: int) -> tuple[bool, float]:
        speed = speeds[size]
        if goal.price_per_hour is None or speed < goal.needed * (1 if size == current else _SPARE):
            return False, speed
        return True, speed / size

    # Of the sizes that are about as good as the best, the current one, else the smallest.
    top = max(known, key=merit)
    as_good = [size for size in known if (merit(size)[0], merit(size)[1] * GAIN) >= merit(top)]
    best = as_good[0] if goal.price_per_hour is None or current not in as_good else current
    if merit(top)[0]:
        # A size that would be too slow even if it were far more efficient is not worth a try.
        sizes = [size for size in sizes if size * merit(top)[1] * _HOPE >= goal.needed]
    trial = _next_trial(sizes, known, top, thrifty=merit(top)[0])
    if not trial and merit(top)[0]:
        # The cheapest is often the smallest that is fast enough, even beyond a dip.
        least = min(size for size in known if speeds[size] >= _NEAR * goal.needed)
        slow = max((size for size in known if size < least), default=least)
        below = max((size for size in known if size < top), default=top)
        trial = _nearest(sizes, (slow + least) / 2, slow, least)
        if not trial and not merit(below)[0]:
            trial = _nearest(sizes, below, least, below)
    if trial:
        return Choice(
            trial,
            f"trying {trial} workers; the best so far is {_tell(goal, best, speeds)}",
            trial=True,
        )
    if goal.price_per_hour is None:
        why = "no other size is faster"
    elif not goal.needed:
        why = "no other size is cheaper"
    elif merit(best)[0]:
        why = f"the cheapest that meets the deadline, which needs {goal.needed:.3g} steps/s"
    else:
        why = f"the fastest, though the deadline needs {goal.needed:.3g} steps/s"
    return Choice(best, f"{_tell(goal, best, speeds)}: {why}")


def _next_trial(
    sizes: Sequence[int], known: Sequence[int], top: int, *, thrifty: bool
) -> int | None:
    """Stride outwards by doubling and halving, then close in on the best."""
    above = [size for size in known if size > top]
    below = [size for size in known if size < top]
    strides = [
        (
            sum(size >= 1.5 * top for size in above) < 2 - thrifty,
            known[-1] * 2,
            known[-1],
            math.inf,
        ),
        (sum(size <= top / 1.5 for size in below) < 1 + thrifty, known[0] / 2, 0, known[0]),
    ]
    for wanted, aim, low, high in reversed(strides) if thrifty else strides:
        if wanted and (trial := _nearest(sizes, aim, low, high)):
            return trial
    gaps = [(top, above[0])] if above else []
    gaps += [(below[-1], top)] if below else []
    for low, high in sorted(gaps, key=lambda gap: gap[0] / gap[1]):
        if high / low > _RESOLUTION and (trial := _nearest(sizes, (low + high) / 2, low, high)):
            return trial
    return None


def _nearest(sizes: Sequence[int], aim: float, low: float, high: float) -> int | None:
    between = [size for size in sizes if low < size < high]
    return min(between, key=lambda size: abs(math.log(size / aim)), default=None)


def _tell(goal: Goal, size: int, speeds: Mapping[int, float]) -> str:
    text = f"{size} worker{'s' * (size != 1)} at {speeds[size]:.3g} steps/s"
    if goal.price_per_hour is None:
        return text
    return f"{text}, costing {goal.price_per_hour * size / speeds[size] / 3.6:.3g} per 1,000 steps"
