"""Where a job's state is: its snapshots, its checkpoints, and the hosts that stay to keep them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from podyard_membership.state import Job
from podyard_membership.view import Moment
from podyard_proto import membership as events
from podyard_proto.hosts import Cut, JobReport, Save, Source

_PEERS_NAMED = 8


def checkpointed_step(job: Job) -> int:
    return job.checkpoints[-1].step if job.checkpoints else -1


@dataclass
class Snapshot:
    step: int
    #: The one that cut it into parts; 0 for a whole state, which is a single part.
    generation: int = 0
    #: For each part, the hosts that hold it.
    parts: list[list[str]] = field(default_factory=list)
    #: All of those, in the order in which they were met.
    hosts: dict[str, None] = field(default_factory=dict)


def _snapshots(moment: Moment, job: Job, hosts: Iterable[str]) -> list[Snapshot]:
    """Those of which these hosts hold anything."""
    unreadable = {discarded.step for discarded in job.unreadable}
    found: dict[tuple[int, int], Snapshot] = {}
    for host in hosts:
        if report := moment.report(job, host):
            held = [(step, 0, 0, 1) for step in set(report.snapshots)]
            held += [(p.step, p.generation, p.index, p.count) for p in set(report.parts)]
            for step, generation, index, count in held:
                if (step, generation) not in found:
                    found[step, generation] = Snapshot(step, generation, [[] for _ in range(count)])
                if index < len((snapshot := found[step, generation]).parts):
                    snapshot.parts[index].append(host)
                    snapshot.hosts[host] = None
    return [snapshot for snapshot in found.values() if snapshot.step not in unreadable]


def newest_snapshot(moment: Moment, job: Job) -> Snapshot:
    """The newest of which every part is held, with its hosts in rank order; else step -1."""
    corrupt = job.last.hosts if job.last and job.last.cause == "corrupt" else ()
    # Rank 0 comes first, since it may already be writing that step as a checkpoint.
    known = dict.fromkeys([*_by_rank(job), *job.shares, *job.keepers])
    hosts = [host for host in known if host in job.hosts and host not in corrupt]
    whole = [snapshot for snapshot in _snapshots(moment, job, hosts) if all(snapshot.parts)]
    return max(whole, key=lambda found: (found.step, found.generation), default=Snapshot(-1))


def _cut(moment: Moment, snapshot: Snapshot) -> Cut | None:
    if not snapshot.generation:
        return None
    hosts = moment.state.hosts
    named = (tuple(hosts[host].peer for host in part[:_PEERS_NAMED]) for part in snapshot.parts)
    return Cut(snapshot.generation, tuple(named))


def _steps_held(report: JobReport) -> set[int]:
    return {*report.snapshots, *(part.step for part in report.parts)}


def _by_rank(job: Job) -> list[str]:
    return sorted(job.workers, key=lambda host: job.workers[host].rank)


def choose_source(moment: Moment, job: Job) -> Source | None:
    """The one step that the next generation starts from."""
    snapshot = newest_snapshot(moment, job)
    step, saved = snapshot.step, checkpointed_step(job)
    if max(step, saved) < 0:
        return None
    checkpoint = job.checkpoints[-1].path if saved >= step else None
    elastic = job.placed.spec.elastic
    if saved > step or (checkpoint and elastic and not elastic.redistribute_state):
        return Source(saved, (), checkpoint)
    if cut := _cut(moment, snapshot):
        return Source(step, (), checkpoint, cut)
    peers = tuple(moment.state.hosts[host].peer for host in snapshot.parts[0][:_PEERS_NAMED])
    return Source(step, peers, checkpoint)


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
    snapshot = newest_snapshot(moment, job)
    step, holders, cut = snapshot.step, list(snapshot.hosts), _cut(moment, snapshot)
    if step < least_step or step <= checkpointed_step(job):
        return False
    order = job.order
    if not (order and order.save and order.save.step == step and order.host in holders):
        if order:
            moment.emit(events.SaveOrdered(job.job_id, order.host, None, moment.now))
        lasting = [host for host in holders if not moment.view.heard[host].leaving]
        # The next generation leaves the parts alone only if one of its own hosts is the writer.
        staying = [host for host in lasting if cut and host in job.shares]
        host = (staying or lasting or holders)[0]
        moment.emit(events.SaveOrdered(job.job_id, host, Save(step, job.number, cut), moment.now))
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
        hopeless = not report or order.save.step not in _steps_held(report)
        # Once the job steps again, a failing checkpoint must not keep its slot for ever.
        overtaken = job.generation is not None and bool(report and report.save_error)
        if checkpointed_step(job) >= order.save.step or hopeless or overtaken or job.is_over:
            moment.emit(events.SaveOrdered(job.job_id, order.host, None, moment.now))
    if not job.keepers:
        return
    replaced = is_stepping(moment, job) and _is_safe_with_members(moment, job)
    for host in list(job.keepers):
        busy = host in job.releasing or host in job.members or moment.is_unheard(host)
        if not (
            busy or (job.order and job.order.host == host) or _keeps(moment, job, host, replaced)
        ):
            moment.emit(events.KeeperChanged(job.job_id, host, keeps=False))


def is_stepping(moment: Moment, job: Job) -> bool:
    workers = (moment.worker(job, host) for host in job.members)
    return bool(job.members) and all(worker and worker.steps_taken for worker in workers)


def _is_safe_with_members(moment: Moment, job: Job) -> bool:
    """A state that came in parts needs those until this generation has cut and copied its own."""
    source = job.generation.source if job.generation else None
    if source is None or source.cut is None:
        return True
    copies = min(2, len(job.members))
    return job.order is None and any(
        snapshot.generation == job.number and min(map(len, snapshot.parts)) >= copies
        for snapshot in _snapshots(moment, job, job.members)
    )


def _keeps(moment: Moment, job: Job, host: str, replaced: bool) -> bool:
    if job.is_over or moment.is_out(host):
        return False
    if host == job.pruner and not is_pruned(moment, job):
        return True
    is_ready = moment.state.hosts[host].state == "ready"
    if job.keepers[host] and is_ready and len(job.members) == 1:
        return True
    report = moment.report(job, host)
    if replaced or report is None or (job.withdrawn and job.settled == job.allocation):
        return False
    source = job.generation.source if job.generation else None
    named = (source.cut.holders if source.cut else [source.peers]) if source else ()
    is_source = any(peer.host == host for peers in named for peer in peers)
    return is_source or max(_steps_held(report), default=0) > max(checkpointed_step(job), 0)


def mirror(moment: Moment, job: Job) -> None:
    """Several workers keep copies for each other. A lone one needs another host to keep a copy."""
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
