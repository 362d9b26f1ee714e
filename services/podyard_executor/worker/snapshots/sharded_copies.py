"""Which host keeps a copy of which part of a snapshot. Every worker works out the same answer."""

from collections.abc import Sequence

from podyard_executor.common.snapshot_slots import MOST_COPIES
from podyard_proto.hosts import Member


def assign(members: Sequence[Member], parts: Sequence[int]) -> list[list[int]]:
    """The parts that each rank copies, given the part that each holds.

    A part's *home* is the first rank that holds it. Its copy goes as far from there as the job
    reaches. Another pod counts for most, since a cloud preempts and repairs a pod as a whole; then
    another rack or slice; and at least another host. A part that some rank already holds so far
    away needs no copy.
    """

    def distance(a: int, b: int) -> tuple[bool, int]:
        """Whether two ranks' pods differ, and how many of their hosts, slices and racks do."""
        one, other = members[a], members[b]
        within = (a != b) + (one.share.slice != other.share.slice) + (one.rack != other.rack)
        return one.pod != other.pod, within

    count = len(members)
    copied: list[list[int]] = [[] for _ in members]
    for part in dict.fromkeys(parts):
        home = parts.index(part)
        farthest = max(distance(home, rank) for rank in range(count) if parts[rank] == part)
        # `max` takes the first among equals. Starting at home makes the ranks form rings.
        from_home = (*range(home, count), *range(home))
        with_room = [rank for rank in from_home if len(copied[rank]) < MOST_COPIES]
        best = max(with_room, key=lambda rank: (distance(home, rank), -len(copied[rank])))
        if distance(home, best) > farthest:
            copied[best].append(part)
    return copied
