"""All that layout stores: the replay of its own log."""

from collections.abc import Iterable
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from podyard_layout.inventory import zone_of
from podyard_proto import layout
from podyard_proto.inventory import Share
from podyard_shared.fleet import Fleet

#: How many jobs that hold nothing are remembered, to recognise an event that comes twice.
REMEMBERED_JOBS = 10_000


class LostShare(NamedTuple):
    """A share that a job must release, and the allocation that took it away."""

    allocation: int
    share: Share


class ProposedMove(NamedTuple):
    """A move that layout has proposed to the scheduler, and when it did."""

    time: float
    move: layout.Move


class Holding(Struct):
    """The shares that one job holds, and those that it is still releasing."""

    placed: layout.Placed
    #: The number of the job's newest allocation that was answered, even if by a refusal.
    allocation: int
    shares: tuple[Share, ...] = ()
    #: The shares that the job has lost and has yet to release, by host.
    releasing: dict[str, list[LostShare]] = {}
    #: When the job's last move was proposed; and a proposal that it has yet to follow.
    moved_at: float | None = None
    proposed: ProposedMove | None = None

    def claims(self) -> list[Share]:
        """The shares that no other job may have. One that it lost and took back counts once."""
        if not self.releasing:
            return list(self.shares)
        lost = (share for entries in self.releasing.values() for _, share in entries)
        return list(dict.fromkeys((*self.shares, *lost)))


class State(Struct):
    """All that layout stores. The names of its fields are the snapshot format."""

    hosts: dict[str, layout.HostMapped] = {}
    zones: dict[str, layout.ZoneChanged] = {}
    #: When each zone that is warm or critical became so.
    hot_since: dict[str, float] = {}
    jobs: dict[str, Holding] = {}
    #: The last allocation of jobs that hold nothing, the oldest first.
    answered: dict[str, int] = {}


class Ledger:
    """Layout's state, and a `Fleet` that is kept in step with it. Only `apply` changes them."""

    def __init__(self, state: State | None = None) -> None:
        self.state = state or State()
        self.fleet = Fleet()
        for mapped in self.state.hosts.values():
            self.fleet.update(mapped)
        for holding in self.state.jobs.values():
            self.fleet.take(holding.claims())

    def is_answered(self, job_id: str, allocation: int) -> bool:
        """Whether this allocation was answered before. After a restart, one can come twice."""
        holding = self.state.jobs.get(job_id)
        return allocation <= (holding.allocation if holding else self.state.answered.get(job_id, 0))

    def apply(self, event: layout.Event) -> None:
        state = self.state
        match event:
            case layout.Placed():
                if event.job_id not in state.jobs:
                    state.jobs[event.job_id] = Holding(event, event.allocation)
                    state.answered.pop(event.job_id, None)
                holding = state.jobs[event.job_id]
                if holding.proposed and set(holding.proposed.move.shares) == set(event.shares):
                    holding.moved_at = holding.proposed.time
                holding.placed, holding.proposed = event, None
                self._hold(event.job_id, holding, event.allocation, event.shares)
            case layout.Withdrawn() if event.job_id in state.jobs:
                self._hold(event.job_id, state.jobs[event.job_id], event.allocation, ())
            case layout.MadeMovable():
                placed = state.jobs[event.job_id].placed
                spec = replace(placed.spec, resumable=True)
                state.jobs[event.job_id].placed = replace(placed, spec=spec)
            case layout.Released():
                self._release(event)
            case layout.PlacementRefused() if event.job_id in state.jobs:
                state.jobs[event.job_id].allocation = event.allocation
            case layout.Withdrawn() | layout.PlacementRefused():
                self._remember(event.job_id, event.allocation)
            case layout.HostMapped():
                state.hosts[event.info.name] = event
                self.fleet.update(event)
            case layout.HostUnmapped():
                zone = zone_of(state.hosts.pop(event.host).info)
                self.fleet.remove(event.host)
                if zone in state.zones and all(
                    zone_of(h.info) != zone for h in state.hosts.values()
                ):
                    del state.zones[zone]
                    state.hot_since.pop(zone, None)
            case layout.ZoneChanged():
                state.zones[event.zone] = event
                if event.heat in ("warm", "critical"):
                    state.hot_since.setdefault(event.zone, event.time)
                else:
                    state.hot_since.pop(event.zone, None)
            case layout.MovesProposed():
                for move in event.moves:
                    state.jobs[move.job_id].proposed = ProposedMove(event.time, move)

    def _hold(
        self, job_id: str, holding: Holding, allocation: int, shares: tuple[Share, ...]
    ) -> None:
        before, staying = set(holding.claims()), set(shares)
        for share in holding.shares:
            if share not in staying:
                holding.releasing.setdefault(share.host, []).append(LostShare(allocation, share))
        holding.shares, holding.allocation = shares, allocation
        self.fleet.take([share for share in shares if share not in before])
        self._forget_if_empty(job_id, holding)

    def _release(self, event: layout.Released) -> None:
        holding = self.state.jobs[event.job_id]
        entries = holding.releasing.pop(event.host)
        if later := [entry for entry in entries if entry.allocation > event.allocation]:
            holding.releasing[event.host] = later
        freed = _shares(entries).difference(_shares(later))
        kept = (share for share in holding.shares if share.host == event.host)
        self.fleet.give(freed.difference(kept))
        self._forget_if_empty(event.job_id, holding)

    def _forget_if_empty(self, job_id: str, holding: Holding) -> None:
        if not holding.shares and not holding.releasing:
            del self.state.jobs[job_id]
            self._remember(job_id, holding.allocation)

    def _remember(self, job_id: str, allocation: int) -> None:
        answered = self.state.answered
        answered.pop(job_id, None)
        answered[job_id] = allocation
        # Old jobs are dropped in batches, because a dict's first key gets slower to find with each
        # one that is removed.
        if len(answered) >= 2 * REMEMBERED_JOBS:
            self.state.answered = dict(list(answered.items())[-REMEMBERED_JOBS:])


def _shares(entries: Iterable[LostShare]) -> set[Share]:
    return {share for _, share in entries}
