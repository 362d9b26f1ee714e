"""Finding shares for a job, and turning a decision about it into events."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from podyard_proto.base import Message
from podyard_proto.scheduler import AllocateCause, Allocated, Claimed, RevokeCause, Revoked
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.job import Job, Shares
from podyard_scheduler.state.live_job import Entry
from podyard_shared.fleet import Fleet, Need

_RETRY_S = 1.0


class Grants:
    """`emit` applies each event, so every decision sees the ones before it."""

    def __init__(self, board: Board, emit: Callable[[Message], None], now: float) -> None:
        self.board, self.emit, self.now = board, emit, now

    def wake(self, time: float) -> None:
        """Have another pass made then, even if nothing has happened."""
        self.board.wake_at = min(self.board.wake_at, time)

    def is_due(self, time: float) -> bool:
        if time > self.now:
            self.wake(time)
        return time <= self.now

    def may_plan(self, entry: Entry) -> bool:
        """One refusal is a race with a change of the map; after more, go slowly."""
        return entry.job.refusals < 2 or self.is_due(entry.job.refused_at + _RETRY_S)

    def claimed(self, entry: Entry) -> set[str]:
        """The hosts that are being cleared for others. Of two claims, the older job's stands."""
        job = entry.job
        return {
            host
            for other in self.board.urgent.values()
            if not (job.claim and other.job.number >= job.number)
            for host in other.job.claim
        }

    def find(
        self, entry: Entry, need: Need, low: int, high: int, avoid: Collection[str] = ()
    ) -> Shares | None:
        """The job's whole new holding, as large as there is room for."""
        board, job, fleet = self.board, entry.job, self.board.fleet
        if board.urgent:
            avoid = {*avoid, *(self.claimed(entry) - {share.host for share in job.shares})}
        allowed = max(job.devices, board.room.headroom(entry.charged) + entry.counted)
        if allowed < math.inf:
            high = min(high, int(allowed / fleet.demand(need, 1) + 1e-9))
        with self._only(entry, job.shares or entry.footprint) as keep:
            while size := largest(fleet, job, need, low, high, keep, avoid):
                shares = fleet.find(need, size, keep, avoid)
                if shares is None or allowed == math.inf or fleet.devices(shares) <= allowed:
                    return shares
                high = size - 1
        return None

    def allocate(
        self,
        entry: Entry,
        shares: Shares,
        cause: AllocateCause,
        reason: str,
        promised_end: float | None = None,
    ) -> None:
        job, fleet = entry.job, self.board.fleet
        kind = fleet.kind(shares) if shares else None
        shape = entry.shape
        sizes: tuple[int, ...] = ()
        if job.spec.elastic:
            sizes = self.board.sizes(shape._replace(need=shape.need.on(kind)) if kind else shape)
        self.emit(
            Allocated(
                job.job_id,
                job.allocation + 1,
                job.user,
                job.spec,
                shares,
                job.min_workers if job.runs else self.board.ask(entry.shape).workers,
                reason,
                sizes,
                cause,
                self.now,
                kind,
                fleet.devices(shares),
                promised_end,
            )
        )

    def claim(self, entry: Entry, room: Shares, also: Collection[str] = ()) -> None:
        """Keep the hosts of these shares for the job, and `also` those that are being cleared."""
        hosts = tuple(sorted({*also, *(share.host for share in room)}))
        self.emit(Claimed(entry.job.job_id, hosts, self.board.fleet.devices(room), room))

    def revoke(self, entry: Entry, cause: RevokeCause, reason: str) -> None:
        self.emit(Revoked(entry.job.job_id, entry.job.allocation + 1, cause, reason, self.now))

    def _only(self, entry: Entry, keep: Shares) -> AbstractContextManager[Shares]:
        return nullcontext(keep) if keep == entry.footprint else _retaking(self.board, entry, keep)


@contextmanager
def _retaking(board: Board, entry: Entry, keep: Shares) -> Iterator[Shares]:
    """A job may have its own releasing chips again, but would rather stay where it runs."""
    with board.fleet.without(entry.footprint):
        board.fleet.take(keep)
        try:
            yield keep
        finally:
            board.fleet.give(keep)


def largest(
    fleet: Fleet, job: Job, need: Need, low: int, high: int, keep: Shares, avoid: Collection[str]
) -> int:
    """The largest size in the range that is worth a `find`; 0 if there is none."""
    high = job.usable(high)
    while low < high:
        fitting = fleet.largest(need, low, high, keep, avoid)
        high = job.usable(fitting)
        if high == fitting:
            break
    return high if high >= low else 0


def workers(count: int) -> str:
    return f"{count} worker{'' if count == 1 else 's'}"


def listed(names: Collection[str]) -> str:
    first = sorted(names)[:3]
    return ", ".join(first) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
