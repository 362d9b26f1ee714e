"""One scheduling pass. The service, the simulator and the forecasts all run this."""

import heapq
import math
from typing import Literal, NamedTuple

from msgspec import Struct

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
from podyard_scheduler.planning.preemption import make_room
from podyard_scheduler.planning.preemption_rules import PreemptionRules
from podyard_scheduler.planning.queue_and_user_turns import QueueOrder
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob, MinimumSize, Subqueue
from podyard_scheduler.wording import workers
from podyard_shared.fleet import Need

#: Preemption is the slow part of a pass, so a pass does it for only this many jobs. The others are
#: left to the next pass, which is due at once.
_CLAIMS_PER_PASS = 3


class _SkipTo(NamedTuple):
    """No job before this position is short enough to be backfilled."""

    position: int


#: Where a pass goes on in a subqueue, after it has looked at one job.
#: - "served": the job started or got a claim. It left the subqueue, so the next has its position.
#: - "next_job": the job goes on waiting, but the one behind it might start.
#: - "next_subqueue": no other job of this subqueue can start in this pass.
_Verdict = Literal["served", "next_job", "next_subqueue"] | _SkipTo


class _Attempt(Struct, frozen=True):
    """All that decides whether a job fits beside some reservations."""

    need: Need
    low: int
    high: int
    quota_queue: Queue | None
    reservations: tuple[Reservation, ...]


class Planner:
    """One scheduling pass over an index. Make a new one for each pass."""

    def __init__(self, context: SchedulingContext, defragment: bool) -> None:
        self._context, self._index, self._now = context, context.index, context.now
        self._defragment = defragment
        self._reservations: list[Reservation] = []
        self._preemption_rules = PreemptionRules(context)
        self._claims = 0
        #: The backfills that have failed. Capacity only shrinks in a pass, so they would again.
        self._too_large: set[_Attempt] = set()

    @property
    def _is_out_of_claims(self) -> bool:
        return self._claims >= _CLAIMS_PER_PASS

    def run(self) -> list[Reservation]:
        """Emit the pass's decisions, and return the reservations of the jobs that are next."""
        index, context = self._index, self._context
        index.dirty, index.wake_at = False, math.inf
        # 1. Jobs leave hosts that are not usable.
        if index.hosts_changed:
            index.hosts_changed = False
            sizing.repair(context)
        # 2. Jobs that lost hosts, or for which room was made, go before all others.
        for live in sorted(index.urgent.values(), key=_claims_first):
            self._serve_urgent(live)
        if index.off_target:
            sizing.adjust(context)
        # 3. The queues, and after them the preemptible jobs.
        if index.promotions:
            self._promote_starved()
        for preemptible in (False, True) if index.subqueues else ():
            if subqueues := [
                subqueue
                for subqueue in index.subqueues.values()
                if subqueue.preemptible == preemptible
            ]:
                self._serve_queues(subqueues)
        # 4. Elastic jobs grow into what is left.
        index.dirty |= self._is_out_of_claims
        if index.off_target and not self._is_out_of_claims:
            sizing.grow(context, self._reservations)
        if index.promotions and index.subqueues:
            next_due, _ = index.promotions[0]
            context.wake(next_due)
        return self._reservations

    def _promote_starved(self) -> None:
        """Put first the jobs that have waited for `starvation_limit` under `least_served`."""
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
        """Start a job that is short of hosts or has a claim; else get room on its way for it."""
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

    def _serve_queues(self, subqueues: list[Subqueue]) -> None:
        """Look at the waiting jobs in the order of their turns, until none could start."""
        index, order = self._index, QueueOrder(self._index, subqueues, self._now)
        earlier, fitting, pruned_at = len(self._reservations), None, -1
        while not self._is_out_of_claims and (turn := order.first()):
            subqueue, position = turn
            verdict = self._consider(subqueue, position)
            if isinstance(verdict, _SkipTo):
                order.advance(verdict.position)
            elif verdict == "next_subqueue":
                order.skip_subqueue()
            else:
                order.advance(position if verdict == "served" else position + 1)
            if pruned_at == index.version:
                continue
            # Behind a reservation that restricts everybody, a job can start only by backfill. So
            # the subqueues whose request does not fit right now need no look.
            if blocking := [r for r in self._reservations[earlier:] if r.restricts_all]:
                if not all(r.backfill for r in blocking):
                    return
                before = fitting or {subqueue.request for subqueue in subqueues}
                fitting = {r for r in before if index.fleet.fits(r.need, index.minimum(r).workers)}
                if not fitting:
                    return
                if fitting != before:
                    order.keep_only(fitting)
                pruned_at = index.version

    def _consider(self, subqueue: Subqueue, position: int) -> _Verdict:
        """Try to start one job, then to backfill it, then to preempt for it; else reserve."""
        index, live = self._index, subqueue.job_at(position)
        need, minimum = subqueue.request.need, index.minimum(subqueue.request)
        ahead = [
            r
            for r in self._reservations
            if r.restricts(live) and not r.kinds.isdisjoint(minimum.kinds)
        ]
        # On the kinds of device that no reservation covers, this job is first.
        open_kinds = minimum.kinds.difference(*[r.kinds for r in ahead]) if ahead else minimum.kinds
        if not open_kinds:
            if ahead:
                return self._backfill(subqueue, position, minimum, ahead)
            return "next_subqueue"
        queue_limit = subqueue.queue.limit if live.quota_queue else math.inf
        if minimum.devices > min(index.capacity.cap, queue_limit):
            return "next_subqueue"
        if not self._context.may_plan(live):
            return "next_job"
        needs = [need.on(kind) for kind in sorted(open_kinds)] if ahead else [need]
        for need in needs:
            if (live.footprint or index.fleet.fits(need, minimum.workers)) and (
                shares := self._context.find(live, need, minimum.workers, index.target(live))
            ):
                self._start(live, shares)
                return "served"
        if ahead:
            verdict = self._backfill(subqueue, position, minimum, ahead)
            if verdict != "next_subqueue":
                return verdict
        reservation = Reservation(index, live, need, minimum._replace(kinds=open_kinds), self._now)
        self._ask_for_moves(reservation)
        # While layout may still open a place by moving jobs, nobody is preempted for this one.
        if not live.job.asking:
            for need in needs:
                if make_room(self._context, self._preemption_rules, live, need, minimum):
                    self._claims += 1
                    return "served"
        self._reservations.append(reservation)
        if self._defragment and (by_moves := DefragReservation.alongside(reservation)):
            self._reservations.append(by_moves)
        # A lending reservation leaves its devices open to other jobs. Those behind in this subqueue
        # make the same request, so they would find no room either, and are not tried.
        return "next_subqueue" if reservation.lends and subqueue.time_sliced else "next_job"

    def _backfill(
        self, subqueue: Subqueue, position: int, minimum: MinimumSize, ahead: list[Reservation]
    ) -> _Verdict:
        """Start a job before those that have the reservations `ahead`, if it delays none."""
        index, live, need = self._index, subqueue.job_at(position), subqueue.request.need
        if not (has_room(index.capacity, live, need, minimum) and all(r.backfill for r in ahead)):
            return "next_subqueue"
        if not self._context.may_plan(live):
            return "next_job"
        # The job would run past these shadow times, so it may take only what they can spare.
        outlasted = [r for r in ahead if live.length_s > r.window]
        for high in dict.fromkeys((index.target(live), minimum.workers)):
            if shares := self._find_spare_shares(live, need, minimum.workers, high, outlasted):
                # A job that got in by ending before a shadow time has promised to end by then.
                promised = None if outlasted == ahead else self._now + live.length_s
                self._start(live, shares, ahead[0].live, promised)
                return "served"
        # The jobs behind make the same request, so only one that ends sooner could do better.
        window = max((r.window for r in outlasted), default=0)
        for later in range(position + 1, len(subqueue.items)) if window else ():
            if subqueue.job_at(later).length_s <= window:
                return _SkipTo(later)
        return "next_subqueue"

    def _find_spare_shares(
        self, live: LiveJob, need: Need, low: int, high: int, reservations: list[Reservation]
    ) -> Shares | None:
        """Shares that all these reservations can spare.

        It tries the best placement, and then the best one away from the reserved hosts.
        """
        fleet, avoid = self._index.fleet, set[str]()
        least = fleet.demand(need, low)
        attempt = _Attempt(need, low, high, live.quota_queue, tuple(reservations))
        if attempt in self._too_large or not all(
            reservation.may_spare(need, least) for reservation in reservations
        ):
            return None
        for _ in range(2):
            shares = self._context.find(live, need, low, high, avoid)
            if shares is None:
                break
            devices = fleet.devices(shares)
            if all(reservation.can_spare(live, shares, devices) for reservation in reservations):
                for reservation in reservations:
                    reservation.deduct(live, shares, devices)
                return shares
            avoid = avoid.union(*(reservation.hosts() for reservation in reservations))
        self._too_large.add(attempt)
        return None

    def _ask_for_moves(self, reservation: Reservation) -> None:
        """Ask layout to move running jobs, if only fragmentation keeps this job waiting.

        Until layout answers, nothing is backfilled into the chips that the moves would need.
        """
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


def _claims_first(live: LiveJob) -> tuple[bool, int]:
    return not live.job.claim, live.job.number
