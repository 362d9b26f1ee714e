"""Placement: which hosts and chips a job gets, who must go for it, or why it does not fit."""

from collections.abc import Collection, Mapping, Sequence

from podyard_proto.inventory import Share
from podyard_shared.fleet.cheapest_victims import K, VictimSearch
from podyard_shared.fleet.host_index import EligibleHosts
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.occupancy import Occupancy
from podyard_shared.fleet.placement_policies import BoxChooser
from podyard_shared.fleet.shortfall import Shortfall, explain
from podyard_shared.topology.geometry import bits


class Fleet(Occupancy):
    """The cluster's hosts and what is taken of them, with the means to place a job there."""

    __slots__ = ()

    def find(
        self, need: Need, workers: int, keep: Sequence[Share] = (), avoid: Collection[str] = ()
    ) -> tuple[Share, ...] | None:
        """Choose the shares of a job of this size; `None` if it does not fit. Nothing is taken.

        The shares come slice by slice, in physical order. `keep` is what the job has taken already:
        it counts as free, and as much of it as possible stays. No host in `avoid` is used.
        """
        if not keep:
            return self._find(need, workers, keep, avoid)
        with self.staying_on(keep), self.without(keep):
            return self._find(need, workers, keep, avoid)

    def cheapest_victims(
        self,
        need: Need,
        workers: int,
        holdings: Mapping[K, Sequence[Share]],
        cost: Mapping[K, float],
    ) -> list[K] | None:
        """The cheapest of `holdings` whose going makes room; `None` if all of them would not."""
        return next(VictimSearch(self, holdings, cost).cheapest_first(need, workers), None)

    def shortfall(self, need: Need, workers: int) -> Shortfall | None:
        """Why a job of this size does not fit now; `None` if it does."""
        return None if self.fits(need, workers) else explain(self, need, workers)

    def _find(
        self, need: Need, workers: int, keep: Sequence[Share], avoid: Collection[str]
    ) -> tuple[Share, ...] | None:
        fitting = [(o, h) for o, h in self._candidates(need, keep, avoid) if o.holds(h, workers)]
        if not fitting:
            return None
        kept = self.mask(share.host for share in keep) if keep else 0
        eligible, able = fitting[0]
        if len(fitting) > 1:
            eligible, able = min(fitting, key=lambda item: self._rank(need, workers, kept, *item))
        boxes, count = eligible.slices(workers)
        if able.bit_count() == 1:
            chosen = [able]
        else:
            chooser = BoxChooser(self.host_index, self._by_free, self.idle(), eligible, need.policy)
            chosen = chooser.choose(boxes, count, able, kept)
        held = {share.host: share for share in keep}
        return tuple(
            self._share(need, eligible, bit_index, number if eligible.is_tpu else 0, held)
            for number, hosts in enumerate(chosen)
            for bit_index in bits(hosts)
        )

    def _rank(
        self, need: Need, workers: int, kept: int, eligible: EligibleHosts, able: int
    ) -> tuple[float, ...]:
        """A sort key for choosing among kinds and pods.

        The best keeps most of the job's hosts, then is coolest, then fastest, then has least to
        spare.
        """
        hosts, heat, celsius = 0, 0, 0.0
        for temperature, some in sorted(self.host_index.temperatures.items()):
            heat, celsius = temperature
            hosts |= some
            if eligible.holds(able & hosts, workers):
                break
        coolness = (heat, celsius) if need.policy == "coolest" else (heat > 1, 0)
        return -(able & kept).bit_count(), *coolness, -eligible.tflops, able.bit_count()

    def _share(
        self,
        need: Need,
        eligible: EligibleHosts,
        bit_index: int,
        number: int,
        held: dict[str, Share],
    ) -> Share:
        info = self.host_index.by_bit_index[bit_index].info
        old = held.get(info.name)
        if old and len(old.chips) == eligible.chips and self.is_free([old]):
            chips = old.chips
        else:
            chips = self.load(info.name).pick(
                info.chips, eligible.chips, need.percent, eligible.is_tpu
            )
        return Share(
            info.name, chips, need.percent, need.cpu_cores, need.memory_gb, need.exclusive, number
        )
