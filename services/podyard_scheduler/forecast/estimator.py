"""From a forecast to what a user is told: a wait, and an interval that holds four times in five."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from itertools import islice
from typing import NamedTuple, TypedDict

from podyard_scheduler.forecast.blending import Blend, Evidence
from podyard_scheduler.forecast.calibration import Calibration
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

#: The most jobs of one forecast whose intervals are checked against their real starts.
_WATCHED_AT_ONCE = 200
#: In a replay, each submission earns the next forecast this much of its `cost`.
_CREDIT = 12
#: The rule of thumb is taken to be right to within this factor.
_RULE_ERROR = 10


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
    """Turns the newest forecast into start estimates, and calibrates their intervals."""

    def __init__(self) -> None:
        self.forecast: Forecast | None = None
        self._blend, self._calibration = Blend(), Calibration()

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
        self._calibration.learn(now, lambda job_id: _start_of(index, job_id))
        prediction = self._prediction(index, live)
        if prediction and prediction.start > now:
            _, low, high = self.blend(index, live, prediction, now)
            self._calibration.watch(live.job.job_id, now, low, high)

    def blend(self, index: JobIndex, live: LiveJob, prediction: Prediction, now: float) -> Wait:
        """Combine a prediction with the waits that jobs are really having."""
        account = index.state.accounts.get(live.queue.name)
        evidence = Evidence(
            predicted=max(0.0, prediction.start - now),
            spread=prediction.spread,
            jobs_ahead=prediction.jobs_ahead,
            present=max(0.0, live.job.since - prediction.oldest),
            typical=account.typical_wait_s if account else 0,
        )
        seconds = self._blend.seconds(evidence)
        return Wait(seconds, *self._calibration.interval(seconds, prediction.spread))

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


def _start_of(index: JobIndex, job_id: str) -> float | None:
    """When the job first started: infinite while it waits, and `None` if it has left the queue."""
    record = index.state.jobs.get(job_id) or index.state.ended.get(job_id)
    if record and record.started_at is None and record.state == "pending":
        return math.inf
    return record.started_at if record else None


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
