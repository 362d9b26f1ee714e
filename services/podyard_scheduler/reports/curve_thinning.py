"""A history of any length in bounded memory, thinned so that its spikes survive.

Steps fall into *runs* of equal length, which doubles whenever there are too many. A run keeps three
real points: its lowest, its highest, and its first that is not finite.
"""

from array import array
from bisect import bisect_left
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from podyard_proto import limits
from podyard_proto.output import Row

Point = tuple[int, float | None]

RUNS = 1024
#: How many metrics are thinned in one reading of a history.
METRICS = 32
_NO_STEP = -1
_RUN_BYTES = 40


class Series:
    """One metric of one job.

    A generation's first step replaces all that earlier generations have from that step on.
    """

    def __init__(self, origin: int = 0) -> None:
        self._origin, self._length = origin, 1
        #: For each run, the steps of its three points, and the values of the first two.
        self._steps, self._values = array("q"), array("d")
        self._ends: list[Point] = []
        #: The first step of each generation.
        self._starts: dict[int, int] = {}

    @property
    def size(self) -> int:
        return len(self._values) // 2 * _RUN_BYTES + 100 * (len(self._starts) + 4)

    def add(self, generation: int, steps: list[int], values: list[float | None]) -> None:
        """Take the values of some steps, which are in rising order."""
        later = [start for other, start in self._starts.items() if other > generation]
        if generation not in self._starts:
            self._starts[generation] = steps[0]
            if not later and self._ends and self._ends[1][0] >= steps[0]:
                self._refill([point for point in self.points() if point[0] < steps[0]])
        end = bisect_left(steps, min(later)) if later else len(steps)
        if not end:
            return
        while (steps[end - 1] - self._origin) // self._length >= RUNS:
            self._length *= 2
            self._refill(self.points())
        self._note_end((steps[0], values[0]))
        self._note_end((steps[end - 1], values[end - 1]))
        at = 0
        while at < end:
            offset = (steps[at] - self._origin) % self._length
            stop = bisect_left(steps, steps[at] - offset + self._length, at, end)
            some = values[at:stop]
            if len(finite := [value for value in some if value is not None]) < len(some):
                self._keep(steps[at + some.index(None)], None)
            for value in (min(finite), max(finite)) if finite else ():
                self._keep(steps[at + some.index(value)], value)
            at = stop

    def points(self) -> list[Point]:
        kept = dict(self._ends)
        for at, step in enumerate(self._steps):
            if step != _NO_STEP:
                run, kind = divmod(at, 3)
                kept[step] = None if kind == 2 else self._values[2 * run + kind]
        return sorted(kept.items())

    def _refill(self, points: list[Point]) -> None:
        self._steps, self._values, self._ends = array("q"), array("d"), points[:1] + points[-1:]
        for point in points:
            self._keep(*point)

    def _note_end(self, point: Point) -> None:
        first, last = self._ends or (point, point)
        self._ends = [
            point if point[0] < first[0] else first,
            point if point[0] > last[0] else last,
        ]

    def _keep(self, step: int, value: float | None) -> None:
        run, steps, values = (step - self._origin) // self._length, self._steps, self._values
        if (missing := run + 1 - len(values) // 2) > 0:
            steps.extend([_NO_STEP] * 3 * missing)
            values.extend([0.0] * 2 * missing)
        if value is None:
            if steps[3 * run + 2] == _NO_STEP:
                steps[3 * run + 2] = step
            return
        if steps[3 * run] == _NO_STEP or value < values[2 * run]:
            steps[3 * run], values[2 * run] = step, value
        if steps[3 * run + 1] == _NO_STEP or value > values[2 * run + 1]:
            steps[3 * run + 1], values[2 * run + 1] = step, value


class ThinHistory:
    """A job's metrics between two steps: `only` one of them, or else the first `METRICS`."""

    def __init__(self, first: int = 0, last: int | None = None, only: str | None = None) -> None:
        self._first, self._last, self._only = first, last, only
        self.series: dict[str, Series] = {}
        #: The names of all its metrics, as far as they fit in a message.
        self.names: dict[str, None] = {}
        self._names_size = 0

    @property
    def size(self) -> int:
        return 1000 + self._names_size + sum(series.size for series in self.series.values())

    def has_no_room_for(self, name: str) -> bool:
        return name not in self.series and len(self.series) >= METRICS

    def add(self, rows: Sequence[Row]) -> None:
        first, last = self._first, self._last
        if first or last is not None:
            rows = [row for row in rows if first <= row.step and (last is None or row.step <= last)]
        for generation, group in groupby(rows, attrgetter("generation")):
            ordered = sorted(group, key=attrgetter("step"))
            all_steps, metrics = [row.step for row in ordered], [row.metrics for row in ordered]
            names = set().union(*metrics)
            for name in sorted(names, key=lambda name: (name != "loss", name)):
                self._note_name(name)
                if self._only in (None, name) and not self.has_no_room_for(name):
                    series = self.series.get(name) or self.series.setdefault(name, Series(first))
                    steps, values = all_steps, [one[name] for one in metrics if name in one]
                    if len(values) < len(steps):
                        steps = [row.step for row in ordered if name in row.metrics]
                    series.add(generation, steps, values)

    def _note_name(self, name: str) -> None:
        if name not in self.names and self._names_size + len(name) < limits.METRIC_NAMES_BYTES:
            self.names[name] = None
            self._names_size += len(name) + 4


def thinned(points: list[Point], most: int) -> list[Point]:
    """At most so many of the points: the two ends, and the extremes of equal runs between."""
    if len(points) <= most:
        return points
    inner, kept = points[1:-1], {points[0], points[-1]}
    runs = (most - 2) // (3 if any(value is None for _, value in inner) else 2)
    for run in range(runs):
        some = inner[run * len(inner) // runs : (run + 1) * len(inner) // runs]
        kept.update([point for point in some if point[1] is None][:1])
        if finite := [(value, step) for step, value in some if value is not None]:
            kept.update((step, value) for value, step in (min(finite), max(finite)))
    return sorted(kept)
