"""Holding jobs to their `memory_gb`.

A job over its figure is only warned while its host has memory to spare. When the host runs short,
the job that is furthest over is stopped, so that the kernel does not pick another.
"""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import psutil

from podyard_executor.job.hosted import HostedJob

_GIB = 2**30
_INTERVAL_S = 1.0
#: A machine is short once less than this share of its memory is available.
_RESERVE = 0.05


class Use(NamedTuple):
    """What one job uses on this host, and what it asked for; 0 is no figure."""

    job_id: str
    used_gb: float
    asked_gb: float

    @property
    def excess_gb(self) -> float:
        return max(0, self.used_gb - self.asked_gb) if self.asked_gb else 0


def job_to_stop(uses: Sequence[Use], offered_gb: float, available_share: float) -> Use | None:
    """The job that is furthest over its figure, if the host is short of memory."""
    is_short = available_share < _RESERVE or sum(use.used_gb for use in uses) > offered_gb
    over = [use for use in uses if use.excess_gb]
    return max(over, key=lambda use: use.excess_gb) if is_short and over else None


async def watch(jobs: Callable[[], Sequence[HostedJob]], offered_gb: float) -> None:
    """Check the host's jobs for as long as the executor runs."""
    while True:
        await asyncio.sleep(_INTERVAL_S)
        await check(jobs(), offered_gb)


async def check(jobs: Sequence[HostedJob], offered_gb: float) -> None:
    """Warn each job that is over its figure, and stop one of them if the host is short."""
    if not any(job.assignment.spec.resources.memory_gb for job in jobs):
        return
    running = {job.assignment.job_id: (job, job.worker) for job in jobs if job.working}
    uses = []
    for job_id, (job, _) in running.items():
        asked_gb = job.assignment.spec.resources.memory_gb
        use = await asyncio.to_thread(_measure, job_id, job.root_pids, asked_gb)
        uses.append(use)
        # The first figure stands, since each new text would be an event in two logs.
        if use.excess_gb and not job.memory_warning:
            job.memory_warning = (
                f"its worker on {job.context.host} {_figures(use)}; "
                "it is the one to be stopped if the host runs short"
            )
    machine = psutil.virtual_memory()
    if victim := job_to_stop(uses, offered_gb, machine.available / machine.total):
        _, worker = running[victim.job_id]
        if worker and not worker.exit:
            worker.fail(f"was killed as its host ran short of memory: it {_figures(victim)}")


def _figures(use: Use) -> str:
    return f"used {use.used_gb:.2f} GB, and asked for memory_gb = {use.asked_gb:g}"


def _measure(job_id: str, roots: Iterable[int], asked_gb: float) -> Use:
    """Add up the job's own memory. Mapped files, snapshots and the cache of samples are not its."""
    sizes: dict[psutil.Process, int] = {}
    for root in roots:
        with contextlib.suppress(psutil.Error):
            for process in psutil.Process(root).children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    memory = process.memory_info()
                    sizes[process] = memory.rss - getattr(memory, "shared", 0)
    if Use(job_id, sum(sizes.values()) / _GIB, asked_gb).excess_gb:
        # Forks share pages, which that sum counts in each. Dividing them up is slow, so it is
        # done only for a job that seems to be over.
        for process, size in sizes.items():
            with contextlib.suppress(psutil.Error):
                sizes[process] = min(size, getattr(process.memory_full_info(), "pss", size))
    use = Use(job_id, sum(sizes.values()) / _GIB, asked_gb)
    if use.excess_gb:
        # If memory runs out between two checks, the kernel takes these processes first.
        for process in sizes:
            with contextlib.suppress(OSError):
                Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
    return use
