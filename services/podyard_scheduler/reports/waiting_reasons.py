"""Why a job waits: which resource, how much is short, and who is ahead."""

from podyard_scheduler.planning.backfill import Reservation
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.wording import listed, workers
from podyard_shared.wording import counted


def why_waiting(
    index: JobIndex,
    reservations: list[Reservation],
    live: LiveJob,
    full_index: JobIndex | None = None,
) -> str:
    """The `reason` of a pending job.

    A dry run works on a copy that has only the first waiting jobs. It passes the real index as
    `full_index`, so that all the jobs ahead are counted.
    """
    job = live.job
    if job.stop or job.runs:
        return job.reason or "starting"
    if job.awaited:
        return f"waits for {listed(job.awaited)} to complete"
    if job.claim:
        parts = [f"waits for {listed(job.claim)} to be cleared for it"]
    elif job.is_short:
        short = f"has {len(job.shares)} of the {workers(job.min_workers)} it needs"
        parts = ["" if short in job.reason else short, _shortage(index, live)]
    else:
        parts = [
            _shortage(index, live),
            job.advice,
            _ahead(full_index or index, reservations, live),
        ]
    if job.reason:
        parts.append(job.reason)
    return "; ".join(filter(None, parts)) or "starting"


def _shortage(index: JobIndex, live: LiveJob) -> str:
    """What the job lacks: hosts, quota or room under the pool's cap."""
    capacity, queue, minimum = index.capacity, live.queue, index.minimum(live.request)
    if live.footprint:
        with index.fleet.staying_on(live.footprint), index.fleet.without(live.footprint):
            shortfall = index.fleet.shortfall(live.request.need, minimum.workers)
    else:
        need = live.request.need
        shortfall = index.memo(live.request, lambda: index.fleet.shortfall(need, minimum.workers))
    more = minimum.devices - live.charged_devices
    needs = f"needs {counted(float(minimum.devices), 'device')}"
    if shortfall and not minimum.kinds:
        return shortfall.text
    if live.quota_queue and minimum.devices > queue.limit:
        return f"can never start: it {needs}, and queue {queue.name} may hold {queue.limit:g}"
    if minimum.devices > capacity.cap:
        return f"can never start: it {needs}, and the pool is capped at {capacity.cap:g}"
    if (short := more - capacity.under_limit(live.quota_queue)) > 0:
        used = capacity.used[queue.name]
        held = f"queue {queue.name} holds {used:g} of the {queue.limit:g} it may"
        return f"quota: {needs}; {held}, {short:g} short"
    if (short := more - (capacity.cap - capacity.held)) > 0:
        held = f"the pool holds {capacity.held:g} of its cap of {capacity.cap:g}"
        return f"{needs}; {held}, {short:g} short"
    return shortfall.text if shortfall else f"{needs}; {index.fleet.free():g} free"


def _ahead(index: JobIndex, reservations: list[Reservation], live: LiveJob) -> str:
    """Which jobs go before this one."""
    if not index.can_start(live):
        return ""
    kinds = index.minimum(live.request).kinds
    reservation = next(
        (r for r in reservations if r.restricts(live) and not r.kinds.isdisjoint(kinds)), None
    )
    if reservation and reservation.live is live:
        return "it is next"
    count = index.count_ahead(live)
    text = f"{counted(count, 'job')} ahead in queue {live.queue.name}"
    if reservation is None:
        return text if count else "it is next"
    head = reservation.live
    where = "" if head.queue is live.queue else f" of queue {head.queue.name}"
    kept = f"room is kept for {head.job.job_id}{where}, which needs {reservation.minimum.devices:g}"
    return f"{text}; {kept}" if count else kept
