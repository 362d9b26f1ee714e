"""How long a job that keeps dying waits before its next generation, and when it is given up."""

from podyard_membership.context import TurnContext
from podyard_membership.state import PlacedJob

#: Deaths in a row, with no new step, that fail a job.
MAX_STALLS = 6
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0
#: A TPU that does not start often needs minutes, so the pauses double from this: eight in all.
_FIRST_TPU_BACKOFF_S = 15.0


def backoff_s(context: TurnContext, job: PlacedJob) -> float:
    """The exponential backoff before the next generation. The first retry has none.

    The exception is a TPU that has failed to start, for as long as the job still has that host.
    """
    failed = job.last.hosts if job.last and job.last.cause == "device" and job.stalls else ()
    if any(h in job.shares and context.state.hosts[h].info.platform == "tpu" for h in failed):
        return _FIRST_TPU_BACKOFF_S * 2.0 ** (min(job.stalls, MAX_STALLS) - 1)
    tries = max(job.stalls, job.errors if job.last and job.last.cause == "error" else 0)
    return 0.0 if tries < 2 else min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2.0 ** min(tries - 2, 20))
