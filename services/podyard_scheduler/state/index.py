"""Indexes over the state, for deciding fast. All of it can be built again from the state."""

import heapq
import math
from bisect import bisect_left, insort
from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

from podyard_proto.states import ENDED
from podyard_scheduler.state.capacity import LEVELS, Queue, Room
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import Ask, Entry, Lane, LaneKey, Shape
from podyard_scheduler.state.model import State
from podyard_shared.fleet import Fleet, Need
from podyard_shared.settings.layout import Policy

T = TypeVar("T")

_CACHED_SHAPES = 20_000
#: How much more service each level of `least_served` stands for than the one before.
SERVICE_RATIO = 4.0
#: Above this level, long jobs would only slow each other down by taking turns.
TOP_LEVEL = 5


class Board:
    def __init__(self, state: State, policy: Policy = "pack", fleet: Fleet | None = None) -> None:
        """`fleet`, if given, is the state's hosts with nothing taken."""
        self.state = state
        self.policy = policy
        self.fleet = fleet or Fleet()
        cap = state.settings.max_devices
        self.room = Room(self.fleet, math.inf if cap is None else cap)
        self.queues: dict[str, Queue] = {}
        self.entries: dict[str, Entry] = {}
        self.lanes: dict[LaneKey, Lane] = {}
        #: For counting: the places of each queue's waiting jobs, by `spare` and kind of device.
        self.places: dict[str, dict[tuple[bool, str | None], list[tuple[float, int]]]] = {}
        #: Jobs that hold shares; that have shares on their way back; that wait ahead of every
        #: lane; that run at another size or place than they should; and that may have to yield.
        self.holders: dict[str, Entry] = {}
        self.releasing: dict[str, Entry] = {}
        self.urgent: dict[str, Entry] = {}
        self.restless: dict[str, Entry] = {}
        self.yielding: dict[str, Entry] = {}
        #: The jobs that wait for a job, or will start from its checkpoint.
        self.followers: dict[str, dict[str, Job]] = {}
        self.pending: Counter[str] = Counter()
        #: When running jobs reach their time limits. An item may be out of date.
        self.deadlines: list[tuple[float, str]] = []
        #: Likewise, when jobs that wait under `least_served` are due for promotion.
        self.starving: list[tuple[float, str]] = []
        #: Counts the changes to the fleet.
        self.version = 0
        #: Whether a pass could decide anything new; else the time at which one could.
        self.dirty = self.hosts_changed = True
        self.wake_at = math.inf
        self._memo: dict[Hashable, Any] = {}
        self._memo_version = 0
        self._asks: dict[Shape, Ask] = {}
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
        self.queues = {entry.queue.name: entry.queue for entry in self.entries.values()}
        self.places = {name: places for name, places in self.places.items() if places}
        self.room.used = {name: n for name, n in self.room.used.items() if name in self.queues}

    def memo(self, key: Hashable, work: Callable[[], T]) -> T:
        """For what many statuses share, and holds until the fleet next changes."""
        if self._memo_version != self.version or len(self._memo) >= _CACHED_SHAPES:
            self._memo, self._memo_version = {}, self.version
        if key not in self._memo:
            self._memo[key] = work()
        return cast(T, self._memo[key])

    def ask(self, shape: Shape) -> Ask:
        ask = self._asks.get(shape)
        if ask is None:
            fleet, (need, low, high, _) = self.fleet, shape
            low = low or fleet.default_size(need)
            low = next((size for size in self.sizes(shape) if low <= size <= high), low)
            kinds = frozenset(k for k in fleet.kinds(need) if fleet.could_fit(need.on(k), low))
            if len(self._asks) >= _CACHED_SHAPES:
                self._asks.clear()
            ask = self._asks[shape] = Ask(low, fleet.demand(need, low), kinds)
        return ask

    def sizes(self, shape: Shape) -> tuple[int, ...]:
        """Those that both the hosts and the program allow; none where any is legal."""
        legal = self.fleet.sizes(shape.need)
        return tuple(n for n in shape.sizes if not legal or n in legal) or shape.sizes or legal

    def target(self, entry: Entry) -> int:
        return max(entry.job.target, self.ask(entry.shape).workers)

    def remap(self) -> None:
        """The fleet's hosts have changed."""
        self.kinds, self._asks = self.fleet.kinds(), {}
        self.version += 1
        self.dirty = self.hosts_changed = True

    def add(self, job: Job) -> Entry:
        entry = Entry(job, self.queue(job.spec.queue), Need.of(job.spec, self.policy))
        self.entries[job.job_id] = entry
        for leader in _leaders(job):
            self.followers.setdefault(leader, {})[job.job_id] = job
        self.index(entry)
        self.watch_limit(entry)
        return entry

    def remove(self, job: Job) -> None:
        del self.entries[job.job_id]
        for leader in _leaders(job):
            del self.followers[leader][job.job_id]
            if not self.followers[leader]:
                del self.followers[leader]

    def watch_limit(self, entry: Entry) -> None:
        job, limit = entry.job, entry.time_limit
        if limit < math.inf and job.runs:
            if len(self.deadlines) > 2 * len(self.holders) + 100:
                self.deadlines = sorted({d for d in self.deadlines if d[1] in self.holders})
            heapq.heappush(self.deadlines, (job.since + limit - job.ran_s, job.job_id))

    def index(self, entry: Entry) -> None:
        """Bring every index up to date with a job."""
        job = entry.job
        footprint = job.footprint()
        if footprint is not entry.footprint and footprint != entry.footprint:
            if entry.footprint:
                self.fleet.give(entry.footprint)
            if footprint:
                self.fleet.take(footprint)
            entry.footprint = footprint
            self.version += 1
        counted = max(job.devices, job.claimed_devices)
        if counted != entry.counted:
            self.room.count(entry.charged, counted - entry.counted)
            entry.counted = counted
        shape = entry.shape
        kind = job.kind or shape.need.kind
        if kind != shape.need.kind or job.max_workers != shape.high or job.sizes != shape.sizes:
            need = shape.need.on(kind) if kind else shape.need
            entry.shape = Shape(need, shape.low, job.max_workers, job.sizes)
            self.leave_lane(entry)

        waits = job.wants_room
        urgent = waits and (job.is_short or bool(job.claim))
        shares, job_id = job.shares, job.job_id
        off_target = shares and (job.swaps or 0 < job.target != len(shares)) and job.runs
        yields = shares and (job.promised_end or job.idle_only or not entry.charged)
        members = (
            bool(shares),
            footprint is not shares and footprint != shares,
            urgent,
            bool(off_target),
            bool(yields),
        )
        if members != entry.members:
            indexes = self.holders, self.releasing, self.urgent, self.restless, self.yielding
            for index, was, is_now in zip(indexes, entry.members, members, strict=True):
                if is_now:
                    index[job_id] = entry
                elif was:
                    del index[job_id]
            entry.members = members
        if entry.lane and (urgent or not waits):
            self.leave_lane(entry)
        elif waits and not urgent and not entry.lane:
            self._join(entry)
        pending = not job.allocation and job.state not in ENDED
        if pending != entry.pending:
            entry.pending = pending
            self.pending[job.user] += 1 if pending else -1

    def service_level(self, served: float) -> int:
        """0 within the first quantum, and one more each time service has grown by the ratio."""
        quanta = served / self.state.settings.service_quantum
        return 0 if quanta < 1 else min(TOP_LEVEL, 1 + int(math.log(quanta, SERVICE_RATIO)))

    def waiting_level(self, job: Job) -> int:
        return -1 if job.promoted else self.service_level(job.served)

    def _join(self, entry: Entry) -> None:
        job, queue = entry.job, entry.queue
        sliced = queue.strategy == "least_served" and job.can_be_sliced
        key = (
            queue.name,
            job.user if queue.by_user else "",
            not entry.charged,
            sliced,
            entry.shape,
        )
        lane = entry.lane = self.lanes.get(key) or self.lanes.setdefault(key, Lane(key, queue))
        rank = 0.0
        if queue.strategy == "priority":
            # All waiting jobs age at one rate, so their order never changes while they wait.
            head_start = LEVELS[job.spec.priority] * self.state.settings.ageing
            rank = job.since - job.waited_s - head_start
        elif queue.strategy == "sjf":
            rank = max(0.0, job.expected_s - job.ran_s)
        elif queue.strategy == "least_served":
            rank = self.waiting_level(job)
            if len(self.starving) > 2 * len(self.entries) + 100:
                self.starving = sorted({s for s in self.starving if s[1] in self.entries})
            limit = self.state.settings.starvation_limit
            heapq.heappush(self.starving, (job.since + limit, job.job_id))
        entry.place, entry.length_s = (rank, job.number), entry.time_left(job.since)
        insort(lane.items, (entry.place, entry))
        insort(self._places(lane), entry.place)

    def _places(self, lane: Lane) -> list[tuple[float, int]]:
        of_queue = self.places.setdefault(lane.queue.name, {})
        return of_queue.setdefault((lane.spare, lane.shape.need.kind), [])

    def leave_lane(self, entry: Entry) -> None:
        lane = entry.lane
        if lane is None:
            return
        del lane.items[lane.before(entry.place)]
        entry.lane = None
        places = self._places(lane)
        del places[bisect_left(places, entry.place)]
        if not places:
            del self.places[lane.queue.name][lane.spare, lane.shape.need.kind]
        if not lane.items:
            del self.lanes[lane.key]


def _leaders(job: Job) -> set[str]:
    return {*job.spec.after, job.source} if job.source else set(job.spec.after)
