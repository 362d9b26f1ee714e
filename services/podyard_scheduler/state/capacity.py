"""Each queue's settings, and the capacity that is left: on hosts, in quotas, in the pool."""

import math
from dataclasses import dataclass
from typing import get_args

from podyard_proto.job import Priority
from podyard_shared.fleet import Fleet
from podyard_shared.settings.scheduling import QueueSettings, SchedulingSettings, Strategy

LEVELS: dict[Priority, int] = {name: level for level, name in enumerate(get_args(Priority))}


@dataclass(frozen=True, slots=True, eq=False)
class Queue:
    """A queue's settings, with the cluster's filled in."""

    name: str
    strategy: Strategy
    backfill: bool
    #: Its priority among queues, as a number of `LEVELS`.
    level: int
    weight: float
    quota: int | None
    #: Its quota and all that it may borrow.
    limit: float
    time_limit: float
    #: Whether the queue's users take turns, each with their own subqueues.
    by_user: bool

    @classmethod
    def of(cls, name: str, cluster: SchedulingSettings) -> "Queue":
        own = cluster.queues.get(name, QueueSettings())
        strategy = own.strategy or cluster.strategy
        return cls(
            name=name,
            strategy=strategy,
            backfill=cluster.backfill if own.backfill is None else own.backfill,
            level=LEVELS[own.priority],
            weight=own.weight,
            quota=own.quota,
            limit=math.inf if own.borrow_limit is None else (own.quota or 0) + own.borrow_limit,
            time_limit=own.time_limit or math.inf,
            by_user=strategy == "round_robin" or cluster.reservation_policy == "fair",
        )


class Capacity:
    """What can still be given to jobs: the fleet's free devices, within limits and the cap.

    Planning tries out ideas on copies. Where a method takes a `queue`, `None` stands for a
    preemptible job, which counts against no queue.
    """

    __slots__ = ("cap", "fleet", "held", "used")

    def __init__(self, fleet: Fleet, cap: float) -> None:
        self.fleet = fleet
        self.cap = cap
        #: The devices that are held or claimed: in all, and by queue.
        self.held = 0.0
        self.used: dict[str, float] = {}

    def copy(self) -> "Capacity":
        other = Capacity(self.fleet.copy(), self.cap)
        other.held, other.used = self.held, self.used.copy()
        return other

    def count(self, queue: Queue | None, devices: float) -> None:
        """Charge devices to the pool and the queue; a negative number gives them back."""
        # Percentages of a device make these fractions; rounding keeps their sums exact.
        self.held = round(self.held + devices, 2)
        if queue:
            self.used[queue.name] = round(self.used.get(queue.name, 0) + devices, 2)

    def under_limit(self, queue: Queue | None) -> float:
        return round(queue.limit - self.used.get(queue.name, 0), 2) if queue else math.inf

    def headroom(self, queue: Queue | None) -> float:
        """The devices that a job of this queue may still be given."""
        if self.cap == math.inf and not (queue and queue.limit < math.inf):
            return math.inf
        return min(round(self.cap - self.held, 2), self.under_limit(queue))

    def borrowed(self, queue: Queue) -> float:
        """The devices that the queue holds beyond its quota; negative while it is below."""
        return round(self.used.get(queue.name, 0) - (queue.quota or 0), 2)
