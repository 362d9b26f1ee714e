"""One scheduling pass. The service, the simulator and the forecasts all run this."""

import heapq
import math

from podyard_proto.parsing import format_duration
from podyard_proto.scheduler import Blocked, Claimed, Promoted
from podyard_scheduler.planning import sizing
from podyard_scheduler.planning.backfill import Hold, HoldByMoves, has_room, room_soon
from podyard_scheduler.planning.context import Grants, workers
from podyard_scheduler.planning.order import Order
from podyard_scheduler.planning.preemption import make_room
from podyard_scheduler.planning.victims import Victims
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import Ask, Entry, Lane
from podyard_shared.fleet import Need

#: Making room is the slow part of a pass. The rest falls to the next, which is due at once.
_CLAIMS_PER_PASS = 3


class Planner:
    def __init__(self, grants: Grants, defragment: bool) -> None:
        self._grants, self._board, self._now = grants, grants.board, grants.now
        self._defragment = defragment
        self._holds: list[Hold] = []
        self._victims = Victims(grants)
        self._claims = 0
        #: What has already failed to fit beside some holds. Their room only shrinks in a pass.
        self._too_large: set[tuple[Need, int, int, Queue | None, tuple[Hold, ...]]] = set()

    @property
    def _is_spent(self) -> bool:
        return self._claims >= _CLAIMS_PER_PASS

    def run(self) -> list[Hold]:
        """Returns the room that is kept for the jobs that are next."""
        board, grants = self._board, self._grants
        board.dirty, board.wake_at = False, math.inf
        # 1. Jobs leave hosts that are not usable.
        if board.hosts_changed:
            board.hosts_changed = False
            sizing.repair(grants)
        # 2. Jobs that lost hosts, or for which room was made, go before all others.
        for entry in sorted(board.urgent.values(), key=lambda e: (not e.job.claim, e.job.number)):
            self._serve_urgent(entry)
        if board.restless:
            sizing.adjust(grants)
        # 3. The queues, and after them the preemptible jobs.
        if board.starving:
            self._promote()
        for spare in (False, True) if board.lanes else ():
            if lanes := [lane for lane in board.lanes.values() if lane.spare == spare]:
                self._walk(lanes)
        # 4. Elastic jobs grow into what is left.
        board.dirty |= self._is_spent
        if board.restless and not self._is_spent:
            sizing.grow(grants, self._holds)
        if board.starving and board.lanes:
            grants.wake(board.starving[0][0])
        return self._holds

    def _promote(self) -> None:
        board, limit = self._board, self._board.state.settings.starvation_limit
        while board.starving:
            due, job_id = board.starving[0]
            entry = board.entries.get(job_id)
            if entry and entry.lane and not entry.job.promoted:
                if entry.job.since + limit <= self._now:
                    self._grants.emit(Promoted(job_id))
                    continue
                if entry.job.since + limit == due:
                    return
            heapq.heappop(board.starving)

    def _serve_urgent(self, entry: Entry) -> None:
        board, grants, job = self._board, self._grants, entry.job
        need, ask = entry.shape.need, board.ask(entry.shape)
        if not grants.may_plan(entry):
            return
        if shares := grants.find(entry, need, ask.workers, board.target(entry)):
            if job.is_short and job.started_at is not None:
                reason = f"hosts are free again, so it goes on with {workers(len(shares))}"
                grants.allocate(entry, shares, "repaired", reason)
            else:
                self._start(entry, shares)
            return
        if job.claim:
            if self._is_clearing(entry):
                return
            grants.emit(Claimed(job.job_id, ()))
        if job.is_short and ask.kinds:
            if room := sizing.break_deadlock(grants, entry):
                grants.claim(entry, room)
            elif not make_room(grants, self._victims, entry, need, ask):
                self._holds.append(Hold(board, entry, need, ask, self._now))

    def _is_clearing(self, entry: Entry) -> bool:
        """Whether anything on the hosts that the job claims has yet to be given back."""
        hosts = set(entry.job.claim)
        return any(
            share.host in hosts and share not in other.job.shares
            for other in self._board.releasing.values()
            for share in other.footprint
        )

    def _walk(self, lanes: list[Lane]) -> None:
        board, order = self._board, Order(self._board, lanes, self._now)
        earlier, shapes, version = len(self._holds), None, -1
        while not self._is_spent and (turn := order.first()):
            onward = self._consider(*turn)
            if onward is None:
                order.drop()
            else:
                order.advance(onward)
            if version == board.version:
                continue
            # Behind a hold that binds everybody, only what fits now is worth a look.
            if bars := [hold for hold in self._holds[earlier:] if hold.binds_all]:
                if not all(hold.backfill for hold in bars):
                    return
                before = shapes or {lane.shape for lane in lanes}
                shapes = {s for s in before if board.fleet.fits(s.need, board.ask(s).workers)}
                if not shapes:
                    return
                if shapes != before:
                    order.keep(shapes)
                version = board.version

    def _consider(self, lane: Lane, index: int) -> int | None:
        """Start a job if it may. Returns where to go on in its lane, if anywhere."""
        board, entry = self._board, lane.items[index][1]
        need, ask = lane.shape.need, board.ask(lane.shape)
        holds = [h for h in self._holds if h.binds(entry) and not h.kinds.isdisjoint(ask.kinds)]
        open_kinds = ask.kinds.difference(*[hold.kinds for hold in holds]) if holds else ask.kinds
        if not open_kinds:
            return self._backfill(lane, index, ask, holds) if holds else None
        if ask.devices > min(board.room.cap, lane.queue.limit if entry.charged else math.inf):
            return None
        if not self._grants.may_plan(entry):
            return index + 1
        needs = [need.on(kind) for kind in sorted(open_kinds)] if holds else [need]
        for need in needs:
            if (entry.footprint or board.fleet.fits(need, ask.workers)) and (
                shares := self._grants.find(entry, need, ask.workers, board.target(entry))
            ):
                self._start(entry, shares)
                return index
        if holds:
            onward = self._backfill(lane, index, ask, holds)
            if onward is not None:
                return onward
        hold = Hold(board, entry, need, ask._replace(kinds=open_kinds), self._now)
        self._ask_for_moves(hold)
        if not entry.job.asking:
            for need in needs:
                if make_room(self._grants, self._victims, entry, need, ask):
                    self._claims += 1
                    return index
        self._holds.append(hold)
        if self._defragment and (by_moves := HoldByMoves.beside(hold)):
            self._holds.append(by_moves)
        return None if hold.lends and lane.sliced else index + 1

    def _backfill(self, lane: Lane, index: int, ask: Ask, holds: list[Hold]) -> int | None:
        board, entry, need = self._board, lane.items[index][1], lane.shape.need
        if not (has_room(board.room, entry, need, ask) and all(h.backfill for h in holds)):
            return None
        if not self._grants.may_plan(entry):
            return index + 1
        # It runs beyond the start of these jobs, so it must leave them their room.
        outlasted = [hold for hold in holds if entry.length_s > hold.window]
        for high in dict.fromkeys((board.target(entry), ask.workers)):
            if shares := self._beside(entry, need, ask.workers, high, outlasted):
                promised = None if outlasted == holds else self._now + entry.length_s
                self._start(entry, shares, holds[0].entry, promised)
                return index
        # Its like would fare no better, unless they end in time.
        window = max((hold.window for hold in outlasted), default=0)
        for later in range(index + 1, len(lane.items)) if window else ():
            if lane.items[later][1].length_s <= window:
                return later
        return None

    def _beside(
        self, entry: Entry, need: Need, low: int, high: int, holds: list[Hold]
    ) -> Shares | None:
        """Shares that delay none of these jobs: the best, else the best off their hosts."""
        fleet, avoid = self._board.fleet, set[str]()
        least = fleet.demand(need, low)
        attempt = need, low, high, entry.charged, tuple(holds)
        if attempt in self._too_large or not all(hold.could_spare(need, least) for hold in holds):
            return None
        for _ in range(2):
            shares = self._grants.find(entry, need, low, high, avoid)
            if shares is None:
                break
            devices = fleet.devices(shares)
            if all(hold.spares(entry, shares, devices) for hold in holds):
                for hold in holds:
                    hold.concede(entry, shares, devices)
                return shares
            avoid = avoid.union(*(hold.hosts() for hold in holds))
        self._too_large.add(attempt)
        return None

    def _ask_for_moves(self, hold: Hold) -> None:
        board, entry, ask = self._board, hold.entry, hold.ask
        if (
            self._defragment
            and not entry.job.asking
            and entry.asked_at != board.version
            and ask.devices <= min(board.fleet.free(), board.room.headroom(entry.charged))
            and (shortfall := board.fleet.shortfall(hold.need, ask.workers))
            and shortfall.resource == "fragmentation"
            and not room_soon(board).fleet.fits(hold.need, ask.workers)
        ):
            entry.asked_at = board.version
            job = entry.job
            self._grants.emit(Blocked(job.job_id, job.spec, ask.workers, hold.window or None))
        if entry.job.asking:
            hold.backfill = hold.lends = False

    def _start(
        self,
        entry: Entry,
        shares: Shares,
        ahead_of: Entry | None = None,
        promised_end: float | None = None,
    ) -> None:
        job, target = entry.job, self._board.target(entry)
        reason = f"{'resumes' if job.allocation else 'starts'} on {workers(len(shares))}"
        if len(shares) < target:
            reason += f", as there is no room for {target}"
        if ahead_of:
            reason += f", ahead of {ahead_of.job.job_id}, which it does not delay"
        if promised_end:
            reason += f" if it ends within {format_duration(entry.length_s)}"
        self._grants.allocate(entry, shares, "started", reason, promised_end)
