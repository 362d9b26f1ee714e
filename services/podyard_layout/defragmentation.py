"""Defragmentation: moves that open a box for a waiting job.

Layout only proposes them. Gains and costs are in device-seconds.
"""

import math
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from podyard_layout.ledger import Ledger
from podyard_layout.move_rules import MoveRules
from podyard_proto.inventory import Share
from podyard_proto.layout import Move, MovesProposed
from podyard_proto.parsing import format_duration
from podyard_proto.scheduler import Blocked
from podyard_shared.fleet import Fleet, Need
from podyard_shared.fleet.cheapest_victims import VictimSearch
from podyard_shared.settings.layout import LayoutSettings
from podyard_shared.wording import counted

#: The wait that is assumed where nothing says when the jobs in the way will end.
UNKNOWN_WAIT_S = 3600.0

#: The search is bounded: this many places are tried for a box, and this many in all.
_PLACES_PER_BOX = 8
_PLACES = 64


class _MovePlan(NamedTuple):
    """Moves that make room for a job: the fleet after them, each job's new shares, and the room."""

    fleet: Fleet
    moves: dict[str, tuple[Share, ...]]
    room: tuple[Share, ...]


class Optimizer:
    """One bounded search for moves that gain more than they cost. It leaves the ledger as it is."""

    def __init__(self, ledger: Ledger, settings: LayoutSettings, now: float) -> None:
        self._ledger, self._settings, self._now = ledger, settings, now
        self._jobs = ledger.state.jobs
        self._rules = MoveRules(ledger, settings, now)
        self._tries = _PLACES

    def open_box(self, blocked: Blocked) -> MovesProposed:
        """The moves that would let a blocked job start; or none, with the reason."""

        def decline(reason: str) -> MovesProposed:
            return MovesProposed(blocked.job_id, (), (), reason, self._now)

        if not self._settings.optimize:
            return decline("moves are switched off")
        fleet, need = self._ledger.fleet, Need.of(blocked.spec, self._settings.placement)
        soon = self._soon(blocked.job_id)
        movable = {
            j for j, h in self._jobs.items() if j != blocked.job_id and self._rules.may_move(h)
        }
        plan = self._open(soon, need, blocked.workers, movable, {}, math.inf)
        if plan is None:
            return decline(
                "no move would open a box; a job moves only if it can resume, is not exclusive "
                f"and has not moved for {format_duration(self._settings.move_cooldown)}"
            )
        wait = UNKNOWN_WAIT_S if blocked.wait_s is None else blocked.wait_s
        gain = wait * fleet.devices(plan.room)
        cost = self._settings.move_cost * sum(map(fleet.devices, plan.moves.values()))
        if gain <= cost:
            return decline(
                f"moving {counted(len(plan.moves), 'job')} would cost {cost:,.0f} device-seconds "
                f"and save {gain:,.0f}"
            )
        moves = tuple(self._ready(plan))
        if not moves:
            return decline("it waits for chips that are being released")
        reason = f"moves to open a box for {blocked.job_id}"
        return MovesProposed(blocked.job_id, moves, plan.room, reason, self._now)

    def _open(
        self,
        fleet: Fleet,
        need: Need,
        workers: int,
        movable: set[str],
        moved: dict[str, tuple[Share, ...]],
        smaller_than: float,
    ) -> _MovePlan | None:
        """The plan with the fewest moves that gives a job its room. `fleet` is left as it is."""
        if room := fleet.find(need, workers):
            fleet = fleet.copy()
            fleet.take(room)
            return _MovePlan(fleet, moved, room)
        sizes = {job: fleet.devices(self._jobs[job].shares) for job in self._jobs if job in movable}
        holdings = {job: self._jobs[job].shares for job in sizes if sizes[job] < smaller_than}
        # These costs prefer the fewest jobs, and among as many jobs, the smallest.
        scale = sum(sizes.values()) + 1
        search = VictimSearch(fleet, holdings, {job: 1 + sizes[job] / scale for job in holdings})
        best: _MovePlan | None = None
        for going in islice(search.cheapest_first(need, workers), _PLACES_PER_BOX):
            if self._tries <= 0 or (best and len(best.moves) <= len(moved) + len(going)):
                break
            self._tries -= 1
            going.sort(key=lambda job: -sizes[job])
            plan = self._clear(fleet.copy(), need, workers, going, movable.difference(going), moved)
            if plan and (best is None or len(plan.moves) < len(best.moves)):
                best = plan
        return best

    def _clear(
        self,
        fleet: Fleet,
        need: Need,
        workers: int,
        going: list[str],
        movable: set[str],
        moved: dict[str, tuple[Share, ...]],
    ) -> _MovePlan | None:
        """Take the room that these jobs are in, and find each a place, if need be by more moves."""
        with fleet.without([share for job in going for share in self._jobs[job].shares]):
            room = fleet.find(need, workers)
        if room is None:
            return None
        fleet.take(room)
        for job in going:
            holding = self._jobs[job]
            old, its_need = holding.shares, self._rules.need(holding)
            if shares := fleet.find(its_need, len(old), old):
                fleet.take(shares)
            else:
                # Only smaller jobs make way, so no two jobs ever wait for each other's place.
                others, size = movable.difference(moved), fleet.devices(old)
                plan = self._open(fleet, its_need, len(old), others, moved, size)
                if plan is None:
                    return None
                fleet, moved, shares = plan
            fleet.give(old)
            moved = {**moved, job: shares}
        return _MovePlan(fleet, moved, room)

    def _ready(self, plan: _MovePlan) -> Iterator[Move]:
        """The moves that need no other to be made first."""
        fleet = self._ledger.fleet
        for job_id, shares in plan.moves.items():
            holding = self._jobs[job_id]
            with fleet.without(holding.shares):
                is_free = fleet.is_free(shares)
            if is_free and set(shares) != set(holding.shares):
                yield Move(job_id, holding.allocation, shares)

    def _soon(self, waiting: str) -> Fleet:
        """The fleet as it will be once releasing shares, and the waiting job's own, are free."""
        fleet = self._ledger.fleet.copy()
        for job_id, holding in self._jobs.items():
            if holding.releasing or job_id == waiting:
                fleet.give(holding.claims())
                fleet.take(() if job_id == waiting else holding.shares)
        return fleet
