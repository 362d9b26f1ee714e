"""The Prometheus series of the whole cluster and of each queue."""

from collections import Counter
from collections.abc import Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_scheduler.metrics import jobs as job_metrics
from podyard_scheduler.reports import queues
from podyard_scheduler.state import goodput
from podyard_scheduler.state.index import JobIndex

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


def collect(index: JobIndex, now: float) -> Iterator[Metric]:
    state = index.state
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
    statuses = queues.describe_all(index, now)
    for field, (metric, meaning) in _OF_A_QUEUE.items():
        family = GaugeMetricFamily(metric, meaning, labels=["queue"])
        for status in statuses:
            if (value := getattr(status, field)) is not None:
                family.add_metric([status.name], value)
        yield family
    yield _longest_waits(index, [status.name for status in statuses], now)
    yield _device_seconds(index, now)
    yield from job_metrics.collect(index, now)


def _longest_waits(index: JobIndex, names: list[str], now: float) -> Metric:
    longest = dict.fromkeys(names, 0.0)
    for job in index.state.jobs.values():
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


def _device_seconds(index: JobIndex, now: float) -> Metric:
    """A gauge, since a failure moves the time after the last step from productive to recovery."""
    totals = {part: getattr(index.state.device_seconds, part) for part in goodput.PARTS}
    for live in index.live_jobs.values():
        if live.job.allocation:
            unsettled = goodput.unsettled_device_seconds(live.job, live.progress, now)
            for part, seconds in unsettled.items():
                totals[part] += seconds
    family = GaugeMetricFamily(
        "podyard_device_time_seconds", "All jobs' device time, by goodput part.", labels=["part"]
    )
    for part, seconds in totals.items():
        family.add_metric([part[:-2]], seconds)
    return family
