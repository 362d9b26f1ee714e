"""Noticing that a job's own data has stopped coming. That is no host's fault."""

from collections.abc import Mapping
from typing import NamedTuple

from podyard_membership.state import PlacedJob
from podyard_proto.hosts import WorkerReport
from podyard_proto.parsing import format_duration
from podyard_shared.settings.cluster import ClusterSettings

#: A job fails at the hang that follows this many deaths with no new step.
_STALLS = 2
#: A dataset's first read may open files, so it gets this many times a job's own `progress_timeout`.
_FIRST_READ_FACTOR = 10
#: As for any hang, a deadline is never shorter than this many usual steps.
_STEPS_OF_PATIENCE = 10


class HungLoader(NamedTuple):
    reason: str
    #: Whether to fail the job, since another start would only hang again.
    is_final: bool


def find_hung_loader(
    job: PlacedJob, workers: Mapping[str, WorkerReport], settings: ClusterSettings
) -> HungLoader | None:
    """Whether a worker has waited too long for its data."""
    for host, worker in workers.items():
        if worker.data_wait_s and worker.data_wait_s > (
            deadline := _deadline(job, worker, settings)
        ):
            what = "the evaluation after" if worker.phase == "evaluating" else "step"
            step = f"step {worker.step}" if worker.phase == "evaluating" else worker.step + 1
            reason = (
                f"the job's data hung: {what} {step} waited {format_duration(deadline)} for its "
                f"samples on {host}; its log shows where. If they are only slow, raise "
                "progress_timeout"
            )
            never_stepped = not (job.best_step or worker.steps_taken)
            return HungLoader(reason, never_stepped or job.stalls >= _STALLS)
    return None


def _deadline(job: PlacedJob, worker: WorkerReport, settings: ClusterSettings) -> float:
    own = job.placed.spec.progress_timeout
    timeout = max(own or settings.progress_timeout, _STEPS_OF_PATIENCE * worker.step_s)
    if worker.steps_taken and worker.phase != "evaluating":
        return timeout
    if job.last and job.last.cause == "hung" and worker.phase != "evaluating":
        # It probably waits for the same sample. In case it is only cold, each try gets longer.
        longer = timeout * 2.0 ** (job.stalls + 1)
    else:
        longer = _FIRST_READ_FACTOR * own if own else settings.startup_timeout
    return max(timeout, min(longer, settings.startup_timeout))
