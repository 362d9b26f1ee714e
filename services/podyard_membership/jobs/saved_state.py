"""Where a job's state is: its snapshots, its checkpoints, and the hosts that stay to keep them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from operator import attrgetter

from podyard_membership.checkpoint_retention import best_path
from podyard_membership.context import TurnContext
from podyard_membership.jobs import outputs
from podyard_membership.state import PlacedJob
from podyard_proto import membership as events
from podyard_proto.hosts import Cut, JobReport, Save, Source

#: The most holders of one part that a worker is told of.
_PEERS_NAMED = 8


def checkpointed_step(job: PlacedJob) -> int:
    """The step of the newest committed checkpoint; -1 if there is none."""
    return job.checkpoints[-1].step if job.checkpoints else -1


@dataclass
class HeldSnapshot:
    """One snapshot of a job, and the hosts that report holding its parts."""

    step: int
    #: The generation that sharded it; 0 for a whole state, which is a single part.
    generation: int = 0
    #: For each part, the hosts that hold it.
    parts: list[list[str]] = field(default_factory=list)
    #: The holders of any part, as an ordered set.
    hosts: dict[str, None] = field(default_factory=dict)


def _snapshots(context: TurnContext, job: PlacedJob, hosts: Iterable[str]) -> list[HeldSnapshot]:
    """The snapshots of which these hosts hold any part, except those found unreadable."""
    unreadable = {discarded.step for discarded in job.unreadable}
    found: dict[tuple[int, int], HeldSnapshot] = {}
    for host in hosts:
        if report := context.report(job, host):
            # A whole snapshot is part 0 of 1, and has generation 0.
            held = [(step, 0, 0, 1) for step in set(report.snapshots)]
            held += [(p.step, p.generation, p.index, p.count) for p in set(report.parts)]
            for step, generation, index, count in held:
                if (step, generation) not in found:
                    found[step, generation] = HeldSnapshot(
                        step, generation, [[] for _ in range(count)]
                    )
                if index < len((snapshot := found[step, generation]).parts):
                    snapshot.parts[index].append(host)
                    snapshot.hosts[host] = None
    return [snapshot for snapshot in found.values() if snapshot.step not in unreadable]


def newest_snapshot(context: TurnContext, job: PlacedJob) -> HeldSnapshot:
    """The newest snapshot of which every part is held; its step is -1 if there is none."""
    corrupt = job.last.hosts if job.last and job.last.cause == "corrupt" else ()
    # Rank 0 comes first, since it may already be writing that step as a checkpoint.
    known = dict.fromkeys([*_by_rank(job), *job.shares, *job.keepers])
    hosts = [host for host in known if host in job.hosts and host not in corrupt]
    whole = [snapshot for snapshot in _snapshots(context, job, hosts) if all(snapshot.parts)]
    # A script may go back to an earlier step, so its newest is that of the latest generation.
    order = attrgetter("step", "generation") if job.is_program else attrgetter("generation", "step")
    return max(whole, key=order, default=HeldSnapshot(-1))


def _cut_of(context: TurnContext, snapshot: HeldSnapshot) -> Cut | None:
    """Where the parts of a sharded snapshot can be fetched; `None` for a whole one."""
    if not snapshot.generation:
        return None
    hosts = context.state.hosts
    named = (tuple(hosts[host].peer for host in part[:_PEERS_NAMED]) for part in snapshot.parts)
    return Cut(snapshot.generation, tuple(named))


def _steps_held(report: JobReport) -> set[int]:
    return {*report.snapshots, *(part.step for part in report.parts)}


def _by_rank(job: PlacedJob) -> list[str]:
    return sorted(job.workers, key=lambda host: job.workers[host].rank)


def choose_source(context: TurnContext, job: PlacedJob) -> Source | None:
    """The newest state for the next generation to start from; `None` to start afresh."""
    snapshot = newest_snapshot(context, job)
    step, saved = snapshot.step, checkpointed_step(job)
    if max(step, saved) < 0:
        return None
    checkpoint = job.checkpoints[-1].path if saved >= step else None
    elastic = job.placed.spec.elastic
    if not job.is_program and step >= 0 and (elastic is None or elastic.redistribute_state):
        # A script's manager knows what is in its folder, and chooses between that and this.
        return Source(step, cut=_cut_of(context, snapshot))
    if saved > step or (checkpoint and elastic and not elastic.redistribute_state):
        return Source(saved, (), checkpoint)
    if cut := _cut_of(context, snapshot):
        return Source(step, (), checkpoint, cut)
    peers = tuple(context.state.hosts[host].peer for host in snapshot.parts[0][:_PEERS_NAMED])
    return Source(step, peers, checkpoint)


def commit_checkpoints(context: TurnContext, job: PlacedJob, host: str) -> None:
    """Log the new checkpoints that a host reports, which makes them count."""
    report = context.report(job, host)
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
            best = best_path([*job.checkpoints, written], job.placed.spec)
            context.emit(events.CheckpointCommitted(job.job_id, written, host, best))


def adopt_found(context: TurnContext, job: PlacedJob, host: str) -> None:
    """Log the checkpoints that a host found in storage, if they are newer than any that is logged.

    They were written after the backup that the cluster was restored from, or by a host that was
    lost before it could report them. One that was logged and then discarded is not newer.
    """
    report = context.report(job, host)
    if report is None or job.is_over or job.generation or not job.is_program:
        return
    for found in report.found:
        is_stale = any(found.generation <= lost < job.number for lost in job.doubted.values())
        is_new = (found.generation, found.step) > job.committed
        if is_new and not is_stale and found.step > checkpointed_step(job):
            best = best_path(job.checkpoints, job.placed.spec)
            context.emit(events.CheckpointCommitted(job.job_id, found, host, best))


def order_save(context: TurnContext, job: PlacedJob, *, least_step: int = 1) -> bool:
    """Order the newest snapshot to be written as a checkpoint. Returns whether that is pending."""
    snapshot = newest_snapshot(context, job)
    step, holders, cut = snapshot.step, list(snapshot.hosts), _cut_of(context, snapshot)
    if step < least_step or step <= checkpointed_step(job):
        return False
    order = job.order
    if not (order and order.save and order.save.step == step and order.host in holders):
        if order:
            context.emit(events.SaveOrdered(job.job_id, order.host, None, context.now))
        not_leaving = [host for host in holders if not context.observed.heartbeats[host].leaving]
        # The next generation leaves the parts alone only if one of its own hosts is the writer.
        with_share = [host for host in not_leaving if cut and host in job.shares]
        host = (with_share or not_leaving or holders)[0]
        context.emit(events.SaveOrdered(job.job_id, host, Save(step, job.number, cut), context.now))
    return True


def save_failure(context: TurnContext, job: PlacedJob) -> str:
    """Why the job should wait no longer for the checkpoint that it ordered."""
    if job.order is None:
        return ""
    report, settings = context.report(job, job.order.host), context.settings
    waited_s = context.elapsed(job.order.time)
    if report and report.save_error and waited_s > settings.save_timeout:
        return report.save_error
    if waited_s > max(settings.save_timeout, settings.startup_timeout):
        return f"{job.order.host} did not finish writing the checkpoint"
    return ""


def is_pruned(context: TurnContext, job: PlacedJob) -> bool:
    """Whether the pruner has caught up with the newest checkpoint, or there is none to wait for."""
    report = context.report(job, job.pruner) if job.pruner and job.pruner in job.hosts else None
    return not (report and job.checkpoints) or report.pruned == job.checkpoints[-1].path


def drop_unneeded(context: TurnContext, job: PlacedJob) -> None:
    """Withdraw an order to save that is done or hopeless, and release keepers not needed."""
    if (order := job.order) and order.save and not context.is_not_yet_heard(order.host):
        report = context.report(job, order.host)
        snapshot_is_gone = not report or order.save.step not in _steps_held(report)
        # Once the job steps again, a failing checkpoint must not keep its slot for ever.
        given_up = job.generation is not None and bool(report and report.save_error)
        if checkpointed_step(job) >= order.save.step or snapshot_is_gone or given_up or job.is_over:
            context.emit(events.SaveOrdered(job.job_id, order.host, None, context.now))
    if not job.keepers:
        return
    members_suffice = is_stepping(context, job) and _is_safe_with_members(context, job)
    for host in list(job.keepers):
        busy = host in job.releasing or host in job.members or context.is_not_yet_heard(host)
        if not (
            busy
            or outputs.is_keeping(context, job, host)
            or (job.order and job.order.host == host)
            or _is_keeper_needed(context, job, host, members_suffice)
        ):
            context.emit(events.KeeperChanged(job.job_id, host, keeps=False))


def is_stepping(context: TurnContext, job: PlacedJob) -> bool:
    """Whether every worker of the live generation has finished a step."""
    workers = (context.worker(job, host) for host in job.members)
    return bool(job.members) and all(worker and worker.steps_taken for worker in workers)


def _is_safe_with_members(context: TurnContext, job: PlacedJob) -> bool:
    """Whether the live generation could recover with no keeper.

    One that started from a sharded snapshot cannot, until it has taken and copied one of its own.
    """
    source = job.generation.source if job.generation else None
    if source is None or source.cut is None:
        return True
    if job.resumes and checkpointed_step(job) >= source.step:
        return True  # A script that calls `save` only to store may never take a snapshot.
    copies = min(2, len(job.members))
    return job.order is None and any(
        snapshot.generation == job.number and min(map(len, snapshot.parts)) >= copies
        for snapshot in _snapshots(context, job, job.members)
    )


def _is_keeper_needed(
    context: TurnContext, job: PlacedJob, host: str, members_suffice: bool
) -> bool:
    if job.is_over or context.is_lost_or_faulty(host):
        return False
    if host == job.pruner and not is_pruned(context, job):
        return True
    is_ready = context.state.hosts[host].state == "ready"
    if job.keepers[host] and is_ready and len(job.members) == 1:
        return True
    report = context.report(job, host)
    if members_suffice or report is None or (job.withdrawn and job.settled == job.allocation):
        return False
    if (
        job.withdrawn
        and job.generation is None
        and not any(map(context.is_not_yet_heard, job.hosts))
    ):
        # A snapshot that lost a part with its host will never be written.
        return newest_snapshot(context, job).step > max(checkpointed_step(job), 0)
    source = job.generation.source if job.generation else None
    named = (source.cut.holders if source.cut else [source.peers]) if source else ()
    is_source = any(peer.host == host for peers in named for peer in peers)
    return is_source or max(_steps_held(report), default=0) > max(checkpointed_step(job), 0)


def assign_mirror(context: TurnContext, job: PlacedJob) -> None:
    """Give a job with one worker a keeper that copies its snapshots.

    A job with several workers needs none, since they hold copies for each other.
    """
    if (
        len(job.members) != 1
        or job.stopping
        or not (job.has_snapshots and is_stepping(context, job))
    ):
        return
    hosts = context.state.hosts
    own = hosts[next(iter(job.members))]
    current = next((host for host, peer in job.keepers.items() if peer), None)
    if current is None:
        # A host mirrors one job at most, which bounds what mirroring can cost it.
        taken = {h for other in context.state.jobs.values() for h, p in other.keepers.items() if p}
        free = [
            name
            for name, host in hosts.items()
            if host.takes_work
            and host.info.software == own.info.software
            and name not in job.hosts
            and name not in taken
        ]
        # Best is another pod, or else rack, which does not fail with the worker's; then the least
        # busy host.
        current = min(
            free,
            key=lambda name: (
                hosts[name].info.pod == own.info.pod,
                hosts[name].info.rack == own.info.rack,
                len(hosts[name].jobs),
                name,
            ),
            default=None,
        )
    if current and job.keepers.get(current) != own.peer:
        context.emit(events.KeeperChanged(job.job_id, current, keeps=True, mirror=own.peer))
