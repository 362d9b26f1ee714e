"""Whose turn it is: between queues, between a queue's users, and between a user's jobs."""

import heapq
from typing import Any

from podyard_scheduler.state.capacity import LEVELS, Queue
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob, ResourceRequest, Subqueue

#: A lane's next job: its place, its index, and the lane.
_Cursor = tuple[tuple[float, int], int, Subqueue]
#: A user's line: its rank, its next job's place, and a heap of its lanes.
_Line = tuple[float, tuple[float, int], list[_Cursor]]


class QueueOrder:
    """One walk over some lanes. Each `first` is followed by one `advance` or `drop`."""

    def __init__(self, index: JobIndex, subqueues: list[Subqueue], now: float) -> None:
        self._index, self._now = index, now
        by_user: dict[tuple[str, str], list[_Cursor]] = {}
        for subqueue in subqueues:
            by_user.setdefault(subqueue.key[:2], []).append((subqueue.key_at(0), 0, subqueue))
        self._queues: dict[str, list[_Line]] = {}
        for (name, _), cursors in by_user.items():
            heapq.heapify(cursors)
            self._queues.setdefault(name, []).append(self._line(cursors))
        for lines in self._queues.values():
            heapq.heapify(lines)
        self._ranks: dict[str, tuple[Any, ...]] = {}
        self._current = ""

    def first(self) -> tuple[Subqueue, int] | None:
        """The lane and index of the job whose turn it is."""
        while self._queues:
            if len(self._queues) == 1:
                self._current = next(iter(self._queues))
            else:
                for name in self._queues.keys() - self._ranks.keys():
                    self._ranks[name] = self._rank(name)
                self._current = min(self._ranks, key=self._ranks.__getitem__)
            sort_key, _, subqueue = self._queues[self._current][0][2][0]
            # Starts and evictions during the walk shift the lane.
            position = subqueue.position_of(sort_key)
            if position < len(subqueue.items):
                return subqueue, position
            self.drop()
        return None

    def advance(self, position: int) -> None:
        """Go on with this index of the current lane."""
        lines = self._queues[self._current]
        cursors = lines[0][2]
        subqueue = cursors[0][2]
        if position < len(subqueue.items):
            heapq.heapreplace(cursors, (subqueue.key_at(position), position, subqueue))
            heapq.heapreplace(lines, self._line(cursors))
            self._ranks.pop(self._current, None)
        else:
            self.drop(started=True)

    def drop(self, started: bool = False) -> None:
        """Pass over the rest of the current lane."""
        lines = self._queues[self._current]
        rank, _, cursors = lines[0]
        heapq.heappop(cursors)
        self._ranks.pop(self._current, None)
        if cursors:
            line = self._line(cursors) if started else (rank, cursors[0][0], cursors)
            heapq.heapreplace(lines, line)
        elif len(lines) > 1:
            heapq.heappop(lines)
        else:
            del self._queues[self._current]

    def keep(self, shapes: set[ResourceRequest]) -> None:
        """Pass over the lanes of all other shapes."""
        self._ranks.clear()
        for name, lines in list(self._queues.items()):
            self._queues[name] = kept = []
            for rank, _, cursors in lines:
                if cursors := sorted([c for c in cursors if c[2].request in shapes]):
                    kept.append((rank, cursors[0][0], cursors))
            heapq.heapify(kept)
            if not kept:
                del self._queues[name]

    def _line(self, cursors: list[_Cursor]) -> _Line:
        sort_key, _, subqueue = cursors[0]
        rank = 0.0
        if subqueue.queue.by_user:
            key = f"{subqueue.queue.name}/{subqueue.user}"
            if subqueue.queue.strategy != "round_robin":
                rank = self._usage(key)
            elif account := self._index.state.accounts.get(key):
                rank = account.turn
        return rank, sort_key, cursors

    def _rank(self, name: str) -> tuple[Any, ...]:
        sort_key, _, subqueue = self._queues[name][0][2][0]
        if not subqueue.items:
            return ()
        job = subqueue.items[min(subqueue.position_of(sort_key), len(subqueue.items) - 1)][1].job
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
        """As it will be a little later, so that what was just granted counts already."""
        half_life = self._index.state.settings.usage_half_life
        account = self._index.state.accounts.get(key)
        return account.usage(self._now + half_life / 24, half_life) if account else 0


def within_quota(index: JobIndex, queue: Queue, devices: float) -> bool:
    return index.capacity.borrowed(queue) + devices <= 0


def aged_level(index: JobIndex, live: LiveJob, level: int) -> int:
    """A running job keeps the levels that it gained by waiting."""
    return level + int(live.job.waited_s // index.state.settings.ageing)
