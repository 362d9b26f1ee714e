"""Gradient accumulation: adding up the gradients of the partitions that one device computes."""

import functools
from collections.abc import Callable

from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.reduction import Buckets

_Add = Callable[[Buckets, Buckets], Buckets]


def in_fixed_order(
    run: range, partitions: int, gradient: Callable[[int], Buckets], add: _Add
) -> list[Buckets]:
    """A sum for each whole subtree in the run, so that the total is the same at any size."""
    nodes = sum_order.subtrees(range(partitions), run)
    return [sum_order.total(node, lambda leaf: gradient(leaf.start), add) for node in nodes]


def one_by_one(run: range, gradient: Callable[[int], Buckets], add: _Add) -> list[Buckets]:
    """One running sum, for `exact=False`. It never holds more than two sums at once."""
    return [functools.reduce(add, map(gradient, run))]
