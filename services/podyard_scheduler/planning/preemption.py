"""Making room: the cheapest cuts that really let a job start, and keeping that room for it."""

from itertools import groupby
from typing import NamedTuple

from podyard_scheduler.planning.backfill import has_room, room_soon
from podyard_scheduler.planning.context import Grants, largest, workers
from podyard_scheduler.planning.victims import WORDING, Victim, Victims
from podyard_scheduler.state.capacity import Room
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import Ask, Entry
from podyard_shared.fleet import Need

#: What stopping a job costs at the least, in seconds of its devices.
_RESTART_S = 60.0
#: How often to look again after a set of victims that the rules do not allow together.
_ATTEMPTS = 8


class _Piece(NamedTuple):
    """Shares that can be taken from a job as one."""

    #: Jobs that agreed to yield go before others, and among either, shrinking before stopping.
    tier: tuple[bool, bool, int]
    cost: float
    victim: Victim
    shares: Shares


def make_room(grants: Grants, rules: Victims, head: Entry, need: Need, ask: Ask) -> bool:
    """Whether room is on its way for the job, and claimed."""
    board = grants.board
    victims = rules.of(head, ask.devices)
    if not victims:
        return False
    free = board.fleet.free() + head.job.devices
    free += sum(board.fleet.devices(entry.footprint) for entry in board.releasing.values())
    if need.percent == 100 and free + sum(v.entry.job.devices for v in victims) < ask.devices:
        return False
    room = _room_for(grants, head)
    for _ in range(_ATTEMPTS):
        plan = _plan(grants, room.copy(), head, need, ask, victims)
        if plan is None:
            return False
        shares, kept = plan
        cuts = [(v, v.entry.job.devices - board.fleet.devices(rest)) for v, rest in kept]
        if (spared := rules.overstepped(head, ask.devices, cuts)) is None:
            _carry_out(grants, head, shares, kept)
            return bool(head.job.claim)
        victims = [victim for victim in victims if victim is not spared]
    return False


def _room_for(grants: Grants, head: Entry) -> Room:
    """The room that there will soon be, less what is being cleared for other jobs."""
    board, room = grants.board, room_soon(grants.board)
    for other in board.urgent.values():
        if other.job.claim and other is not head:
            room.fleet.give(other.job.shares)
            room.fleet.take(other.job.claimed_shares)
    room.fleet.give(head.job.shares)
    room.count(head.charged, -head.job.devices)
    return room


def _plan(
    grants: Grants, room: Room, head: Entry, need: Need, ask: Ask, victims: list[Victim]
) -> tuple[Shares, list[tuple[Victim, Shares]]] | None:
    """The job's shares, and what each job that loses any is left with."""
    chosen = _choose(grants, room, head, need, ask, victims)
    if chosen is None:
        return None
    for piece in chosen:
        _free(room, piece.victim.entry, piece.shares)
    room.fleet.take(head.job.shares)
    shares = room.fleet.find(need, ask.workers, head.job.shares)
    room.fleet.give(head.job.shares)
    if shares is None or room.fleet.devices(shares) > room.headroom(head.charged):
        return None
    _occupy(room, head, shares)
    # Hand back all that turned out not to be needed, the dearest first.
    taken: dict[Victim, Shares] = {}
    for piece in sorted(chosen, key=lambda piece: piece[:2], reverse=True):
        taken[piece.victim] = taken.get(piece.victim, ()) + piece.shares
    kept = []
    for victim, lost in taken.items():
        job = victim.entry.job
        _free(room, victim.entry, tuple(share for share in job.shares if share not in lost))
        rest = _remains(grants, room, victim.entry, head)
        _occupy(room, victim.entry, rest)
        if rest != job.shares:
            kept.append((victim, rest))
    if any(victim.ground == "idle" and not rest for victim, rest in kept):
        return None
    return shares, kept


def _choose(
    grants: Grants, room: Room, head: Entry, need: Need, ask: Ask, victims: list[Victim]
) -> list[_Piece] | None:
    """Look no further than the first tier with which the job would fit."""
    if has_room(room, head, need, ask):
        return []
    pieces = sorted((p for v in victims for p in _pieces(grants, v)), key=lambda piece: piece[:2])
    trial, offered, costs = room.copy(), list[_Piece](), list[float]()
    for _, tier in groupby(pieces, key=lambda piece: piece.tier):
        costs = [cost / 1000 for cost in costs]
        for piece in tier:
            _free(trial, piece.victim.entry, piece.shares)
            offered.append(piece)
            costs.append(piece.cost)
        if has_room(trial, head, need, ask):
            break
    else:
        return None
    holdings = {number: piece.shares for number, piece in enumerate(offered)}
    numbers = room.fleet.cheapest_victims(need, ask.workers, holdings, dict(enumerate(costs)))
    if numbers is None:
        return None
    chosen = [offered[number] for number in numbers]
    if ask.devices > room.headroom(head.charged):
        # It lacks quota too, which any device of its own queue, or under the cap, gives back.
        trial = room.copy()
        for piece in chosen:
            _free(trial, piece.victim.entry, piece.shares)
        for number, piece in enumerate(offered):
            if ask.devices > trial.headroom(head.charged) and number not in numbers:
                _free(trial, piece.victim.entry, piece.shares)
                chosen.append(piece)
    return chosen


def _pieces(grants: Grants, victim: Victim) -> list[_Piece]:
    job, fleet = victim.entry.job, grants.board.fleet
    forced = victim.ground not in ("preemptible", "idle", "overrun")
    each = job.devices / len(job.shares)
    core, pieces = job.shares, []
    if len(job.shares) > job.min_workers:
        core = job.shares[: job.min_workers]
        if fleet.sizes(victim.entry.shape.need):
            elsewhere = grants.board.state.hosts.keys() - {share.host for share in job.shares}
            need = victim.entry.shape.need
            core = fleet.find(need, job.min_workers, job.shares, elsewhere) or job.shares
        tier = forced, False, victim.standing
        pieces = [_Piece(tier, each, victim, (s,)) for s in job.shares if s not in core]
    if victim.ground != "idle":
        lost_s = 0 if job.spec.can_resume or not job.runs else grants.now - job.run_began
        cost = job.devices * (_RESTART_S + lost_s + (0 if job.spec.can_resume else _RESTART_S))
        if victim.ground == "service":
            # Its aim is the least delay over all jobs, so it stops as few as it can.
            cost = _RESTART_S + job.devices / 1000
        # Of two equal jobs, the younger gives way.
        cost *= 1 + 1e-3 / job.number
        pieces.append(_Piece((forced, True, victim.standing), cost, victim, core))
    return pieces


def _remains(grants: Grants, room: Room, entry: Entry, head: Entry) -> Shares:
    """The most of a job's own shares that it can go on with."""
    job, need = entry.job, entry.shape.need
    free = tuple(share for share in job.shares if room.fleet.is_free([share]))
    allowed = room.cap - room.held
    if entry.charged is head.charged:
        allowed = room.headroom(entry.charged)
    most = int(min(len(free), allowed / job.devices * len(job.shares) + 1e-9))
    if most == len(job.shares):
        return job.shares
    if not job.runs:
        return free[: max(0, most)]
    if most < job.min_workers:
        return ()
    elsewhere = grants.board.state.hosts.keys() - {share.host for share in free}
    room.fleet.take(free)
    size = largest(room.fleet, job, need, job.min_workers, most, free, elsewhere)
    rest = room.fleet.find(need, size, free, elsewhere) if size else None
    room.fleet.give(free)
    return rest or ()


def _carry_out(
    grants: Grants, head: Entry, shares: Shares, kept: list[tuple[Victim, Shares]]
) -> None:
    job_id = head.job.job_id
    for victim, rest in kept:
        entry, why = victim.entry, f"for {job_id}: {WORDING[victim.ground]}"
        if rest:
            sizes = f"from {len(entry.job.shares)} to {workers(len(rest))}"
            grants.allocate(entry, rest, "preempted", f"shrunk {sizes} {why}")
        else:
            grants.revoke(entry, "preempted", f"preempted {why}")
    if kept:
        grants.claim(head, shares)


def _free(room: Room, entry: Entry, shares: Shares) -> None:
    room.fleet.give(shares)
    room.count(entry.charged, -room.fleet.devices(shares))


def _occupy(room: Room, entry: Entry, shares: Shares) -> None:
    room.fleet.take(shares)
    room.count(entry.charged, room.fleet.devices(shares))
