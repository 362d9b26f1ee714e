"""From a rollout's scenarios to one predicted start for each waiting job."""

import math
from collections.abc import Generator, Hashable
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, TypeVar

from podyard_scheduler.forecast.rollout import Rollout
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob, SortKey

T = TypeVar("T")

#: Forecasting a waiting job costs about as much as copying this many running ones.
_RUNNING_PER_WAITING = 4


class Prediction(NamedTuple):
    """What a forecast says of one job."""

    #: The time at which it starts.
    start: float
    #: The log of the ratio of its latest to its earliest start, counted from the forecast's time.
    spread: float
    #: How many waiting jobs start before it, and since when the oldest of those has waited.
    jobs_ahead: int
    oldest: float


@dataclass(frozen=True, slots=True)
class Forecast:
    """The predictions of one rollout, and when it began."""

    time: float
    predictions: dict[str, Prediction]
    #: For each `line_of`, the sort keys and ids of its jobs that have a prediction, in order.
    lines: dict[Hashable, list[tuple[SortKey, str]]]
    #: The count of all submissions when it was made, and what it cost, in waiting jobs.
    submissions: int
    cost: float


def forecast(index: JobIndex, now: float) -> Generator[None, None, Forecast]:
    """Make a forecast. It reads the index only before its first pause."""
    rollout = Rollout(index, now)
    submissions = index.state.submissions
    live_jobs = [index.live_jobs[job_id] for job_id, job in rollout.jobs.items() if not job.runs]
    sort_keys = [
        (live.sort_key, live.job.job_id, line_of(live)) for live in live_jobs if live.subqueue
    ]
    cost = len(live_jobs) + (len(rollout.jobs) - len(live_jobs)) / _RUNNING_PER_WAITING
    predictions = yield from predict_starts(rollout)
    lines: dict[Hashable, list[tuple[SortKey, str]]] = {}
    for sort_key, job_id, line in sorted(sort_keys, key=lambda item: item[0]):
        if job_id in predictions:
            lines.setdefault(line, []).append((sort_key, job_id))
    return Forecast(now, predictions, lines, submissions, cost)


def predict_starts(rollout: Rollout) -> Generator[None, None, dict[str, Prediction]]:
    """Each job's start, as the trimmed geometric mean of its waits in the scenarios."""
    middles = []
    for job_id, times in (yield from rollout.run()).items():
        logs = [math.log1p(time - rollout.now) for time in times]
        middle = rollout.now + math.expm1(fmean(logs[1:-1]))
        middles.append((middle, rollout.jobs[job_id].number, job_id, logs[-1] - logs[0]))
        yield
    predictions, oldest = {}, math.inf
    for jobs_ahead, (start, _, job_id, spread) in enumerate(sorted(middles)):
        oldest = min(oldest, rollout.jobs[job_id].since)
        predictions[job_id] = Prediction(start, spread, jobs_ahead, oldest)
    return predictions


def moved_back(prediction: Prediction, places: int, made_at: float) -> Prediction:
    """The prediction for a job that many places further back, if the queue keeps its pace."""
    start = prediction.start + places * (prediction.start - made_at) / (prediction.jobs_ahead + 1)
    return prediction._replace(start=start, jobs_ahead=prediction.jobs_ahead + places)


def finish(work: Generator[None, None, T]) -> T:
    """Run to its end a computation that could have been done in slices."""
    try:
        while True:
            next(work)
    except StopIteration as done:
        result: T = done.value
        return result


def line_of(live: LiveJob) -> Hashable:
    """A key that is shared by jobs which start in the order of their sort keys.

    With backfill or several users' turns, that holds only within a subqueue.
    """
    queue = live.queue
    if live.subqueue and (queue.backfill or queue.by_user or live.subqueue.preemptible):
        return live.subqueue.key
    return queue.name, live.request.need.kind
