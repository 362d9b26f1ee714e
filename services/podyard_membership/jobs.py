"""A job between generations: it ends, is saved, waits, or starts the next."""

import math
from typing import Literal

from podyard_membership import generations, safekeeping
from podyard_membership.state import Job
from podyard_membership.view import Moment
from podyard_proto import membership as events
from podyard_proto.hosts import Generation, JobReport, Member, Source
from podyard_proto.inventory import HostInfo
from podyard_proto.parsing import format_duration

#: Deaths in a row, with no new step, that fail a job.
MAX_STALLS = 6
_FIRST_BACKOFF_S = 0.5
_MAX_BACKOFF_S = 30.0

Verdict = tuple[Literal["completed", "failed"], str]


def advance(moment: Moment, job: Job) -> None:
    """Make whatever decisions are due. Calling it again changes nothing."""
    _absorb_reports(moment, job)
    if job.generation:
        generations.supervise(moment, job)
    elif job.last and job.last.cause == "lost" and not job.is_over:
        _accept_late_result(moment, job, job.last.hosts)
    # Until all of its hosts have spoken, we do not know where its newest state is.
    idle = job.generation is None and not any(map(moment.is_unheard, job.hosts))
    resting = job.is_over or job.settled == job.allocation
    saving = idle and not resting and _between_generations(moment, job)
    _release(moment, job)
    safekeeping.tidy(moment, job)
    if job.withdrawn and job.generation is None and not saving:
        _settle(moment, job)


def is_at_rest(job: Job) -> bool:
    """Whether only a new placement can change anything for it."""
    return job.settled == job.allocation and not job.hosts and not job.is_over


def _absorb_reports(moment: Moment, job: Job) -> None:
    errors, marks = [], {}
    warnings: dict[str, str] = {}
    for host in (*job.shares, *job.keepers):
        if report := moment.report(job, host):
            safekeeping.commit_checkpoints(moment, job, host)
            warnings |= report.warnings
            if report.save_error and (host == job.pruner or not job.pruner or _saves(job, host)):
                errors.append(report.save_error)
            if report.folder_mark and host in job.shares:
                marks[report.folder_mark] = host
            if report.max_devices and host in job.shares and not job.is_over:
                _describe(moment, job, report, _devices(moment, job, host))
    if job.is_over or any(map(moment.is_unheard, job.hosts)):
        return
    for topic, text in warnings.items():
        moment.warn(job, topic, text)
    if job.hosts:
        moment.warn(job, "checkpoint", errors[0] if errors else "")
    if len(marks) > 1 and job.placed.spec.can_resume and not job.warnings.get("folder"):
        one, other, *_ = marks.values()
        moment.warn(
            job,
            "folder",
            f"the checkpoint folder {job.folder} is not shared between {one} and {other}, so a "
            "checkpoint is lost with the host that wrote it; set checkpoint.dir to shared storage",
        )


def _accept_late_result(moment: Moment, job: Job, lost: tuple[str, ...]) -> None:
    """Hosts that were given up on may come back with the job done, before it has run elsewhere."""
    done = {
        host: worker
        for host in lost
        if (worker := moment.worker(job, host)) and worker.exit and worker.exit.kind == "finished"
    }
    for host, worker in done.items():
        safekeeping.commit_checkpoints(moment, job, host)
        saved = safekeeping.checkpointed_step(job) >= worker.step
        if saved if job.is_program else len(done) == job.size:
            moment.emit(events.Finished(job.job_id, "completed", "", worker.step, worker.metrics))
            return


def _describe(moment: Moment, job: Job, report: JobReport, each: int) -> None:
    """If no size in the job's range will do, it starts all the same, and its workers say why."""
    assert report.max_devices is not None
    if report.device_counts:
        elastic, least = job.placed.spec.elastic, job.placed.min_workers
        allowed = range(least, (elastic.max_workers if elastic else least) + 1)
        fitting = (count // each for count in report.device_counts if count % each == 0)
        sizes = tuple(size for size in fitting if size in allowed)
        if sizes and not job.sizes:
            moment.emit(events.Described(job.job_id, sizes[-1], sizes))
        return
    most = max(1, report.max_devices // each)
    if job.max_workers is None or most < job.max_workers:
        moment.emit(events.Described(job.job_id, most))


def _saves(job: Job, host: str) -> bool:
    return host == (job.order.host if job.order else next(iter(job.members), None))


def _devices(moment: Moment, job: Job, host: str) -> int:
    return len(job.shares[host].chips) * moment.state.hosts[host].info.devices_per_chip


def _between_generations(moment: Moment, job: Job) -> bool:
    """Returns whether the job is waiting for a checkpoint."""
    verdict = _verdict(moment, job)
    short = len(job.shares) < max([job.placed.min_workers, *job.sizes[:1]])
    elastic = job.placed.spec.elastic
    must_read = (
        elastic is not None and not elastic.redistribute_state and _has_newcomer(moment, job)
    )
    failure = ""
    if job.is_program and (verdict or short or must_read):
        least_step = 0 if job.last and job.last.cause == "diverged" else 1
        if safekeeping.order_save(moment, job, least_step=least_step):
            if not (failure := safekeeping.save_failure(moment, job)):
                return True
        elif not safekeeping.is_pruned(moment, job):
            return True
    elif job.is_program and _is_slipping_away(moment, job):
        safekeeping.order_save(moment, job)
    if verdict:
        if failure and verdict[0] == "completed":
            verdict = "failed", failure
        step, metrics = (job.last.step, job.last.metrics) if job.last else (0, {})
        moment.emit(events.Finished(job.job_id, *verdict, step, metrics))
    elif not short and (starters := _starters(moment, job)):
        _start(moment, job, starters)
    elif failure and job.order and job.withdrawn:
        # Its hosts cannot keep the snapshot for ever. It will go on from an earlier checkpoint.
        moment.emit(events.SaveOrdered(job.job_id, job.order.host, None, moment.now))
        moment.emit(events.Settled(job.job_id, job.allocation))
    return False


def _is_slipping_away(moment: Moment, job: Job) -> bool:
    """Whether the only hosts that hold its state may exit before their successors are ready."""
    holders = safekeeping.newest_snapshot(moment, job).hosts
    return all(moment.view.heard[host].leaving for host in holders)


def _has_newcomer(moment: Moment, job: Job) -> bool:
    return not job.shares.keys() <= set(safekeeping.newest_snapshot(moment, job).hosts)


def _verdict(moment: Moment, job: Job) -> Verdict | None:
    last, spec = job.last, job.placed.spec
    if trouble := _cannot_start(moment, job):
        return "failed", trouble
    if last is None:
        return None
    source = safekeeping.choose_source(moment, job)
    if last.cause == "finished":
        # If the result went down with its hosts, the last steps are run again.
        is_held = not job.is_program or (source is not None and source.step >= last.step)
        return ("completed", "") if is_held else None
    if last.cause == "fatal" or (last.cause == "error" and job.errors > spec.retries):
        return "failed", last.reason
    if last.cause == "diverged":
        return "failed", f"{last.reason}; the state after step {last.step} is kept"
    if job.stalls >= MAX_STALLS:
        return "failed", f"it died {job.stalls} times in a row with no progress: {last.reason}"
    if source is None and any(discarded.path for discarded in job.unreadable):
        # Storage may only be out of reach, and starting over would bury what is in it.
        return "failed", f"none of its checkpoints can be read: {last.reason}"
    return None


def _cannot_start(moment: Moment, job: Job) -> str:
    timeout = moment.settings.startup_timeout
    waited_s = moment.elapsed(max(job.placed_at, job.last.time if job.last else 0))
    for host in job.shares:
        report = moment.report(job, host)
        if report is None:
            continue
        if report.port is None and waited_s > timeout:
            return f"{host} did not load the job within {format_duration(timeout)}"
        least, each = job.placed.min_workers, _devices(moment, job, host)
        if report.max_devices and least * each > report.max_devices and not report.device_counts:
            return (
                f"the job asks for {least * each} devices ({least} workers with {each} each), but "
                f"its program has only {report.max_devices} partitions; raise `partitions`, or "
                "lower `workers` or `devices_per_worker`"
            )
    return ""


def backoff_s(job: Job) -> float:
    """The first try after any failure is at once."""
    tries = max(job.stalls, job.errors if job.last and job.last.cause == "error" else 0)
    return 0.0 if tries < 2 else min(_MAX_BACKOFF_S, _FIRST_BACKOFF_S * 2.0 ** min(tries - 2, 20))


def _starters(moment: Moment, job: Job) -> list[str]:
    """The hosts of the next generation, if it can start now."""
    if job.last and moment.now < job.last.time + backoff_s(job):
        return []
    if job.max_workers is not None and len(job.shares) > job.max_workers:
        return []  # The scheduler is about to take back the surplus.
    prepared = [host for host in job.shares if generations.is_prepared(moment, job, host)]
    if len(prepared) < len(job.shares):
        # Survivors need not wait while a replacement loads the program, unless it fills a slice.
        is_loading = all(moment.state.hosts[host].state == "ready" for host in job.shares)
        is_recovery = job.is_program and job.best_step > 0 and not job.placed.geometry.slices
        holders = safekeeping.newest_snapshot(moment, job).hosts
        if not (is_loading and is_recovery and set(prepared) & set(holders)):
            return []
    is_legal = all(len(prepared) in sizes for sizes in (job.sizes, job.placed.sizes) if sizes)
    is_legal |= len(prepared) == len(job.shares) and not job.sizes
    return prepared if is_legal and len(prepared) >= job.placed.min_workers else []


def _start(moment: Moment, job: Job, starters: list[str]) -> None:
    last, elastic = job.last, job.placed.spec.elastic
    hosts = moment.state.hosts
    resized = last is not None and last.cause == "stopped" and job.placed_at > job.started_at
    if resized and elastic and elastic.checkpoint_on_scale:
        safekeeping.order_save(moment, job)  # The generation does not wait for it.
    first = moment.report(job, starters[0])
    assert first is not None and first.port is not None
    source = safekeeping.choose_source(moment, job) if job.is_program else None
    generation = Generation(
        job.number + 1,
        tuple(
            Member(job.shares[host], hosts[host].peer, hosts[host].info.rack) for host in starters
        ),
        first.port,
        job.placed.geometry,
        source,
        job.threads or max(_threads(hosts[host].info) for host in job.shares),
        reached=max(job.best_step, moment.view.reached.get(job.job_id, 0)),
    )
    moment.emit(events.GenerationStarted(job.job_id, generation, moment.now, _why(job, source)))
    for rank, host in enumerate(job.members):
        generations.set_worker(moment, job, host, rank, "initializing")


def _threads(host: HostInfo) -> int:
    """As many as XLA would take with the whole host."""
    return max(math.ceil(host.cpu_cores), host.chips * host.devices_per_chip)


def _why(job: Job, source: Source | None) -> str:
    if job.last is None:
        return job.placed.reason
    reason = job.placed.reason if job.placed_at > job.started_at else ""
    if job.last.cause != "stopped" or not reason:
        reason = job.last.reason.partition("\n")[0]
    return f"{reason}; going on from step {source.step}" if source else reason


def _release(moment: Moment, job: Job) -> None:
    for host, allocation in list(job.releasing.items()):
        if host in job.members and job.members[host] != job.shares.get(host):
            continue
        report = moment.report(job, host)
        if moment.is_out(host) or (report and report.allocation >= allocation):
            if host not in job.shares and (worker := job.workers.get(host)):
                generations.set_worker(moment, job, host, worker.rank, "removing")
            moment.emit(events.Freed(job.job_id, host, allocation))


def _settle(moment: Moment, job: Job) -> None:
    if job.hosts or any(job.job_id in moment.view.heard[h].reports for h in _former(moment, job)):
        return
    if job.settled != job.allocation:
        moment.emit(events.Settled(job.job_id, job.allocation))
    assert job.withdrawn is not None
    if job.withdrawn.cause in ("cancelled", "ended"):
        moment.emit(events.Forgotten(job.job_id))


def _former(moment: Moment, job: Job) -> list[str]:
    """The live hosts that it last had, which report it until its last process is gone."""
    return [share.host for share in job.placed.shares if share.host in moment.view.heard]
