"""A live job as the planner sees it, and the lanes in which jobs wait."""

import math
from bisect import bisect_left
from typing import NamedTuple

from podyard_proto.output import Progress
from podyard_scheduler.state.capacity import Queue
from podyard_scheduler.state.job import Job, Shares
from podyard_shared.fleet import Need


class Shape(NamedTuple):
    """What a waiting job asks for. Jobs of one shape fit or fail together."""

    need: Need
    #: Its range of sizes; 0 is one slice of its topology.
    low: int
    high: int
    #: The only ones of them that its program can run at, if any.
    sizes: tuple[int, ...] = ()


class Ask(NamedTuple):
    """The least that a shape can start with, on the hosts as they are now."""

    workers: int
    devices: float
    #: The kinds of device on which it would fit if nothing else ran; none if it cannot start.
    kinds: frozenset[str]


class Entry:
    """A live job on the board."""

    __slots__ = (
        "asked_at", "charged", "counted", "footprint", "job", "lane", "length_s", "level",
        "members", "pending", "place", "progress", "queue", "remaining", "shape",
    )  # fmt: skip

    def __init__(self, job: Job, queue: Queue, need: Need) -> None:
        self.job = job
        self.queue = queue
        #: The queue whose quota it counts against.
        self.charged = None if job.spec.reservation == "preemptible" else queue
        low = job.spec.elastic.min_workers if job.spec.elastic else job.max_workers
        self.shape = Shape(need, low, job.max_workers)
        self.footprint: Shares = ()
        self.counted = 0.0
        self.pending = False
        self.members = False, False, False, False, False
        self.lane: Lane | None = None
        self.place: tuple[float, int] = (0, 0)
        #: While it waits: how long it is known to run once started.
        self.length_s = math.inf
        #: The newest report of its present generation. Like `remaining`, a restart forgets it.
        self.progress: Progress | None = None
        #: The run time left at its measured step rate, and its run time when that was measured.
        self.remaining: tuple[float, float] | None = None
        #: Its level of service, for the job's `since` given, and until when.
        self.level = (0, math.nan, 0.0)
        #: The board's version when layout was last asked to make room for it.
        self.asked_at = -1

    @property
    def time_limit(self) -> float:
        return min(self.job.spec.time_limit or math.inf, self.queue.time_limit)

    def expected_left(self, now: float) -> float:
        """What its user is told. A time limit alone says little of when it will end."""
        if self.remaining:
            return max(0.0, min(sum(self.remaining), self.time_limit) - self.job.run_time(now))
        overdue = (self.job.spec.estimate or 0) <= self.job.run_time(now)
        return math.inf if overdue else self.time_left(now)

    def time_left(self, now: float) -> float:
        """By its step rate, else its estimate, and at most its limit. Infinite if unknown."""
        ran = self.job.run_time(now)
        expected = sum(self.remaining) if self.remaining else self.job.spec.estimate or 0
        return min(expected if expected > ran else math.inf, max(ran, self.time_limit)) - ran


LaneKey = tuple[str, str, bool, bool, Shape]


class Lane:
    """The waiting jobs of one queue, user and shape, in the order of the queue's strategy."""

    __slots__ = ("items", "key", "queue", "shape", "sliced", "spare", "user")

    def __init__(self, key: LaneKey, queue: Queue) -> None:
        self.key = key
        self.queue = queue
        #: `spare` jobs are preemptible; `sliced` ones can be stopped by `least_served`.
        _, self.user, self.spare, self.sliced, self.shape = key
        self.items: list[tuple[tuple[float, int], Entry]] = []

    def before(self, place: tuple[float, int]) -> int:
        return bisect_left(self.items, (place,))
