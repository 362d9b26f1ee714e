"""Indexes over the state, for deciding fast. All of it can be built again from the state."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable
from typing import TypeVar, cast

from podyard_proto.states import ENDED
from podyard_scheduler.state import job_order
from podyard_scheduler.state.capacity import Capacity, Queue
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import (
    Groups,
    LiveJob,
    MinimumSize,
    ResourceRequest,
    SortKey,
    Subqueue,
    SubqueueKey,
)
from podyard_scheduler.state.model import State
from podyard_shared.fleet import Fleet, Need
from podyard_shared.settings.layout import Policy

T = TypeVar("T")

_CACHE_SIZE = 20_000
#: A heap is swept once it has twice as many items as jobs, and this many more.
_HEAP_SLACK = 100


class JobIndex:
    """The state, with the tables over it that let a pass find jobs and free devices quickly.

    `apply` calls `refresh` after each change to a job, which keeps every table up to date.
    """

    def __init__(self, state: State, policy: Policy = "pack", fleet: Fleet | None = None) -> None:
        """`fleet`, if given, is the state's hosts with nothing taken."""
        self.state = state
        self.policy = policy
        self.fleet = fleet or Fleet()
        cap = state.settings.max_devices
        self.capacity = Capacity(self.fleet, math.inf if cap is None else cap)
        self.queues: dict[str, Queue] = {}
        self.live_jobs: dict[str, LiveJob] = {}
        self.subqueues: dict[SubqueueKey, Subqueue] = {}
        #: The sort keys of each queue's waiting jobs, by whether they are preemptible and by kind
        #: of device. They serve to count the jobs ahead of a job.
        self.sort_keys: dict[str, dict[tuple[bool, str | None], list[SortKey]]] = {}
        #: The jobs that hold shares.
        self.holders: dict[str, LiveJob] = {}
        #: The jobs that have given up shares which are not yet free.
        self.releasing: dict[str, LiveJob] = {}
        #: The jobs that wait ahead of every queue: they have lost hosts, or have a claim.
        self.urgent: dict[str, LiveJob] = {}
        #: The jobs that run at another size than their target, or on a host that they should leave.
        self.off_target: dict[str, LiveJob] = {}
        #: The jobs that run on condition that they give way: preemptible ones, backfilled ones,
        #: and those that grew into idle hosts.
        self.yielding: dict[str, LiveJob] = {}
        #: The jobs that wait for a job, or will start from its checkpoint.
        self.dependents: dict[str, dict[str, Job]] = {}
        #: For each user, the number of jobs that have never been allocated anything.
        self.pending: Counter[str] = Counter()
        #: A heap of when running jobs reach their time limits. An item may be out of date.
        self.deadlines: list[tuple[float, str]] = []
        #: A heap of when jobs that wait under `least_served` are due for promotion.
        self.promotions: list[tuple[float, str]] = []
        #: It rises with each change to the fleet, so that cached answers can be told stale.
        self.version = 0
        #: Lost hosts that are to be dropped. After a restart they only stay listed as lost.
        self.unmapped: set[str] = set()
        #: Whether a pass could decide anything new now; if not, `wake_at` is when one could.
        self.dirty = self.hosts_changed = True
        self.wake_at = math.inf
        self._memo: dict[Hashable, object] = {}
        self._memo_version = 0
        self._minimums: dict[ResourceRequest, MinimumSize] = {}
        for mapped in () if fleet else state.hosts.values():
            self.fleet.update(mapped)
        self.kinds = self.fleet.kinds()
        for job in state.jobs.values():
            self.add(job)

    def queue(self, name: str) -> Queue:
        if name not in self.queues:
            self.queues[name] = Queue.of(name, self.state.settings)
        return self.queues[name]

    def forget_idle_queues(self) -> None:
        self.queues = {live.queue.name: live.queue for live in self.live_jobs.values()}
        self.sort_keys = {
            name: sort_keys for name, sort_keys in self.sort_keys.items() if sort_keys
        }
        self.capacity.used = {
            name: n for name, n in self.capacity.used.items() if name in self.queues
        }

    def memo(self, key: Hashable, work: Callable[[], T]) -> T:
        """Cache the result of `work` until the fleet next changes. Many statuses share one."""
        if self._memo_version != self.version or len(self._memo) >= _CACHE_SIZE:
            self._memo, self._memo_version = {}, self.version
        if key not in self._memo:
            self._memo[key] = work()
        return cast(T, self._memo[key])

    def minimum(self, request: ResourceRequest) -> MinimumSize:
        minimum = self._minimums.get(request)
        if minimum is None:
            fleet, (need, low, high, _) = self.fleet, request
            low = low or fleet.default_size(need)
            low = next((size for size in self.sizes(request) if low <= size <= high), low)
            kinds = frozenset(k for k in fleet.kinds(need) if fleet.could_fit(need.on(k), low))
            if len(self._minimums) >= _CACHE_SIZE:
                self._minimums.clear()
            minimum = self._minimums[request] = MinimumSize(low, fleet.demand(need, low), kinds)
        return minimum

    def sizes(self, request: ResourceRequest) -> tuple[int, ...]:
        """The numbers of workers that both the hosts and the program allow; empty if any is."""
        legal = self.fleet.sizes(request.need)
        return tuple(n for n in request.sizes if not legal or n in legal) or request.sizes or legal

    def target(self, live: LiveJob) -> int:
        return max(live.job.target, self.minimum(live.request).workers)

    def can_start(self, live: LiveJob) -> bool:
        """Whether the job could ever start, with the hosts and the settings as they are."""
        minimum = self.minimum(live.request)
        limit = live.quota_queue.limit if live.quota_queue else self.capacity.cap
        return bool(minimum.kinds) and minimum.devices <= min(limit, self.capacity.cap)

    def count_ahead(self, live: LiveJob) -> int:
        """How many jobs of the same queue go before this one, and want the same hardware."""
        preemptible, kind = live.quota_queue is None, live.request.need.kind
        return sum(
            len(sort_keys)
            if is_preemptible < preemptible
            else bisect_left(sort_keys, live.sort_key)
            for (is_preemptible, other), sort_keys in self.sort_keys.get(
                live.queue.name, {}
            ).items()
            if is_preemptible <= preemptible and (other == kind or None in (other, kind))
        )

    def note_hosts_changed(self) -> None:
        """Drop what was worked out from the old set of hosts, and ask for a pass."""
        self.kinds, self._minimums = self.fleet.kinds(), {}
        self.version += 1
        self.dirty = self.hosts_changed = True

    def add(self, job: Job) -> LiveJob:
        live = LiveJob(job, self.queue(job.spec.queue), Need.of(job.spec, self.policy))
        self.live_jobs[job.job_id] = live
        for dependency in _dependencies(job):
            self.dependents.setdefault(dependency, {})[job.job_id] = job
        self.refresh(live)
        self.watch_time_limit(live)
        return live

    def remove(self, job: Job) -> None:
        del self.live_jobs[job.job_id]
        for dependency in _dependencies(job):
            del self.dependents[dependency][job.job_id]
            if not self.dependents[dependency]:
                del self.dependents[dependency]

    def watch_time_limit(self, live: LiveJob) -> None:
        job, limit = live.job, live.time_limit
        if limit < math.inf and job.runs:
            if len(self.deadlines) > 2 * len(self.holders) + _HEAP_SLACK:
                self.deadlines = sorted({d for d in self.deadlines if d[1] in self.holders})
            heapq.heappush(self.deadlines, (job.since + limit - job.ran_s, job.job_id))

    def refresh(self, live: LiveJob) -> None:
        """Bring the fleet, the capacity and every table up to date with a job."""
        job = live.job
        footprint = job.footprint()
        if footprint is not live.footprint and footprint != live.footprint:
            if live.footprint:
                self.fleet.give(live.footprint)
            if footprint:
                self.fleet.take(footprint)
            live.footprint = footprint
            self.version += 1
        charged_devices = max(job.devices, job.claimed_devices)
        if charged_devices != live.charged_devices:
            self.capacity.count(live.quota_queue, charged_devices - live.charged_devices)
            live.charged_devices = charged_devices
        request = live.request
        kind = job.kind or request.need.kind
        if (
            kind != request.need.kind
            or job.max_workers != request.high
            or job.sizes != request.sizes
        ):
            need = request.need.on(kind) if kind else request.need
            live.request = ResourceRequest(need, request.low, job.max_workers, job.sizes)
            self.leave_subqueue(live)

        waits = job.wants_room
        urgent = waits and (job.is_short or bool(job.claim))
        shares = job.shares
        releasing = footprint is not shares and footprint != shares
        off_target = shares and (job.swaps or 0 < job.target != len(shares)) and job.runs
        yields = shares and (job.promised_end or job.idle_only or not live.quota_queue)
        groups = Groups(bool(shares), releasing, urgent, bool(off_target), bool(yields))
        if groups != live.groups:
            self._regroup(live, groups)
        if live.subqueue and (urgent or not waits):
            self.leave_subqueue(live)
        elif waits and not urgent and not live.subqueue:
            self._join_subqueue(live)
        pending = not job.allocation and job.state not in ENDED
        if pending != live.pending:
            live.pending = pending
            self.pending[job.user] += 1 if pending else -1

    def _regroup(self, live: LiveJob, groups: Groups) -> None:
        before, live.groups = live.groups, groups
        if groups.holders != before.holders:
            _toggle(self.holders, live)
        if groups.releasing != before.releasing:
            _toggle(self.releasing, live)
        if groups.urgent != before.urgent:
            _toggle(self.urgent, live)
        if groups.off_target != before.off_target:
            _toggle(self.off_target, live)
        if groups.yielding != before.yielding:
            _toggle(self.yielding, live)

    def _join_subqueue(self, live: LiveJob) -> None:
        job, queue = live.job, live.queue
        time_sliced = queue.strategy == "least_served" and job.can_be_sliced
        key = SubqueueKey(
            queue.name,
            job.user if queue.by_user else "",
            not live.quota_queue,
            time_sliced,
            live.request,
        )
        subqueue = live.subqueue = self.subqueues.get(key) or self.subqueues.setdefault(
            key, Subqueue(key, queue)
        )
        if queue.strategy == "least_served":
            if len(self.promotions) > 2 * len(self.live_jobs) + _HEAP_SLACK:
                self.promotions = sorted({s for s in self.promotions if s[1] in self.live_jobs})
            limit = self.state.settings.starvation_limit
            heapq.heappush(self.promotions, (job.since + limit, job.job_id))
        rank = job_order.rank(job, queue, self.state.settings)
        live.sort_key, live.length_s = (rank, job.number), live.time_left(job.since)
        insort(subqueue.items, (live.sort_key, live))
        insort(self._sort_keys(subqueue), live.sort_key)

    def _sort_keys(self, subqueue: Subqueue) -> list[SortKey]:
        of_queue = self.sort_keys.setdefault(subqueue.queue.name, {})
        return of_queue.setdefault((subqueue.preemptible, subqueue.request.need.kind), [])

    def leave_subqueue(self, live: LiveJob) -> None:
        subqueue = live.subqueue
        if subqueue is None:
            return
        del subqueue.items[subqueue.position_of(live.sort_key)]
        live.subqueue = None
        sort_keys = self._sort_keys(subqueue)
        del sort_keys[bisect_left(sort_keys, live.sort_key)]
        if not sort_keys:
            del self.sort_keys[subqueue.queue.name][
                subqueue.preemptible, subqueue.request.need.kind
            ]
        if not subqueue.items:
            del self.subqueues[subqueue.key]


def _toggle(table: dict[str, LiveJob], live: LiveJob) -> None:
    """Take the job out of the table if it is in, and put it in if it is not."""
    if table.pop(live.job.job_id, None) is None:
        table[live.job.job_id] = live


def _dependencies(job: Job) -> set[str]:
    return {*job.spec.after, job.source} if job.source else set(job.spec.after)
