"""A discrete hazard-rate model of how long jobs run, learnt from past jobs.

Run times fall into bins. A bin's *hazard* is the chance that a job which reaches the bin ends in
it. Hazards are estimated as in an actuarial life table, with running jobs as censored observations.
Each job belongs to ever narrower *groups*, and each group's hazards are shrunk towards those of the
wider group, so that a group with few jobs still has a sound estimate.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable
from itertools import accumulate
from typing import TypeVar

from msgspec import Struct

from podyard_scheduler.state.job import Job

T = TypeVar("T")

_MAX_GROUPS = 5000
#: At this many jobs a group's counts are halved, so that it follows a change of habits.
_MEMORY = 8000
#: A group's own jobs weigh as much as its wider group's pattern once there are this many.
_PRIOR_WEIGHT = 10.0
#: The prior for jobs with no estimate is a mere guess, so it weighs less than one job.
_GUESSED_PRIOR_WEIGHT = 0.2
#: Submissions are forgotten over this time. Each class of pace is so many times the one before.
_PACE_S = 3600.0
_PACE_RATIO = 3
_TOP_PACE = 7
#: Estimates within this ratio of each other share a group.
_ESTIMATE_RATIO = 1.5
#: A typical run time is a moving mean over about this many jobs.
_TYPICAL_JOBS = 4
#: A group's total is held against `_MEMORY` only once in this many jobs of a bin.
_CHECK_EVERY = 64
#: A job that has outlasted all others may run to this many times its age.
_MAX_OVERRUN = 1.2
#: A Gittins rank needs this many past jobs that ran at least as long.
_FEWEST_FOR_RANK = 10
#: Chances are kept below 1, where the cumulative hazard is infinite.
_ALMOST_SURE = 0.9999

# Run times are counted in bins: of seconds, or of the user's estimate where there is one.
_SECONDS = (0.0, *(2 * 1.3**n for n in range(68)))
_BELOW = (0.0, *(0.85 / 1.4**n for n in range(24, -1, -1)), 0.99)
_RATIOS = (*_BELOW, 1.01, *(1.15 * 1.4**n for n in range(30)))
#: The narrow bin around a ratio of 1.
_ON_TIME = len(_BELOW) - 1
#: The hazards with no history. A job that has an estimate is taken to end right on it.
_PRIORS = {
    _SECONDS: [0.4] * (len(_SECONDS) - 1),
    _RATIOS: [0.0] * _ON_TIME + [0.999] + [0.5] * (len(_RATIOS) - _ON_TIME - 2),
}


class RunTimeHistory(Struct):
    """The stored counts of how long past jobs ran."""

    #: A moving mean of run times: by user and name, by user, and of all.
    typical: dict[str, float] = {}
    #: For each group of like jobs, how many ended in each bin.
    ends: dict[str, dict[int, float]] = {}
    #: Each user's recent submissions, decayed to the time given.
    paces: dict[str, tuple[float, float]] = {}
    longest_s: float = 0

    def note_submission(self, user: str, now: float) -> int:
        """Count a submission, and return the user's pace: a class of how fast they submit.

        The pace tells of run times, because jobs that come in bursts tend to be short.
        """
        count, time = self.paces.get(user, (0.0, now))
        count = count * math.exp(min(0.0, time - now) / _PACE_S) + 1
        _store_newest(self.paces, user, (count, now))
        return min(_TOP_PACE, int(math.log(count, _PACE_RATIO)))

    def add(self, job: Job) -> None:
        self.longest_s = max(self.longest_s, job.ran_s)
        for key in _owners(job):
            mean = self.typical.get(key, job.ran_s)
            _store_newest(self.typical, key, mean + (job.ran_s - mean) / _TYPICAL_JOBS)
        edges, unit = _scale(job)
        slot = _bin(edges, job.ran_s / unit)
        for key in groups(job):
            counts = self.ends.get(key) or {}
            counts[slot] = counts.get(slot, 0) + 1
            if counts[slot] % _CHECK_EVERY < 1 and sum(counts.values()) > _MEMORY:
                counts = {slot: count / 2 for slot, count in counts.items()}
            _store_newest(self.ends, key, counts)

    def expected(self, job: Job) -> float:
        return next((self.typical[key] for key in _owners(job) if key in self.typical), 0)

    def copy_of_widest_groups(self) -> "RunTimeHistory":
        """All that `GittinsRanks` reads, in a history of its own."""
        return RunTimeHistory(ends={key: dict(self.ends.get(key, {})) for key in ("s", "e")})


class GittinsRanks:
    """How near jobs are to their ends, by the history of all past jobs at one moment.

    A job's *Gittins rank* is the run time that must be spent, on average, for each job like it that
    ends, over the most favourable horizon. Where run times are unknown, serving the lowest rank
    gives the least mean delay. Ranks rise with age where a few jobs are far longer than the rest,
    and fall where jobs are alike.
    """

    def __init__(self, history: RunTimeHistory) -> None:
        self._ends = history.ends
        self._ranks: dict[tuple[str, int], float | None] = {}

    def of(self, job: Job, now: float) -> float | None:
        """The job's rank in seconds; `None` if too few past jobs ran for as long."""
        edges, unit = _scale(job)
        key = "e" if job.spec.estimate else "s", _bin(edges, job.run_time(now) / unit)
        if key not in self._ranks:
            self._ranks[key] = self._rank(*key, edges)
        rank = self._ranks[key]
        return None if rank is None else rank * unit

    def changes_at(self, job: Job, now: float) -> float:
        """When a running job next has another rank."""
        (edges, unit), ran_s = _scale(job), job.run_time(now)
        left_s = edges[_bin(edges, ran_s / unit) + 1] * unit - ran_s
        # The extra second keeps rounding from leaving the job in its bin. The last bin has no end.
        return now + left_s + 1 if ran_s < edges[-2] * unit else math.inf

    def _rank(self, group: str, first: int, edges: tuple[float, ...]) -> float | None:
        ends = {slot: n for slot, n in self._ends.get(group, {}).items() if slot >= first}
        reached = sum(ends.values())
        if reached < _FEWEST_FOR_RANK:
            return None
        rank, spent, ended = math.inf, 0.0, 0.0
        for slot in range(first, max(ends) + 1):
            count = ends.get(slot, 0)
            spent += (reached - ended - count / 2) * (edges[slot + 1] - edges[slot])
            ended += count
            if count:
                rank = min(rank, spent / ended)
        return rank


class RunTimeModel:
    """The survival curves of all groups at one moment.

    Running jobs count too. Long jobs end seldom, so the ended ones alone would make all look short.
    """

    def __init__(self, history: RunTimeHistory, running: Iterable[Job], now: float) -> None:
        self._ends, self._longest = history.ends, history.longest_s
        self._ages: dict[str, list[float]] = defaultdict(list)
        self._hazards: dict[str, list[float]] = {}
        self._curves: dict[str, list[float]] = {}
        for job in running:
            self._longest = max(self._longest, job.run_time(now))
            for key in groups(job):
                self._ages[key].append(job.run_time(now) / _scale(job)[1])

    def left(self, job: Job, ran_s: float, quantiles: list[float]) -> list[float]:
        """These quantiles of the time that a job has left. Infinite where nothing tells."""
        keys = groups(job)
        if not (job.spec.estimate or keys[0] in self._ends):
            return [math.inf] * len(quantiles)
        edges, unit = _scale(job)
        curve = self._curve(keys, edges)
        slot = _bin(edges, ran_s / unit)
        spent = curve[slot] + (curve[slot + 1] - curve[slot]) * _part(edges, slot, ran_s / unit)
        most = max(self._longest, unit, _MAX_OVERRUN * ran_s + 1)
        times = []
        for quantile in quantiles:
            hazard = spent - math.log1p(-min(quantile, _ALMOST_SURE))
            slot = _bin(curve, hazard)
            total = edges[slot] + (edges[slot + 1] - edges[slot]) * _part(curve, slot, hazard)
            if edges is _RATIOS and slot == _ON_TIME and ran_s < unit:
                total = 1
            times.append(max(0.0, min(total * unit, most) - ran_s))
        return times

    def _curve(self, keys: tuple[str, ...], edges: tuple[float, ...]) -> list[float]:
        """The cumulative hazard at each edge. Each group leans on the wider one before it."""
        if keys[-1] not in self._curves:
            hazards, weight = (
                _PRIORS[edges],
                _PRIOR_WEIGHT if edges is _RATIOS else _GUESSED_PRIOR_WEIGHT,
            )
            for key in keys:
                if key not in self._hazards:
                    self._hazards[key] = self._refine(key, edges, hazards, weight)
                hazards, weight = self._hazards[key], _PRIOR_WEIGHT
            steps = (-math.log1p(-min(hazard, _ALMOST_SURE)) for hazard in hazards)
            self._curves[keys[-1]] = list(accumulate(steps, initial=0.0))
        return self._curves[keys[-1]]

    def _refine(
        self, key: str, edges: tuple[float, ...], prior: list[float], weight: float
    ) -> list[float]:
        """One group's hazards: its own life table, plus `weight` jobs' worth of the prior."""
        ends, ages = self._ends.get(key, {}), self._ages.get(key, ())
        if not (ends or ages):
            return prior
        entered, absent = [0.0] * len(prior), [0.0] * len(prior)
        for age in ages:
            slot = _bin(edges, age)
            entered[slot] += 1
            # Many jobs end exactly on their estimate, so a running job counts as having survived
            # that bin only once it has left it.
            on_time = edges is _RATIOS and slot == _ON_TIME
            absent[slot] += 1 if on_time else 1 - _part(edges, slot, age)
        hazards, at_risk = prior.copy(), 0.0
        for slot in range(len(prior) - 1, -1, -1):
            ended = ends.get(slot, 0)
            at_risk += ended + entered[slot]
            if at_risk:
                hazards[slot] = (ended + weight * prior[slot]) / (at_risk - absent[slot] + weight)
        return hazards


def groups(job: Job) -> tuple[str, ...]:
    """The keys of the job's groups, from the widest to the narrowest. They are stored.

    Jobs are grouped by their estimate ("e") or lack of one ("s"), then by pace, by size, and by
    user and name.
    """
    estimate = job.spec.estimate
    kind = f"e{int(math.log(estimate, _ESTIMATE_RATIO))}" if estimate else "s"
    paced = f"{kind} {job.pace}"
    sized = f"{paced} {job.size_class}"
    narrow = paced, sized, f"{sized} {job.user}/{job.spec.name}"
    return ("e", kind, *narrow) if estimate else (kind, *narrow)


def _owners(job: Job) -> tuple[str, ...]:
    return f"{job.user}/{job.spec.name}", job.user, ""


def _scale(job: Job) -> tuple[tuple[float, ...], float]:
    """The edges of the job's bins, and the seconds in one unit of them."""
    return (_RATIOS, job.spec.estimate) if job.spec.estimate else (_SECONDS, 1.0)


def _bin(edges: tuple[float, ...] | list[float], value: float) -> int:
    return min(bisect_right(edges, value), len(edges) - 1) - 1


def _part(edges: tuple[float, ...] | list[float], slot: int, value: float) -> float:
    """How far through its bin the value lies, from 0 to 1."""
    width = edges[slot + 1] - edges[slot]
    return min(1.0, (value - edges[slot]) / width) if width else 1.0


def _store_newest(table: dict[str, T], key: str, value: T) -> None:
    """Store it as the newest, and drop the oldest tenth if the table is full."""
    table.pop(key, None)
    table[key] = value
    if len(table) > _MAX_GROUPS:
        for old in list(table)[: _MAX_GROUPS // 10]:
            del table[old]
