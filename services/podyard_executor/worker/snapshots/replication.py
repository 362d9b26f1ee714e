"""Which host keeps a copy of which part of a snapshot. Every worker works out the same answer."""

from collections.abc import Sequence

from podyard_executor.common.slots import MOST_COPIES
from podyard_proto.hosts import Member


def assign(members: Sequence[Member], parts: Sequence[int]) -> list[list[int]]:
    """The parts that each rank copies, given the part that each holds.

    A part goes as far from home as the job reaches: to another slice and rack, one of the two, or
    at least another host. One that some rank already holds so far away needs no copy.
    """

    def distance(a: int, b: int) -> int:
        one, other = members[a], members[b]
        return (a != b) + (one.share.slice != other.share.slice) + (one.rack != other.rack)

    count = len(members)
    copied: list[list[int]] = [[] for _ in members]
    for part in dict.fromkeys(parts):
        home = parts.index(part)
        have = max(distance(home, rank) for rank in range(count) if parts[rank] == part)
        # Among equals, the first after home, so that the ranks form rings.
        free = [
            r % count for r in range(home, home + count) if len(copied[r % count]) < MOST_COPIES
        ]
        best = max(free, key=lambda rank: (distance(home, rank), -len(copied[rank])))
        if distance(home, best) > have:
            copied[best].append(part)
    return copied
