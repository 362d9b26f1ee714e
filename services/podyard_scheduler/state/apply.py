"""What each event of the scheduler's log does to its state."""

from collections.abc import Callable
from typing import Any, Protocol, cast

import msgspec
from msgspec.structs import replace

from podyard_proto import scheduler as events
from podyard_proto.base import Message
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import WorkerStatus
from podyard_proto.layout import HostMapped
from podyard_proto.states import ENDED, JOB, move
from podyard_scheduler.state import daily_usage, goodput
from podyard_scheduler.state.fair_share import Account
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job, Shares
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.state.model import ENDED_BYTES, ENDED_JOBS, EndedJob, State
from podyard_scheduler.state.stored_status import stored_status
from podyard_shared.job_ids import is_job_id

_CHANGES_SHARES = (events.Allocated, events.Revoked, events.Answered)
_MAX_WARNINGS = 20
_MAX_ACCOUNTS = 20_000
#: A job that was promoted is safe from preemption for this part of `starvation_limit`.
_PROMOTED_RUN = 1 / 8


class AboutAJob(Protocol):
    """Any event that concerns one job."""

    job_id: str


def source_of(spec: JobSpec) -> str | None:
    """The job whose checkpoint this one starts from."""
    source = spec.checkpoint.resume_from or spec.checkpoint.init_from
    return source if source and is_job_id(source) else None


def apply(index: JobIndex, event: Message, in_rollout: bool = False) -> None:
    """Change the state and the index by one event.

    A rollout has no layout service and no hosts to answer it. So with `in_rollout`, an allocation
    is confirmed at once, and the shares that a job gives up are free at once.
    """
    if type(event) is events.Submitted:
        _submitted(index, event)
    elif type(event) is events.Archived:
        _archived(index.state, event)
    elif type(event) is events.Recalled:
        # Room is made first, so that the request that wants this job still finds it.
        _forget_oldest(index.state)
        _remember(index.state, event.name, msgspec.convert(event.ended, EndedJob))
    elif type(event) is events.HostNoted:
        mapped = msgspec.convert(event.mapped, HostMapped)
        index.state.hosts[mapped.info.name] = mapped
        index.fleet.update(mapped)
        index.note_hosts_changed()
    elif type(event) is events.HostDropped:
        del index.state.hosts[event.host]
        index.fleet.remove(event.host)
        index.note_hosts_changed()
    else:
        live = index.live_jobs[cast(AboutAJob, event).job_id]
        if note := _NOTES.get(type(event)):
            note(index, live.job, event)
        else:
            _change(index, live, event, in_rollout)


def _change(index: JobIndex, live: LiveJob, event: Message, in_rollout: bool) -> None:
    job = live.job
    if not in_rollout and isinstance(event, _CHANGES_SHARES):
        daily_usage.accrue(index.state, job, event.time)
    _CHANGES[type(event)](index, live, event)
    if in_rollout:
        job.placed, job.plans = job.shares, ()
    if type(event) is not events.StateChanged or event.state in ENDED:
        index.refresh(live)
    if job.state in ENDED and not in_rollout and not (live.footprint or job.plans):
        _retire(index, job)


def new_job(state: State, event: events.Submitted) -> Job:
    """The record of a job that has just been submitted. It is not yet put in the state."""
    spec, number = event.spec, state.submissions + 1
    target = most = spec.resources.workers or (0 if spec.resources.topology else 1)
    if elastic := spec.elastic:
        most = elastic.max_workers
        target = min(max(elastic.initial_workers, elastic.min_workers), most)
    job = Job(event.job_id, event.user, spec, number, event.time, target, most, event.time)
    if spec.after:
        job.awaited = tuple(
            other
            for other in dict.fromkeys(spec.after)
            if (state.jobs.get(other) or state.ended[other]).state != "completed"
        )
    job.sweep, job.swept = event.sweep, event.swept
    job.source = source_of(spec)
    if job.source:
        _start_from(job, (state.jobs.get(job.source) or state.ended[job.source]).checkpoint)
    job.expected_s = spec.estimate or state.history.expected(job) or spec.time_limit or 0
    job.size_class = ((target or 1) * (spec.resources.devices_per_worker or 1)).bit_length()
    return job


def _submitted(index: JobIndex, event: events.Submitted) -> None:
    state = index.state
    job = state.jobs[event.job_id] = new_job(state, event)
    state.submissions += 1
    job.pace = state.history.note_submission(event.user, event.time)
    if event.request_id:
        state.receipts.add(event.user, event.request_id, event.job_id, event.time)
    index.add(job)
    index.dirty = True


def _start_from(job: Job, path: str | None) -> None:
    field = "resume_from" if job.spec.checkpoint.resume_from else "init_from"
    checkpoint = replace(job.spec.checkpoint, **{field: path or job.source})
    job.spec = replace(job.spec, checkpoint=checkpoint)


def _accounts(index: JobIndex, job: Job) -> list[Account]:
    """The accounts of the job's queue and of its user there. Old idle accounts make way."""
    accounts = index.state.accounts
    if len(accounts) > _MAX_ACCOUNTS:
        idle = [key for key, account in accounts.items() if not account.devices]
        for key in sorted(idle, key=lambda key: accounts[key].time)[: _MAX_ACCOUNTS // 2]:
            del accounts[key]
    keys = job.spec.queue, f"{job.spec.queue}/{job.user}"
    return [accounts.get(key) or accounts.setdefault(key, Account()) for key in keys]


def _set_shares(index: JobIndex, live: LiveJob, shares: Shares, devices: float, now: float) -> None:
    """Give the job these shares, and update its accounts. If it now runs, note the start."""
    job, state = live.job, index.state
    ran = job.runs
    job.shares = shares
    starts = job.runs and not ran
    if starts:
        state.starts += 1
        job.run_began, job.advice = now, ""
        job.drop_claim()
        earned = state.settings.starvation_limit * _PROMOTED_RUN if job.promoted else 0
        job.protected_until = now + max(state.settings.min_run_time, earned)
        job.promoted = False
        index.watch_time_limit(live)
    for account in _accounts(index, job):
        account.change(devices - job.devices, now, state.settings.usage_half_life)
        if starts:
            account.turn = state.starts
        if starts and job.allocation == 1:
            account.note_start(job.waited_s)
    job.devices, job.peak_devices = devices, max(devices, job.peak_devices)
    if job.swaps:
        hosts = {share.host for share in shares}
        job.swaps = tuple((host, why) for host, why in job.swaps if host in hosts)


def _allocated(index: JobIndex, live: LiveJob, event: events.Allocated) -> None:
    job = live.job
    job.tally(event.time)
    if event.cause == "repaired":
        job.regain = max(job.regain, len(job.shares))
    if event.cause == "preempted" or len(event.shares) >= job.regain:
        job.regain = 0
    if event.cause == "started":
        job.promised_end = event.promised_end
    index.state.preemptions += event.cause == "preempted"
    index.state.moves += event.cause == "moved"
    job.allocation, job.revoked, job.settled = event.allocation, None, False
    job.plans += ((event.allocation, event.shares),)
    job.hosts = tuple(dict.fromkeys((*job.hosts, *[share.host for share in event.shares])))
    job.reason = "" if event.cause == "started" else event.reason
    if not job.runs:
        job.min_workers = event.min_workers
    if job.spec.can_resume:
        job.kind = event.kind or job.kind
    _set_shares(index, live, event.shares, event.devices, event.time)


def _revoked(index: JobIndex, live: LiveJob, event: events.Revoked) -> None:
    job = live.job
    job.tally(event.time)
    index.state.preemptions += event.cause == "preempted"
    job.allocation, job.revoked, job.regain = event.allocation, event.cause, 0
    job.plans += ((event.allocation, ()),)
    _set_shares(index, live, (), 0, event.time)
    index.dirty = True


def _answered(index: JobIndex, live: LiveJob, event: events.Answered) -> None:
    """Layout has confirmed or refused a plan. After a refusal the job has what it had before."""
    job = live.job
    shares = dict(job.plans)[event.allocation]
    job.plans = tuple([(number, plan) for number, plan in job.plans if number > event.allocation])
    if event.refusal is None:
        job.confirm(event.allocation, shares)
        job.refusals = 0
        return
    job.refusals, job.refused_at = job.refusals + 1, event.time
    index.dirty = index.hosts_changed = True
    if not job.plans:
        job.tally(event.time)
        job.reason = f"layout refused a plan: {event.refusal}"
        _set_shares(index, live, job.placed, index.fleet.devices(job.placed), event.time)


def _vacated(index: JobIndex, live: LiveJob, event: events.Vacated) -> None:
    job, hosts, newest = live.job, {event.host, *event.others}, event.allocation
    job.releasing = tuple(
        [(n, share) for n, share in job.releasing if share.host not in hosts or n > newest]
    )
    index.dirty = True


def _scaled(index: JobIndex, live: LiveJob, event: events.Scaled) -> None:
    job = live.job
    met = event.workers == job.generation_workers == len(job.shares) and not job.plans
    job.scales = () if met else (*job.scales, event.workers)
    _retargeted(index, live, events.Retargeted(job.job_id, event.workers, "as its user asked"))


def _retargeted(index: JobIndex, live: LiveJob, event: events.Retargeted) -> None:
    job = live.job
    job.target = _usable(job, max(live.request.low, event.workers))
    job.target_reason, job.idle_only = event.reason, event.idle_only
    index.dirty = True


def _capped(index: JobIndex, live: LiveJob, event: events.Capped) -> None:
    job = live.job
    job.tally(max(job.since, event.time))
    job.max_workers, job.sizes = event.max_workers, event.sizes
    job.min_workers = max(job.min_workers, min(job.sizes, default=1))
    job.scales = tuple(_usable(job, size) for size in job.scales)
    if job.target != (target := _usable(job, job.target)):
        job.target, job.target_reason = target, "its program can use no more"
    index.dirty = True


def _resumable(index: JobIndex, live: LiveJob, event: events.ResumableNoted) -> None:
    live.job.spec = replace(live.job.spec, resumable=True)
    index.dirty = True


def _usable(job: Job, size: int) -> int:
    return job.usable(min(size, job.max_workers)) or job.sizes[0]


def _swap_wanted(index: JobIndex, live: LiveJob, event: events.SwapWanted) -> None:
    live.job.swaps = tuple({**dict(live.job.swaps), event.host: event.reason}.items())
    index.dirty = True


def _claimed(index: JobIndex, live: LiveJob, event: events.Claimed) -> None:
    job = live.job
    job.claim, job.claimed_devices, job.claimed_shares = event.hosts, event.devices, event.shares


def _promoted(index: JobIndex, live: LiveJob, event: events.Promoted) -> None:
    live.job.promoted = True
    index.leave_subqueue(live)


def _stop_ordered(index: JobIndex, live: LiveJob, event: events.StopOrdered) -> None:
    job = live.job
    job.tally(event.time)
    job.stop, job.reason = event.state, event.reason
    job.drop_claim()
    index.dirty = True


def _state_changed(index: JobIndex, live: LiveJob, event: events.StateChanged) -> None:
    job = live.job
    job.state, job.reason = move(JOB, job.state, event.state), event.reason
    if event.state == "running" and job.started_at is None:
        job.started_at = event.time
    if event.state in ENDED:
        job.ended_at, job.workers = event.time, {}
        job.drop_claim()
        index.dirty = True
        index.state.outcomes[event.state] = index.state.outcomes.get(event.state, 0) + 1
        if job.started_at is not None:
            index.state.history.add(job)
    if event.state == "completed":
        for dependent in index.dependents.get(job.job_id, {}).values():
            dependent.tally(event.time)
            dependent.awaited = tuple(other for other in dependent.awaited if other != job.job_id)
            index.refresh(index.live_jobs[dependent.job_id])


def _retire(index: JobIndex, job: Job) -> None:
    """Shrink a job that has ended and holds nothing to an `EndedJob`."""
    state = index.state
    index.remove(job)
    del state.jobs[job.job_id]
    goodput.close(state, job)
    status = msgspec.json.encode(stored_status(job))
    ended = EndedJob(
        job.number,
        job.user,
        job.state,
        job.started_at,
        job.checkpoint,
        status,
        job.hosts,
        outputs_dir=job.outputs_dir,
        output_hosts=job.output_hosts,
    )
    _remember(state, job.job_id, ended)
    if state.unarchived is None:
        _forget_oldest(state)
    else:
        state.unarchived[job.job_id] = job.spec


def _archived(state: State, event: events.Archived) -> None:
    if state.unarchived is not None:
        for job_id in event.job_ids:
            state.unarchived.pop(job_id, None)
    _forget_oldest(state)


def _remember(state: State, job_id: str, ended: EndedJob) -> None:
    state.ended[job_id] = ended
    state.ended_bytes += ended.size


def _forget_oldest(state: State) -> None:
    """Keep the ended jobs in memory within their limits, as far as they are archived."""
    while len(state.ended) > ENDED_JOBS or state.ended_bytes > ENDED_BYTES:
        # A tenth go together, because a dict is slow to find its first key after many deletions.
        for job_id in list(state.ended)[: len(state.ended) // 10 + 1]:
            if job_id in (state.unarchived or ()):
                return
            state.ended_bytes -= state.ended.pop(job_id).size
            state.forgotten += 1


def _stopped(index: JobIndex, job: Job, event: events.Stopped) -> None:
    job.settled = True


def _blocked(index: JobIndex, job: Job, event: events.Blocked) -> None:
    job.asking = True


def _advised(index: JobIndex, job: Job, event: events.Advised) -> None:
    job.asking, job.advice = False, event.reason
    index.dirty = True


def _generation(index: JobIndex, job: Job, event: events.GenerationNoted) -> None:
    job.generation, job.generation_workers = event.number, event.workers
    goodput.begin(index.state, job, event)
    while event.workers in job.scales:
        job.scales = job.scales[job.scales.index(event.workers) + 1 :]


def _progress(index: JobIndex, job: Job, event: events.ProgressNoted) -> None:
    job.step, job.steps, job.metrics = event.step, event.steps, event.metrics
    job.generation_workers = 0


def _worker(index: JobIndex, job: Job, event: events.WorkerNoted) -> None:
    if event.state is None:
        job.workers.pop(event.host, None)
    else:
        job.workers[event.host] = WorkerStatus(event.rank, event.host, event.pid, event.state)


def _checkpoint(index: JobIndex, job: Job, event: events.CheckpointNoted) -> None:
    job.checkpoint, job.best_checkpoint = event.path, event.best
    job.books = replace(job.books, saved_at=event.time or job.books.saved_at)
    for dependent in index.dependents.get(job.job_id, {}).values():
        if dependent.source == job.job_id and not dependent.allocation and event.path:
            _start_from(dependent, event.path)


def _outputs(index: JobIndex, job: Job, event: events.OutputsNoted) -> None:
    job.outputs, job.more_outputs = event.files, event.more
    job.outputs_dir, job.output_hosts = event.folder, event.hosts


def _warning(index: JobIndex, job: Job, event: events.WarningNoted) -> None:
    job.warnings.pop(event.topic, None)
    if event.text:
        job.warnings[event.topic] = event.text
    if len(job.warnings) > _MAX_WARNINGS:
        del job.warnings[next(iter(job.warnings))]


#: The events that can change what a job holds or waits for. Each handler takes its own type.
_CHANGES: dict[type, Callable[[JobIndex, LiveJob, Any], None]] = {
    events.Allocated: _allocated,
    events.Revoked: _revoked,
    events.Answered: _answered,
    events.Vacated: _vacated,
    events.Scaled: _scaled,
    events.Retargeted: _retargeted,
    events.Capped: _capped,
    events.ResumableNoted: _resumable,
    events.SwapWanted: _swap_wanted,
    events.Claimed: _claimed,
    events.Promoted: _promoted,
    events.StopOrdered: _stop_ordered,
    events.StateChanged: _state_changed,
}
#: The events that only record something about a job, and so leave the index as it is.
_NOTES: dict[type, Callable[[JobIndex, Job, Any], None]] = {
    events.Stopped: _stopped,
    events.Blocked: _blocked,
    events.Advised: _advised,
    events.GenerationNoted: _generation,
    events.TimeNoted: lambda index, job, event: goodput.end(index.state, job, event),
    events.ProgressNoted: _progress,
    events.WorkerNoted: _worker,
    events.CheckpointNoted: _checkpoint,
    events.OutputsNoted: _outputs,
    events.WarningNoted: _warning,
    events.Executed: lambda *_: None,
}
