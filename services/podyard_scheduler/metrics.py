"""The scheduler's Prometheus metrics."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_scheduler import queues
from podyard_scheduler.board import Board

_OF_A_QUEUE = {
    "queue_depth": ("podyard_queue_depth", "Jobs that wait for devices."),
    "used_devices": ("podyard_queue_used_devices", "Devices that the queue's jobs hold."),
    "available_devices": ("podyard_queue_available_devices", "Free devices that it may use."),
    "utilization": ("podyard_queue_utilization", "The share of its devices that is not free."),
    "avg_wait_s": ("podyard_queue_mean_wait_seconds", "The mean wait for a job's first start."),
}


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
            family.add_metric([status.name], getattr(status, field))
        yield family
