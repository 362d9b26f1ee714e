"""One choice of package versions for a job's whole life.

Hosts that each resolved `flax>=0.10` could get different versions, from their caches or because a
release came out between two of them. So the job's first host installs alone and reports its *pins*.
They are logged, and every other host, however late it joins, installs those.
"""

from podyard_membership.context import TurnContext
from podyard_membership.state import PlacedJob
from podyard_proto import membership as events


def record(context: TurnContext, job: PlacedJob) -> None:
    """Log the pins that the job's resolver has reported, or fail the job if it can choose none."""
    report = context.report(job, job.resolver) if job.resolver else None
    if job.resolver is None or report is None or job.is_over:
        return
    if report.install_error:
        if job.generation is None:
            context.emit(events.Finished(job.job_id, "failed", report.install_error))
    elif report.pins or report.port:  # An executor of an older release gets ready with no pins.
        context.emit(events.PackagesPinned(job.job_id, job.resolver, report.pins))
