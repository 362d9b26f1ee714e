"""What became of each job of a replay, and the figures that sum it up."""

import csv
import math
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from podyard.simulator.traces import TraceJob
from podyard_shared.printable import cell


class WaitForecast(NamedTuple):
    """The wait that was forecast at a job's submission, and its 80% interval."""

    wait_s: float
    low_s: float
    high_s: float


class DevicesInUse(NamedTuple):
    """How many devices jobs held, from this time until the next change."""

    time: float
    devices: float


@dataclass(slots=True)
class Outcome:
    """When one job of a replay started and finished."""

    job: TraceJob
    #: The devices that the job held: its size, rounded up to a legal shape.
    devices: int
    start_s: float = math.nan
    finish_s: float = math.nan
    forecast: WaitForecast | None = None

    @property
    def wait_s(self) -> float:
        return self.start_s - self.job.submit_s

    @property
    def delay_s(self) -> float:
        return self.finish_s - self.job.submit_s - self.job.runtime_s


@dataclass(slots=True)
class Result:
    """A whole replay: each job's outcome, and what happened to the pool."""

    devices: int
    outcomes: list[Outcome]
    preemptions: int = 0
    migrations: int = 0
    #: How often a job lost a host.
    interruptions: int = 0
    #: The devices in use, at each time when that changed.
    in_use: list[DevicesInUse] = field(default_factory=list)

    def summary(self) -> dict[str, float]:
        jobs = self.outcomes
        waits = sorted(job.wait_s for job in jobs)
        makespan = max(job.finish_s for job in jobs) - min(job.job.submit_s for job in jobs)
        work = math.fsum(job.devices * job.job.runtime_s for job in jobs)
        figures: dict[str, float] = {
            "jobs": len(jobs),
            "mean_wait_s": fmean(waits),
            "p95_wait_s": waits[(95 * len(jobs) + 99) // 100 - 1],
            "mean_jct_s": fmean(job.finish_s - job.job.submit_s for job in jobs),
            "mean_delay_s": fmean(job.delay_s for job in jobs),
            "max_delay_s": max(job.delay_s for job in jobs),
            "makespan_s": makespan,
            "utilization": work / (self.devices * makespan) if makespan else 0.0,
            "preemptions": self.preemptions,
            "migrations": self.migrations,
            "interruptions": self.interruptions,
        }
        if forecasts := [(job.wait_s, job.forecast) for job in jobs if job.forecast]:
            inside = [low <= round(wait, 3) <= high for wait, (_, low, high) in forecasts if wait]
            figures["eta_mean_abs_error_s"] = fmean(abs(wait - f.wait_s) for wait, f in forecasts)
            figures["eta_coverage"] = fmean(inside) if inside else 1.0
        return figures

    def write_jobs(self, path: Path) -> None:
        forecast = ("wait_s", "wait_low_s", "wait_high_s")
        with path.open("w", newline="", encoding="utf-8") as file:
            writer = csv.writer(file, lineterminator="\n")
            with_eta = any(job.forecast for job in self.outcomes)
            writer.writerow(("job_id", "start_s", "finish_s", *(forecast if with_eta else ())))
            for job in self.outcomes:
                times = job.start_s, job.finish_s, *(job.forecast or ())
                cells = (f"{time:.3f}".rstrip("0").rstrip(".") for time in times)
                writer.writerow((cell(job.job.job_id), *cells))
