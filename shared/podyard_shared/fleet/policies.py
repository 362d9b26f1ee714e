"""Which of the free boxes a job gets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from podyard_shared.fleet.atlas import Atlas, Offer
from podyard_shared.settings.layout import Policy
from podyard_shared.topology.geometry import SINGLE, Places, bits, disjoint, each, places_in


@dataclass(slots=True)
class Chooser:
    """In order: stay where the job is, keep out of the heat, and follow the policy."""

    atlas: Atlas
    #: Hosts by their number of free chips; and the usable ones that hold nothing.
    by_free: dict[int, int]
    idle: int
    offer: Offer
    policy: Policy

    def choose(self, boxes: Places, count: int, able: int, kept: int) -> list[int]:
        """`count` boxes among the hosts that are `able`, which must hold that many."""
        chosen: list[int] = []
        left = able
        for tier in chain([kept] if kept else [], self._tiers()):
            while len(chosen) < count and (places := places_in(boxes, left & tier)):
                if self.offer.is_tpu:
                    chosen.append(self._box(places, left, kept, able & ~left))
                    left &= ~chosen[-1]
                else:
                    hosts = islice(self._hosts(places[SINGLE], able & ~left), count - len(chosen))
                    for slot in hosts:
                        chosen.append(1 << slot)
                        left ^= chosen[-1]
            if len(chosen) == count:
                return chosen
        return disjoint(boxes, able, count) or []

    def _tiers(self) -> Iterator[int]:
        """Ever larger sets of hosts, from the coolest to all."""
        warmths, hosts = sorted(self.atlas.warmths), 0
        for warmth, following in zip_longest(warmths, warmths[1:]):
            hosts |= self.atlas.warmths[warmth]
            if self.policy == "coolest" or not following or following[0] != warmth[0]:
                yield hosts

    def _hosts(self, hosts: int, taken: int) -> Iterator[int]:
        """Hosts with no grid, the best first."""
        if self.policy == "first_fit":
            return bits(hosts)
        if self.policy != "spread":
            return chain.from_iterable(bits(hosts & self.by_free[n]) for n in sorted(self.by_free))
        turns = []
        for rack in self.atlas.racks.values():
            busy = (rack & ~self.idle).bit_count()
            idle_first = chain(bits(hosts & rack & self.idle), bits(hosts & rack & ~self.idle))
            turns += [(n, busy, s) for n, s in enumerate(idle_first, (rack & taken).bit_count())]
        return (slot for _, _, slot in sorted(turns))

    def _box(self, places: Places, left: int, kept: int, taken: int) -> int:
        if near := {b: o for b, at in places.items() if (o := at & b.touching(kept & left))}:
            # The hosts that stay keep their snapshots and executables.
            return max(each(near), key=lambda hosts: (hosts & kept).bit_count())
        if self.policy == "spread":
            return self._spread(places, taken)
        if self.policy != "first_fit":
            places = self._pack(places, self.idle & ~taken)
        return next(each(places))

    def _pack(self, places: Places, idle: int) -> Places:
        """Spare the largest free boxes, then the next largest, and so on down."""
        if SINGLE in places:
            fullest = min(n for n, hosts in self.by_free.items() if hosts & places[SINGLE])
            places = {SINGLE: places[SINGLE] & self.by_free[fullest]}
        size = next(iter(places)).size
        for larger, origins in self.atlas.boxes(self.offer.kind):
            if larger.size <= size:
                break
            if free := origins & larger.inside(idle):
                spared = larger.cover(free)
                clear = {b: o for b, at in places.items() if (o := at & ~b.touching(spared))}
                places = clear or places
        return places

    def _spread(self, places: Places, taken: int) -> int:
        """The box that adds the most racks to the job's, and of those, on the least busy."""
        slots = self.atlas.slots
        own = {slots[slot].info.rack for slot in bits(taken)}
        busy = Counter(
            {r: (hosts & ~self.idle).bit_count() for r, hosts in self.atlas.racks.items()}
        )

        def crowding(hosts: int) -> tuple[int, int]:
            racks = {slots[slot].info.rack for slot in bits(hosts)}
            return -len(racks - own), sum(busy[rack] for rack in racks)

        return min(islice(each(places), len(slots) // next(iter(places)).size + 1), key=crowding)
