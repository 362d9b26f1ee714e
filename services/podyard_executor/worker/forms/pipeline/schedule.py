"""When each group of a pipeline takes each micro-batch: GPipe's order (Huang et al., 2019)."""

import collections
from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    group: int
    partition: int
    backward: bool


class Schedule:
    def __init__(self, groups: int, partitions: int) -> None:
        self._groups, self._partitions = groups, partitions
        queues = [
            collections.deque(
                Task(group, partition, backward)
                for backward in (False, True)
                for partition in range(partitions)
            )
            for group in range(groups)
        ]
        #: In each slot, every group starts its next task if the one that it depends on is done.
        self.slots: list[list[Task]] = []
        done: set[Task | None] = {None}
        while any(queues):
            slot = [q.popleft() for q in queues if q and self.before(q[0]) in done]
            # All workers pass results on in this order. Even groups go first, side by side.
            self.slots.append(sorted(slot, key=lambda task: task.group % 2))
            done.update(slot)

    def before(self, task: Task) -> Task | None:
        if not task.backward:
            return task._replace(group=task.group - 1) if task.group else None
        is_last = task.group == self._groups - 1
        return task._replace(backward=False) if is_last else task._replace(group=task.group + 1)

    def after(self, task: Task) -> Task | None:
        if task.backward:
            return task._replace(group=task.group - 1) if task.group else None
        is_last = task.group == self._groups - 1
        return task._replace(backward=True) if is_last else task._replace(group=task.group + 1)

    def number(self, task: Task) -> int:
        """Its remainder by the number of partitions is the partition."""
        return (task.backward * self._groups + task.group) * self._partitions + task.partition


def bubble(busy: Sequence[float], length: float) -> float:
    """The share of the groups' time, or slots, in which they have nothing to do."""
    return max(0.0, 1 - sum(busy) / (len(busy) * length))
