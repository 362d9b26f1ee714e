"""The start estimate of a cluster that has no history yet."""

from dataclasses import dataclass

#: The wait for each job ahead, in a queue that has no mean wait yet.
_DEFAULT_WAIT_S = 300
#: Above this utilisation, estimates are stretched.
_BUSY = 0.8


@dataclass(frozen=True)
class QueueState:
    """How long and how busy a queue is."""

    queue_depth: int
    available_devices: int
    total_devices: int
    #: The mean wait so far; 0 if there is none.
    avg_wait_s: float = 0
    #: The time to the next free slot, where it is known.
    eta_s: float | None = None

    @property
    def utilization(self) -> float:
        """An empty pool counts as full."""
        if not self.total_devices:
            return 1.0
        return (self.total_devices - self.available_devices) / self.total_devices


def adjust_eta(base_s: float, queue: QueueState) -> float:
    """Lengthen a time by what the queue and the load on the pool suggest."""
    eta = base_s
    if queue.available_devices == 0:
        eta += queue.queue_depth * (queue.avg_wait_s or _DEFAULT_WAIT_S)
    if queue.eta_s is not None:
        eta = max(eta, queue.eta_s)
    if queue.utilization > _BUSY:
        eta = int(eta * (1 + 2 * (queue.utilization - _BUSY)))
    return eta
