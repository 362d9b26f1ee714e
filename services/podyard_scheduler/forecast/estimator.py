"""From a forecast to what a user is told: a wait, and an interval that holds four times in five."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable, Generator, Hashable
from dataclasses import dataclass, replace
from itertools import islice
from statistics import fmean
from typing import Any, NamedTuple, TypeVar

from podyard_scheduler.forecast.queue_state import next_end, queue_state
from podyard_scheduler.forecast.rollout import Rollout
from podyard_scheduler.forecast.rule_of_thumb import adjust_eta
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob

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


#: How the core asks for a waiting job's start estimate at a time. It changes nothing.
EstimateWait = Callable[[JobIndex, LiveJob, float], Wait | None]


class Prediction(NamedTuple):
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
    predictions: dict[str, Prediction]
    #: For each `_line`, the places and ids of its jobs that have a guess, in order.
    lines: dict[Hashable, list[tuple[tuple[float, int], str]]]
    #: The count of all submissions when it was made, and what it cost, in waiting jobs.
    submissions: int
    cost: float


def forecast(index: JobIndex, now: float) -> Generator[None, None, Forecast]:
    """It reads the board before its first pause, and not after."""
    rollout = Rollout(index, now)
    submissions = index.state.submissions
    live_jobs = [index.live_jobs[job_id] for job_id, job in rollout.jobs.items() if not job.runs]
    sort_keys = [(e.sort_key, e.job.job_id, _line(e)) for e in live_jobs if e.subqueue]
    cost = len(live_jobs) + (len(rollout.jobs) - len(live_jobs)) / _RUNNING_PER_WAITING
    predictions = yield from predict_starts(rollout)
    lines: dict[Hashable, list[tuple[tuple[float, int], str]]] = {}
    for sort_key, job_id, line in sorted(sort_keys, key=lambda item: item[0]):
        if job_id in predictions:
            lines.setdefault(line, []).append((sort_key, job_id))
    return Forecast(now, predictions, lines, submissions, cost)


def predict_starts(rollout: Rollout) -> Generator[None, None, dict[str, Prediction]]:
    middles = []
    for job_id, times in (yield from rollout.run()).items():
        logs = [math.log1p(time - rollout.now) for time in times]
        middle = rollout.now + math.expm1(fmean(logs[1:-1]))
        middles.append((middle, rollout.jobs[job_id].number, job_id, logs[-1] - logs[0]))
        yield
    predictions, oldest = {}, math.inf
    for before, (start, _, job_id, spread) in enumerate(sorted(middles)):
        oldest = min(oldest, rollout.jobs[job_id].since)
        predictions[job_id] = Prediction(start, spread, before, oldest)
    return predictions


def moved_back(prediction: Prediction, sort_keys: int, made_at: float) -> Prediction:
    """For a job that many places further back, if the line keeps its pace."""
    start = prediction.start + sort_keys * (prediction.start - made_at) / (prediction.before + 1)
    return prediction._replace(start=start, before=prediction.before + sort_keys)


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
        self._samples, self._depth = 0, 0.0
        #: Ends of intervals yet to be judged: the time, job, which end, and the lesson's weight.
        self._watched: list[tuple[float, str, int, float]] = []

    def wait(self, index: JobIndex, live: LiveJob, now: float) -> Wait | None:
        """`None` for a job that waiting cannot help."""
        job = live.job
        if job.runs:
            return Wait(0, 0, 0)
        if job.stop or not index.can_start(live):
            return None
        if prediction := self._prediction(index, live):
            return self.blend(index, live, prediction, now)
        return None if job.awaited else wait_by_rule_of_thumb(index, live, now)

    def wait_on_demand(self, index: JobIndex, live: LiveJob, now: float) -> Wait | None:
        """For a replay, which has no background: forecast again if the last has served its turn."""
        last = self.forecast
        if not live.job.runs and index.can_start(live):
            prediction = self._prediction(index, live)
            if not (last and prediction and prediction.start > now) or (
                last.cost <= _CREDIT * (index.state.submissions - last.submissions)
            ):
                self.forecast = finish(forecast(index, now))
            self._watch(index, live, now)
        return self.wait(index, live, now)

    def adopt(self, index: JobIndex, made: Forecast, now: float) -> None:
        known = self.forecast.submissions if self.forecast else 0
        self.forecast = made
        new = (index.live_jobs.get(job_id) for job_id in made.predictions)
        for live in islice((e for e in new if e and e.job.number > known), _WATCHED_AT_ONCE):
            self._watch(index, live, now)

    def _watch(self, index: JobIndex, live: LiveJob, now: float) -> None:
        """Learn, in time, from the interval that a new job is given now."""
        self._judge(index, now)
        prediction = self._prediction(index, live)
        if prediction and prediction.start > now and len(self._watched) < _WATCHED:
            _, low, high = self.blend(index, live, prediction, now)
            # Jobs that wait together are wrong together, so they share one lesson.
            self._samples = min(self._samples + 1, _WATCHED)
            self._depth += (prediction.before - self._depth) / self._samples
            weight = 1 / (self._depth + 10)
            for end, seconds in enumerate((low, high)) if high > low + 1 else ():
                heapq.heappush(self._watched, (now + seconds, live.job.job_id, end, weight))

    def blend(self, index: JobIndex, live: LiveJob, prediction: Prediction, now: float) -> Wait:
        """A long line of guessed run times errs together, so lean on what waits have really been.

        The age of the oldest job ahead says how long the line takes now, and the queue's typical
        wait what it tends back to. With known run times, or a short line, the forecast stands.
        """
        forecast_s, spread = max(0.0, prediction.start - now), prediction.spread
        waited = now - live.job.since
        account = index.state.accounts.get(live.queue.name)
        typical = max(0.0, account.typical_wait_s - waited) if account else 0
        present = max(0.0, live.job.since - prediction.oldest)
        # Between a third and two thirds of the way from the present to the forecast.
        bounded = min(forecast_s, 1.3 * (present + typical)) if typical else forecast_s
        near, far = (present + share * (bounded - present) for share in (0.3, 0.67))
        observed_s = sorted((near, typical, far))[1]
        if 0 < typical < observed_s:
            observed_s -= (observed_s - typical) * 0.3 * spread**2 / (1 + spread**2)
        guessed = min(1.0, spread / 0.1) * min(1.0, prediction.before / 4)
        seconds = forecast_s + (observed_s - forecast_s) * guessed
        # Over a longer line, more of the error averages out.
        scale = min(spread, 2 * (1 + min(spread, 5)) / math.sqrt(prediction.before + 10))
        below, above = self._reach
        return Wait(seconds, seconds * math.exp(-below * scale), seconds * math.exp(above * scale))

    def _judge(self, index: JobIndex, now: float) -> None:
        while self._watched and self._watched[0][0] <= now:
            time, job_id, end, weight = heapq.heappop(self._watched)
            record = index.state.jobs.get(job_id) or index.state.ended.get(job_id)
            if record is None or (record.started_at is None and record.state != "pending"):
                continue
            started = record.started_at is not None and record.started_at <= time
            missed = started if end == 0 else not started
            reach = self._reach[end] * math.exp(weight * (missed - _TAIL))
            self._reach[end] = min(6, max(0.2, reach))

    def _prediction(self, index: JobIndex, live: LiveJob) -> Prediction | None:
        """Its own, else that of the last job ahead that has one, moved on by the jobs between."""
        last = self.forecast
        if last is None or (last.time < live.job.since and live.job.allocation):
            return None
        if prediction := last.predictions.get(live.job.job_id):
            return prediction
        line = last.lines.get(_line(live), []) if live.subqueue else []
        position = bisect_left(line, (live.sort_key,))
        ahead = index.live_jobs.get(line[position - 1][1]) if position else None
        if not (ahead and ahead.subqueue):
            return None
        between = index.count_ahead(live) - index.count_ahead(ahead)
        prediction = moved_back(last.predictions[ahead.job.job_id], between, last.time)
        if ahead.queue.strategy == "fifo" and not ahead.queue.backfill:
            oldest = min(subqueue.job_at(0).job.since for subqueue in index.subqueues.values())
            return prediction._replace(oldest=max(oldest, prediction.oldest))
        return prediction


def wait_by_rule_of_thumb(index: JobIndex, live: LiveJob, now: float) -> Wait:
    """Where neither history nor estimates tell how long the jobs in the way will run."""
    # What is free is of no use to this job, or it would not be waiting.
    state = replace(
        queue_state(index, live.queue, None),
        queue_depth=index.count_ahead(live) + 1,
        available_devices=0,
        eta_s=next_end(index, now),
    )
    seconds = adjust_eta(0, state)
    return Wait(seconds, seconds / 10, seconds * 10)


def eta_fields(wait: Wait | None, run_s: float) -> dict[str, Any]:
    """As fields of a `JobStatus` or an `Estimate`."""
    if wait is None:
        return {}
    return {
        "start_eta_s": round(wait.seconds, 1),
        "start_eta_low_s": round(wait.low, 1),
        "start_eta_high_s": round(wait.high, 1),
        "finish_eta_s": round(wait.seconds + run_s, 1) if run_s < math.inf else None,
    }


def _line(live: LiveJob) -> Hashable:
    """The jobs that start in the order of their places: with backfill, only those of one shape."""
    queue = live.queue
    if live.subqueue and (queue.backfill or queue.by_user or live.subqueue.preemptible):
        return live.subqueue.key
    return queue.name, live.request.need.kind
