"""A live job as the planner sees it, and the subqueues in which jobs wait. None is stored."""

import math
from bisect import bisect_left
from typing import NamedTuple

from msgspec import Struct

from podyard_proto.output import Progress
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.job import Job, Shares
from podyard_shared.fleet import Need

#: A waiting job's place in its queue: its rank by the queue's strategy, then its submission number.
SortKey = tuple[float, int]


class ResourceRequest(NamedTuple):
    """What a job asks for. Waiting jobs with equal requests fit or fail together."""

    need: Need
    #: The fewest and the most workers; 0 stands for one slice of the job's topology.
    low: int
    high: int
    #: The only sizes in that range that the job's program can run at; empty if any will do.
    sizes: tuple[int, ...] = ()


class MinimumSize(NamedTuple):
    """The least that a resource request can start with, on the hosts as they are now."""

    workers: int
    devices: float
    #: The kinds of device on which it would fit if nothing else ran; none if it cannot start.
    kinds: frozenset[str]


class Groups(Struct, frozen=True, gc=False):
    """Which of the `JobIndex` tables of the same names a job is in."""

    holders: bool = False
    releasing: bool = False
    urgent: bool = False
    off_target: bool = False
    yielding: bool = False


class Remaining(NamedTuple):
    """The run time that a job has left, by its measured step rate."""

    left_s: float
    #: How long the job had run when that was measured.
    ran_s: float

    @property
    def total_s(self) -> float:
        return self.left_s + self.ran_s


class ServiceLevel(NamedTuple):
    """A running job's level under `least_served`, cached because every pass needs it."""

    level: int
    #: The cache holds while the job's `since` is this, and up to the time `until`.
    since: float
    until: float


_IN_NO_GROUP = Groups()
_UNKNOWN_LEVEL = ServiceLevel(0, math.nan, 0.0)


class LiveJob:
    """A stored `Job`, with what the index has worked out about it and its latest progress."""

    __slots__ = (
        "charged_devices", "footprint", "groups", "job", "length_s", "moves_asked_at", "pending",
        "progress", "queue", "quota_queue", "remaining", "request", "service_level",
        "sort_key", "subqueue", "time_limit",
    )  # fmt: skip

    def __init__(self, job: Job, queue: Queue, need: Need) -> None:
        self.job = job
        self.queue = queue
        self.time_limit = min(job.spec.time_limit or math.inf, queue.time_limit)
        #: The queue whose quota the job counts against; `None` for a preemptible job.
        self.quota_queue = None if job.spec.reservation == "preemptible" else queue
        low = job.spec.elastic.min_workers if job.spec.elastic else job.max_workers
        self.request = ResourceRequest(need, low, job.max_workers)
        #: What the index has taken from the fleet for the job, and charged to quota and cap.
        self.footprint: Shares = ()
        self.charged_devices = 0.0
        #: Whether the job counts towards its user's limit on pending jobs.
        self.pending = False
        self.groups = _IN_NO_GROUP
        self.subqueue: Subqueue | None = None
        self.sort_key: SortKey = (0, 0)
        #: While it waits: how long it is known to run once started.
        self.length_s = math.inf
        #: The newest report of its present generation. Like `remaining`, a restart forgets it.
        self.progress: Progress | None = None
        #: `None` until a worker has reported a step rate.
        self.remaining: Remaining | None = None
        self.service_level = _UNKNOWN_LEVEL
        #: The index's version when layout was last asked to move other jobs for this one.
        self.moves_asked_at = -1

    def expected_left(self, now: float) -> float:
        """The run time left, as its user is told it; infinite if only a time limit is known."""
        if self.remaining:
            return max(0.0, min(self.remaining.total_s, self.time_limit) - self.job.run_time(now))
        overdue = (self.job.spec.estimate or 0) <= self.job.run_time(now)
        return math.inf if overdue else self.time_left(now)

    def time_left(self, now: float) -> float:
        """The run time left, as backfill plans with it; infinite if unknown.

        It goes by the step rate, or else by the user's estimate, and never passes the time limit.
        """
        ran = self.job.run_time(now)
        expected = self.remaining.total_s if self.remaining else self.job.spec.estimate or 0
        if ran < expected < self.time_limit:
            return expected - ran
        return max(ran, self.time_limit) - ran


class SubqueueKey(Struct, frozen=True, gc=False):
    """What all the jobs of one subqueue have in common."""

    queue: str
    #: Empty unless the queue keeps its users apart.
    user: str
    preemptible: bool
    #: Whether `least_served` may stop them to let others run.
    time_sliced: bool
    request: ResourceRequest


class Subqueue:
    """The waiting jobs of one queue that differ only in their order, sorted by that order.

    If one of them does not fit then none does, so a pass skips the rest at once. That is why the
    time of a pass hardly depends on how many jobs wait.
    """

    __slots__ = ("items", "key", "preemptible", "queue", "request", "time_sliced", "user")

    def __init__(self, key: SubqueueKey, queue: Queue) -> None:
        self.key = key
        self.queue = queue
        self.user, self.request = key.user, key.request
        self.preemptible, self.time_sliced = key.preemptible, key.time_sliced
        self.items: list[tuple[SortKey, LiveJob]] = []

    def position_of(self, sort_key: SortKey) -> int:
        """How many of the jobs come before this sort key."""
        return bisect_left(self.items, (sort_key,))

    def job_at(self, position: int) -> LiveJob:
        return self.items[position][1]

    def key_at(self, position: int) -> SortKey:
        return self.items[position][0]
