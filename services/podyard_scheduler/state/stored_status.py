"""A job's status, as far as its record alone tells it."""

from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.state.job import Job


def stored_status(job: Job) -> JobStatus:
    workers = sorted(
        job.workers.values(), key=lambda w: (w.state in ("removing", "failed"), w.rank)
    )
    return JobStatus(
        job_id=job.job_id,
        name=job.spec.name,
        user=job.user,
        state=job.state,
        reason=job.reason,
        queue=job.spec.queue,
        labels=job.spec.labels,
        step=job.step,
        steps=job.spec.steps or job.steps,
        generation=job.generation,
        workers=tuple(workers),
        metrics=job.metrics,
        checkpoint=job.checkpoint,
        warnings=tuple(job.warnings.values()),
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        priority=job.spec.priority,
        estimate_s=job.spec.estimate,
        run_time_s=job.ran_s,
        devices=job.peak_devices,
        goodput=job.books.settled,
    )
