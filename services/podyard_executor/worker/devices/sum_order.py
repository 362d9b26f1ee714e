"""The one order in which partitions are added, whichever devices computed them.

Floating-point addition is not associative, so the sum is defined by a fixed binary tree over the
partitions. A device holds a run of adjacent partitions, and adds the whole subtrees among them
itself; only those few sums cross the network.

This is pairwise summation. A node of the tree is the `range` of the partitions beneath it.
"""

from collections.abc import Callable, Container
from typing import TypeVar

T = TypeVar("T")


def even_runs(partitions: int, devices: int) -> list[range]:
    """Splits the partitions into a run for each device, as evenly as can be."""
    edges = [-(-partitions * device // devices) for device in range(devices + 1)]
    return [range(edges[device], edges[device + 1]) for device in range(devices)]


def subtrees(node: range, run: range) -> list[range]:
    """The largest subtrees under `node` that lie within `run`, from left to right."""
    if node.stop <= run.start or run.stop <= node.start:
        return []
    if run.start <= node.start and node.stop <= run.stop:
        return [node]
    left, right = _halves(node)
    return subtrees(left, run) + subtrees(right, run)


def total(
    node: range, value: Callable[[range], T], add: Callable[[T, T], T], known: Container[range] = ()
) -> T:
    """The sum under `node`, asking `value` for single partitions and for `known` subtrees."""
    if len(node) == 1 or node in known:
        return value(node)
    left, right = _halves(node)
    return add(total(left, value, add, known), total(right, value, add, known))


def _halves(node: range) -> tuple[range, range]:
    middle = (len(node) + 1) // 2
    return node[:middle], node[middle:]
