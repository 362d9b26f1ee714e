"""Which jobs stand between a waiting job and a place: to evict them, or to move them."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Generic, TypeVar

from podyard_proto.inventory import Share
from podyard_shared.fleet.host_index import EligibleHosts
from podyard_shared.fleet.host_load import HostLoad
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.occupancy import Occupancy
from podyard_shared.topology.geometry import bits, each, places_in

K = TypeVar("K", bound=Hashable)


class VictimSearch(Generic[K]):
    """Finds the cheapest sets of jobs whose going would make room for another job.

    `holdings` are the jobs that could go, with their shares, and `cost` is what the going of each
    costs. Inside the search, a set of jobs is an integer with one bit for each, as a set of hosts
    is.
    """

    def __init__(
        self, fleet: Occupancy, holdings: Mapping[K, Sequence[Share]], cost: Mapping[K, float]
    ) -> None:
        self._fleet = fleet
        self._keys = list(holdings)
        self._shares = list(holdings.values())
        self._costs = [cost[key] for key in holdings]
        self._holders: dict[str, list[tuple[int, Share]]] = {}
        for job, shares in enumerate(self._shares):
            for share in shares:
                self._holders.setdefault(share.host, []).append((job, share))

    def cheapest_first(self, need: Need, workers: int) -> Iterator[list[K]]:
        """Sets of jobs that each make room by going, and from which no job could be left out.

        Where the job takes one box of whole hosts, the first set is the cheapest. Otherwise this is
        weighted set cover, and the choice is greedy.
        """
        found: dict[int, float] = {}
        for eligible in self._fleet.host_index.eligible_sets(need):
            for jobs in self._within(need, workers, eligible):
                found[jobs] = self._price(jobs)
        for jobs in sorted(found, key=found.__getitem__):
            yield [self._keys[job] for job in bits(self._trim(need, workers, jobs))]

    def _within(self, need: Need, workers: int, eligible: EligibleHosts) -> Iterator[int]:
        """The sets of jobs that would make room among these hosts."""
        host_index, able = self._fleet.host_index, self._fleet.able(need, eligible)
        full = eligible.hosts & host_index.usable & ~able
        in_the_way: dict[int, int] = {}
        for host in self._holders:
            indexed = host_index.by_name[host]
            if indexed.bit & full and (jobs := self._clear(need, eligible, host)):
                in_the_way[indexed.bit_index] = jobs
        blocked = sum(1 << bit_index for bit_index in in_the_way)
        if not eligible.holds(able | blocked, workers):
            return
        boxes, count = eligible.slices(workers)
        choices = []
        for hosts in each(places_in(boxes, able | blocked)):
            jobs = 0
            for bit_index in bits(hosts & blocked):
                jobs |= in_the_way[bit_index]
            choices.append((hosts, jobs))
        if count == 1:
            yield from (jobs for _, jobs in choices)
        else:
            yield self._gather(choices, count)

    def _gather(self, choices: list[tuple[int, int]], count: int) -> int:
        """Jobs whose going opens `count` boxes, picked greedily by their cost for each box.

        Each choice is the hosts of a box, and the jobs that are in its way.
        """
        gone = taken = 0
        while count > 0 and choices:
            opened: dict[int, list[int]] = {}
            for hosts, jobs in choices:
                opened.setdefault(jobs & ~gone, []).append(hosts)
            best = min(opened, key=lambda jobs: self._price(jobs) / min(count, len(opened[jobs])))
            gone |= best
            for hosts in opened[best]:
                if not hosts & taken:
                    taken, count = taken | hosts, count - 1
            choices = [choice for choice in choices if not choice[0] & taken]
        # Boxes that overlap can be picked badly; all jobs together are known to be enough.
        return gone if count <= 0 else (1 << len(self._keys)) - 1

    def _clear(self, need: Need, eligible: EligibleHosts, host: str) -> int:
        """The jobs that should go for this host to take a worker; 0 if all of them would not do."""
        info, load, holders = self._fleet.info(host), self._fleet.load(host), self._holders[host]
        if need.exclusive or (eligible.chips == info.chips and need.percent == 100):
            return sum(1 << job for job, _ in holders) if len(holders) == load.shares else 0

        def has_room(load: HostLoad) -> bool:
            chips = load.pick(info.chips, eligible.chips, need.percent, eligible.is_tpu)
            return bool(chips) and load.has_room(info, need)

        def by_price(order: list[tuple[int, Share]]) -> int:
            left, going = load, []
            for job, share in order:
                left = left.add(share, -1)
                going.append((job, share))
                if has_room(left):
                    break
            else:
                return 0
            jobs = 0
            for job, share in sorted(going, key=lambda holder: -self._costs[holder[0]]):
                if has_room(stayed := left.add(share, 1)):
                    left = stayed
                else:
                    jobs |= 1 << job
            return jobs

        cheapest = sorted(holders, key=lambda holder: self._costs[holder[0]])
        cheapest_by_chip = sorted(holders, key=lambda t: self._costs[t[0]] / len(t[1].chips))
        alone = next((1 << j for j, share in cheapest if has_room(load.add(share, -1))), 0)
        return min(filter(None, (alone, by_price(cheapest_by_chip))), key=self._price, default=0)

    def _trim(self, need: Need, workers: int, jobs: int) -> int:
        """Leave out each job that need not go after all, trying the costliest first."""
        if jobs.bit_count() < 2:
            return jobs
        trial = self._fleet.copy()
        for job in bits(jobs):
            trial.give(self._shares[job])
        for job in sorted(bits(jobs), key=lambda job: -self._costs[job]):
            trial.take(self._shares[job])
            if trial.fits(need, workers):
                jobs ^= 1 << job
            else:
                trial.give(self._shares[job])
        return jobs

    def _price(self, jobs: int) -> float:
        return sum(self._costs[job] for job in bits(jobs))
