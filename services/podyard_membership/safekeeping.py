"""Where a job's state is: its snapshots, its checkpoints, and the hosts that stay to keep them."""

from podyard_membership.state import Job
from podyard_membership.view import Moment
from podyard_proto import membership as events
from podyard_proto.hosts import Save, Source

_PEERS_NAMED = 8


def checkpointed_step(job: Job) -> int:
    return job.checkpoints[-1].step if job.checkpoints else -1


def newest_snapshot(moment: Moment, job: Job) -> tuple[int, list[str]]:
    """The newest step that a host holds, or -1, and its holders in rank order."""
    unreadable = {discarded.step for discarded in job.unreadable}
    corrupt = job.last.hosts if job.last and job.last.cause == "corrupt" else ()
    holders: dict[int, list[str]] = {-1: []}
    # Rank 0 comes first, since it may already be writing that step as a checkpoint.
    for host in dict.fromkeys([*_by_rank(job), *job.shares, *job.keepers]):
        if host in job.hosts and host not in corrupt and (report := moment.report(job, host)):
            for step in set(report.snapshots) - unreadable:
                holders.setdefault(step, []).append(host)
    step = max(holders)
    return step, holders[step]


def _by_rank(job: Job) -> list[str]:
    return sorted(job.workers, key=lambda host: job.workers[host].rank)


def choose_source(moment: Moment, job: Job) -> Source | None:
    """The one step that the next generation starts from."""
    step, holders = newest_snapshot(moment, job)
    saved = checkpointed_step(job)
    if max(step, saved) < 0:
        return None
    checkpoint = job.checkpoints[-1].path if saved >= step else None
    elastic = job.placed.spec.elastic
    if saved > step or (checkpoint and elastic and not elastic.redistribute_state):
        holders = []
    peers = tuple(moment.state.hosts[host].peer for host in holders[:_PEERS_NAMED])
    return Source(max(step, saved), peers, checkpoint)


def commit_checkpoints(moment: Moment, job: Job, host: str) -> None:
    report = moment.report(job, host)
    if report is None or job.is_over:
        return
    for written in report.written:
        # Once a lost host has been replaced, what it wrote unasked does not count.
        is_stale = written.generation <= job.doubted.get(host, -1) < job.number
        order = job.order.save if job.order and job.order.host == host else None
        if is_stale and order != Save(written.step, written.generation):
            continue
        is_new = (written.generation, written.step) > job.committed
        if is_new and written.step > checkpointed_step(job):
            moment.emit(events.CheckpointCommitted(job.job_id, written, host))


def order_save(moment: Moment, job: Job, *, least_step: int = 1) -> bool:
    """Have the newest snapshot written, unless it has been. Returns whether that is outstanding."""
    step, holders = newest_snapshot(moment, job)
    if step < least_step or step <= checkpointed_step(job):
        return False
    order = job.order
    if not (order and order.save and order.save.step == step and order.host in holders):
        if order:
            moment.emit(events.SaveOrdered(job.job_id, order.host, None, moment.now))
        lasting = [host for host in holders if not moment.view.heard[host].leaving]
        host = (lasting or holders)[0]
        moment.emit(events.SaveOrdered(job.job_id, host, Save(step, job.number), moment.now))
    return True


def save_failure(moment: Moment, job: Job) -> str:
    """Why the job should wait no longer for the checkpoint that it ordered."""
    if job.order is None:
        return ""
    report, settings = moment.report(job, job.order.host), moment.settings
    waited_s = moment.elapsed(job.order.time)
    if report and report.save_error and waited_s > settings.save_timeout:
        return report.save_error
    if waited_s > max(settings.save_timeout, settings.startup_timeout):
        return f"{job.order.host} did not finish writing the checkpoint"
    return ""


def is_pruned(moment: Moment, job: Job) -> bool:
    report = moment.report(job, job.pruner) if job.pruner and job.pruner in job.hosts else None
    return not (report and job.checkpoints) or report.pruned == job.checkpoints[-1].path


def tidy(moment: Moment, job: Job) -> None:
    """Withdraw an order that is done or hopeless, and let go of keepers that keep nothing."""
    if (order := job.order) and order.save and not moment.is_unheard(order.host):
        report = moment.report(job, order.host)
        hopeless = not report or order.save.step not in report.snapshots
        # Once the job steps again, a failing checkpoint must not keep its slot for ever.
        overtaken = job.generation is not None and bool(report and report.save_error)
        if checkpointed_step(job) >= order.save.step or hopeless or overtaken or job.is_over:
            moment.emit(events.SaveOrdered(job.job_id, order.host, None, moment.now))
    if not job.keepers:
        return
    stepping = is_stepping(moment, job)
    for host in list(job.keepers):
        busy = host in job.releasing or host in job.members or moment.is_unheard(host)
        if not (
            busy or (job.order and job.order.host == host) or _keeps(moment, job, host, stepping)
        ):
            moment.emit(events.KeeperChanged(job.job_id, host, keeps=False))


def is_stepping(moment: Moment, job: Job) -> bool:
    workers = (moment.worker(job, host) for host in job.members)
    return bool(job.members) and all(worker and worker.steps_taken for worker in workers)


def _keeps(moment: Moment, job: Job, host: str, stepping: bool) -> bool:
    if job.is_over or moment.is_out(host):
        return False
    if host == job.pruner and not is_pruned(moment, job):
        return True
    is_ready = moment.state.hosts[host].state == "ready"
    if job.keepers[host] and is_ready and len(job.members) == 1:
        return True
    report = moment.report(job, host)
    if stepping or report is None or (job.withdrawn and job.settled == job.allocation):
        return False
    source = job.generation.source if job.generation else None
    is_source = source is not None and any(peer.host == host for peer in source.peers)
    return is_source or max(report.snapshots, default=0) > max(checkpointed_step(job), 0)


def mirror(moment: Moment, job: Job) -> None:
    """Several workers each hold the whole state. A lone one needs another host to keep a copy."""
    if len(job.members) != 1 or job.stopping or not is_stepping(moment, job):
        return
    hosts = moment.state.hosts
    own = hosts[next(iter(job.members))]
    current = next((host for host, peer in job.keepers.items() if peer), None)
    if current is None:
        # One job a host bounds what keeping others' snapshots can cost it.
        taken = {h for other in moment.state.jobs.values() for h, p in other.keepers.items() if p}
        free = [
            (host.info.rack == own.info.rack, len(host.jobs), name)
            for name, host in hosts.items()
            if host.state == "ready" and name not in job.hosts and name not in taken
        ]
        current = min(free)[2] if free else None
    if current and job.keepers.get(current) != own.peer:
        moment.emit(events.KeeperChanged(job.job_id, current, keeps=True, mirror=own.peer))
