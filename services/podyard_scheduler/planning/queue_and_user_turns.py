"""Whose turn it is: between queues, and between a queue's users.

A user's own jobs come in the order that `state/job_order.py` gave them.
"""

import heapq

from msgspec import Struct

from podyard_scheduler.state.capacity import LEVELS, Queue
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob, ResourceRequest, SortKey, Subqueue

#: Fair shares compare usage as it will be a little later: by the half-life divided by this. A job
#: that started in this very pass has used nothing yet, and would otherwise not count.
_LOOK_AHEAD_DIVISOR = 24

#: Queues take their turns in rising order of this. What it holds depends on the policy.
_QueueRank = tuple[float, ...]


class _Cursor(Struct, order=True, gc=False):
    """The next job to look at in one subqueue."""

    sort_key: SortKey
    position: int
    subqueue: Subqueue


class _UserLine(Struct, order=True, gc=False):
    """One user's subqueues in a queue, or all of them where the queue keeps no users apart."""

    rank: float
    #: That of the first cursor. It breaks ties between users.
    sort_key: SortKey
    #: A heap.
    cursors: list[_Cursor]


class QueueOrder:
    """The waiting jobs in the order of their turns, for one pass.

    It is a merge on three levels: the queue with the least rank, the first user in that queue's
    heap, and the first subqueue in that user's heap. It is lazy, because each start changes usage
    and so the order of the rest. Follow each `first` with one `advance` or `skip_subqueue`.
    """

    def __init__(self, index: JobIndex, subqueues: list[Subqueue], now: float) -> None:
        self._index, self._now = index, now
        by_user: dict[tuple[str, str], list[_Cursor]] = {}
        for subqueue in subqueues:
            cursor = _Cursor(subqueue.key_at(0), 0, subqueue)
            by_user.setdefault((subqueue.queue.name, subqueue.user), []).append(cursor)
        #: For each queue that has jobs left to look at, a heap of its users.
        self._queues: dict[str, list[_UserLine]] = {}
        for (name, _), cursors in by_user.items():
            heapq.heapify(cursors)
            self._queues.setdefault(name, []).append(self._user_line(cursors))
        for lines in self._queues.values():
            heapq.heapify(lines)
        self._ranks: dict[str, _QueueRank] = {}
        self._current = ""

    def first(self) -> tuple[Subqueue, int] | None:
        """The subqueue and position of the job whose turn it is."""
        while self._queues:
            if len(self._queues) == 1:
                self._current = next(iter(self._queues))
            else:
                for name in self._queues.keys() - self._ranks.keys():
                    self._ranks[name] = self._rank(name)
                self._current = min(self._ranks, key=self._ranks.__getitem__)
            cursor = self._next_in(self._current)
            subqueue = cursor.subqueue
            # Starts and preemptions shift the subqueue's jobs, so the position is looked up again.
            position = subqueue.position_of(cursor.sort_key)
            if position < len(subqueue.items):
                return subqueue, position
            self.skip_subqueue()
        return None

    def advance(self, position: int) -> None:
        """Go on from this position of the current subqueue."""
        lines = self._queues[self._current]
        cursors = lines[0].cursors
        subqueue = cursors[0].subqueue
        if position < len(subqueue.items):
            heapq.heapreplace(cursors, _Cursor(subqueue.key_at(position), position, subqueue))
            heapq.heapreplace(lines, self._user_line(cursors))
            self._ranks.pop(self._current, None)
        else:
            self.skip_subqueue(rank_again=True)

    def skip_subqueue(self, rank_again: bool = False) -> None:
        """Pass over the rest of the current subqueue. After a start, rank its user again."""
        lines = self._queues[self._current]
        rank, cursors = lines[0].rank, lines[0].cursors
        heapq.heappop(cursors)
        self._ranks.pop(self._current, None)
        if cursors and rank_again:
            heapq.heapreplace(lines, self._user_line(cursors))
        elif cursors:
            heapq.heapreplace(lines, _UserLine(rank, cursors[0].sort_key, cursors))
        elif len(lines) > 1:
            heapq.heappop(lines)
        else:
            del self._queues[self._current]

    def keep_only(self, requests: set[ResourceRequest]) -> None:
        """Pass over the subqueues that make any other request."""
        self._ranks.clear()
        for name, lines in list(self._queues.items()):
            self._queues[name] = kept = []
            for line in lines:
                if cursors := sorted([c for c in line.cursors if c.subqueue.request in requests]):
                    kept.append(_UserLine(line.rank, cursors[0].sort_key, cursors))
            heapq.heapify(kept)
            if not kept:
                del self._queues[name]

    def _next_in(self, queue: str) -> _Cursor:
        first_user = self._queues[queue][0]
        return first_user.cursors[0]

    def _user_line(self, cursors: list[_Cursor]) -> _UserLine:
        """Users rank by their last start under round robin, and by usage under fair share."""
        sort_key, subqueue = cursors[0].sort_key, cursors[0].subqueue
        rank = 0.0
        if subqueue.queue.by_user:
            key = f"{subqueue.queue.name}/{subqueue.user}"
            if subqueue.queue.strategy != "round_robin":
                rank = self._usage(key)
            elif account := self._index.state.accounts.get(key):
                rank = account.turn
        return _UserLine(rank, sort_key, cursors)

    def _rank(self, name: str) -> _QueueRank:
        """Under every policy, a queue that stays within its quota goes before one that borrows."""
        cursor = self._next_in(name)
        sort_key, subqueue = cursor.sort_key, cursor.subqueue
        if not subqueue.items:
            return ()  # This sorts first, so `first` gets rid of the empty subqueue at once.
        job = subqueue.job_at(min(subqueue.position_of(sort_key), len(subqueue.items) - 1)).job
        index, queue = self._index, subqueue.queue
        borrows = not within_quota(index, queue, index.minimum(subqueue.request).devices)
        policy = index.state.settings.reservation_policy
        if policy == "fair":
            return borrows, self._usage(name) / queue.weight, job.number
        if policy == "priority":
            waited = job.waited_s + self._now - job.since
            aged = queue.level + waited // index.state.settings.ageing
            return borrows, -aged, -LEVELS[job.spec.priority], job.number
        return borrows, job.number

    def _usage(self, key: str) -> float:
        """The decayed device-seconds of a queue, or of a "queue/user"."""
        half_life = self._index.state.settings.usage_half_life
        account = self._index.state.accounts.get(key)
        return (
            account.usage(self._now + half_life / _LOOK_AHEAD_DIVISOR, half_life) if account else 0
        )


def within_quota(index: JobIndex, queue: Queue, devices: float) -> bool:
    """Whether the queue could take this many more devices without borrowing."""
    return index.capacity.borrowed(queue) + devices <= 0


def aged_level(index: JobIndex, live: LiveJob, level: int) -> int:
    """A running job's priority level, with the levels that it gained by waiting."""
    return level + int(live.job.waited_s // index.state.settings.ageing)
