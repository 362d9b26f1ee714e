"""What size a job should ask for."""

import statistics

from podyard_membership.context import TurnContext
from podyard_membership.jobs import size_search
from podyard_membership.state import PlacedJob
from podyard_proto import membership as events
from podyard_proto.job import Elastic

#: A size's speed is measured only after this many steps, and this much time.
_SAMPLE_STEPS = 10
_SAMPLE_S = 1.0
#: A speed that changes by this factor is measured again, since the job itself has changed.
_DRIFT = 1.3


def consider(context: TurnContext, job: PlacedJob) -> None:
    """Request another size for a running elastic job, if its policy calls for one."""
    elastic = job.placed.spec.elastic
    if elastic is None or job.generation is None or job.stopping or job.shares != job.members:
        return
    if elastic.policy == "resource" and job.request is None:
        most = max(_legal_sizes(job, elastic), default=elastic.min_workers)
        reason = f"the resource policy takes idle hosts, up to {most} workers"
        context.emit(events.ResizeRequested(job.job_id, most, reason, context.now, idle_only=True))
    elif elastic.policy in ("throughput", "cost"):
        _search(context, job, elastic)


def _legal_sizes(job: PlacedJob, elastic: Elastic) -> list[int]:
    """The numbers of workers that the job file, the placement and the program all allow."""
    most = min(elastic.max_workers, job.max_workers or elastic.max_workers, 2**16)
    sizes = job.placed.sizes or range(1, most + 1)
    usable = job.sizes or range(1, most + 1)
    return [size for size in sizes if job.placed.min_workers <= size <= most and size in usable]


def _search(context: TurnContext, job: PlacedJob, elastic: Elastic) -> None:
    """Once a cooldown, record the current size's speed and request the size that is next."""
    request, current = job.request, len(job.members)
    since = max(job.started_at, request.time if request else 0)
    worker = context.worker(job, next(iter(job.members)))
    if context.now - since < max(elastic.cooldown, _SAMPLE_S):
        return
    if worker is None or worker.steps_taken < _SAMPLE_STEPS or not worker.step_s:
        return
    speed, before = 1 / worker.step_s, job.speeds.get(current)
    if not before or not 1 / _DRIFT < speed / before < _DRIFT:
        context.emit(events.Measured(job.job_id, current, speed))
    # The scheduler did not grant the last request; a speed of 0 takes that size out of the search.
    if request and request.workers not in job.speeds:
        context.emit(events.Measured(job.job_id, request.workers, 0))

    own = [context.state.hosts[host].info for host in job.members]
    idle = sum(
        host.takes_work
        and host.info.kind == own[0].kind
        and not any(name in context.state.jobs[job_id].shares for job_id in host.jobs)
        for name, host in context.state.hosts.items()
    )
    sizes = size_search.useful_sizes(_legal_sizes(job, elastic), job.max_workers)
    goal = size_search.Goal()
    if elastic.policy == "cost":
        prices = [info.price_per_hour for info in own if info.price_per_hour is not None]
        needed = 0.0
        if elastic.deadline is not None:
            steps = job.placed.spec.steps or worker.steps
            spent_s = context.now - job.first_started_at
            needed = size_search.needed_speed(
                steps, worker.step, elastic.deadline, spent_s, elastic.cooldown
            )
        goal = size_search.Goal(statistics.fmean(prices or [1.0]), needed)
    within_reach = [size for size in sizes if size <= current + idle]
    choice = size_search.choose(goal, within_reach, job.speeds, current)
    # The scheduler holds on to the last request, unless `scale` has replaced it since.
    already_requested = request is not None and (request.workers, request.trial) == (
        choice.workers,
        choice.trial,
    )
    if not already_requested or (choice.workers != current and job.started_at == since):
        reason = f"the {elastic.policy} policy: {choice.reason}"
        context.emit(
            events.ResizeRequested(
                job.job_id, choice.workers, reason, context.now, trial=choice.trial
            )
        )
