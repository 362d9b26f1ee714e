"""Preemption: taking the cheapest set of devices that really lets a job start.

`preemption_rules` says whom a job may take from. This module chooses among those victims, shrinks
or stops them, and claims the hosts so that no other job gets them first.
"""

from itertools import groupby
from operator import attrgetter
from typing import NamedTuple

from podyard_scheduler.planning.backfill import capacity_after_releases, has_room
from podyard_scheduler.planning.context import SchedulingContext, largest
from podyard_scheduler.planning.preemption_rules import WORDING, PreemptionRules, Victim
from podyard_scheduler.state.capacity import Capacity
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob, MinimumSize
from podyard_scheduler.wording import workers
from podyard_shared.fleet import Need

#: The least that stopping a job costs, in seconds of its devices.
_RESTART_S = 60.0
#: How many sets of victims are tried. The rules may forbid a set though they allow each of its
#: jobs.
_ATTEMPTS = 8
#: Devices of an earlier tier count this many times less, so they are used up first.
_EARLIER_TIER_DISCOUNT = 1000
#: These only break ties between victims: the smaller job gives way, and then the younger.
_SIZE_TIE_BREAK_DIVISOR = 1000
_AGE_TIE_BREAK = 1e-3


class _Tier(NamedTuple):
    """Candidates are tried tier by tier, in the order in which these tuples sort."""

    #: False for a job that runs on condition that it gives way.
    forced: bool
    #: False if the job only shrinks.
    stops: bool
    standing: int


class _Plan(NamedTuple):
    """One way to make room for a job."""

    shares: Shares
    #: Each victim that loses any shares, with those that it keeps.
    kept: list[tuple[Victim, Shares]]


class _Candidate(NamedTuple):
    """Shares that can be taken from a victim together, and what that costs."""

    tier: _Tier
    cost: float
    victim: Victim
    shares: Shares


_cheapest_first = attrgetter("tier", "cost")


def make_room(
    context: SchedulingContext,
    rules: PreemptionRules,
    head: LiveJob,
    need: Need,
    minimum: MinimumSize,
) -> bool:
    """Preempt for `head` if that lets it start. Returns whether it now has a claim."""
    index = context.index
    victims = rules.victims_for(head, minimum.devices)
    if not victims:
        return False
    free = index.fleet.free() + head.job.devices
    free += sum(index.fleet.devices(live.footprint) for live in index.releasing.values())
    if need.percent == 100 and free + sum(v.live.job.devices for v in victims) < minimum.devices:
        return False
    capacity = _capacity_for(context, head)
    for _ in range(_ATTEMPTS):
        after = capacity.copy()
        plan = _plan(context, after, head, need, minimum, victims)
        if plan is None:
            return False
        shares, kept = plan
        losses = [(v, v.live.job.devices - index.fleet.devices(rest)) for v, rest in kept]
        if (spared := rules.first_overstepped(head, minimum.devices, losses)) is None:
            if rules.is_worth_idling(head, [victim for victim, rest in kept if not rest], after):
                _carry_out(context, head, shares, kept)
            return bool(head.job.claim)
        victims = [victim for victim in victims if victim is not spared]
    return False


def _capacity_for(context: SchedulingContext, head: LiveJob) -> Capacity:
    """The capacity once releasing shares are free, less what other jobs have claimed."""
    index, capacity = context.index, capacity_after_releases(context.index)
    for other in index.urgent.values():
        if other.job.claim and other is not head:
            capacity.fleet.give(other.job.shares)
            capacity.fleet.take(other.job.claimed_shares)
    capacity.fleet.give(head.job.shares)
    capacity.count(head.quota_queue, -head.job.devices)
    return capacity


def _plan(
    context: SchedulingContext,
    capacity: Capacity,
    head: LiveJob,
    need: Need,
    minimum: MinimumSize,
    victims: list[Victim],
) -> _Plan | None:
    """Find where `head` would run and what its victims would keep. It changes `capacity`."""
    chosen = _choose(context, capacity, head, need, minimum, victims)
    if chosen is None:
        return None
    for candidate in chosen:
        _free(capacity, candidate.victim.live, candidate.shares)
    capacity.fleet.take(head.job.shares)
    shares = capacity.fleet.find(need, minimum.workers, head.job.shares)
    capacity.fleet.give(head.job.shares)
    if shares is None or capacity.fleet.devices(shares) > capacity.headroom(head.quota_queue):
        return None
    _occupy(capacity, head, shares)
    # Each victim gets back what turned out not to be needed, the costliest victim first.
    taken: dict[Victim, Shares] = {}
    for candidate in sorted(chosen, key=_cheapest_first, reverse=True):
        taken[candidate.victim] = taken.get(candidate.victim, ()) + candidate.shares
    kept = []
    for victim, lost in taken.items():
        job = victim.live.job
        _free(capacity, victim.live, tuple(share for share in job.shares if share not in lost))
        rest = _remains(context, capacity, victim.live, head)
        _occupy(capacity, victim.live, rest)
        if rest != job.shares:
            kept.append((victim, rest))
    if any(victim.ground == "idle" and not rest for victim, rest in kept):
        return None
    return _Plan(shares, kept)


def _choose(
    context: SchedulingContext,
    capacity: Capacity,
    head: LiveJob,
    need: Need,
    minimum: MinimumSize,
    victims: list[Victim],
) -> list[_Candidate] | None:
    """The cheapest candidates to take, from no more tiers than `head` needs in order to fit."""
    if has_room(capacity, head, need, minimum):
        return []
    candidates = sorted((p for v in victims for p in _candidates(context, v)), key=_cheapest_first)
    trial, offered, costs = capacity.copy(), list[_Candidate](), list[float]()
    for _, tier in groupby(candidates, key=lambda candidate: candidate.tier):
        costs = [cost / _EARLIER_TIER_DISCOUNT for cost in costs]
        for candidate in tier:
            _free(trial, candidate.victim.live, candidate.shares)
            offered.append(candidate)
            costs.append(candidate.cost)
        if has_room(trial, head, need, minimum):
            break
    else:
        return None
    holdings = {number: candidate.shares for number, candidate in enumerate(offered)}
    numbers = capacity.fleet.cheapest_victims(
        need, minimum.workers, holdings, dict(enumerate(costs))
    )
    if numbers is None:
        return None
    chosen = [offered[number] for number in numbers]
    if minimum.devices > capacity.headroom(head.quota_queue):
        # The job also lacks quota, or room under the pool's cap. Devices anywhere give that back,
        # so more are taken until it has enough.
        trial = capacity.copy()
        for candidate in chosen:
            _free(trial, candidate.victim.live, candidate.shares)
        for number, candidate in enumerate(offered):
            if minimum.devices > trial.headroom(head.quota_queue) and number not in numbers:
                _free(trial, candidate.victim.live, candidate.shares)
                chosen.append(candidate)
    return chosen


def _candidates(context: SchedulingContext, victim: Victim) -> list[_Candidate]:
    """What can be taken from a victim: each share above its minimum size, and then the rest."""
    job, fleet = victim.live.job, context.index.fleet
    forced = victim.ground not in ("preemptible", "idle", "overrun")
    per_share = job.devices / len(job.shares)
    essential, candidates = job.shares, []
    if len(job.shares) > job.min_workers:
        essential = job.shares[: job.min_workers]
        if fleet.sizes(victim.live.request.need):
            elsewhere = context.index.state.hosts.keys() - {share.host for share in job.shares}
            need = victim.live.request.need
            essential = fleet.find(need, job.min_workers, job.shares, elsewhere) or job.shares
        tier = _Tier(forced, stops=False, standing=victim.standing)
        candidates = [
            _Candidate(tier, per_share, victim, (s,)) for s in job.shares if s not in essential
        ]
    if victim.ground != "idle":
        lost_s = 0 if job.spec.can_resume or not job.runs else context.now - job.run_began
        cost = job.devices * (_RESTART_S + lost_s + (0 if job.spec.can_resume else _RESTART_S))
        if victim.ground == "service":
            # `least_served` aims at the least delay over all jobs, so it stops as few as it can.
            cost = _RESTART_S + job.devices / _SIZE_TIE_BREAK_DIVISOR
        cost *= 1 + _AGE_TIE_BREAK / job.number
        tier = _Tier(forced, stops=True, standing=victim.standing)
        candidates.append(_Candidate(tier, cost, victim, essential))
    return candidates


def _remains(
    context: SchedulingContext, capacity: Capacity, live: LiveJob, head: LiveJob
) -> Shares:
    """The largest part of a victim's shares that it can go on with; none if it must stop."""
    job, need = live.job, live.request.need
    with capacity.fleet.staying_on(job.shares):
        free = tuple(share for share in job.shares if capacity.fleet.is_free([share]))
    allowed = capacity.cap - capacity.held
    if live.quota_queue is head.quota_queue:
        allowed = capacity.headroom(live.quota_queue)
    most = int(min(len(free), allowed / job.devices * len(job.shares) + 1e-9))
    if most == len(job.shares):
        return job.shares
    if not job.runs:
        return free[: max(0, most)]
    if most < job.min_workers:
        return ()
    elsewhere = context.index.state.hosts.keys() - {share.host for share in free}
    capacity.fleet.take(free)
    size = largest(capacity.fleet, job, need, job.min_workers, most, free, elsewhere)
    rest = capacity.fleet.find(need, size, free, elsewhere) if size else None
    capacity.fleet.give(free)
    return rest or ()


def _carry_out(
    context: SchedulingContext, head: LiveJob, shares: Shares, kept: list[tuple[Victim, Shares]]
) -> None:
    job_id = head.job.job_id
    for victim, rest in kept:
        live, why = victim.live, f"for {job_id}: {WORDING[victim.ground]}"
        if rest:
            sizes = f"from {len(live.job.shares)} to {workers(len(rest))}"
            context.allocate(live, rest, "preempted", f"shrunk {sizes} {why}")
        else:
            context.revoke(live, "preempted", f"preempted {why}")
    if kept:
        context.claim(head, shares)


def _free(capacity: Capacity, live: LiveJob, shares: Shares) -> None:
    capacity.fleet.give(shares)
    capacity.count(live.quota_queue, -capacity.fleet.devices(shares))


def _occupy(capacity: Capacity, live: LiveJob, shares: Shares) -> None:
    capacity.fleet.take(shares)
    capacity.count(live.quota_queue, capacity.fleet.devices(shares))
