"""Whom a waiting job may take devices from, and on what grounds."""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Literal, NamedTuple

from podyard_scheduler.planning.context import Grants
from podyard_scheduler.planning.order import aged_level, within_quota
from podyard_scheduler.planning.sizing import cooled_at
from podyard_scheduler.state.capacity import LEVELS
from podyard_scheduler.state.index import SERVICE_RATIO, TOP_LEVEL
from podyard_scheduler.state.live_job import Entry

Ground = Literal[
    "preemptible", "idle", "overrun", "reclaim", "rank", "priority", "fair", "fair_user", "service"
]

#: How each ground reads, after "preempted for j-4f2a: ".
WORDING: dict[Ground, str] = {
    "preemptible": "this job is preemptible",
    "idle": "this job grew into idle hosts",
    "overrun": "this job went ahead of it, and overran its estimate",
    "reclaim": "its queue reclaims the quota that this one borrowed",
    "rank": "it has a higher priority",
    "priority": "it has a higher priority",
    "fair": "its queue is below its fair share",
    "fair_user": "its user is below their fair share",
    "service": "it has had fewer device-seconds, or has waited longer",
}


class Victim(NamedTuple):
    entry: Entry
    ground: Ground
    #: Victims of a lower standing go first, whatever they cost.
    standing: int = 0


class Victims:
    """The rules of preemption, for one pass."""

    def __init__(self, grants: Grants) -> None:
        self._grants, self._board, self._now = grants, grants.board, grants.now
        self._settings = grants.board.state.settings

    def of(self, head: Entry, devices: float) -> list[Victim]:
        """The jobs that `head` could each take from, alone."""
        if not head.charged:
            return []
        found = {v.entry.job.job_id: v for v in self._by_policy(head, devices)}
        found |= {v.entry.job.job_id: v for v in self._yielding(head)}
        found.pop(head.job.job_id, None)
        return list(found.values())

    def overstepped(
        self, head: Entry, devices: float, cuts: list[tuple[Victim, float]]
    ) -> Victim | None:
        """Of victims and what each would lose, one whose grounds do not stretch that far."""
        lost: dict[str, float] = defaultdict(float)
        for victim, taken in sorted(cuts, key=lambda cut: cut[1]):
            job = victim.entry.job
            if not victim.entry.charged:
                continue
            user = f"{job.spec.queue}/{job.user}"
            if not self._allows(head, devices, victim, taken, lost[job.spec.queue], lost[user]):
                return victim
            lost[job.spec.queue] += taken
            lost[user] += taken
        return None

    def _allows(
        self,
        head: Entry,
        devices: float,
        victim: Victim,
        taken: float,
        queue_lost: float = 0,
        user_lost: float = 0,
    ) -> bool:
        """Fair sharing never leaves the victim with less than the taker, so it comes to rest."""
        room, queue, ground = self._board.room, victim.entry.queue, victim.ground
        if ground == "reclaim":
            return room.borrowed(queue) - queue_lost > 0
        if ground in ("rank", "fair") and room.borrowed(queue) - queue_lost < taken:
            return False
        if ground == "fair":
            taker = (room.used.get(head.queue.name, 0) + devices) / head.queue.weight
            return taker <= (room.used[queue.name] - queue_lost - taken) / queue.weight
        if ground == "fair_user":
            return self._held(head) + devices <= self._held(victim.entry) - user_lost - taken
        return True

    def _held(self, entry: Entry) -> float:
        """By the job's user in its queue, with the room that is being made for them."""
        job = entry.job
        account = self._board.state.accounts.get(f"{job.spec.queue}/{job.user}")
        return (account.devices if account else 0) + sum(
            other.job.claimed_devices
            for other in self._board.urgent.values()
            if other.job.user == job.user and other.queue is entry.queue
        )

    def _yielding(self, head: Entry) -> Iterator[Victim]:
        """Jobs that hold their devices on the understanding that they give way."""
        for entry in self._board.yielding.values():
            job = entry.job
            if not entry.charged:
                yield Victim(entry, "preemptible")
            elif (
                job.promised_end is not None
                and job.number > head.job.number
                and job.spec.can_resume
                and job.spec.reservation != "exclusive"
                and self._grants.is_due(job.promised_end)
            ):
                yield Victim(entry, "overrun")
            elif (
                job.idle_only
                and len(job.shares) > job.min_workers
                and self._grants.is_due(cooled_at(entry))
            ):
                yield Victim(entry, "idle")

    def _by_policy(self, head: Entry, devices: float) -> Iterator[Victim]:
        board, queue = self._board, head.queue
        reclaims = bool(queue.quota) and within_quota(board, queue, devices)
        policy = self._settings.reservation_policy
        if queue.strategy == "least_served":
            own = board.waiting_level(head.job), head.job.number
            for level, number, entry in self._served:
                if (level, number) <= own:
                    break
                if entry.queue is queue and entry.job.shares and self._same_line(head, entry):
                    yield Victim(entry, "service", -level)
        if not (reclaims or policy != "first_come" or queue.strategy == "priority"):
            return
        for entry in board.holders.values():
            if entry.job.spec.reservation != "shared":
                continue
            ground = self._ground(head, entry, reclaims)
            if ground is None:
                continue
            job = entry.job
            ranked = ground in ("rank", "priority")
            victim = Victim(entry, ground, LEVELS[job.spec.priority] if ranked else 0)
            least = job.devices / len(job.shares) if job.spec.elastic else job.devices
            if self._allows(head, devices, victim, least) and (
                ground not in ("fair", "fair_user") or self._may_slice(entry)
            ):
                yield victim

    def _ground(self, head: Entry, entry: Entry, reclaims: bool) -> Ground | None:
        board, policy = self._board, self._settings.reservation_policy
        outranks = LEVELS[head.job.spec.priority] > aged_level(
            board, entry, LEVELS[entry.job.spec.priority]
        )
        if entry.queue is head.queue:
            if not self._same_line(head, entry):
                return "fair_user"
            return "priority" if head.queue.strategy == "priority" and outranks else None
        if reclaims:
            return "reclaim"
        if policy == "priority":
            theirs = aged_level(board, entry, entry.queue.level)
            above = head.queue.level > theirs or (head.queue.level == theirs and outranks)
            return "rank" if above else None
        return "fair" if policy == "fair" else None

    def _same_line(self, head: Entry, entry: Entry) -> bool:
        """Under `fair` a strategy acts among one user's jobs, or the two would undo each other."""
        return self._settings.reservation_policy != "fair" or head.job.user == entry.job.user

    def _may_slice(self, entry: Entry) -> bool:
        job = entry.job
        return job.spec.can_resume and self._grants.is_due(job.protected_until)

    @cached_property
    def _served(self) -> list[tuple[int, int, Entry]]:
        """The jobs that `least_served` may stop: the most served, then the youngest, first."""
        board, now, found = self._board, self._now, []
        quantum, soonest = self._settings.service_quantum, math.inf
        for entry in board.holders.values():
            job = entry.job
            if entry.queue.strategy != "least_served":
                continue
            level, since, until = entry.level
            if since != job.since or until <= now:
                if not (job.runs and job.can_be_sliced):
                    continue
                # The margin keeps rounding from putting a change of level just out of reach.
                served = job.service(now)
                level = board.service_level(served + 1e-3 * job.devices)
                until = now + (quantum * SERVICE_RATIO**level - served) / job.devices
                until = math.inf if level == TOP_LEVEL else until
                entry.level = level, job.since, until
            if job.protected_until > now:
                until = job.protected_until
            else:
                found.append((level, job.number, entry))
            if until < soonest:
                soonest = until
        self._grants.wake(soonest)
        found.sort(reverse=True)
        return found
