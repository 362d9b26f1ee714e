"""Changes to jobs that already hold hosts: repairs, shrinking, swaps and growth."""

from podyard_scheduler.planning.backfill import Hold, room_soon, vacate
from podyard_scheduler.planning.context import Grants, listed, workers
from podyard_scheduler.state.job import Shares
from podyard_scheduler.state.live_job import Entry


def repair(grants: Grants) -> None:
    """Take every job off the hosts that are no longer usable."""
    board, fleet = grants.board, grants.board.fleet
    down = {name for name, mapped in board.state.hosts.items() if not mapped.usable}
    hit = [e for e in board.holders.values() if down and any(s.host in down for s in e.job.shares)]
    for entry in sorted(hit, key=lambda entry: (not entry.charged, entry.job.number)):
        job = entry.job
        if not grants.may_plan(entry):
            board.hosts_changed = True
            continue
        gone = [share.host for share in job.shares if share.host in down]
        why = board.state.hosts[gone[0]].reason or "not usable"
        cause = f"left {listed(gone)} ({why})"
        size = max(job.min_workers, len(job.shares))
        shares = grants.find(entry, entry.shape.need, job.min_workers, size)
        if shares is None:
            shares = fleet.survivors(job.shares)
            reason = f"{cause}; has {len(shares)} of the {workers(job.min_workers)} it needs"
        elif len(shares) < size:
            reason = f"{cause}; goes on with {workers(len(shares))} of {size}"
        else:
            reason = f"{cause} for {listed(_new_hosts(entry, shares))}"
        grants.allocate(entry, shares, "repaired", reason)


def break_deadlock(grants: Grants, entry: Entry) -> Shares:
    """Where only their hosts would let a job run again, younger jobs that cannot run give them up.

    Returns the shares that the job will get.
    """
    board, job = grants.board, entry.job
    younger = [
        other
        for other in board.urgent.values()
        if other.job.shares and other.job.number > job.number
    ]
    if not younger:
        return ()
    room = room_soon(board)
    for other in younger:
        vacate(room, other)
    shares = room.fleet.find(entry.shape.need, job.min_workers, job.shares, grants.claimed(entry))
    hosts = {share.host for share in shares or ()}
    for other in younger:
        kept = tuple(share for share in other.job.shares if share.host not in hosts)
        if kept != other.job.shares:
            reason = f"gave hosts to {job.job_id}, which is older and could run with them"
            grants.allocate(other, kept, "repaired", reason)
    return shares or ()


def adjust(grants: Grants) -> None:
    """What goes ahead of waiting jobs: giving back a surplus, regaining lost hosts, swaps."""
    for entry in list(grants.board.restless.values()):
        job, need = entry.job, entry.shape.need
        size, target = len(job.shares), grants.board.target(entry)
        if not grants.may_plan(entry):
            continue
        if size > target or size != job.usable(size):
            if shares := grants.find(entry, need, job.min_workers, min(size, target)):
                why = job.target_reason if size > target else f"its program cannot use {size}"
                _resize(grants, entry, shares, why)
        elif size < min(target, job.regain):
            if shares := grants.find(entry, need, size + 1, min(target, job.regain)):
                _resize(grants, entry, shares, "hosts are free again")
        elif job.swaps:
            for host, why in job.swaps:
                if shares := grants.find(entry, need, size, size, avoid=(host,)):
                    reason = f"left {host} ({why}) for {listed(_new_hosts(entry, shares))}"
                    grants.allocate(entry, shares, "moved", reason)
                    break


def grow(grants: Grants, holds: list[Hold]) -> None:
    """Give what no waiting job needs to jobs that are below their target."""
    board = grants.board
    for entry in sorted(board.restless.values(), key=lambda e: (e.job.idle_only, e.job.number)):
        job = entry.job
        size, target = len(job.shares), board.target(entry)
        if size >= target or not grants.may_plan(entry):
            continue
        kind = board.fleet.kind(job.shares)
        if any(kind in hold.kinds and hold.queue in (None, entry.queue) for hold in holds):
            continue
        shares = grants.find(entry, entry.shape.need, size + 1, target)
        if shares and (not job.idle_only or grants.is_due(cooled_at(entry))):
            _resize(grants, entry, shares, job.target_reason or "hosts are free")


def cooled_at(entry: Entry) -> float:
    elastic = entry.job.spec.elastic
    return entry.job.since + (elastic.cooldown if elastic else 0)


def _resize(grants: Grants, entry: Entry, shares: Shares, why: str) -> None:
    reason = f"resized from {len(entry.job.shares)} to {workers(len(shares))}"
    grants.allocate(entry, shares, "resized", f"{reason}: {why}" if why else reason)


def _new_hosts(entry: Entry, shares: Shares) -> set[str]:
    return {share.host for share in shares} - {share.host for share in entry.job.shares}
