"""A job between generations: it ends, is saved, waits, or starts the next."""

import math
from typing import Literal, NamedTuple

from podyard_membership.context import TurnContext
from podyard_membership.jobs import outputs, running_generation, saved_state
from podyard_membership.jobs.restart_backoff import MAX_STALLS, backoff_s
from podyard_membership.state import PlacedJob
from podyard_proto import features
from podyard_proto import membership as events
from podyard_proto.hosts import Generation, JobReport, Member, Source
from podyard_proto.inventory import HostInfo
from podyard_proto.parsing import format_duration
from podyard_shared.software import unknown_to


class Verdict(NamedTuple):
    """How a job is to end for good, and why."""

    state: Literal["completed", "failed"]
    reason: str = ""


def advance(context: TurnContext, job: PlacedJob) -> None:
    """Make whatever decisions are due for a job. Calling it again changes nothing."""
    _read_reports(context, job)
    if job.generation:
        running_generation.supervise(context, job)
    elif job.last and job.last.cause == "lost" and not job.is_over:
        _accept_late_result(context, job, job.last.hosts)
    # Until all of its hosts have spoken, we do not know where its newest state is.
    idle = job.generation is None and not any(map(context.is_not_yet_heard, job.hosts))
    is_settled = job.is_over or job.settled == job.allocation
    saving = idle and not is_settled and _between_generations(context, job)
    _release(context, job)
    saved_state.drop_unneeded(context, job)
    if job.withdrawn and job.generation is None and not saving:
        _settle(context, job)


def is_dormant(job: PlacedJob) -> bool:
    """Whether only a new placement can change anything for the job."""
    return job.settled == job.allocation and not job.hosts and not job.is_over


def _read_reports(context: TurnContext, job: PlacedJob) -> None:
    """Record what the job's hosts report of checkpoints, usable sizes and warnings."""
    errors, marks = [], {}
    warnings: dict[str, str] = {}
    for host in (*job.shares, *job.keepers):
        if report := context.report(job, host):
            if report.worker and report.worker.saves and not (job.resumes or job.is_over):
                context.emit(events.FoundResumable(job.job_id))
            saved_state.commit_checkpoints(context, job, host)
            saved_state.adopt_found(context, job, host)
            warnings |= report.warnings
            if report.save_error and (
                host == job.pruner or not job.pruner or _is_writer(job, host)
            ):
                errors.append(report.save_error)
            if report.folder_mark and host in job.shares:
                marks[report.folder_mark] = host
            if report.max_devices and host in job.shares and not job.is_over:
                _record_usable_sizes(context, job, report, _devices_per_worker(context, job, host))
    if job.is_over or any(map(context.is_not_yet_heard, job.hosts)):
        return
    for topic, text in warnings.items():
        context.warn(job, topic, text)
    if job.hosts:
        context.warn(job, "checkpoint", errors[0] if errors else "")
    if len(marks) > 1 and job.placed.spec.can_resume and not job.warnings.get("folder"):
        one, other, *_ = marks.values()
        context.warn(
            job,
            "folder",
            f"the checkpoint folder {job.folder} is not shared between {one} and {other}, so a "
            "checkpoint is lost with the host that wrote it; set checkpoint.dir to shared storage",
        )


def _accept_late_result(context: TurnContext, job: PlacedJob, lost: tuple[str, ...]) -> None:
    """Complete the job if lost hosts come back with it done, before it has run elsewhere."""
    done = {
        host: worker
        for host in lost
        if (worker := context.worker(job, host)) and worker.exit and worker.exit.kind == "finished"
    }
    for host, worker in done.items():
        saved_state.commit_checkpoints(context, job, host)
        saved = saved_state.checkpointed_step(job) >= worker.step
        if saved if job.is_program else len(done) == job.size:
            context.emit(events.Finished(job.job_id, "completed", "", worker.step, worker.metrics))
            return


def _record_usable_sizes(
    context: TurnContext, job: PlacedJob, report: JobReport, devices_per_worker: int
) -> None:
    """Turn the numbers of devices that the program can use into numbers of workers.

    If no size in the job's range will do, the job starts all the same, and its workers say why.
    """
    assert report.max_devices is not None
    if report.device_counts:
        elastic, least = job.placed.spec.elastic, job.placed.min_workers
        allowed = range(least, (elastic.max_workers if elastic else least) + 1)
        fitting = (
            count // devices_per_worker
            for count in report.device_counts
            if count % devices_per_worker == 0
        )
        sizes = tuple(size for size in fitting if size in allowed)
        if sizes and not job.sizes:
            context.emit(events.Described(job.job_id, sizes[-1], sizes))
        return
    most = max(1, report.max_devices // devices_per_worker)
    if job.max_workers is None or most < job.max_workers:
        context.emit(events.Described(job.job_id, most))


def _is_writer(job: PlacedJob, host: str) -> bool:
    """Whether this is the host that writes the job's checkpoints at present."""
    return host == (job.order.host if job.order else next(iter(job.members), None))


def _devices_per_worker(context: TurnContext, job: PlacedJob, host: str) -> int:
    return len(job.shares[host].chips) * context.state.hosts[host].info.devices_per_chip


def _between_generations(context: TurnContext, job: PlacedJob) -> bool:
    """Save the job if it must be saved; then finish it, or start its next generation if possible.

    Returns whether the job is waiting for its outputs, or for a checkpoint to be written or pruned.
    """
    verdict = _verdict(context, job)
    too_few_hosts = len(job.shares) < max([job.placed.min_workers, *job.sizes[:1]])
    elastic = job.placed.spec.elastic
    needs_checkpoint = (
        elastic is not None and not elastic.redistribute_state and _has_newcomer(context, job)
    )
    failure = ""
    # A script that has run to its end has stored what it wanted to. One that only found its last
    # step in a snapshot may have taken that for stored.
    is_stored = job.resumes and job.last and job.last.cause == "finished" and job.last.stepped
    if job.has_snapshots and not is_stored and (verdict or too_few_hosts or needs_checkpoint):
        least_step = 0 if job.last and job.last.cause == "diverged" else 1
        if saved_state.order_save(context, job, least_step=least_step):
            if not (failure := saved_state.save_failure(context, job)):
                return True
        elif not saved_state.is_pruned(context, job):
            return True
    elif job.has_snapshots and not is_stored and _holders_are_leaving(context, job):
        saved_state.order_save(context, job)
    if verdict and any(outputs.is_keeping(context, job, host) for host in job.hosts):
        return True
    if verdict:
        if failure and verdict.state == "completed":
            verdict = Verdict("failed", failure)
        step, metrics = (job.last.step, job.last.metrics) if job.last else (0, {})
        context.emit(events.Finished(job.job_id, verdict.state, verdict.reason, step, metrics))
    elif not too_few_hosts and (members := _next_members(context, job)):
        _start(context, job, members)
    elif failure and job.order and job.withdrawn:
        # Its hosts cannot keep the snapshot for ever. It will go on from an earlier checkpoint.
        context.emit(events.SaveOrdered(job.job_id, job.order.host, None, context.now))
        context.emit(events.Settled(job.job_id, job.allocation))
    return False


def _holders_are_leaving(context: TurnContext, job: PlacedJob) -> bool:
    """Whether all holders of some part of the state may exit before their successors are ready."""
    parts, beats = saved_state.newest_snapshot(context, job).parts, context.observed.heartbeats
    return any(all(beats[host].leaving for host in holders) for holders in parts)


def _has_newcomer(context: TurnContext, job: PlacedJob) -> bool:
    """Whether a host of the next generation holds nothing of the newest snapshot."""
    return not job.shares.keys() <= set(saved_state.newest_snapshot(context, job).hosts)


def _verdict(context: TurnContext, job: PlacedJob) -> Verdict | None:
    """How the job is to end; `None` if it is to run again."""
    last, spec = job.last, job.placed.spec
    if trouble := _cannot_start(context, job):
        return Verdict("failed", trouble)
    if last is None:
        return None
    source = saved_state.choose_source(context, job)
    if last.cause == "finished":
        # If the result went down with its hosts, the last steps are run again.
        is_held = not job.is_program or (source is not None and source.step >= last.step)
        return Verdict("completed") if is_held else None
    if last.cause == "fatal" or (last.cause == "error" and job.errors > spec.retries):
        return Verdict("failed", last.reason)
    if last.cause == "diverged":
        return Verdict("failed", f"{last.reason}; the state after step {last.step} is kept")
    if job.stalls >= MAX_STALLS:
        reason = f"it died {job.stalls} times in a row with no progress: {last.reason}"
        return Verdict("failed", reason)
    if source is None and any(discarded.path for discarded in job.unreadable):
        # Storage may only be out of reach, and starting over would bury what is in it.
        return Verdict("failed", f"none of its checkpoints can be read: {last.reason}")
    return None


def _cannot_start(context: TurnContext, job: PlacedJob) -> str:
    """Why the job's hosts will never start it; empty if they may."""
    timeout = context.settings.startup_timeout
    waited_s = context.elapsed(max(job.placed_at, job.last.time if job.last else 0))
    for host in job.shares:
        report = context.report(job, host)
        if report is None:
            continue
        if report.port is None and waited_s > timeout:
            return f"{host} did not load the job within {format_duration(timeout)}"
        least, each = job.placed.min_workers, _devices_per_worker(context, job, host)
        if report.max_devices and least * each > report.max_devices and not report.device_counts:
            return (
                f"the job asks for {least * each} devices ({least} workers with {each} each), but "
                f"its program has only {report.max_devices} partitions; raise `partitions`, or "
                "lower `workers` or `devices_per_worker`"
            )
    return ""


def _next_members(context: TurnContext, job: PlacedJob) -> list[str]:
    """The hosts of the next generation, if it can start now."""
    if job.last and context.now < job.last.time + backoff_s(context, job):
        return []
    if job.max_workers is not None and len(job.shares) > job.max_workers:
        return []  # The scheduler is about to take back the surplus.
    software = {context.state.hosts[host].info.software for host in job.shares}
    used = features.used_by(job.placed.spec)
    if len(software) > 1 or any(unknown_to(one, used) for one in software):
        return []  # An executor came back as another release, and the scheduler has yet to hear.
    prepared = [host for host in job.shares if running_generation.is_prepared(context, job, host)]
    if len(prepared) < len(job.shares):
        # Survivors need not wait while a replacement loads the program, unless it fills a slice.
        is_loading = all(context.state.hosts[host].state == "ready" for host in job.shares)
        is_recovery = job.has_snapshots and job.best_step > 0 and not job.placed.geometry.slices
        holders = saved_state.newest_snapshot(context, job).hosts
        if not (is_loading and is_recovery and set(prepared) & set(holders)):
            return []
    is_legal = all(len(prepared) in sizes for sizes in (job.sizes, job.placed.sizes) if sizes)
    is_legal |= len(prepared) == len(job.shares) and not job.sizes
    return prepared if is_legal and len(prepared) >= job.placed.min_workers else []


def _start(context: TurnContext, job: PlacedJob, members: list[str]) -> None:
    """Start the next generation on these hosts, from the newest state that there is."""
    last, elastic = job.last, job.placed.spec.elastic
    hosts = context.state.hosts
    resized = last is not None and last.cause == "stopped" and job.placed_at > job.started_at
    if resized and job.is_program and elastic and elastic.checkpoint_on_scale:
        saved_state.order_save(context, job)  # The generation does not wait for it.
    first = context.report(job, members[0])
    assert first is not None and first.port is not None
    source = saved_state.choose_source(context, job) if job.has_snapshots else None
    reached = max(job.best_step, context.observed.reached.get(job.job_id, 0))
    if job.is_program:
        _warn_of_lost_steps(context, job, source, reached)
    generation = Generation(
        job.number + 1,
        tuple(
            Member(job.shares[host], hosts[host].peer, hosts[host].info.rack, hosts[host].info.pod)
            for host in members
        ),
        first.port,
        job.placed.geometry,
        source,
        job.threads or max(_threads(hosts[host].info) for host in job.shares),
        reached=reached,
        failures=job.failures,
        ran_s=job.ran_s,
        resumes=job.resumes,
    )
    context.emit(
        events.GenerationStarted(job.job_id, generation, context.now, _start_reason(job, source))
    )
    for rank, host in enumerate(job.members):
        running_generation.set_worker(context, job, host, rank, "initializing")


def _warn_of_lost_steps(
    context: TurnContext, job: PlacedJob, source: Source | None, reached: int
) -> None:
    """Going back to a snapshot costs seconds, but going back to storage may cost hours."""
    step = source.step if source else 0
    is_from_snapshot = saved_state.newest_snapshot(context, job).step >= step
    if reached > step and job.last and job.last.stepped and not is_from_snapshot:
        origin = f"its checkpoint of step {step}" if source else "its start"
        text = f"no snapshot of it was left, so it went back from step {reached} to {origin}"
        context.warn(job, "lost steps", text)


def _threads(host: HostInfo) -> int:
    """How many threads XLA would use if it had the whole host."""
    return max(math.ceil(host.cpu_cores), host.chips * host.devices_per_chip)


def _start_reason(job: PlacedJob, source: Source | None) -> str:
    if job.last is None:
        return job.placed.reason
    reason = job.placed.reason if job.placed_at > job.started_at else ""
    if job.last.cause != "stopped" or not reason:
        reason = job.last.reason.partition("\n")[0]
    return f"{reason}; going on from step {source.step}" if source and job.is_program else reason


def _release(context: TurnContext, job: PlacedJob) -> None:
    """Free the chips that the job has given up, once their host confirms it or is lost."""
    for host, allocation in list(job.releasing.items()):
        if host in job.members and job.members[host] != job.shares.get(host):
            continue
        report = context.report(job, host)
        if context.is_lost_or_faulty(host) or (report and report.allocation >= allocation):
            if host not in job.shares and (worker := job.workers.get(host)):
                running_generation.set_worker(context, job, host, worker.rank, "removing")
            context.emit(events.Freed(job.job_id, host, allocation))


def _settle(context: TurnContext, job: PlacedJob) -> None:
    """Once nothing of a withdrawn job is left on any host, say so; forget it if it is over."""
    if job.hosts or any(
        job.job_id in context.observed.heartbeats[h].reports for h in _former_hosts(context, job)
    ):
        return
    if job.settled != job.allocation:
        context.emit(events.Settled(job.job_id, job.allocation))
    assert job.withdrawn is not None
    if job.withdrawn.cause in ("cancelled", "ended"):
        context.emit(events.Forgotten(job.job_id))


def _former_hosts(context: TurnContext, job: PlacedJob) -> list[str]:
    """The live hosts that the job last had, which report it until its last process is gone."""
    return [share.host for share in job.placed.shares if share.host in context.observed.heartbeats]
