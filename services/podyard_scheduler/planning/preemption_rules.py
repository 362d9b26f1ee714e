"""Whom a waiting job may take devices from, and on what grounds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.planning.queue_and_user_turns import aged_level, within_quota
from podyard_scheduler.planning.sizing import cooldown_ends_at
from podyard_scheduler.state.capacity import LEVELS, Capacity
from podyard_scheduler.state.job_order import (
    SERVICE_RATIO,
    TOP_LEVEL,
    service_level,
    waiting_level,
)
from podyard_scheduler.state.live_job import LiveJob, ServiceLevel
from podyard_scheduler.state.run_times import GittinsRanks

Ground = Literal[
    "preemptible", "idle", "overrun", "reclaim", "rank", "priority", "fair", "fair_user", "service"
]

#: How each ground reads, after "preempted for j-4f2a: ".
WORDING: dict[Ground, str] = {
    "preemptible": "this job is preemptible",
    "idle": "this job grew into idle hosts",
    "overrun": "this job went ahead of it, and overran its estimate",
    "reclaim": "its queue reclaims the quota that this one borrowed",
    # "rank" holds between queues, and "priority" within one.
    "rank": "it has a higher priority",
    "priority": "it has a higher priority",
    "fair": "its queue is below its fair share",
    "fair_user": "its user is below their fair share",
    "service": "it has had fewer device-seconds, or has waited longer",
}


#: Service is read this far ahead, or rounding could put a change of level just out of reach.
_ROUNDING_MARGIN_S = 1e-3


class Victim(NamedTuple):
    """A running job that may be preempted, and the rule that allows it."""

    live: LiveJob
    ground: Ground
    #: Victims of a lower standing go first, whatever they cost.
    standing: int = 0


class PreemptionRules:
    """The rules of preemption, for one pass."""

    def __init__(self, context: SchedulingContext) -> None:
        self._context, self._index, self._now = context, context.index, context.now
        self._settings = context.index.state.settings

    def victims_for(self, head: LiveJob, devices: float) -> list[Victim]:
        """The jobs that `head` may take from, each judged as if it were the only victim."""
        if not head.quota_queue:
            return []
        found = {v.live.job.job_id: v for v in self._by_policy(head, devices)}
        found |= {v.live.job.job_id: v for v in self._yielding(head)}
        found.pop(head.job.job_id, None)
        return list(found.values())

    def first_overstepped(
        self, head: LiveJob, devices: float, losses: list[tuple[Victim, float]]
    ) -> Victim | None:
        """A victim that would lose more than its ground allows, given what the others lose.

        `losses` has the devices that each victim would lose. `None` means that the set is allowed.
        """
        lost: dict[str, float] = defaultdict(float)
        for victim, taken in sorted(losses, key=lambda victim_and_loss: victim_and_loss[1]):
            job = victim.live.job
            if not victim.live.quota_queue:
                continue
            user = f"{job.spec.queue}/{job.user}"
            if not self._allows(head, devices, victim, taken, lost[job.spec.queue], lost[user]):
                return victim
            lost[job.spec.queue] += taken
            lost[user] += taken
        return None

    def is_worth_idling(self, head: LiveJob, stopped: list[Victim], after: Capacity) -> bool:
        """Whether `head` has waited long enough to make up for the devices that a stop leaves idle.

        `after` is the capacity once `head` has started. Idle devices delay all the work to come,
        while the wait that a stop saves is unknown: room may come free at any moment. So, as in the
        ski-rental problem, the job waits until that has cost as much as the stop would.
        """
        jobs = [victim.live.job for victim in stopped if victim.ground == "service"]
        if not jobs or head.job.promoted or head.job.is_short:
            return True
        kind = jobs[0].kind
        freed = sum(job.devices for job in jobs)
        idle = min(freed, after.fleet.free(kind), after.headroom(head.quota_queue))
        if idle <= 0:
            return True
        pool = min(after.fleet.total(kind), after.cap, head.queue.limit)
        return self._context.is_due(head.job.since + self._settings.idle_patience * idle / pool)

    def _allows(
        self,
        head: LiveJob,
        devices: float,
        victim: Victim,
        taken: float,
        queue_lost: float = 0,
        user_lost: float = 0,
    ) -> bool:
        """Whether the victim's ground covers `taken`, on top of its queue's and user's losses.

        Fair share never leaves the victim with less than the taker. Otherwise the two would preempt
        each other for ever.
        """
        capacity, queue, ground = self._index.capacity, victim.live.queue, victim.ground
        if ground == "reclaim":
            return capacity.borrowed(queue) - queue_lost > 0
        if ground in ("rank", "fair") and capacity.borrowed(queue) - queue_lost < taken:
            return False
        if ground == "fair":
            taker = (capacity.used.get(head.queue.name, 0) + devices) / head.queue.weight
            return taker <= (capacity.used[queue.name] - queue_lost - taken) / queue.weight
        if ground == "fair_user":
            return self._held(head) + devices <= self._held(victim.live) - user_lost - taken
        return True

    def _held(self, live: LiveJob) -> float:
        """The devices that the job's user holds or has claimed in the job's queue."""
        job = live.job
        account = self._index.state.accounts.get(f"{job.spec.queue}/{job.user}")
        return (account.devices if account else 0) + sum(
            other.job.claimed_devices
            for other in self._index.urgent.values()
            if other.job.user == job.user and other.queue is live.queue
        )

    def _yielding(self, head: LiveJob) -> Iterator[Victim]:
        """Jobs that hold their devices on the understanding that they give way."""
        for live in self._index.yielding.values():
            job = live.job
            if not live.quota_queue:
                yield Victim(live, "preemptible")
            elif (
                job.promised_end is not None
                and job.number > head.job.number
                and job.spec.can_resume
                and job.spec.reservation != "exclusive"
                and self._context.is_due(job.promised_end)
            ):
                yield Victim(live, "overrun")
            elif (
                job.idle_only
                and len(job.shares) > job.min_workers
                and self._context.is_due(cooldown_ends_at(live))
            ):
                yield Victim(live, "idle")

    def _by_policy(self, head: LiveJob, devices: float) -> Iterator[Victim]:
        """Jobs that the queue's strategy, its quota or the policy between queues lets go."""
        index, queue = self._index, head.queue
        reclaims = bool(queue.quota) and within_quota(index, queue, devices)
        policy = self._settings.reservation_policy
        if queue.strategy == "least_served":
            own = waiting_level(head.job, index.state.settings), head.job.number
            for level, number, live in self._by_service:
                if (level, number) <= own:
                    break
                if (
                    live.queue is queue
                    and live.job.shares
                    and self._strategy_applies(head, live)
                    and not self._ends_sooner(live, head, devices)
                ):
                    yield Victim(live, "service", -level)
        if not (reclaims or policy != "first_come" or queue.strategy == "priority"):
            return
        for live in index.holders.values():
            if live.job.spec.reservation != "shared":
                continue
            ground = self._ground(head, live, reclaims)
            if ground is None:
                continue
            job = live.job
            ranked = ground in ("rank", "priority")
            victim = Victim(live, ground, LEVELS[job.spec.priority] if ranked else 0)
            least = job.devices / len(job.shares) if job.spec.elastic else job.devices
            if self._allows(head, devices, victim, least) and (
                ground not in ("fair", "fair_user") or self._may_interrupt(live)
            ):
                yield victim

    def _ground(self, head: LiveJob, live: LiveJob, reclaims: bool) -> Ground | None:
        index, policy = self._index, self._settings.reservation_policy
        outranks = LEVELS[head.job.spec.priority] > aged_level(
            index, live, LEVELS[live.job.spec.priority]
        )
        if live.queue is head.queue:
            if not self._strategy_applies(head, live):
                return "fair_user"
            return "priority" if head.queue.strategy == "priority" and outranks else None
        if reclaims:
            return "reclaim"
        if policy == "priority":
            theirs = aged_level(index, live, live.queue.level)
            above = head.queue.level > theirs or (head.queue.level == theirs and outranks)
            return "rank" if above else None
        return "fair" if policy == "fair" else None

    def _strategy_applies(self, head: LiveJob, live: LiveJob) -> bool:
        """Whether the queue's strategy decides between these two jobs.

        Under `fair` it decides only among one user's jobs, or it and fair share would undo each
        other's preemptions.
        """
        return self._settings.reservation_policy != "fair" or head.job.user == live.job.user

    def _may_interrupt(self, live: LiveJob) -> bool:
        job = live.job
        return job.spec.can_resume and self._context.is_due(job.protected_until)

    def _ends_sooner(self, live: LiveJob, head: LiveJob, devices: float) -> bool:
        """Whether a running job is likely to end sooner than `head` would, and for less service.

        Then a stop would add more delay than it saves. Without this, jobs of like length would take
        turns and all end late.
        """
        if head.job.promoted or head.job.is_short:
            return False
        job, ranks = live.job, self._ranks
        running, waiting = ranks.of(job, self._now), ranks.of(head.job, self._now)
        if running is None or waiting is None:
            return False
        if running > waiting or running * job.devices > waiting * devices:
            return False
        self._context.wake(ranks.changes_at(job, self._now))
        return True

    @cached_property
    def _ranks(self) -> GittinsRanks:
        return GittinsRanks(self._index.state.history)

    @cached_property
    def _by_service(self) -> list[tuple[int, int, LiveJob]]:
        """The jobs that `least_served` may stop, as (service level, submission number, job).

        The most served come first, and of those the youngest. This also asks for a pass at the next
        time that the list would change.
        """
        index, now, found = self._index, self._now, []
        quantum, soonest = self._settings.service_quantum, math.inf
        for live in index.holders.values():
            job = live.job
            if live.queue.strategy != "least_served":
                continue
            level, since, until = live.service_level
            if since != job.since or until <= now:
                if not (job.runs and job.can_be_sliced):
                    continue
                served = job.service(now)
                level = service_level(
                    served + _ROUNDING_MARGIN_S * job.devices, index.state.settings
                )
                until = now + (quantum * SERVICE_RATIO**level - served) / job.devices
                until = math.inf if level == TOP_LEVEL else until
                live.service_level = ServiceLevel(level, job.since, until)
            if job.protected_until > now:
                until = job.protected_until
            else:
                found.append((level, job.number, live))
            if until < soonest:
                soonest = until
        self._context.wake(soonest)
        found.sort(reverse=True)
        return found
