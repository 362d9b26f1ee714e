"""What is taken of one host."""

from collections.abc import Mapping
from functools import lru_cache

from msgspec import Struct

from podyard_proto.inventory import HostInfo, Share
from podyard_shared.fleet.need import Need
from podyard_shared.topology.geometry import bits

#: Sums of fractions of cores and gigabytes are rounded to this, so that they return to zero.
_DIGITS = 6


class HostLoad(Struct, frozen=True, gc=False):
    """The chips, cores and memory that jobs have taken of one host. It is immutable."""

    shares: int = 0
    #: One bit for each chip that anybody uses.
    busy: int = 0
    #: The percent taken of each busy chip for which that is not exactly 100.
    uneven: Mapping[int, int] | None = None
    cpu_cores: float = 0
    memory_gb: float = 0
    exclusive: int = 0

    def add(self, share: Share, sign: int) -> "HostLoad":
        """Take a share, or with a `sign` of -1, give it back."""
        chips, uneven = chip_mask(share.chips), self.uneven
        if share.percent == 100 and not uneven and self.busy & chips == (chips if sign < 0 else 0):
            busy = self.busy ^ chips
        else:
            taken = {chip: self.percent(chip) for chip in bits(self.busy | chips)}
            for chip in share.chips:
                taken[chip] += sign * share.percent
            if min(taken.values(), default=0) < 0:
                raise ValueError(f"chips {share.chips} of {share.host} were not taken")
            busy = sum(1 << chip for chip, percent in taken.items() if percent)
            uneven = {chip: percent for chip, percent in taken.items() if percent not in (0, 100)}
        cores, memory = self.cpu_cores, self.memory_gb
        if share.cpu_cores or share.memory_gb:
            cores = round(cores + sign * share.cpu_cores, _DIGITS)
            memory = round(memory + sign * share.memory_gb, _DIGITS)
        exclusive = self.exclusive + sign * share.exclusive
        return HostLoad(self.shares + sign, busy, uneven or None, cores, memory, exclusive)

    def percent(self, chip: int) -> int:
        if self.uneven and chip in self.uneven:
            return self.uneven[chip]
        return 100 * (self.busy >> chip & 1)

    def free_chips(self, chips: int) -> int:
        """How many of a host's `chips` nobody uses. Only an idle host has them all."""
        if self.exclusive:
            return 0
        return max(0, chips - self.busy.bit_count())

    def has_room(self, info: HostInfo, asked: Need | Share) -> bool:
        """Whether the cores and memory asked for are free, and exclusivity allows it."""
        return (
            not self.exclusive
            and not (asked.exclusive and self.shares)
            and round(self.cpu_cores + asked.cpu_cores - info.cpu_cores, _DIGITS) <= 0
            and round(self.memory_gb + asked.memory_gb - info.memory_gb, _DIGITS) <= 0
        )

    def pick(self, chips: int, count: int, percent: int, is_tpu: bool) -> tuple[int, ...]:
        """The best `count` free chips of a host that has `chips`; none if too few are free."""
        if percent < 100:
            fullest = sorted(range(chips), key=lambda chip: -self.percent(chip))
            able = [chip for chip in fullest if self.percent(chip) + percent <= 100]
            return tuple(sorted(able[:count])) if len(able) >= count else ()
        if not self.busy:
            return tuple(range(count))
        if is_tpu:
            # A job gets an aligned run of chips, because those are linked. As in a buddy allocator,
            # a run beside a busy one is preferred, so that a larger run stays free.
            run = (1 << count) - 1
            starts = [at for at in range(0, chips, count) if not self.busy >> at & run]
            starts.sort(key=lambda at: not self.busy >> (at ^ count) & run)
            return tuple(range(starts[0], starts[0] + count)) if starts else ()
        free, picked = ~self.busy & ((1 << chips) - 1), []
        if free.bit_count() < count:
            return ()
        for _ in range(count):
            lowest = free & -free
            picked.append(lowest.bit_length() - 1)
            free ^= lowest
        return tuple(picked)


IDLE = HostLoad()


@lru_cache(maxsize=4096)
def chip_mask(chips: tuple[int, ...]) -> int:
    return sum(1 << chip for chip in set(chips))
