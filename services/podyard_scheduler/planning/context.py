"""Finding shares for a job, and turning a decision about it into events."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from podyard_proto.base import Message
from podyard_proto.scheduler import AllocateCause, Allocated, Claimed, RevokeCause, Revoked
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job, Shares
from podyard_scheduler.state.live_job import LiveJob
from podyard_shared.fleet import Fleet, Need

#: After this many refusals by layout in a row, a job is planned only once in `_RETRY_S`.
_REFUSALS_BEFORE_BACKOFF = 2
_RETRY_S = 1.0


class SchedulingContext:
    """What every decision of a turn works with: the index, the time, and a way to emit events.

    `emit` applies each event at once, so every decision sees the ones before it.
    """

    def __init__(self, index: JobIndex, emit: Callable[[Message], None], now: float) -> None:
        self.index, self.emit, self.now = index, emit, now

    def wake(self, time: float) -> None:
        """Ask for another pass at this time, even if nothing happens until then."""
        self.index.wake_at = min(self.index.wake_at, time)

    def is_due(self, time: float) -> bool:
        """Whether this time has come. If not, a pass is asked for when it does."""
        if time > self.now:
            self.wake(time)
        return time <= self.now

    def may_plan(self, live: LiveJob) -> bool:
        """False while the job backs off. One refusal is just a race with a change of the map."""
        return live.job.refusals < _REFUSALS_BEFORE_BACKOFF or self.is_due(
            live.job.refused_at + _RETRY_S
        )

    def claimed(self, live: LiveJob) -> set[str]:
        """The hosts that are being cleared for others. Of two claims, the older job's stands."""
        job = live.job
        return {
            host
            for other in self.index.urgent.values()
            if not (job.claim and other.job.number >= job.number)
            for host in other.job.claim
        }

    def find(
        self, live: LiveJob, need: Need, low: int, high: int, avoid: Collection[str] = ()
    ) -> Shares | None:
        """All the shares that the job would hold, for as many workers as fit from `low` to `high`.

        It keeps within the queue's limit and the pool's cap, and off the hosts that others claim.
        """
        index, job, fleet = self.index, live.job, self.index.fleet
        if index.urgent:
            avoid = {*avoid, *(self.claimed(live) - {share.host for share in job.shares})}
        allowed = max(job.devices, index.capacity.headroom(live.quota_queue) + live.charged_devices)
        if allowed < math.inf:
            high = min(high, int(allowed / fleet.demand(need, 1) + 1e-9))
        with self._as_if_holding(live, job.shares or live.footprint) as keep:
            while size := largest(fleet, job, need, low, high, keep, avoid):
                shares = fleet.find(need, size, keep, avoid)
                if shares is None or allowed == math.inf or fleet.devices(shares) <= allowed:
                    return shares
                high = size - 1
        return None

    def allocate(
        self,
        live: LiveJob,
        shares: Shares,
        cause: AllocateCause,
        reason: str,
        promised_end: float | None = None,
    ) -> None:
        """Emit the job's next allocation, which replaces all that it holds."""
        job, fleet = live.job, self.index.fleet
        kind = fleet.kind(shares) if shares else None
        request = live.request
        sizes: tuple[int, ...] = ()
        if job.spec.elastic:
            sizes = self.index.sizes(
                request._replace(need=request.need.on(kind)) if kind else request
            )
        self.emit(
            Allocated(
                job.job_id,
                job.allocation + 1,
                job.user,
                job.spec,
                shares,
                job.min_workers if job.runs else self.index.minimum(live.request).workers,
                reason,
                sizes,
                cause,
                self.now,
                kind,
                fleet.devices(shares),
                promised_end,
            )
        )

    def claim(self, live: LiveJob, shares: Shares, also: Collection[str] = ()) -> None:
        """Keep the hosts of these shares for the job, and `also` those that are being cleared."""
        hosts = tuple(sorted({*also, *(share.host for share in shares)}))
        self.emit(Claimed(live.job.job_id, hosts, self.index.fleet.devices(shares), shares))

    def revoke(self, live: LiveJob, cause: RevokeCause, reason: str) -> None:
        self.emit(Revoked(live.job.job_id, live.job.allocation + 1, cause, reason, self.now))

    def _as_if_holding(self, live: LiveJob, keep: Shares) -> AbstractContextManager[Shares]:
        return nullcontext(keep) if keep == live.footprint else _retaking(self.index, live, keep)


@contextmanager
def _retaking(index: JobIndex, live: LiveJob, keep: Shares) -> Iterator[Shares]:
    """Let the fleet show only `keep` as taken by the job, for the time of a search.

    So the job may have its own releasing chips again, though it prefers those that it runs on.
    """
    with index.fleet.without(live.footprint):
        index.fleet.take(keep)
        try:
            yield keep
        finally:
            index.fleet.give(keep)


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
