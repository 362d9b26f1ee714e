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
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.live_job import Entry
from podyard_scheduler.state.plain_status import plain_status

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


def collect(board: Board, now: float) -> Iterator[Metric]:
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
    for status, values in _listed(board, now):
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
        max(0, len(board.holders) - LISTED),
    )


def _listed(board: Board, now: float) -> Iterator[tuple[JobStatus, dict[str, float]]]:
    def rank(entry: Entry) -> tuple[bool, float, int]:
        job = entry.job
        overdue = now - job.books.saved_at > 2 * _checkpoint_interval(entry)
        stuck = bool(job.spec.program) and (overdue or _step_age(entry, now) > _STUCK_S)
        return stuck, job.devices, -job.number

    for entry in heapq.nlargest(LISTED, board.holders.values(), key=rank):
        job, heard = entry.job, entry.progress
        status = msgspec.structs.replace(
            plain_status(job),
            goodput=goodput.so_far(job, heard, now),
            step=heard.step if heard else job.step,
            steps=heard.steps if heard else job.spec.steps or job.steps,
        )
        yield status, _values(board, entry, now)
    for ended in islice(reversed(board.state.ended.values()), LISTED_ENDED):
        if ended.started_at is not None:
            status = _decode_status(ended.status)
            if now - (status.ended_at or 0) <= LINGER_S:
                yield status, {"workers": 0}


def _values(board: Board, entry: Entry, now: float) -> dict[str, float]:
    job, heard = entry.job, entry.progress
    values: dict[str, float] = {
        "workers": job.generation_workers,
        "failures": job.books.failures,
        "resizes": job.books.resizes,
    }
    if job.spec.program:
        values["step_age_seconds"] = _step_age(entry, now)
    if heard:
        values["checkpoint_age_seconds"] = max(0.0, now - job.books.saved_at)
        values["checkpoint_interval_seconds"] = _checkpoint_interval(entry)
        if heard.step_flops and heard.step_s and (peak := _peak_flops(board, entry)):
            values["flop_utilization_ratio"] = heard.step_flops / heard.step_s / peak
    return values


def _step_age(entry: Entry, now: float) -> float:
    since = entry.progress.time if entry.progress else entry.job.books.stepped_at
    return max(0.0, now - max(since, entry.job.run_began))


def _checkpoint_interval(entry: Entry) -> float:
    settings, heard = entry.job.spec.checkpoint, entry.progress
    counted = settings.every_steps * heard.mean_step_s if settings.every_steps and heard else None
    return min(filter(None, (settings.every, counted)), default=DEFAULT_CHECKPOINT_S)


def _peak_flops(board: Board, entry: Entry) -> float:
    """0 if it is unknown for any host. An emulated chip has none of the real one's."""
    peak = 0.0
    for share in entry.job.shares:
        host = board.state.hosts.get(share.host)
        if host is None or host.info.emulated or not host.info.tflops:
            return 0
        devices = len(share.chips) * host.info.devices_per_chip * share.percent / 100
        peak += devices * host.info.tflops * 1e12
    return peak
