"""EASY backfill: a reservation for the job that is next, and who may use its devices meanwhile.

A later job may start if it will end by the shadow time, or if it takes only devices that the
reserved job will not need then. With slices, "not need" is a matter of shape as well as count.
"""

import math
from functools import cached_property
from typing import NamedTuple

from podyard_scheduler.state.capacity import Capacity
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob, MinimumSize
from podyard_shared.fleet import Need
from podyard_shared.topology.accelerators import TPUS


def capacity_after_releases(index: JobIndex) -> Capacity:
    """A copy of the capacity, as it will be once all releasing shares are free."""
    capacity = index.capacity.copy()
    for live in index.releasing.values():
        capacity.fleet.give(live.footprint)
        capacity.fleet.take(live.job.shares)
    return capacity


def vacate(capacity: Capacity, live: LiveJob) -> None:
    """Change a copy of the capacity as if this job had ended."""
    capacity.fleet.give(live.job.shares)
    capacity.count(live.quota_queue, -live.job.devices)


def has_room(capacity: Capacity, live: LiveJob, need: Need, minimum: MinimumSize) -> bool:
    fits = capacity.fleet.fits(need, minimum.workers)
    return fits and minimum.devices <= capacity.headroom(live.quota_queue)


class Projection(NamedTuple):
    """When a reserved job can start, if running jobs end when they are expected to."""

    #: Infinite if that takes the end of a job whose run time is unknown.
    shadow_time: float
    #: The capacity at that time. `None` if the job would never fit, or only counts are kept.
    capacity: Capacity | None


class Reservation:
    """The capacity that is kept for a job that cannot start, so that later jobs do not delay it."""

    def __init__(
        self, index: JobIndex, live: LiveJob, need: Need, minimum: MinimumSize, now: float
    ) -> None:
        self.live, self.need, self.minimum = live, need, minimum
        self._index, self._now = index, now
        capacity = index.capacity
        #: The only queue that it restricts, if the job waits for that queue's own limit.
        self.queue = (
            live.queue if minimum.devices > capacity.under_limit(live.quota_queue) else None
        )
        lacks_headroom = minimum.devices > capacity.headroom(live.quota_queue)
        #: The kinds of device that it reserves: all, if it waits for a quota or the pool's cap.
        self.kinds = index.kinds if lacks_headroom else minimum.kinds
        #: Whether later jobs may be backfilled around it.
        self.backfill = live.queue.backfill
        #: Whether jobs that can be time-sliced may ignore it. Under `least_served` they may, since
        #: the reserved job can preempt them when its turn comes.
        self.lends = live.queue.strategy == "least_served" and not live.job.promoted

    @property
    def restricts_all(self) -> bool:
        return not (self.lends or self.queue) and self.kinds == self._index.kinds

    def restricts(self, live: LiveJob) -> bool:
        """Whether this other job must respect the reservation.

        A preemptible job respects only those of other preemptible jobs, since any ordinary job can
        preempt it.
        """
        if not live.quota_queue and self.live.quota_queue:
            return False
        if self.lends and live.queue is self.live.queue and live.job.can_be_sliced:
            return False
        return self.queue is None or self.queue is live.queue

    @cached_property
    def projection(self) -> Projection:
        """End the running jobs one by one, soonest first, until the reserved job fits."""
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
                return Projection(math.inf, None)
            time, _, live = ends.pop()
            vacate(capacity, live)
        # Other jobs that end at the very same time free their devices too.
        while ends and ends[-1][0] <= time < math.inf:
            _, _, live = ends.pop()
            vacate(capacity, live)
        return Projection(time, capacity)

    @property
    def window(self) -> float:
        """The time until the shadow time, for which any job may run; 0 if that is unknown."""
        time = self.projection.shadow_time
        return time - self._now if time < math.inf else 0

    def may_spare(self, need: Need, devices: float) -> bool:
        """A quick test by counts alone. If it fails, so would `can_spare`."""
        capacity = self.projection.capacity
        if capacity is None or need.percent < 100 or self.need.percent < 100:
            return True
        return capacity.fleet.free() >= self.minimum.devices + devices

    def can_spare(self, live: LiveJob, shares: Shares, devices: float) -> bool:
        """Whether the reserved job would start on time even if `live` kept these shares."""
        capacity = self.projection.capacity
        if capacity is None:
            return True
        capacity = capacity.copy()
        capacity.fleet.take(shares)
        capacity.count(live.quota_queue, devices)
        return has_room(capacity, self.live, self.need, self.minimum)

    def deduct(self, live: LiveJob, shares: Shares, devices: float) -> None:
        """Note that a backfilled job will still hold these shares at the shadow time."""
        if capacity := self.projection.capacity:
            capacity.fleet.take(shares)
            capacity.count(live.quota_queue, devices)

    def hosts(self) -> set[str]:
        """The hosts on which the reserved job would start."""
        capacity = self.projection.capacity
        shares = capacity.fleet.find(self.need, self.minimum.workers) if capacity else None
        return {share.host for share in shares or ()}


class DefragReservation(Reservation):
    """A reservation for the earlier start that a job gets if running jobs are moved for it.

    Moves can open a slice as soon as enough chips are free anywhere. Without this, backfill would
    fill each gap until a slice came free by itself. It goes by counts, so it is only for 2D pods:
    their shapes nest, and moves can open any slice that the count allows.
    """

    #: The devices that will be free at the shadow time beyond those that the job needs.
    _extra_devices = 0.0

    @classmethod
    def alongside(cls, reservation: Reservation) -> "DefragReservation | None":
        """A second reservation for the same job, if it needs several hosts of a 2D pod."""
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
    def projection(self) -> Projection:
        index, time, (kind,) = self._index, self._now, self.minimum.kinds
        free: float = capacity_after_releases(index).fleet.free(kind)
        running = [
            live for live in index.holders.values() if live.job.runs and live.job.kind == kind
        ]
        if free >= self.minimum.devices or not all(live.job.spec.can_resume for live in running):
            self._extra_devices = math.inf
            return Projection(time, None)
        ends = sorted(
            ((time + live.time_left(time), live.job.devices) for live in running), reverse=True
        )
        while ends and (free < self.minimum.devices or ends[-1][0] <= time):
            time, devices = ends.pop()
            free += devices
        self._extra_devices = free - self.minimum.devices if time < math.inf else math.inf
        return Projection(time, None)

    def may_spare(self, need: Need, devices: float) -> bool:
        return self.projection.shadow_time == math.inf or devices <= self._extra_devices

    def can_spare(self, live: LiveJob, shares: Shares, devices: float) -> bool:
        return self.may_spare(self.need, devices)

    def deduct(self, live: LiveJob, shares: Shares, devices: float) -> None:
        self._extra_devices -= devices
