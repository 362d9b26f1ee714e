"""From a forecast to what a user is told: a wait, and an interval that holds four times in five."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Generator, Hashable
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from podyard_scheduler.forecast.rollout import Future
from podyard_scheduler.forecast.rule_of_thumb import adjust_eta
from podyard_scheduler.reports import queues
from podyard_scheduler.reports.reasons import can_start, count_ahead
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.live_job import Entry

T = TypeVar("T")

#: The share of jobs that should start beyond each end of their interval.
_TAIL = 0.1
_WATCHED = 20_000
_WATCHED_AT_ONCE = 200
#: Forecasting a waiting job costs about as much as copying this many running ones.
_RUNNING_PER_WAITING = 4
#: Where forecasts are made on demand, each job that is served pays for this many in the next.
_CREDIT = 12


class Wait(NamedTuple):
    seconds: float
    low: float
    high: float


class Guess(NamedTuple):
    """What a forecast says of one job."""

    start: float
    #: The log of the ratio of its latest to its earliest start, counted from the forecast's time.
    spread: float
    #: How many waiting jobs start before it, and since when the oldest of those has waited.
    before: int
    oldest: float


@dataclass(frozen=True, slots=True)
class Forecast:
    time: float
    guesses: dict[str, Guess]
    #: For each `_line`, the places and ids of its jobs that have a guess, in order.
    lines: dict[Hashable, list[tuple[tuple[float, int], str]]]
    #: The count of all submissions when it was made, and what it cost, in waiting jobs.
    submissions: int
    cost: float


def forecast(board: Board, now: float) -> Generator[None, None, Forecast]:
    """It reads the board before its first pause, and not after."""
    future = Future(board, now)
    submissions = board.state.submissions
    entries = [board.entries[job_id] for job_id, job in future.jobs.items() if not job.runs]
    places = [(e.place, e.job.job_id, _line(e)) for e in entries if e.lane]
    cost = len(entries) + (len(future.jobs) - len(entries)) / _RUNNING_PER_WAITING
    guesses = yield from guesses_of(future)
    lines: dict[Hashable, list[tuple[tuple[float, int], str]]] = {}
    for place, job_id, line in sorted(places, key=lambda item: item[0]):
        if job_id in guesses:
            lines.setdefault(line, []).append((place, job_id))
    return Forecast(now, guesses, lines, submissions, cost)


def guesses_of(future: Future) -> Generator[None, None, dict[str, Guess]]:
    middles = []
    for job_id, times in (yield from future.run()).items():
        logs = [math.log1p(time - future.now) for time in times]
        middle = future.now + math.expm1(fmean(logs[1:-1]))
        middles.append((middle, future.jobs[job_id].number, job_id, logs[-1] - logs[0]))
        yield
    guesses, oldest = {}, math.inf
    for before, (start, _, job_id, spread) in enumerate(sorted(middles)):
        oldest = min(oldest, future.jobs[job_id].since)
        guesses[job_id] = Guess(start, spread, before, oldest)
    return guesses


def moved_back(guess: Guess, places: int, made_at: float) -> Guess:
    """For a job that many places further back, if the line keeps its pace."""
    start = guess.start + places * (guess.start - made_at) / (guess.before + 1)
    return guess._replace(start=start, before=guess.before + places)


def finish(work: Generator[None, None, T]) -> T:
    """Do at once what could have been done in slices."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result


class Estimator:
    """Holds the newest forecast, and learns how wide intervals must be. A restart forgets both."""

    def __init__(self) -> None:
        self.forecast: Forecast | None = None
        #: How far an interval reaches below and above, in units of the estimate's uncertainty.
        self._reach = [1.0, 1.0]
        #: The jobs that it has learnt from, and the mean length of the line that they joined.
        self._lessons, self._depth = 0, 0.0
        #: Ends of intervals yet to be judged: the time, job, which end, and the lesson's weight.
        self._watched: list[tuple[float, str, int, float]] = []

    def wait(self, board: Board, entry: Entry, now: float) -> Wait | None:
        """`None` for a job that waiting cannot help."""
        job = entry.job
        if job.runs:
            return Wait(0, 0, 0)
        if job.stop or not can_start(board, entry):
            return None
        if guess := self._guess(board, entry):
            return self.temper(board, entry, guess, now)
        return None if job.awaited else by_rule(board, entry, now)

    def wait_on_demand(self, board: Board, entry: Entry, now: float) -> Wait | None:
        """For a replay, which has no background: forecast again if the last has served its turn."""
        last = self.forecast
        if not entry.job.runs and can_start(board, entry):
            guess = self._guess(board, entry)
            if not (last and guess and guess.start > now) or (
                last.cost <= _CREDIT * (board.state.submissions - last.submissions)
            ):
                self.forecast = finish(forecast(board, now))
            self._watch(board, entry, now)
        return self.wait(board, entry, now)

    def adopt(self, board: Board, made: Forecast, now: float) -> None:
        known = self.forecast.submissions if self.forecast else 0
        self.forecast = made
        new = (board.entries.get(job_id) for job_id in made.guesses)
        for entry in islice((e for e in new if e and e.job.number > known), _WATCHED_AT_ONCE):
            self._watch(board, entry, now)

    def _watch(self, board: Board, entry: Entry, now: float) -> None:
        """Learn, in time, from the interval that a new job is given now."""
        self._judge(board, now)
        guess = self._guess(board, entry)
        if guess and guess.start > now and len(self._watched) < _WATCHED:
            _, low, high = self.temper(board, entry, guess, now)
            # Jobs that wait together are wrong together, so they share one lesson.
            self._lessons = min(self._lessons + 1, _WATCHED)
            self._depth += (guess.before - self._depth) / self._lessons
            weight = 1 / (self._depth + 10)
            for end, seconds in enumerate((low, high)) if high > low + 1 else ():
                heapq.heappush(self._watched, (now + seconds, entry.job.job_id, end, weight))

    def temper(self, board: Board, entry: Entry, guess: Guess, now: float) -> Wait:
        """A long line of guessed run times errs together, so lean on what waits have really been.

        The age of the oldest job ahead says how long the line takes now, and the queue's typical
        wait what it tends back to. With known run times, or a short line, the forecast stands.
        """
        forecast_s, spread = max(0.0, guess.start - now), guess.spread
        waited = now - entry.job.since
        account = board.state.accounts.get(entry.queue.name)
        typical = max(0.0, account.typical_wait_s - waited) if account else 0
        present = max(0.0, entry.job.since - guess.oldest)
        # Between a third and two thirds of the way from the present to the forecast.
        bounded = min(forecast_s, 1.3 * (present + typical)) if typical else forecast_s
        near, far = (present + share * (bounded - present) for share in (0.3, 0.67))
        tempered = sorted((near, typical, far))[1]
        if 0 < typical < tempered:
            tempered -= (tempered - typical) * 0.3 * spread**2 / (1 + spread**2)
        guessed = min(1.0, spread / 0.1) * min(1.0, guess.before / 4)
        seconds = forecast_s + (tempered - forecast_s) * guessed
        # Over a longer line, more of the error averages out.
        scale = min(spread, 2 * (1 + min(spread, 5)) / math.sqrt(guess.before + 10))
        below, above = self._reach
        return Wait(seconds, seconds * math.exp(-below * scale), seconds * math.exp(above * scale))

    def _judge(self, board: Board, now: float) -> None:
        while self._watched and self._watched[0][0] <= now:
            time, job_id, end, weight = heapq.heappop(self._watched)
            record = board.state.jobs.get(job_id) or board.state.ended.get(job_id)
            if record is None or (record.started_at is None and record.state != "pending"):
                continue
            started = record.started_at is not None and record.started_at <= time
            missed = started if end == 0 else not started
            reach = self._reach[end] * math.exp(weight * (missed - _TAIL))
            self._reach[end] = min(6, max(0.2, reach))

    def _guess(self, board: Board, entry: Entry) -> Guess | None:
        """Its own, else that of the last job ahead that has one, moved on by the jobs between."""
        last = self.forecast
        if last is None or (last.time < entry.job.since and entry.job.allocation):
            return None
        if guess := last.guesses.get(entry.job.job_id):
            return guess
        line = last.lines.get(_line(entry), []) if entry.lane else []
        index = bisect_left(line, (entry.place,))
        ahead = board.entries.get(line[index - 1][1]) if index else None
        if not (ahead and ahead.lane):
            return None
        between = count_ahead(board, entry) - count_ahead(board, ahead)
        guess = moved_back(last.guesses[ahead.job.job_id], between, last.time)
        if ahead.queue.strategy == "fifo" and not ahead.queue.backfill:
            oldest = min(lane.items[0][1].job.since for lane in board.lanes.values())
            return guess._replace(oldest=max(oldest, guess.oldest))
        return guess


def by_rule(board: Board, entry: Entry, now: float) -> Wait:
    """Where neither history nor estimates tell how long the jobs in the way will run."""
    # What is free is of no use to this job, or it would not be waiting.
    state = replace(
        queues.queue_state(board, entry.queue, None),
        queue_depth=count_ahead(board, entry) + 1,
        available_devices=0,
        eta_s=queues.next_end(board, now),
    )
    seconds = adjust_eta(0, state)
    return Wait(seconds, seconds / 10, seconds * 10)


def times_of(wait: Wait | None, run_s: float) -> dict[str, Any]:
    """As fields of a `JobStatus` or an `Estimate`."""
    if wait is None:
        return {}
    return {
        "start_eta_s": round(wait.seconds, 1),
        "start_eta_low_s": round(wait.low, 1),
        "start_eta_high_s": round(wait.high, 1),
        "finish_eta_s": round(wait.seconds + run_s, 1) if run_s < math.inf else None,
    }


def _line(entry: Entry) -> Hashable:
    """The jobs that start in the order of their places: with backfill, only those of one shape."""
    queue = entry.queue
    if entry.lane and (queue.backfill or queue.by_user or entry.lane.spare):
        return entry.lane.key
    return queue.name, entry.shape.need.kind
