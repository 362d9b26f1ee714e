"""A job's status, as far as its record alone tells it."""

import msgspec

from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import JobStatus
from podyard_scheduler.state.job import Job

_VALUE_CHARS = 500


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
        best_checkpoint=job.best_checkpoint,
        warnings=tuple(job.warnings.values()),
        submitted_at=job.submitted_at,
        started_at=job.started_at,
        ended_at=job.ended_at,
        priority=job.spec.priority,
        estimate_s=job.spec.estimate,
        run_time_s=job.ran_s,
        devices=job.peak_devices,
        goodput=job.books.settled,
        outputs=job.outputs,
        more_outputs=job.more_outputs,
        outputs_dir=job.outputs_dir,
        params=job.spec.params,
        sweep=job.sweep,
        swept={field: _shown(job.spec, field) for field in job.swept},
    )


def _shown(spec: JobSpec, field: str) -> object:
    """The value of a field such as params.lr. One that is large is cut, and a secret is hidden."""
    keys = field.split(".")
    if keys[0] == "env" and (len(keys) == 1 or keys[1] in spec.secrets):
        return None
    value: object = spec
    for key in keys:
        if isinstance(value, msgspec.Struct) and key in value.__struct_fields__:
            value = getattr(value, key)
        else:
            value = value.get(key) if isinstance(value, dict) else None
    text = msgspec.json.encode(value).decode()
    return msgspec.json.decode(text) if len(text) <= _VALUE_CHARS else f"{text[:_VALUE_CHARS]}..."
