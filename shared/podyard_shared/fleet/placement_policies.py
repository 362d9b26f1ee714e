"""Which of the free boxes a job gets."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest

from podyard_shared.fleet.host_index import EligibleHosts, HostIndex
from podyard_shared.settings.layout import Policy
from podyard_shared.topology.geometry import SINGLE, Places, bits, disjoint, each, places_in


@dataclass(slots=True)
class BoxChooser:
    """Picks a job's boxes from those that are free.

    It prefers the hosts that the job has, then cooler zones, and then follows the placement policy.
    """

    host_index: HostIndex
    #: Hosts by their number of free chips; and the usable ones that hold nothing.
    by_free: dict[int, int]
    idle: int
    eligible: EligibleHosts
    policy: Policy

    def choose(self, boxes: Places, count: int, able: int, kept: int) -> list[int]:
        """The hosts of `count` boxes among `able`, which must hold that many.

        `kept` is the set of hosts that the job has now.
        """
        chosen: list[int] = []
        left = able
        for tier in chain([kept] if kept else [], self._tiers()):
            while len(chosen) < count and (places := places_in(boxes, left & tier)):
                if self.eligible.is_tpu:
                    chosen.append(self._box(places, left, kept, able & ~left))
                    left &= ~chosen[-1]
                else:
                    hosts = islice(self._hosts(places[SINGLE], able & ~left), count - len(chosen))
                    for bit_index in hosts:
                        chosen.append(1 << bit_index)
                        left ^= chosen[-1]
            if len(chosen) == count:
                return chosen
        return disjoint(boxes, able, count) or []

    def _tiers(self) -> Iterator[int]:
        """Ever larger sets of hosts, from the coolest to all."""
        temperatures, hosts = sorted(self.host_index.temperatures), 0
        for temperature, following in zip_longest(temperatures, temperatures[1:]):
            hosts |= self.host_index.temperatures[temperature]
            if self.policy == "coolest" or not following or following.level != temperature.level:
                yield hosts

    def _hosts(self, hosts: int, taken: int) -> Iterator[int]:
        """The bit indices of hosts that are on no grid, in the order that the policy prefers."""
        if self.policy == "first_fit":
            return bits(hosts)
        if self.policy != "spread":
            return chain.from_iterable(bits(hosts & self.by_free[n]) for n in sorted(self.by_free))
        turns = []
        for rack in self.host_index.racks.values():
            busy = (rack & ~self.idle).bit_count()
            idle_first = chain(bits(hosts & rack & self.idle), bits(hosts & rack & ~self.idle))
            turns += [(n, busy, s) for n, s in enumerate(idle_first, (rack & taken).bit_count())]
        return (bit_index for _, _, bit_index in sorted(turns))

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
        """Narrow the places to those that leave the largest free boxes whole, then the next
        largest.
        """
        if SINGLE in places:
            fullest = min(n for n, hosts in self.by_free.items() if hosts & places[SINGLE])
            places = {SINGLE: places[SINGLE] & self.by_free[fullest]}
        size = next(iter(places)).size
        for larger, origins in self.host_index.boxes(self.eligible.kind):
            if larger.size <= size:
                break
            if free := origins & larger.inside(idle):
                spared = larger.cover(free)
                clear = {b: o for b, at in places.items() if (o := at & ~b.touching(spared))}
                places = clear or places
        return places

    def _spread(self, places: Places, taken: int) -> int:
        """The box that adds the most racks to the job's. Ties go to the least busy racks."""
        by_bit_index = self.host_index.by_bit_index
        own = {by_bit_index[bit_index].info.rack for bit_index in bits(taken)}
        busy = Counter(
            {r: (hosts & ~self.idle).bit_count() for r, hosts in self.host_index.racks.items()}
        )

        def crowding(hosts: int) -> tuple[int, int]:
            racks = {by_bit_index[bit_index].info.rack for bit_index in bits(hosts)}
            return -len(racks - own), sum(busy[rack] for rack in racks)

        return min(
            islice(each(places), len(by_bit_index) // next(iter(places)).size + 1), key=crowding
        )
