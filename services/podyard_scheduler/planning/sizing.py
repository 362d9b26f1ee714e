"""Changes to jobs that already hold hosts: repairs, shrinking, swaps and growth."""

from podyard_scheduler.planning.backfill import Reservation, capacity_after_releases, vacate
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.wording import listed, workers


def repair(context: SchedulingContext) -> None:
    """Take every job off the hosts that are no longer usable, or whose software is not its own."""
    index, fleet = context.index, context.index.fleet
    down = {name for name, m in index.state.hosts.items() if not (m.usable or m.keeps_jobs)}
    hit = [
        live
        for live in index.holders.values()
        if (down and any(s.host in down for s in live.job.shares))
        or fleet.misfits(live.request.need, live.job.shares)
    ]
    for live in sorted(hit, key=lambda live: (not live.quota_queue, live.job.number)):
        job = live.job
        if not context.may_plan(live):
            index.hosts_changed = True
            continue
        misfits = fleet.misfits(live.request.need, job.shares)
        if gone := [share.host for share in job.shares if share.host in down]:
            why = index.state.hosts[gone[0]].reason or "not usable"
        else:
            gone, why = misfits, "another Podyard or JAX"
        cause = f"left {listed(gone)} ({why})"
        size = max(job.min_workers, len(job.shares))
        shares = context.find(live, live.request.need, job.min_workers, size)
        if shares is None:
            shares = fleet.survivors([share for share in job.shares if share.host not in misfits])
            reason = f"{cause}; has {len(shares)} of the {workers(job.min_workers)} it needs"
        elif len(shares) < size:
            reason = f"{cause}; goes on with {workers(len(shares))} of {size}"
        else:
            reason = f"{cause} for {listed(_new_hosts(live, shares))}"
        context.allocate(live, shares, "repaired", reason)


def break_deadlock(context: SchedulingContext, live: LiveJob) -> Shares:
    """Take hosts from younger short jobs, if this short job could run with them.

    Otherwise two jobs that each hold part of what they need could wait for each other for ever.
    Returns the shares that the job will get, or none.
    """
    index, job = context.index, live.job
    younger = [
        other
        for other in index.urgent.values()
        if other.job.shares and other.job.number > job.number
    ]
    if not younger:
        return ()
    capacity = capacity_after_releases(index)
    for other in younger:
        vacate(capacity, other)
    shares = capacity.fleet.find(
        live.request.need, job.min_workers, job.shares, context.claimed(live)
    )
    hosts = {share.host for share in shares or ()}
    for other in younger:
        kept = tuple(share for share in other.job.shares if share.host not in hosts)
        if kept != other.job.shares:
            reason = f"gave hosts to {job.job_id}, which is older and could run with them"
            context.allocate(other, kept, "repaired", reason)
    return shares or ()


def adjust(context: SchedulingContext) -> None:
    """Make the changes that go before waiting jobs: shrink, regain lost hosts, swap a host."""
    for live in list(context.index.off_target.values()):
        job, need = live.job, live.request.need
        size, target = len(job.shares), context.index.target(live)
        if not context.may_plan(live):
            continue
        if size > target or size != job.usable(size):
            if shares := context.find(live, need, job.min_workers, min(size, target)):
                why = job.target_reason if size > target else f"its program cannot use {size}"
                _resize(context, live, shares, why)
        elif size < min(target, job.regain):
            if shares := context.find(live, need, size + 1, min(target, job.regain)):
                _resize(context, live, shares, "hosts are free again")
        elif job.swaps:
            for host, why in job.swaps:
                if shares := context.find(live, need, size, size, avoid=(host,)):
                    reason = f"left {host} ({why}) for {listed(_new_hosts(live, shares))}"
                    context.allocate(live, shares, "moved", reason)
                    break


def grow(context: SchedulingContext, reservations: list[Reservation]) -> None:
    """Give what no waiting job needs to jobs that are below their target."""
    index = context.index
    for live in sorted(
        index.off_target.values(), key=lambda live: (live.job.idle_only, live.job.number)
    ):
        job = live.job
        size, target = len(job.shares), index.target(live)
        if size >= target or not context.may_plan(live):
            continue
        kind = index.fleet.kind(job.shares)
        if any(
            kind in reservation.kinds and reservation.queue in (None, live.queue)
            for reservation in reservations
        ):
            continue
        shares = context.find(live, live.request.need, size + 1, target)
        if shares and (not job.idle_only or context.is_due(cooldown_ends_at(live))):
            _resize(context, live, shares, job.target_reason or "hosts are free")


def cooldown_ends_at(live: LiveJob) -> float:
    """When a job that uses idle hosts may next grow into them, or be made to leave them."""
    elastic = live.job.spec.elastic
    return live.job.since + (elastic.cooldown if elastic else 0)


def _resize(context: SchedulingContext, live: LiveJob, shares: Shares, why: str) -> None:
    reason = f"resized from {len(live.job.shares)} to {workers(len(shares))}"
    context.allocate(live, shares, "resized", f"{reason}: {why}" if why else reason)


def _new_hosts(live: LiveJob, shares: Shares) -> set[str]:
    return {share.host for share in shares} - {share.host for share in live.job.shares}
