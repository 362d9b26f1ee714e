"""One scheduling pass. The service, the simulator and the forecasts all run this."""

import heapq
import math

from podyard_proto.parsing import format_duration
from podyard_proto.scheduler import Blocked, Claimed, Promoted
from podyard_scheduler.planning import sizing
from podyard_scheduler.planning.backfill import (
    DefragReservation,
    Reservation,
    capacity_after_releases,
    has_room,
)
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.planning.order import QueueOrder
from podyard_scheduler.planning.preemption import make_room
from podyard_scheduler.planning.preemption_rules import PreemptionRules
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob, MinimumSize, Subqueue
from podyard_scheduler.wording import workers
from podyard_shared.fleet import Need

#: Making room is the slow part of a pass. The rest falls to the next, which is due at once.
_CLAIMS_PER_PASS = 3


class Planner:
    def __init__(self, context: SchedulingContext, defragment: bool) -> None:
        self._context, self._index, self._now = context, context.index, context.now
        self._defragment = defragment
        self._reservations: list[Reservation] = []
        self._preemption_rules = PreemptionRules(context)
        self._claims = 0
        #: What has already failed to fit beside some holds. Their room only shrinks in a pass.
        self._too_large: set[tuple[Need, int, int, Queue | None, tuple[Reservation, ...]]] = set()

    @property
    def _is_spent(self) -> bool:
        return self._claims >= _CLAIMS_PER_PASS

    def run(self) -> list[Reservation]:
        """Returns the room that is kept for the jobs that are next."""
        index, context = self._index, self._context
        index.dirty, index.wake_at = False, math.inf
        # 1. Jobs leave hosts that are not usable.
        if index.hosts_changed:
            index.hosts_changed = False
            sizing.repair(context)
        # 2. Jobs that lost hosts, or for which room was made, go before all others.
        for live in sorted(index.urgent.values(), key=lambda e: (not e.job.claim, e.job.number)):
            self._serve_urgent(live)
        if index.off_target:
            sizing.adjust(context)
        # 3. The queues, and after them the preemptible jobs.
        if index.promotions:
            self._promote()
        for preemptible in (False, True) if index.subqueues else ():
            if subqueues := [
                subqueue
                for subqueue in index.subqueues.values()
                if subqueue.preemptible == preemptible
            ]:
                self._walk(subqueues)
        # 4. Elastic jobs grow into what is left.
        index.dirty |= self._is_spent
        if index.off_target and not self._is_spent:
            sizing.grow(context, self._reservations)
        if index.promotions and index.subqueues:
            context.wake(index.promotions[0][0])
        return self._reservations

    def _promote(self) -> None:
        index, limit = self._index, self._index.state.settings.starvation_limit
        while index.promotions:
            due, job_id = index.promotions[0]
            live = index.live_jobs.get(job_id)
            if live and live.subqueue and not live.job.promoted:
                if live.job.since + limit <= self._now:
                    self._context.emit(Promoted(job_id))
                    continue
                if live.job.since + limit == due:
                    return
            heapq.heappop(index.promotions)

    def _serve_urgent(self, live: LiveJob) -> None:
        index, context, job = self._index, self._context, live.job
        need, minimum = live.request.need, index.minimum(live.request)
        if not context.may_plan(live):
            return
        if shares := context.find(live, need, minimum.workers, index.target(live)):
            if job.is_short and job.started_at is not None:
                reason = f"hosts are free again, so it goes on with {workers(len(shares))}"
                context.allocate(live, shares, "repaired", reason)
            else:
                self._start(live, shares)
            return
        if job.claim:
            if self._is_clearing(live):
                return
            context.emit(Claimed(job.job_id, ()))
        if job.is_short and minimum.kinds:
            if freed := sizing.break_deadlock(context, live):
                context.claim(live, freed)
            elif not make_room(context, self._preemption_rules, live, need, minimum):
                self._reservations.append(Reservation(index, live, need, minimum, self._now))

    def _is_clearing(self, live: LiveJob) -> bool:
        """Whether anything on the hosts that the job claims has yet to be given back."""
        hosts = set(live.job.claim)
        return any(
            share.host in hosts and share not in other.job.shares
            for other in self._index.releasing.values()
            for share in other.footprint
        )

    def _walk(self, subqueues: list[Subqueue]) -> None:
        index, order = self._index, QueueOrder(self._index, subqueues, self._now)
        earlier, shapes, version = len(self._reservations), None, -1
        while not self._is_spent and (turn := order.first()):
            onward = self._consider(*turn)
            if onward is None:
                order.drop()
            else:
                order.advance(onward)
            if version == index.version:
                continue
            # Behind a hold that binds everybody, only what fits now is worth a look.
            if bars := [
                reservation for reservation in self._reservations[earlier:] if reservation.binds_all
            ]:
                if not all(reservation.backfill for reservation in bars):
                    return
                before = shapes or {subqueue.request for subqueue in subqueues}
                shapes = {s for s in before if index.fleet.fits(s.need, index.minimum(s).workers)}
                if not shapes:
                    return
                if shapes != before:
                    order.keep(shapes)
                version = index.version

    def _consider(self, subqueue: Subqueue, position: int) -> int | None:
        """Start a job if it may. Returns where to go on in its lane, if anywhere."""
        index, live = self._index, subqueue.job_at(position)
        need, minimum = subqueue.request.need, index.minimum(subqueue.request)
        reservations = [
            h for h in self._reservations if h.binds(live) and not h.kinds.isdisjoint(minimum.kinds)
        ]
        open_kinds = (
            minimum.kinds.difference(*[reservation.kinds for reservation in reservations])
            if reservations
            else minimum.kinds
        )
        if not open_kinds:
            return (
                self._backfill(subqueue, position, minimum, reservations) if reservations else None
            )
        if minimum.devices > min(
            index.capacity.cap, subqueue.queue.limit if live.quota_queue else math.inf
        ):
            return None
        if not self._context.may_plan(live):
            return position + 1
        needs = [need.on(kind) for kind in sorted(open_kinds)] if reservations else [need]
        for need in needs:
            if (live.footprint or index.fleet.fits(need, minimum.workers)) and (
                shares := self._context.find(live, need, minimum.workers, index.target(live))
            ):
                self._start(live, shares)
                return position
        if reservations:
            onward = self._backfill(subqueue, position, minimum, reservations)
            if onward is not None:
                return onward
        reservation = Reservation(index, live, need, minimum._replace(kinds=open_kinds), self._now)
        self._ask_for_moves(reservation)
        if not live.job.asking:
            for need in needs:
                if make_room(self._context, self._preemption_rules, live, need, minimum):
                    self._claims += 1
                    return position
        self._reservations.append(reservation)
        if self._defragment and (by_moves := DefragReservation.beside(reservation)):
            self._reservations.append(by_moves)
        return None if reservation.lends and subqueue.time_sliced else position + 1

    def _backfill(
        self,
        subqueue: Subqueue,
        position: int,
        minimum: MinimumSize,
        reservations: list[Reservation],
    ) -> int | None:
        index, live, need = self._index, subqueue.job_at(position), subqueue.request.need
        if not (
            has_room(index.capacity, live, need, minimum) and all(h.backfill for h in reservations)
        ):
            return None
        if not self._context.may_plan(live):
            return position + 1
        # It runs beyond the start of these jobs, so it must leave them their room.
        outlasted = [
            reservation for reservation in reservations if live.length_s > reservation.window
        ]
        for high in dict.fromkeys((index.target(live), minimum.workers)):
            if shares := self._beside(live, need, minimum.workers, high, outlasted):
                promised = None if outlasted == reservations else self._now + live.length_s
                self._start(live, shares, reservations[0].live, promised)
                return position
        # Its like would fare no better, unless they end in time.
        window = max((reservation.window for reservation in outlasted), default=0)
        for later in range(position + 1, len(subqueue.items)) if window else ():
            if subqueue.job_at(later).length_s <= window:
                return later
        return None

    def _beside(
        self, live: LiveJob, need: Need, low: int, high: int, reservations: list[Reservation]
    ) -> Shares | None:
        """Shares that delay none of these jobs: the best, else the best off their hosts."""
        fleet, avoid = self._index.fleet, set[str]()
        least = fleet.demand(need, low)
        attempt = need, low, high, live.quota_queue, tuple(reservations)
        if attempt in self._too_large or not all(
            reservation.could_spare(need, least) for reservation in reservations
        ):
            return None
        for _ in range(2):
            shares = self._context.find(live, need, low, high, avoid)
            if shares is None:
                break
            devices = fleet.devices(shares)
            if all(reservation.spares(live, shares, devices) for reservation in reservations):
                for reservation in reservations:
                    reservation.concede(live, shares, devices)
                return shares
            avoid = avoid.union(*(reservation.hosts() for reservation in reservations))
        self._too_large.add(attempt)
        return None

    def _ask_for_moves(self, reservation: Reservation) -> None:
        index, live, minimum = self._index, reservation.live, reservation.minimum
        if (
            self._defragment
            and not live.job.asking
            and live.moves_asked_at != index.version
            and minimum.devices
            <= min(index.fleet.free(), index.capacity.headroom(live.quota_queue))
            and (shortfall := index.fleet.shortfall(reservation.need, minimum.workers))
            and shortfall.resource == "fragmentation"
            and not capacity_after_releases(index).fleet.fits(reservation.need, minimum.workers)
        ):
            live.moves_asked_at = index.version
            job = live.job
            self._context.emit(
                Blocked(job.job_id, job.spec, minimum.workers, reservation.window or None)
            )
        if live.job.asking:
            reservation.backfill = reservation.lends = False

    def _start(
        self,
        live: LiveJob,
        shares: Shares,
        ahead_of: LiveJob | None = None,
        promised_end: float | None = None,
    ) -> None:
        job, target = live.job, self._index.target(live)
        reason = f"{'resumes' if job.allocation else 'starts'} on {workers(len(shares))}"
        if len(shares) < target:
            reason += f", as there is no room for {target}"
        if ahead_of:
            reason += f", ahead of {ahead_of.job.job_id}, which it does not delay"
        if promised_end:
            reason += f" if it ends within {format_duration(live.length_s)}"
        self._context.allocate(live, shares, "started", reason, promised_end)
