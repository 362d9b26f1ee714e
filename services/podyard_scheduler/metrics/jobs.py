"""Each job's Prometheus series: while it holds devices, and for a while after it has ended."""

import heapq
from collections.abc import Iterator
from itertools import islice

import msgspec
from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from podyard_proto.job import DEFAULT_CHECKPOINT_S
from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.state import goodput
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.state.stored_status import stored_status

#: The most jobs that have series: of those that hold devices, and of those that have ended.
LISTED = 400
LISTED_ENDED = 100
LINGER_S = 300.0
#: Where not all can be listed, jobs that look stuck come first, and then the largest.
_STUCK_S = 120.0

_GAUGES = {
    "workers": "Its workers.",
    "step": "Its finished steps.",
    "steps": "The steps that it is to take.",
    "step_age_seconds": "The time since a program's last step, or since it was placed.",
    "checkpoint_age_seconds": "How long a program has run since its newest checkpoint.",
    "checkpoint_interval_seconds": "How often a checkpoint is due.",
    "flop_utilization_ratio": "Its model's FLOP/s over its devices' peak, where that is known.",
}
_COUNTERS = {"failures": "Generations that ended in a fault.", "resizes": "Its changes of size."}

_decode_status = msgspec.json.Decoder(JobStatus).decode


def collect(index: JobIndex, now: float) -> Iterator[Metric]:
    info = GaugeMetricFamily(
        "podyard_job_info", "Always 1.", labels=["job_id", "name", "user", "queue"]
    )
    times = GaugeMetricFamily(
        "podyard_job_time_seconds",
        "Its allocated time, by goodput part.",
        labels=["job_id", "part"],
    )
    kinds = ((GaugeMetricFamily, _GAUGES), (CounterMetricFamily, _COUNTERS))
    families = {
        name: kind(f"podyard_job_{name}", meaning, labels=["job_id"])
        for kind, table in kinds
        for name, meaning in table.items()
    }
    for status, values in _listed(index, now):
        job_id = status.job_id
        info.add_metric([job_id, status.name[:100], status.user, status.queue], 1)
        for part in goodput.PARTS:
            times.add_metric([job_id, part[:-2]], getattr(status.goodput, part))
        if status.steps:
            values |= {"step": status.step, "steps": status.steps}
        for name, value in values.items():
            families[name].add_metric([job_id], value)
    yield from (info, times, *families.values())
    yield GaugeMetricFamily(
        "podyard_jobs_unlisted",
        f"Jobs that hold devices and have no series, because {LISTED} others have.",
        max(0, len(index.holders) - LISTED),
    )


def _listed(index: JobIndex, now: float) -> Iterator[tuple[JobStatus, dict[str, float]]]:
    def rank(live: LiveJob) -> tuple[bool, float, int]:
        job = live.job
        overdue = now - job.books.saved_at > 2 * _checkpoint_interval(live)
        stuck = bool(job.spec.program) and (overdue or _step_age(live, now) > _STUCK_S)
        return stuck, job.devices, -job.number

    for live in heapq.nlargest(LISTED, index.holders.values(), key=rank):
        job, progress = live.job, live.progress
        status = msgspec.structs.replace(
            stored_status(job),
            goodput=goodput.so_far(job, progress, now),
            step=progress.step if progress else job.step,
            steps=progress.steps if progress else job.spec.steps or job.steps,
        )
        yield status, _values(index, live, now)
    for ended in islice(reversed(index.state.ended.values()), LISTED_ENDED):
        if ended.started_at is not None:
            status = _decode_status(ended.status)
            if now - (status.ended_at or 0) <= LINGER_S:
                yield status, {"workers": 0}


def _values(index: JobIndex, live: LiveJob, now: float) -> dict[str, float]:
    job, progress = live.job, live.progress
    values: dict[str, float] = {
        "workers": job.generation_workers,
        "failures": job.books.failures,
        "resizes": job.books.resizes,
    }
    if job.spec.program or progress:
        values["step_age_seconds"] = _step_age(live, now)
    if job.spec.program and progress:  # A script has a schedule of checkpoints of its own.
        values["checkpoint_age_seconds"] = max(0.0, now - job.books.saved_at)
        values["checkpoint_interval_seconds"] = _checkpoint_interval(live)
        if progress.step_flops and progress.step_s and (peak := _peak_flops(index, live)):
            values["flop_utilization_ratio"] = progress.step_flops / progress.step_s / peak
    return values


def _step_age(live: LiveJob, now: float) -> float:
    since = live.progress.time if live.progress else live.job.books.stepped_at
    return max(0.0, now - max(since, live.job.run_began))


def _checkpoint_interval(live: LiveJob) -> float:
    settings, progress = live.job.spec.checkpoint, live.progress
    charged_devices = (
        settings.every_steps * progress.mean_step_s if settings.every_steps and progress else None
    )
    return min(filter(None, (settings.every, charged_devices)), default=DEFAULT_CHECKPOINT_S)


def _peak_flops(index: JobIndex, live: LiveJob) -> float:
    """0 if it is unknown for any host. An emulated chip has none of the real one's."""
    peak = 0.0
    for share in live.job.shares:
        host = index.state.hosts.get(share.host)
        if host is None or host.info.emulated or not host.info.tflops:
            return 0
        devices = len(share.chips) * host.info.devices_per_chip * share.percent / 100
        peak += devices * host.info.tflops * 1e12
    return peak
