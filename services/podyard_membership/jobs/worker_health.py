"""Telling hung and slow workers from their peers. Pure functions of what the workers report."""

import statistics
from collections.abc import Mapping
from dataclasses import dataclass

from podyard_proto.hosts import WorkerReport
from podyard_proto.parsing import format_duration

#: A deadline is never shorter than this many usual steps.
_STEPS_OF_PATIENCE = 10
_SLOW_FACTOR = 2.0
#: A smaller difference is noise, and not worth a restart.
_SLOW_MARGIN_S = 0.02
_SLOW_SAMPLE_STEPS = 8


@dataclass(frozen=True)
class Suspicion:
    """The hosts whose workers seem hung or slow, and the evidence in words."""

    hosts: tuple[str, ...]
    reason: str


def find_hung(
    workers: Mapping[str, WorkerReport], progress_timeout: float, startup_timeout: float
) -> Suspicion | None:
    """Whether the job has hung, and on which hosts.

    One stuck worker stalls them all. The suspects are those that have gone silent, or else those
    that have not reached the collective in which the others wait.
    """
    stepping = all(worker.steps_taken for worker in workers.values())
    # Snapshots are taken together, so one that waits for a frozen host is no excuse.
    all_heard = all(worker.silent_s <= progress_timeout for worker in workers.values())
    long_phases = ("saving", "evaluating") if all_heard else ("evaluating",)
    in_long_phase = any(
        worker.phase in long_phases and worker.silent_s < worker.phase_s / 2
        for worker in workers.values()
    )
    deadline = max(startup_timeout, progress_timeout) if in_long_phase else startup_timeout
    if stepping and not in_long_phase:
        usual_s = max(worker.step_s for worker in workers.values())
        deadline = max(progress_timeout, _STEPS_OF_PATIENCE * usual_s)
    # A worker that has just moved on, as from a slow snapshot, will soon release those that wait.
    if any(worker.phase_s <= deadline for worker in workers.values()):
        return None
    silent = [host for host, worker in workers.items() if worker.silent_s > deadline / 2]
    hosts = silent or [host for host, worker in workers.items() if worker.phase != "reducing"]
    step = max(worker.step for worker in workers.values())
    stall = f"no progress for {format_duration(deadline)} after step {step}"
    if not hosts:
        return Suspicion((), f"all workers hung in a collective: {stall}")
    return Suspicion(tuple(hosts), f"the worker on {', '.join(hosts[:5])} hung: {stall}")


def find_slow(workers: Mapping[str, WorkerReport]) -> list[Suspicion]:
    """Workers that take far longer over a partition than most. If all are slow, none is."""
    if len(workers) < 2 or any(w.steps_taken < _SLOW_SAMPLE_STEPS for w in workers.values()):
        return []
    usual_s = statistics.median_low(worker.partition_s for worker in workers.values())
    return [
        Suspicion(
            (host,),
            f"the worker on {host} is a straggler: {worker.partition_s * 1000:.0f} ms "
            f"for a partition, against {usual_s * 1000:.0f} ms",
        )
        for host, worker in workers.items()
        if worker.partition_s > max(_SLOW_FACTOR * usual_s, usual_s + _SLOW_MARGIN_S)
    ]
