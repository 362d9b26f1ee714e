"""How long and how busy a queue is: the inputs of the rule of thumb."""

import math

from podyard_scheduler.forecast.rule_of_thumb import QueueState
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.index import JobIndex


def queue_state(index: JobIndex, queue: Queue, next_end_s: float | None) -> QueueState:
    """The queue's figures. It counts the pool's devices, up to its limit and the pool's cap."""
    capacity, account = index.capacity, index.state.accounts.get(queue.name)
    free = int(max(0, min(index.fleet.free(), capacity.headroom(queue))))
    return QueueState(
        queue_depth=sum(map(len, index.sort_keys.get(queue.name, {}).values()))
        + sum(live.queue is queue for live in index.urgent.values()),
        available_devices=free,
        total_devices=int(min(index.fleet.total(), capacity.cap, queue.limit)),
        avg_wait_s=account.waited_s / account.started if account and account.started else 0,
        eta_s=0 if free else next_end_s,
    )


def next_end(index: JobIndex, now: float) -> float | None:
    """The time until a running job is expected to end, if that can be told of any."""
    ends = (now + live.time_left(now) for live in index.holders.values() if live.job.runs)
    soonest = index.memo(("next end", int(now)), lambda: min(ends, default=math.inf))
    return max(0.0, soonest - now) if soonest < math.inf else None
