"""From a forecast to what a user is told: a wait, and an interval that holds four times in five."""

import heapq
import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from statistics import median
from typing import NamedTuple, TypedDict

from podyard_scheduler.forecast.predictions import (
    Forecast,
    Prediction,
    finish,
    forecast,
    line_of,
    moved_back,
)
from podyard_scheduler.forecast.queue_state import next_end, queue_state
from podyard_scheduler.forecast.rule_of_thumb import adjust_eta
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob

#: The share of jobs that should start beyond each end of their interval.
_TAIL = 0.1
#: The most ends of intervals that await their check, and the most jobs added for one forecast.
_WATCHED = 20_000
_WATCHED_AT_ONCE = 200
#: In a replay, each submission earns the next forecast this much of its `cost`.
_CREDIT = 12

# The constants below were fitted by replaying traces; see `benchmarks/scheduling.py`.

#: A predicted wait counts for at most this many times the present and typical waits together.
_MAX_OVER_OBSERVED = 1.3
#: The estimate lies between these parts of the way from the present wait to the predicted one.
_NEAR, _FAR = 0.3, 0.67
#: How far a very uncertain estimate is pulled down towards the typical wait.
_PULL_TO_TYPICAL = 0.3
#: From this spread, and from this many jobs ahead, observed waits have their full weight.
_UNCERTAIN_SPREAD = 0.1
_LONG_QUEUE = 4
#: An interval's width grows with the spread up to `_MAX_SPREAD`, and falls with the root of the
#: number of jobs ahead. That number is taken as `_EXTRA_JOBS` more, to steady short queues.
_WIDTH = 2
_MAX_SPREAD = 5
_EXTRA_JOBS = 10
#: Calibration can scale an interval by no less and no more than this.
_MIN_REACH, _MAX_REACH = 0.2, 6
#: The rule of thumb is taken to be right to within this factor.
_RULE_ERROR = 10

_LOW, _HIGH = 0, 1


class _Check(NamedTuple):
    """One end of an interval that a user was told, to be held against the job's real start."""

    time: float
    job_id: str
    #: `_LOW` or `_HIGH`.
    end: int
    #: How far the outcome moves the calibration.
    weight: float


class EtaFields(TypedDict, total=False):
    """The fields that a `JobStatus` and an `Estimate` have for times to come."""

    start_eta_s: float
    start_eta_low_s: float
    start_eta_high_s: float
    finish_eta_s: float | None


class Wait(NamedTuple):
    """A start estimate in seconds from now, with its 80% interval."""

    seconds: float
    low: float
    high: float


#: How the core asks for a waiting job's start estimate at a time. It changes nothing.
EstimateWait = Callable[[JobIndex, LiveJob, float], Wait | None]


class Estimator:
    """Turns the newest forecast into start estimates, and calibrates their intervals.

    Calibration is online quantile tracking: each end of the interval moves out after a miss and a
    little way in after a hit, until one job in ten falls beyond it. None of this is stored, so a
    restart begins afresh.
    """

    def __init__(self) -> None:
        self.forecast: Forecast | None = None
        #: How far an interval reaches below and above, in units of the estimate's uncertainty.
        self._reach = [1.0, 1.0]
        #: How many jobs have been watched, and how many jobs were ahead of them on average.
        self._samples, self._mean_ahead = 0, 0.0
        #: A heap of the ends of intervals whose time has not come.
        self._watched: list[_Check] = []

    def wait(self, index: JobIndex, live: LiveJob, now: float) -> Wait | None:
        """The job's start estimate; `None` if waiting cannot help it. It changes nothing."""
        job = live.job
        if job.runs:
            return Wait(0, 0, 0)
        if job.stop or not index.can_start(live):
            return None
        if prediction := self._prediction(index, live):
            return self.blend(index, live, prediction, now)
        return None if job.awaited else wait_by_rule_of_thumb(index, live, now)

    def wait_on_demand(self, index: JobIndex, live: LiveJob, now: float) -> Wait | None:
        """Like `wait`, but first makes a new forecast if the last is outdated or paid for."""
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
        """Use this forecast from now on, and watch the jobs that are new since the last."""
        known = self.forecast.submissions if self.forecast else 0
        self.forecast = made
        new = (index.live_jobs.get(job_id) for job_id in made.predictions)
        for live in islice(
            (live for live in new if live and live.job.number > known), _WATCHED_AT_ONCE
        ):
            self._watch(index, live, now)

    def _watch(self, index: JobIndex, live: LiveJob, now: float) -> None:
        """Note the interval that a new job is given now, to check it when its ends pass."""
        self._calibrate(index, now)
        prediction = self._prediction(index, live)
        if prediction and prediction.start > now and len(self._watched) < _WATCHED:
            _, low, high = self.blend(index, live, prediction, now)
            # Jobs that wait together err together, so in a long queue each counts for less.
            self._samples = min(self._samples + 1, _WATCHED)
            self._mean_ahead += (prediction.jobs_ahead - self._mean_ahead) / self._samples
            weight = 1 / (self._mean_ahead + _EXTRA_JOBS)
            for end, seconds in ((_LOW, low), (_HIGH, high)) if high > low + 1 else ():
                heapq.heappush(self._watched, _Check(now + seconds, live.job.job_id, end, weight))

    def blend(self, index: JobIndex, live: LiveJob, prediction: Prediction, now: float) -> Wait:
        """Combine a prediction with the waits that jobs are really having.

        Where run times are guessed, the errors of a long queue add up instead of cancelling. So the
        estimate leans on the *present* wait, which is how much longer the oldest job ahead has
        waited, and on the queue's *typical* wait. With known run times, or few jobs ahead, the
        prediction stands.
        """
        forecast_s, spread = max(0.0, prediction.start - now), prediction.spread
        waited = now - live.job.since
        account = index.state.accounts.get(live.queue.name)
        typical = max(0.0, account.typical_wait_s - waited) if account else 0
        present = max(0.0, live.job.since - prediction.oldest)
        bounded = (
            min(forecast_s, _MAX_OVER_OBSERVED * (present + typical)) if typical else forecast_s
        )
        near, far = (present + share * (bounded - present) for share in (_NEAR, _FAR))
        observed_s = median((near, typical, far))
        if 0 < typical < observed_s:
            observed_s -= (observed_s - typical) * _PULL_TO_TYPICAL * spread**2 / (1 + spread**2)
        observed_weight = min(1.0, spread / _UNCERTAIN_SPREAD) * min(
            1.0, prediction.jobs_ahead / _LONG_QUEUE
        )
        seconds = forecast_s + (observed_s - forecast_s) * observed_weight
        # The more jobs are ahead, the more their errors average out.
        width = _WIDTH * (1 + min(spread, _MAX_SPREAD))
        scale = min(spread, width / math.sqrt(prediction.jobs_ahead + _EXTRA_JOBS))
        below, above = self._reach
        return Wait(seconds, seconds * math.exp(-below * scale), seconds * math.exp(above * scale))

    def _calibrate(self, index: JobIndex, now: float) -> None:
        """Check the ends of intervals that have passed, and widen or narrow later intervals."""
        while self._watched and self._watched[0].time <= now:
            time, job_id, end, weight = heapq.heappop(self._watched)
            record = index.state.jobs.get(job_id) or index.state.ended.get(job_id)
            if record is None or (record.started_at is None and record.state != "pending"):
                continue
            started = record.started_at is not None and record.started_at <= time
            missed = started if end == _LOW else not started
            reach = self._reach[end] * math.exp(weight * (missed - _TAIL))
            self._reach[end] = min(_MAX_REACH, max(_MIN_REACH, reach))

    def _prediction(self, index: JobIndex, live: LiveJob) -> Prediction | None:
        """The job's own prediction, or else one extrapolated from the last job ahead with one."""
        last = self.forecast
        if last is None or (last.time < live.job.since and live.job.allocation):
            return None
        if prediction := last.predictions.get(live.job.job_id):
            return prediction
        line = last.lines.get(line_of(live), []) if live.subqueue else []
        position = bisect_left(line, (live.sort_key,))
        if not position:
            return None
        _, last_ahead = line[position - 1]
        ahead = index.live_jobs.get(last_ahead)
        if not (ahead and ahead.subqueue):
            return None
        between = index.count_ahead(live) - index.count_ahead(ahead)
        prediction = moved_back(last.predictions[ahead.job.job_id], between, last.time)
        if ahead.queue.strategy == "fifo" and not ahead.queue.backfill:
            oldest = min(subqueue.job_at(0).job.since for subqueue in index.subqueues.values())
            return prediction._replace(oldest=max(oldest, prediction.oldest))
        return prediction


def wait_by_rule_of_thumb(index: JobIndex, live: LiveJob, now: float) -> Wait:
    """The estimate when neither history nor users tell how long the jobs in the way will run."""
    # Free devices are counted as none: if this job could use them, it would not be waiting.
    state = replace(
        queue_state(index, live.queue, None),
        queue_depth=index.count_ahead(live) + 1,
        available_devices=0,
        eta_s=next_end(index, now),
    )
    seconds = adjust_eta(0, state)
    return Wait(seconds, seconds / _RULE_ERROR, seconds * _RULE_ERROR)


def eta_fields(wait: Wait | None, run_s: float) -> EtaFields:
    """The times to tell a user, for a job that waits so long and then runs for `run_s`."""
    if wait is None:
        return {}
    return {
        "start_eta_s": round(wait.seconds, 1),
        "start_eta_low_s": round(wait.low, 1),
        "start_eta_high_s": round(wait.high, 1),
        "finish_eta_s": round(wait.seconds + run_s, 1) if run_s < math.inf else None,
    }
