"""EASY backfill: the room that is kept for a blocked job, and who may use it meanwhile."""

import math
from functools import cached_property

from podyard_scheduler.state.capacity import Capacity
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob, MinimumSize
from podyard_shared.fleet import Need
from podyard_shared.topology.accelerators import TPUS


def capacity_after_releases(index: JobIndex) -> Capacity:
    """The room that there will be once all that jobs have given up is free."""
    capacity = index.capacity.copy()
    for live in index.releasing.values():
        capacity.fleet.give(live.footprint)
        capacity.fleet.take(live.job.shares)
    return capacity


def vacate(capacity: Capacity, live: LiveJob) -> None:
    capacity.fleet.give(live.job.shares)
    capacity.count(live.quota_queue, -live.job.devices)


def has_room(capacity: Capacity, live: LiveJob, need: Need, minimum: MinimumSize) -> bool:
    return capacity.fleet.fits(need, minimum.workers) and minimum.devices <= capacity.headroom(
        live.quota_queue
    )


class Reservation:
    """Keeps later jobs from delaying the first one that could not start."""

    def __init__(
        self, index: JobIndex, live: LiveJob, need: Need, minimum: MinimumSize, now: float
    ) -> None:
        self.live, self.need, self.minimum = live, need, minimum
        self._index, self._now = index, now
        capacity = index.capacity
        #: A job that waits for its own queue's quota holds up no other queue.
        self.queue = (
            live.queue if minimum.devices > capacity.under_limit(live.quota_queue) else None
        )
        charged_devices = minimum.devices > capacity.headroom(live.quota_queue)
        self.kinds = index.kinds if charged_devices else minimum.kinds
        self.backfill = live.queue.backfill
        #: Under `least_served` no room need stand idle: the job can take it back when it is due.
        self.lends = live.queue.strategy == "least_served" and not live.job.promoted

    @property
    def binds_all(self) -> bool:
        return not (self.lends or self.queue) and self.kinds == self._index.kinds

    def binds(self, live: LiveJob) -> bool:
        """A preemptible job is bound only by its like: it yields as soon as that would help."""
        if not live.quota_queue and self.live.quota_queue:
            return False
        if self.lends and live.queue is self.live.queue and live.job.can_be_sliced:
            return False
        return self.queue is None or self.queue is live.queue

    @cached_property
    def shadow(self) -> tuple[float, Capacity | None]:
        """When the job can start, and the room that there will be then.

        The time is infinite if that takes the end of a job whose run time is unknown.
        """
        index, now, head = self._index, self._now, self.live
        capacity = capacity_after_releases(index)
        vacate(capacity, head)
        ends = []
        for live in index.holders.values():
            if live is head or not live.job.runs:
                continue
            if head.quota_queue and not live.quota_queue:
                vacate(capacity, live)
            else:
                ends.append((now + live.time_left(now), live.job.number, live))
        ends.sort(reverse=True)
        time = now
        while not has_room(capacity, head, self.need, self.minimum):
            if not ends:
                return math.inf, None
            time, _, live = ends.pop()
            vacate(capacity, live)
        while ends and ends[-1][0] <= time < math.inf:
            vacate(capacity, ends.pop()[2])
        return time, capacity

    @property
    def window(self) -> float:
        """The longest that a job may run in the room that is kept."""
        time = self.shadow[0]
        return time - self._now if time < math.inf else 0

    def could_spare(self, need: Need, devices: float) -> bool:
        """By counts alone, which is quick."""
        capacity = self.shadow[1]
        if capacity is None or need.percent < 100 or self.need.percent < 100:
            return True
        return capacity.fleet.free() >= self.minimum.devices + devices

    def spares(self, live: LiveJob, shares: Shares, devices: float) -> bool:
        """Whether the job could still start on time if these shares were never given back."""
        capacity = self.shadow[1]
        if capacity is None:
            return True
        capacity = capacity.copy()
        capacity.fleet.take(shares)
        capacity.count(live.quota_queue, devices)
        return has_room(capacity, self.live, self.need, self.minimum)

    def concede(self, live: LiveJob, shares: Shares, devices: float) -> None:
        if capacity := self.shadow[1]:
            capacity.fleet.take(shares)
            capacity.count(live.quota_queue, devices)

    def hosts(self) -> set[str]:
        """Where the job would go."""
        capacity = self.shadow[1]
        shares = capacity.fleet.find(self.need, self.minimum.workers) if capacity else None
        return {share.host for share in shares or ()}


class DefragReservation(Reservation):
    """Keeps the earlier start that a job gets if others move as soon as enough chips are free.

    Without it, backfill would fill every gap until a box came free by itself. It goes by counts,
    so it is only for 2D pods: their shapes nest, and moves can open any box that the count allows.
    """

    _spare = 0.0

    @classmethod
    def beside(cls, reservation: Reservation) -> "DefragReservation | None":
        if len(reservation.minimum.kinds) != 1 or reservation.minimum.workers == 1:
            return None
        tpu = TPUS.get(min(reservation.minimum.kinds))
        if tpu is None or tpu.cubes:
            return None
        other = cls(
            reservation._index,
            reservation.live,
            reservation.need,
            reservation.minimum,
            reservation._now,
        )
        other.backfill, other.lends = reservation.backfill, reservation.lends
        return other

    @cached_property
    def shadow(self) -> tuple[float, Capacity | None]:
        index, time, (kind,) = self._index, self._now, self.minimum.kinds
        free: float = capacity_after_releases(index).fleet.free(kind)
        running = [e for e in index.holders.values() if e.job.runs and e.job.kind == kind]
        if free >= self.minimum.devices or not all(e.job.spec.can_resume for e in running):
            self._spare = math.inf
            return time, None
        ends = sorted(((time + e.time_left(time), e.job.devices) for e in running), reverse=True)
        while ends and (free < self.minimum.devices or ends[-1][0] <= time):
            time, devices = ends.pop()
            free += devices
        self._spare = free - self.minimum.devices if time < math.inf else math.inf
        return time, None

    def could_spare(self, need: Need, devices: float) -> bool:
        return self.shadow[0] == math.inf or devices <= self._spare

    def spares(self, live: LiveJob, shares: Shares, devices: float) -> bool:
        return self.could_spare(self.need, devices)

    def concede(self, live: LiveJob, shares: Shares, devices: float) -> None:
        self._spare -= devices
