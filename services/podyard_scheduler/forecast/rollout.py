"""When waiting jobs would start: the planner, run forward on copies with sampled run times."""

import heapq
import math
import random
from collections.abc import Generator, Iterator
from copy import copy
from itertools import islice
from statistics import NormalDist

from podyard_proto.base import Message
from podyard_proto.scheduler import Allocated, Revoked, StateChanged
from podyard_scheduler.planning.context import SchedulingContext
from podyard_scheduler.planning.planner import Planner
from podyard_scheduler.state.apply import apply
from podyard_scheduler.state.index import JobIndex
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import LiveJob
from podyard_scheduler.state.model import State
from podyard_scheduler.state.run_times import RunTimeModel, groups

SCENARIOS = 7
#: About how many waiting jobs a rollout follows. Later ones are extrapolated from these.
HORIZON = 2000
#: How strongly the run times of similar jobs, such as those of one sweep, are correlated.
_GROUP_CORRELATION = 0.3
#: A scenario is cut off after this many passes for each job, so that it always ends.
_PASSES_PER_JOB = 20
#: Of the jobs that wait for other jobs, it follows one for each so many of the horizon.
_HORIZON_PER_DEPENDENT = 4
_NORMAL = NormalDist()


class Rollout:
    """A Monte Carlo simulation of the queue, from one moment on.

    The constructor copies all that it needs from the index, so `run` can be paused for as long as
    need be while the real index changes.
    """

    def __init__(self, index: JobIndex, now: float, horizon: int = HORIZON) -> None:
        self.now = now
        self._policy, self._fleet = index.policy, index.fleet.emptied()
        self._settings, self._history = index.state.settings, index.state.history
        self._hosts, self._starts = index.state.hosts.copy(), index.state.starts
        self._seed = index.state.submissions
        live_jobs = {live.job.job_id: live for live in _followed(index, horizon)}
        self.jobs = {job_id: _settled_copy(live.job) for job_id, live in live_jobs.items()}
        self._measured = {
            job_id: live.remaining for job_id, live in live_jobs.items() if live.remaining
        }
        queues = {job.spec.queue for job in self.jobs.values()}
        users = {f"{job.spec.queue}/{job.user}" for job in self.jobs.values()}
        accounts = index.state.accounts
        self._accounts = {key: copy(accounts[key]) for key in queues | users if key in accounts}

    def run(self) -> Generator[None, None, dict[str, list[float]]]:
        """Each waiting job's start in every scenario, rising. It yields wherever it can pause."""
        lengths = yield from self._sample()
        starts: dict[str, list[float]] = {}
        for scenario in range(SCENARIOS):
            left = {job_id: times[scenario] for job_id, times in lengths.items()}
            index = yield from self.index()
            for job_id, time in (yield from _play_scenario(index, left, self.now)).items():
                starts.setdefault(job_id, []).append(time)
        return {job_id: sorted(t) for job_id, t in starts.items() if len(t) == SCENARIOS}

    def index(self) -> Generator[None, None, JobIndex]:
        """A fresh index of the copied jobs, which the caller may change."""
        accounts = {key: copy(account) for key, account in self._accounts.items()}
        state = State(self._settings, self._hosts, accounts=accounts, starts=self._starts)
        state.history = self._history.copy_of_widest_groups()
        index = JobIndex(state, self._policy, self._fleet.copy())
        for job_id, job in self.jobs.items():
            state.jobs[job_id] = copy(job)
            index.add(state.jobs[job_id]).remaining = self._measured.get(job_id)
            yield
        return index

    def _sample(self) -> Generator[None, None, dict[str, list[float]]]:
        """Draw each job's remaining run time for each scenario.

        This is Latin hypercube sampling, so every job is long in some scenarios and short in
        others. A Gaussian copula correlates the jobs of one group.
        """
        rng = random.Random(self._seed)
        run_times = RunTimeModel(self._history, (j for j in self.jobs.values() if j.runs), self.now)

        def normal_draws(share: float) -> list[float]:
            """One draw a scenario, with this share of the variance, each from its own stratum."""
            strata = sorted(range(SCENARIOS), key=lambda _: rng.random())
            # The margins keep a chance off 0 and 1, where the quantile is infinite.
            chances = ((n + 0.001 + 0.998 * rng.random()) / SCENARIOS for n in strata)
            return [math.sqrt(share) * _NORMAL.inv_cdf(chance) for chance in chances]

        lengths, by_group = {}, dict[str, list[float]]()
        for job_id, job in self.jobs.items():
            ran = job.run_time(self.now)
            measured = self._measured.get(job_id)
            if measured and (left := measured.total_s - ran) > 0:
                lengths[job_id] = [left] * SCENARIOS
                continue
            group = groups(job)[-1]
            common = by_group.get(group) or by_group.setdefault(
                group, normal_draws(_GROUP_CORRELATION)
            )
            own = normal_draws(1 - _GROUP_CORRELATION)
            quantiles = [_NORMAL.cdf(a + b) for a, b in zip(common, own, strict=True)]
            lengths[job_id] = run_times.left(job, ran, quantiles)
            yield
        return lengths


def _followed(index: JobIndex, horizon: int) -> Iterator[LiveJob]:
    """The jobs to simulate: all that hold devices, and the front part of each subqueue."""
    yield from index.holders.values()
    yield from index.urgent.values()
    waiting = sum(len(subqueue.items) for subqueue in index.subqueues.values())
    for subqueue in islice(index.subqueues.values(), horizon):
        for _, live in subqueue.items[: math.ceil(horizon * len(subqueue.items) / waiting)]:
            yield live
    dependents = (job for jobs in index.dependents.values() for job in jobs.values())
    for job in islice(dependents, horizon // _HORIZON_PER_DEPENDENT):
        if job.awaited and not job.stop:
            yield index.live_jobs[job.job_id]


def _settled_copy(job: Job) -> Job:
    """A copy of the job in which layout has confirmed its plans and its old shares are free."""
    job = copy(job)
    job.placed, job.plans, job.releasing = job.shares, (), ()
    job.asking, job.refusals = False, 0
    return job


def _play_scenario(
    index: JobIndex, left: dict[str, float], now: float
) -> Generator[None, None, dict[str, float]]:
    """Each waiting job's start, if jobs run for the times in `left` and no new ones arrive."""
    waiting = {
        job_id
        for job_id, live in index.live_jobs.items()
        if not live.job.runs and index.can_start(live)
    }
    total = {
        job_id: min(live.job.run_time(now) + left[job_id], live.time_limit)
        for job_id, live in index.live_jobs.items()
    }
    starts: dict[str, float] = {}
    # A heap of when each run ends, with its job and the allocation that it runs under.
    ends: list[tuple[float, str, int]] = []

    def watch(job: Job) -> None:
        if job.runs:
            end = max(now, job.since + total[job.job_id] - job.ran_s)
            heapq.heappush(ends, (end, job.job_id, job.allocation))

    def emit(event: Message) -> None:
        apply(index, event, in_rollout=True)
        if type(event) is Allocated:
            job = index.live_jobs[event.job_id].job
            watch(job)
            if job.runs and job.job_id in waiting:
                starts.setdefault(job.job_id, now)
            # What the job gave up is free already, and no `Released` will come to cause a pass.
            index.dirty |= event.cause != "started"

    for live in index.holders.values():
        watch(live.job)
    for _ in range(_PASSES_PER_JOB * len(index.live_jobs)):
        Planner(SchedulingContext(index, emit, now), defragment=False).run()
        yield
        if not index.dirty:
            now = min(ends[0][0] if ends else math.inf, index.wake_at)
        if len(starts) == len(waiting) or now == math.inf:
            break
        while ends and ends[0][0] <= now:
            _, job_id, allocation = heapq.heappop(ends)
            job = index.live_jobs[job_id].job
            if job.allocation == allocation:
                job.stop = "cancelled"
                emit(Revoked(job_id, allocation + 1, "ended", "", now))
                if job_id in index.dependents:
                    emit(StateChanged(job_id, "completed", "", now))
    return starts
