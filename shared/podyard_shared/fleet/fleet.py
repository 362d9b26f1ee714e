"""Hosts, what is taken of each, and where a job would fit."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager

from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet.atlas import CACHE_ENTRIES, Atlas, Offer
from podyard_shared.fleet.load import IDLE, Load
from podyard_shared.fleet.need import Need
from podyard_shared.fleet.openings import K, Openings
from podyard_shared.fleet.policies import Chooser
from podyard_shared.fleet.shortfall import Shortfall, explain
from podyard_shared.topology.accelerators import HOST_BLOCK, parse_shape
from podyard_shared.topology.geometry import bits, host_grid


class Fleet:
    """Sizes count workers, and totals count JAX devices."""

    __slots__ = ("_by_free", "_emptied", "_fits", "_loads", "atlas")

    def __init__(self) -> None:
        self.atlas = Atlas()
        self._loads: dict[str, Load] = {}
        #: Hosts by their number of free chips.
        self._by_free: dict[int, int] = {}
        self._fits: dict[tuple[Need, int], bool] = {}
        self._emptied: Fleet | None = None

    def copy(self) -> "Fleet":
        other = Fleet.__new__(Fleet)
        other.atlas, other._emptied, other._fits = self.atlas, self._emptied, {}
        other._loads, other._by_free = self._loads.copy(), self._by_free.copy()
        return other

    def emptied(self) -> "Fleet":
        """The same hosts with nothing taken. It is shared: copy it before changing it."""
        if self._emptied is None:
            self._emptied = Fleet()
            self._emptied.atlas, self._emptied._by_free = self.atlas, dict(self.atlas.sizes)
        return self._emptied

    def update(self, mapped: HostMapped) -> None:
        name = mapped.info.name
        load = self._loads.get(name, IDLE)
        old = self.atlas.sites.get(name)
        self.atlas = self.atlas.with_host(mapped)
        for site in filter(None, (old, self.atlas.sites[name])):
            self._toggle(load.free_chips(site.info.chips), site.bit)
        self._fits, self._emptied = {}, None

    def remove(self, host: str) -> None:
        if host not in self.atlas.sites:
            return
        self.atlas = self.atlas.without_host(host)
        self._by_free, self._fits, self._emptied = dict(self.atlas.sizes), {}, None
        for name, load in self._loads.items():
            if site := self.atlas.sites.get(name):
                self._toggle(site.info.chips, site.bit)
                self._toggle(load.free_chips(site.info.chips), site.bit)

    def take(self, shares: Iterable[Share]) -> None:
        """Takes are counted: a chip that is taken twice is free once it is given twice."""
        self._add(shares, 1)

    def give(self, shares: Iterable[Share]) -> None:
        self._add(shares, -1)

    def fits(self, need: Need, workers: int) -> bool:
        answer = self._fits.get((need, workers))
        if answer is None:
            answer = False
            for offer in self.atlas.offers(need):
                if offer.holds(self.able(need, offer), workers):
                    answer = True
                    break
            if len(self._fits) < CACHE_ENTRIES:
                self._fits[need, workers] = answer
        return answer

    def could_fit(self, need: Need, workers: int) -> bool:
        """Whether it would fit the usable hosts if nothing were taken."""
        return self.emptied().fits(need, workers)

    def find(
        self, need: Need, workers: int, keep: Sequence[Share] = (), avoid: Collection[str] = ()
    ) -> tuple[Share, ...] | None:
        """All the shares of a job of this size, slice by slice and in physical order.

        `keep` is what the job has taken already: it counts as free, and as much as can stays.
        """
        if not keep:
            return self._find(need, workers, keep, avoid)
        with self.without(keep):
            return self._find(need, workers, keep, avoid)

    def largest(
        self,
        need: Need,
        low: int,
        high: int,
        keep: Sequence[Share] = (),
        avoid: Collection[str] = (),
    ) -> int:
        """The largest size from `low` to `high` that `find` would grant; 0 if there is none."""
        best = 0
        with self.without(keep):
            for offer, able in self._candidates(need, keep, avoid):
                most = min(high, able.bit_count())
                sizes = reversed(offer.sizes(most)) if offer.is_tpu else (most,)
                best = max(best, next((n for n in sizes if offer.holds(able, n)), 0))
        return best if best >= low else 0

    def cheapest_victims(
        self,
        need: Need,
        workers: int,
        holdings: Mapping[K, Sequence[Share]],
        cost: Mapping[K, float],
    ) -> list[K] | None:
        """The cheapest of `holdings` whose going makes room; `None` if all of them would not."""
        return next(Openings(self, holdings, cost).cheapest_first(need, workers), None)

    def survivors(self, shares: Sequence[Share]) -> tuple[Share, ...]:
        """What a job that cannot run may keep. A broken slice is of no use, so no TPU."""
        sites = self.atlas.sites
        return tuple(s for s in shares if self.usable(s.host) and not sites[s.host].model.is_tpu)

    def is_free(self, shares: Iterable[Share]) -> bool:
        return not any(map(self.obstacle, shares))

    def obstacle(self, share: Share) -> str:
        """Why the share cannot be taken; empty if it can."""
        if not self.usable(share.host):
            return f"{share.host} is not usable"
        info, load = self.info(share.host), self._loads.get(share.host, IDLE)
        if max(share.chips, default=0) >= info.chips:
            return f"{share.host} has no chip {max(share.chips)}"
        if load is IDLE:
            return ""
        for chip in share.chips:
            if load.percent(chip) + share.percent > 100:
                return f"chip {chip} of {share.host} is taken"
        return "" if load.has_room(info, share) else f"{share.host} is taken"

    def shortfall(self, need: Need, workers: int) -> Shortfall | None:
        return None if self.fits(need, workers) else explain(self, need, workers)

    def sizes(self, need: Need) -> tuple[int, ...]:
        """The legal sizes, rising; empty where any size is legal."""
        offers = self.atlas.offers(need)
        if not all(offer.is_tpu for offer in offers):
            return ()
        return tuple(sorted({n for o in offers for n in o.sizes(o.hosts.bit_count())}))

    def default_size(self, need: Need) -> int:
        """One worker, or one slice of the job's topology."""
        if need.topology is None:
            return 1
        x, y, z = host_grid(max(parse_shape(need.topology), HOST_BLOCK))
        return min(self.sizes(need), default=x * y * z)

    def usable(self, host: str) -> bool:
        site = self.atlas.sites.get(host)
        return site is not None and bool(site.bit & self.atlas.usable)

    def info(self, host: str) -> HostInfo:
        return self.atlas.sites[host].info

    def load(self, host: str) -> Load:
        return self._loads.get(host, IDLE)

    def kind(self, shares: Sequence[Share]) -> str:
        return self.info(shares[0].host).kind

    def kinds(self, need: Need | None = None) -> frozenset[str]:
        """The kinds that could serve a need, or all that there are."""
        if need is None:
            return frozenset(kind for kind, _ in self.atlas.kinds)
        return frozenset(offer.kind for offer in self.atlas.offers(need))

    def total(self, kind: str | None = None) -> int:
        return self.emptied().free(kind)

    def free(self, kind: str | None = None) -> int:
        devices = 0
        for (name, per_chip), hosts in self.atlas.kinds.items():
            if kind is None or kind == name:
                devices += per_chip * self.free_chips(hosts)
        return devices

    def free_chips(self, hosts: int) -> int:
        hosts &= self.atlas.usable
        return sum([free * (hosts & some).bit_count() for free, some in self._by_free.items()])

    def devices(self, shares: Iterable[Share]) -> float:
        """What the shares count for. An exclusive one counts its whole host."""
        hundredths = 0
        for share in shares:
            info = self.atlas.sites[share.host].info
            chips = info.chips if share.exclusive else len(share.chips)
            hundredths += chips * info.devices_per_chip * share.percent
        return hundredths / 100

    def demand(self, need: Need, workers: int) -> float:
        """The fewest devices that a job of this size would count for."""
        each = []
        for offer in self.atlas.offers(need):
            chips = offer.chips
            if need.exclusive:
                chips = min(n for n, hosts in self.atlas.sizes.items() if hosts & offer.hosts)
            each.append(chips * offer.devices_per_chip)
        return min(each, default=need.devices or 1) * workers * need.percent / 100

    def idle(self) -> int:
        """The usable hosts that hold nothing."""
        hosts = 0
        for chips, some in self.atlas.sizes.items():
            hosts |= some & self._by_free.get(chips, 0)
        return hosts & self.atlas.usable

    def able(self, need: Need, offer: Offer) -> int:
        """The hosts of an offer that could take a worker now."""
        if need.exclusive:
            return self.idle() & offer.hosts
        hosts = offer.hosts & self.atlas.usable
        if need.percent == 100:
            roomy = 0
            for free, some in self._by_free.items():
                if free >= offer.chips:
                    roomy |= some
            hosts &= roomy
            if not (need.cpu_cores or need.memory_gb or (offer.is_tpu and offer.chips > 1)):
                return hosts
        for slot in bits(hosts & ~self.idle()):
            info = self.atlas.slots[slot].info
            load = self._loads[info.name]
            if not (
                load.has_room(info, need)
                and load.pick(info.chips, offer.chips, need.percent, offer.is_tpu)
            ):
                hosts ^= 1 << slot
        return hosts

    def mask(self, hosts: Iterable[str]) -> int:
        sites = self.atlas.sites
        return sum(sites[host].bit for host in set(hosts) if host in sites)

    @contextmanager
    def without(self, shares: Sequence[Share]) -> Iterator[None]:
        """For a while, count these shares as free."""
        fits = self._fits
        self.give(shares)
        try:
            yield
        finally:
            self.take(shares)
            self._fits = fits

    def _add(self, shares: Iterable[Share], sign: int) -> None:
        loads, sites = self._loads, self.atlas.sites
        turned: dict[int, int] = {}
        for share in shares:
            old, site = loads.get(share.host, IDLE), sites.get(share.host)
            # Large jobs hold whole hosts, which go from idle to full and back all at once.
            if site and site.is_all(share) and old is (IDLE if sign > 0 else site.full):
                turned[site.info.chips] = turned.get(site.info.chips, 0) ^ site.bit
                if sign > 0:
                    loads[share.host] = site.full
                else:
                    del loads[share.host]
                continue
            new = old.add(share, sign)
            if new.shares:
                loads[share.host] = new
            else:
                del loads[share.host]
            if site:
                self._toggle(old.free_chips(site.info.chips), site.bit)
                self._toggle(new.free_chips(site.info.chips), site.bit)
        for chips, hosts in turned.items():
            self._toggle(chips, hosts)
            self._toggle(0, hosts)
        self._fits = {}

    def _toggle(self, free: int, changed: int) -> None:
        if hosts := self._by_free.get(free, 0) ^ changed:
            self._by_free[free] = hosts
        else:
            self._by_free.pop(free, None)

    def _candidates(
        self, need: Need, keep: Sequence[Share], avoid: Collection[str]
    ) -> Iterator[tuple[Offer, int]]:
        allowed = ~self.mask(avoid) if avoid else -1
        for offer in self.atlas.offers(need.on(self.kind(keep)) if keep else need):
            yield offer, self.able(need, offer) & allowed

    def _find(
        self, need: Need, workers: int, keep: Sequence[Share], avoid: Collection[str]
    ) -> tuple[Share, ...] | None:
        fitting = [(o, h) for o, h in self._candidates(need, keep, avoid) if o.holds(h, workers)]
        if not fitting:
            return None
        kept = self.mask(share.host for share in keep) if keep else 0
        offer, able = fitting[0]
        if len(fitting) > 1:
            offer, able = min(fitting, key=lambda item: self._rank(need, workers, kept, *item))
        boxes, count = offer.slices(workers)
        if able.bit_count() == 1:
            chosen = [able]
        else:
            chooser = Chooser(self.atlas, self._by_free, self.idle(), offer, need.policy)
            chosen = chooser.choose(boxes, count, able, kept)
        held = {share.host: share for share in keep}
        return tuple(
            self._share(need, offer, slot, number if offer.is_tpu else 0, held)
            for number, hosts in enumerate(chosen)
            for slot in bits(hosts)
        )

    def _rank(
        self, need: Need, workers: int, kept: int, offer: Offer, able: int
    ) -> tuple[float, ...]:
        """Between kinds and pods: where the job is, out of the heat, fastest, and tightest."""
        hosts, heat, celsius = 0, 0, 0.0
        for heat, celsius in sorted(self.atlas.warmths):
            hosts |= self.atlas.warmths[heat, celsius]
            if offer.holds(able & hosts, workers):
                break
        coolness = (heat, celsius) if need.policy == "coolest" else (heat > 1, 0)
        return -(able & kept).bit_count(), *coolness, -offer.tflops, able.bit_count()

    def _share(
        self, need: Need, offer: Offer, slot: int, number: int, held: dict[str, Share]
    ) -> Share:
        info = self.atlas.slots[slot].info
        old = held.get(info.name)
        if old and len(old.chips) == offer.chips and self.is_free([old]):
            chips = old.chips
        else:
            chips = self.load(info.name).pick(info.chips, offer.chips, need.percent, offer.is_tpu)
        return Share(
            info.name, chips, need.percent, need.cpu_cores, need.memory_gb, need.exclusive, number
        )
