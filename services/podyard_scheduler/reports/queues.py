"""The answer to `queue`: each queue's depth, devices and mean wait."""

from podyard_proto.job_verbs import QueueStatus
from podyard_scheduler.forecast.queue_state import next_end, queue_state
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.index import JobIndex


def describe_all(index: JobIndex, now: float) -> tuple[QueueStatus, ...]:
    names = {"default", *index.state.settings.queues, *index.queues}
    slot = next_end(index, now)
    return tuple(describe(index, index.queue(name), slot) for name in sorted(names))


def describe(index: JobIndex, queue: Queue, next_end_s: float | None) -> QueueStatus:
    state = queue_state(index, queue, next_end_s)
    account = index.state.accounts.get(queue.name)
    return QueueStatus(
        name=queue.name,
        strategy=queue.strategy,
        queue_depth=state.queue_depth,
        running=sum(live.queue is queue and live.job.runs for live in index.holders.values()),
        avg_wait_s=round(state.avg_wait_s, 1),
        used_devices=account.devices if account else 0,
        quota=queue.quota,
        available_devices=state.available_devices,
        total_devices=state.total_devices,
        utilization=state.utilization,
        eta_s=None if state.eta_s is None else round(state.eta_s, 1),
    )
