"""Where each queue strategy puts a waiting job in its queue.

`planning/queue_and_user_turns.py` then decides between queues, and under `round_robin` between
users.
"""

import math

from podyard_scheduler.state.capacity import LEVELS, Queue
from podyard_scheduler.state.job import Job
from podyard_shared.settings.scheduling import SchedulingSettings

#: `least_served` is least attained service, in discrete levels as in Tiresias. Each level stands
#: for this many times the service of the one before.
SERVICE_RATIO = 4.0
#: Above this level, long jobs would only slow each other down by taking turns.
TOP_LEVEL = 5


def rank(job: Job, queue: Queue, settings: SchedulingSettings) -> float:
    """The lowest rank goes first. Jobs of one rank go in the order of their submission."""
    if queue.strategy == "priority":
        # All waiting jobs age at one rate, so their order never changes while they wait.
        head_start = LEVELS[job.spec.priority] * settings.ageing
        return job.since - job.waited_s - head_start
    if queue.strategy == "sjf":
        return max(0.0, job.expected_s - job.ran_s)
    if queue.strategy == "least_served":
        return waiting_level(job, settings)
    return 0.0


def service_level(served: float, settings: SchedulingSettings) -> int:
    """0 within the first quantum, and one more each time service has grown by the ratio."""
    quanta = served / settings.service_quantum
    return 0 if quanta < 1 else min(TOP_LEVEL, 1 + int(math.log(quanta, SERVICE_RATIO)))


def waiting_level(job: Job, settings: SchedulingSettings) -> int:
    """A waiting job's service level. A promoted job goes before all levels."""
    return -1 if job.promoted else service_level(job.served, settings)
