"""When each group of a pipeline takes each micro-batch: GPipe's order (Huang et al., 2019)."""

import collections
from collections.abc import Sequence
from typing import NamedTuple


class Task(NamedTuple):
    """One group's forward or backward pass over one micro-batch."""

    group: int
    partition: int
    backward: bool


class Schedule:
    """The order of a step's tasks: each group does all its forward passes, then all backward."""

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
        #: In each cycle, every group starts its next task if the one that it depends on is done.
        self.cycles: list[list[Task]] = []
        done: set[Task | None] = {None}
        while any(queues):
            cycle = [q.popleft() for q in queues if q and self.before(q[0]) in done]
            # All workers pass results on in this order. Even groups go first, side by side.
            self.cycles.append(sorted(cycle, key=lambda task: task.group % 2))
            done.update(cycle)

    def before(self, task: Task) -> Task | None:
        """The task whose result this one needs."""
        if not task.backward:
            return task._replace(group=task.group - 1) if task.group else None
        is_last = task.group == self._groups - 1
        return task._replace(backward=False) if is_last else task._replace(group=task.group + 1)

    def after(self, task: Task) -> Task | None:
        """The task that needs this one's result."""
        if task.backward:
            return task._replace(group=task.group - 1) if task.group else None
        is_last = task.group == self._groups - 1
        return task._replace(backward=True) if is_last else task._replace(group=task.group + 1)

    def number(self, task: Task) -> int:
        """A task's number in reports. Modulo the number of partitions, it is the partition."""
        return (task.backward * self._groups + task.group) * self._partitions + task.partition


def bubble(busy: Sequence[float], length: float) -> float:
    """The share of the groups' time, or cycles, in which they have nothing to do."""
    return max(0.0, 1 - sum(busy) / (len(busy) * length))
