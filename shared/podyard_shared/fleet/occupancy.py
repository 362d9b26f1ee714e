"""What is taken of each host, and whether a job fits in the rest."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Self

from podyard_proto.inventory import HostInfo, Share
from podyard_proto.layout import HostMapped
from podyard_shared.fleet.host_index import CACHE_ENTRIES, EligibleHosts, HostIndex
from podyard_shared.fleet.host_load import IDLE, HostLoad
from podyard_shared.fleet.need import Need
from podyard_shared.software import unknown_to
from podyard_shared.topology.accelerators import HOST_BLOCK, parse_shape
from podyard_shared.topology.geometry import bits, host_grid


class Occupancy:
    """The load of every host, indexed so that asking whether a job fits takes a few operations.

    Sizes count workers, and totals count JAX devices.
    """

    __slots__ = ("_by_free", "_emptied", "_fits", "_loads", "host_index")

    def __init__(self) -> None:
        self.host_index = HostIndex()
        self._loads: dict[str, HostLoad] = {}
        #: Hosts by their number of free chips.
        self._by_free: dict[int, int] = {}
        self._fits: dict[tuple[Need, int], bool] = {}
        self._emptied: Self | None = None

    def copy(self) -> Self:
        other = object.__new__(type(self))
        other.host_index, other._emptied, other._fits = self.host_index, self._emptied, {}
        other._loads, other._by_free = self._loads.copy(), self._by_free.copy()
        return other

    def emptied(self) -> Self:
        """The same hosts with nothing taken. It is shared: copy it before changing it."""
        if self._emptied is None:
            self._emptied = type(self)()
            self._emptied.host_index, self._emptied._by_free = (
                self.host_index,
                dict(self.host_index.sizes),
            )
        return self._emptied

    def update(self, mapped: HostMapped) -> None:
        """Add a host, or replace what is known of it. What is taken of it stays taken."""
        name = mapped.info.name
        load = self._loads.get(name, IDLE)
        old = self.host_index.by_name.get(name)
        self.host_index = self.host_index.with_host(mapped)
        for indexed in filter(None, (old, self.host_index.by_name[name])):
            self._toggle(load.free_chips(indexed.info.chips), indexed.bit)
        self._fits, self._emptied = {}, None

    def remove(self, host: str) -> None:
        if host not in self.host_index.by_name:
            return
        self.host_index = self.host_index.without_host(host)
        self._by_free, self._fits, self._emptied = dict(self.host_index.sizes), {}, None
        for name, load in self._loads.items():
            if indexed := self.host_index.by_name.get(name):
                self._toggle(indexed.info.chips, indexed.bit)
                self._toggle(load.free_chips(indexed.info.chips), indexed.bit)

    def take(self, shares: Iterable[Share]) -> None:
        """Mark shares as taken. A chip that is taken twice is free once it is given twice."""
        self._add(shares, 1)

    def give(self, shares: Iterable[Share]) -> None:
        """Give back shares that were taken."""
        self._add(shares, -1)

    def fits(self, need: Need, workers: int) -> bool:
        answer = self._fits.get((need, workers))
        if answer is None:
            answer = False
            for eligible in self.host_index.eligible_sets(need):
                if eligible.holds(self.able(need, eligible), workers):
                    answer = True
                    break
            if len(self._fits) < CACHE_ENTRIES:
                self._fits[need, workers] = answer
        return answer

    def could_fit(self, need: Need, workers: int) -> bool:
        """Whether it would fit the usable hosts if nothing were taken."""
        return self.emptied().fits(need, workers)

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
        with self.staying_on(keep), self.without(keep):
            for eligible, able in self._candidates(need, keep, avoid):
                most = min(high, able.bit_count())
                sizes = reversed(eligible.sizes(most)) if eligible.is_tpu else (most,)
                best = max(best, next((n for n in sizes if eligible.holds(able, n)), 0))
        return best if best >= low else 0

    def survivors(self, shares: Sequence[Share]) -> tuple[Share, ...]:
        """The shares that a job may keep when it has lost hosts.

        It keeps none on a TPU, where a slice that lacks a host is of no use.
        """
        by_name = self.host_index.by_name
        with self.staying_on(shares):
            return tuple(
                s for s in shares if self.usable(s.host) and not by_name[s.host].host_type.is_tpu
            )

    def misfits(self, need: Need, shares: Sequence[Share]) -> list[str]:
        """The hosts that a job must leave since executors came back with other software.

        Of the hosts that know its features, it keeps the largest group that runs the same.
        """
        index = self.host_index
        suited = [on for runs, on in index.software.items() if not unknown_to(runs, need.features)]
        if len(suited) == len(index.software) <= 1:
            return []
        own = self.mask(share.host for share in shares) & (index.usable | index.cordoned)
        kept = max((own & on for on in suited), key=lambda on: (on.bit_count(), -on), default=0)
        return [index.by_bit_index[bit_index].info.name for bit_index in bits(own & ~kept)]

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

    def sizes(self, need: Need) -> tuple[int, ...]:
        """The legal sizes, rising; empty where any size is legal."""
        eligible_sets = self.host_index.eligible_sets(need)
        if not all(eligible.is_tpu for eligible in eligible_sets):
            return ()
        return tuple(sorted({n for o in eligible_sets for n in o.sizes(o.hosts.bit_count())}))

    def default_size(self, need: Need) -> int:
        """The size of a job that gives none: one worker, or one slice of its topology."""
        if need.topology is None:
            return 1
        x, y, z = host_grid(max(parse_shape(need.topology), HOST_BLOCK))
        return min(self.sizes(need), default=x * y * z)

    def usable(self, host: str) -> bool:
        indexed = self.host_index.by_name.get(host)
        return indexed is not None and bool(indexed.bit & self.host_index.usable)

    def info(self, host: str) -> HostInfo:
        return self.host_index.by_name[host].info

    def load(self, host: str) -> HostLoad:
        return self._loads.get(host, IDLE)

    def kind(self, shares: Sequence[Share]) -> str:
        return self.info(shares[0].host).kind

    def kinds(self, need: Need | None = None) -> frozenset[str]:
        """The kinds that could serve a need, or all that there are."""
        if need is None:
            return frozenset(kind for kind, _ in self.host_index.kinds)
        return frozenset(eligible.kind for eligible in self.host_index.eligible_sets(need))

    def total(self, kind: str | None = None) -> int:
        return self.emptied().free(kind)

    def free(self, kind: str | None = None) -> int:
        devices = 0
        for (name, per_chip), hosts in self.host_index.kinds.items():
            if kind is None or kind == name:
                devices += per_chip * self.free_chips(hosts)
        return devices

    def free_chips(self, hosts: int) -> int:
        hosts &= self.host_index.usable
        return sum([free * (hosts & some).bit_count() for free, some in self._by_free.items()])

    def devices(self, shares: Iterable[Share]) -> float:
        """How many devices the shares count as. An exclusive share counts its whole host."""
        hundredths = 0
        for share in shares:
            info = self.host_index.by_name[share.host].info
            chips = info.chips if share.exclusive else len(share.chips)
            hundredths += chips * info.devices_per_chip * share.percent
        return hundredths / 100

    def demand(self, need: Need, workers: int) -> float:
        """The fewest devices that a job of this size would count for."""
        each = []
        for eligible in self.host_index.eligible_sets(need):
            chips = eligible.chips
            if need.exclusive:
                chips = min(
                    n for n, hosts in self.host_index.sizes.items() if hosts & eligible.hosts
                )
            each.append(chips * eligible.devices_per_chip)
        return min(each, default=need.devices or 1) * workers * need.percent / 100

    def idle(self) -> int:
        """The usable hosts that hold nothing."""
        hosts = 0
        for chips, some in self.host_index.sizes.items():
            hosts |= some & self._by_free.get(chips, 0)
        return hosts & self.host_index.usable

    def able(self, need: Need, eligible: EligibleHosts) -> int:
        """Those of the eligible hosts that have room for a worker now."""
        if need.exclusive:
            return self.idle() & eligible.hosts
        hosts = eligible.hosts & self.host_index.usable
        if need.percent == 100:
            roomy = 0
            for free, some in self._by_free.items():
                if free >= eligible.chips:
                    roomy |= some
            hosts &= roomy
            if not (need.cpu_cores or need.memory_gb or (eligible.is_tpu and eligible.chips > 1)):
                return hosts
        for bit_index in bits(hosts & ~self.idle()):
            info = self.host_index.by_bit_index[bit_index].info
            load = self._loads[info.name]
            if not (
                load.has_room(info, need)
                and load.pick(info.chips, eligible.chips, need.percent, eligible.is_tpu)
            ):
                hosts ^= 1 << bit_index
        return hosts

    def mask(self, hosts: Iterable[str]) -> int:
        """The set of the hosts with these names. Unknown names are left out."""
        by_name = self.host_index.by_name
        return sum(by_name[host].bit for host in set(hosts) if host in by_name)

    @contextmanager
    def without(self, shares: Sequence[Share]) -> Iterator[None]:
        """Count these shares as free for the length of a `with` block."""
        fits = self._fits
        self.give(shares)
        try:
            yield
        finally:
            self.take(shares)
            self._fits = fits

    @contextmanager
    def staying_on(self, shares: Sequence[Share]) -> Iterator[None]:
        """Count the cordoned hosts of one job's shares as usable for a `with` block."""
        cordoned = self.host_index.cordoned
        if not (cordoned := cordoned and cordoned & self.mask(share.host for share in shares)):
            yield
            return
        before = self.host_index, self._fits, self._emptied
        self.host_index, self._fits, self._emptied = self.host_index.with_usable(cordoned), {}, None
        try:
            yield
        finally:
            self.host_index, self._fits, self._emptied = before

    def _add(self, shares: Iterable[Share], sign: int) -> None:
        loads, by_name = self._loads, self.host_index.by_name
        turned: dict[int, int] = {}
        for share in shares:
            old, indexed = loads.get(share.host, IDLE), by_name.get(share.host)
            # Large jobs hold whole hosts, which go from idle to full and back all at once.
            if indexed and indexed.is_all(share) and old is (IDLE if sign > 0 else indexed.full):
                turned[indexed.info.chips] = turned.get(indexed.info.chips, 0) ^ indexed.bit
                if sign > 0:
                    loads[share.host] = indexed.full
                else:
                    del loads[share.host]
                continue
            new = old.add(share, sign)
            if new.shares:
                loads[share.host] = new
            else:
                del loads[share.host]
            if indexed:
                self._toggle(old.free_chips(indexed.info.chips), indexed.bit)
                self._toggle(new.free_chips(indexed.info.chips), indexed.bit)
        for chips, hosts in turned.items():
            self._toggle(chips, hosts)
            self._toggle(0, hosts)
        self._fits = {}

    def _toggle(self, free: int, changed: int) -> None:
        """Move hosts into or out of the set of those that have `free` chips free."""
        if hosts := self._by_free.get(free, 0) ^ changed:
            self._by_free[free] = hosts
        else:
            self._by_free.pop(free, None)

    def _candidates(
        self, need: Need, keep: Sequence[Share], avoid: Collection[str]
    ) -> Iterator[tuple[EligibleHosts, int]]:
        allowed = ~self.mask(avoid) if avoid else -1
        for eligible in self.host_index.eligible_sets(need.on(self.kind(keep)) if keep else need):
            yield eligible, self.able(need, eligible) & allowed
