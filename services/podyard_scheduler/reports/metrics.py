"""The scheduler's Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator, Sequence

from prometheus_client import Histogram, Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.core import Scheduler
from podyard_scheduler.reports import job_metrics, queues
from podyard_scheduler.state import goodput
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.model import State
from podyard_shared.shell.core import Input, Turn

_OF_A_QUEUE = {
    "queue_depth": ("podyard_queue_depth", "Jobs that wait for devices."),
    "used_devices": ("podyard_queue_used_devices", "Devices that the queue's jobs hold."),
    "available_devices": ("podyard_queue_available_devices", "Free devices that it may use."),
    "running": ("podyard_queue_running_jobs", "Its jobs that run."),
    "quota": ("podyard_queue_quota_devices", "The devices that it can always get."),
    "utilization": (
        "podyard_queue_utilization_ratio",
        "The share of its devices that is not free.",
    ),
    "avg_wait_s": ("podyard_queue_mean_wait_seconds", "The mean wait for a job's first start."),
}
_WAITS = (1, 10, 60, 300, 1800, 3600, 4 * 3600, 12 * 3600, 86400, 7 * 86400)


class Observed(Scheduler):
    """It holds each job's start against what its user was told. A new leader counts from 0."""

    def __init__(self, state: State | None = None) -> None:
        super().__init__(state)
        #: For jobs yet to start: the wait that was forecast at their submission.
        self._forecasts: dict[str, float | None] = {}
        self._waits = Histogram(
            "podyard_wait_seconds",
            "From a job's submission to its first start.",
            buckets=_WAITS,
            registry=None,
        )
        self._errors = Histogram(
            "podyard_estimate_error_seconds",
            "How far a start was from its forecast at submission, either way.",
            buckets=_WAITS,
            registry=None,
        )

    def decide(self, messages: Sequence[Input], now: float, *, plan: bool = True) -> Turn:
        turn = super().decide(messages, now, plan=plan)
        for _, status in turn.sends:
            if not isinstance(status, JobStatus):
                continue
            if status.state == "pending" and status.submitted_at == now:
                self._forecasts[status.job_id] = status.start_eta_s
            elif status.state != "pending" and status.job_id in self._forecasts:
                forecast = self._forecasts.pop(status.job_id)
                if status.started_at is not None:
                    self._waits.observe(waited := status.started_at - status.submitted_at)
                    if forecast is not None:
                        self._errors.observe(abs(waited - forecast))
        return turn

    def metrics(self, now: float) -> Iterator[Metric]:
        yield from collect(self.board, now)
        yield from (*self._waits.collect(), *self._errors.collect())


def collect(board: Board, now: float) -> Iterator[Metric]:
    state = board.state
    jobs = GaugeMetricFamily("podyard_jobs", "Jobs that have not ended.", labels=["state"])
    counts = Counter(job.state for job in state.jobs.values())
    for name in ("pending", "running", "paused"):
        jobs.add_metric([name], counts[name])
    yield jobs
    ended = CounterMetricFamily("podyard_jobs_ended", "Jobs by outcome.", labels=["state"])
    for outcome in ("completed", "failed", "cancelled"):
        ended.add_metric([outcome], state.outcomes.get(outcome, 0))
    yield ended
    yield CounterMetricFamily("podyard_jobs_submitted", "Jobs accepted.", state.submissions)
    yield CounterMetricFamily("podyard_preemptions", "Jobs stopped or shrunk.", state.preemptions)
    yield CounterMetricFamily("podyard_migrations", "Running jobs moved.", state.moves)
    statuses = queues.describe_all(board, now)
    for field, (metric, meaning) in _OF_A_QUEUE.items():
        family = GaugeMetricFamily(metric, meaning, labels=["queue"])
        for status in statuses:
            if (value := getattr(status, field)) is not None:
                family.add_metric([status.name], value)
        yield family
    yield _longest_waits(board, [status.name for status in statuses], now)
    yield _device_seconds(board, now)
    yield from job_metrics.collect(board, now)


def _longest_waits(board: Board, names: list[str], now: float) -> Metric:
    longest = dict.fromkeys(names, 0.0)
    for job in board.state.jobs.values():
        if job.wants_room:
            longest[job.spec.queue] = max(longest.get(job.spec.queue, 0), now - job.since)
    family = GaugeMetricFamily(
        "podyard_queue_longest_wait_seconds",
        "The longest wait so far of those that wait now.",
        labels=["queue"],
    )
    for name, seconds in longest.items():
        family.add_metric([name], seconds)
    return family


def _device_seconds(board: Board, now: float) -> Metric:
    """A gauge, since a failure moves the time after the last step from productive to recovery."""
    totals = {part: getattr(board.state.device_seconds, part) for part in goodput.PARTS}
    for entry in board.entries.values():
        if entry.job.allocation:
            unsettled = goodput.unsettled_device_seconds(entry.job, entry.progress, now)
            for part, seconds in unsettled.items():
                totals[part] += seconds
    family = GaugeMetricFamily(
        "podyard_device_time_seconds", "All jobs' device time, by goodput part.", labels=["part"]
    )
    for part, seconds in totals.items():
        family.add_metric([part[:-2]], seconds)
    return family
