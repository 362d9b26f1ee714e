"""How each queue stands."""

import math

from podyard_proto.job_verbs import QueueStatus
from podyard_scheduler.forecast.rule_of_thumb import QueueState
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.index import Board


def describe_all(board: Board, now: float) -> tuple[QueueStatus, ...]:
    names = {"default", *board.state.settings.queues, *board.queues}
    slot = next_end(board, now)
    return tuple(describe(board, board.queue(name), slot) for name in sorted(names))


def describe(board: Board, queue: Queue, next_end_s: float | None) -> QueueStatus:
    state = queue_state(board, queue, next_end_s)
    account = board.state.accounts.get(queue.name)
    return QueueStatus(
        name=queue.name,
        strategy=queue.strategy,
        queue_depth=state.queue_depth,
        running=sum(e.queue is queue and e.job.runs for e in board.holders.values()),
        avg_wait_s=round(state.avg_wait_s, 1),
        used_devices=account.devices if account else 0,
        quota=queue.quota,
        available_devices=state.available_devices,
        total_devices=state.total_devices,
        utilization=state.utilization,
        eta_s=None if state.eta_s is None else round(state.eta_s, 1),
    )


def queue_state(board: Board, queue: Queue, next_end_s: float | None) -> QueueState:
    """Its devices are the pool's, as far as its limit and the pool's cap let it use them."""
    room, account = board.room, board.state.accounts.get(queue.name)
    free = int(max(0, min(board.fleet.free(), room.headroom(queue))))
    return QueueState(
        queue_depth=sum(map(len, board.places.get(queue.name, {}).values()))
        + sum(entry.queue is queue for entry in board.urgent.values()),
        available_devices=free,
        total_devices=int(min(board.fleet.total(), room.cap, queue.limit)),
        avg_wait_s=account.waited_s / account.started if account and account.started else 0,
        eta_s=0 if free else next_end_s,
    )


def next_end(board: Board, now: float) -> float | None:
    """The time until a running job is expected to end, if that can be told of any."""
    ends = (now + entry.time_left(now) for entry in board.holders.values() if entry.job.runs)
    soonest = board.memo(("next end", int(now)), lambda: min(ends, default=math.inf))
    return max(0.0, soonest - now) if soonest < math.inf else None
