"""When waiting jobs would start: the planner, run forward on copies with sampled run times."""

import heapq
import math
import random
from collections.abc import Generator, Iterator
from copy import copy
from itertools import islice
from statistics import NormalDist
from typing import Any

from podyard_proto.scheduler import Allocated, Revoked, StateChanged
from podyard_scheduler.planning.context import Grants
from podyard_scheduler.planning.planner import Planner
from podyard_scheduler.reports.reasons import can_start
from podyard_scheduler.state.apply import apply
from podyard_scheduler.state.index import Board
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.live_job import Entry
from podyard_scheduler.state.model import State
from podyard_scheduler.state.run_times import RunTimes, groups

SCENARIOS = 7
#: About how many waiting jobs a forecast follows. Later ones are reckoned from the last of these.
HORIZON = 2000
#: How far like jobs, as of one sweep, turn out long or short together.
_LIKENESS = 0.3
_PASSES_PER_JOB = 20
_NORMAL = NormalDist()


class Future:
    """A copy of what matters of the board, taken at once; `run` then works on it at leisure."""

    def __init__(self, board: Board, now: float, horizon: int = HORIZON) -> None:
        self.now = now
        self._policy, self._fleet = board.policy, board.fleet.emptied()
        self._settings, self._history = board.state.settings, board.state.history
        self._hosts, self._starts = board.state.hosts.copy(), board.state.starts
        self._seed = board.state.submissions
        entries = {e.job.job_id: e for e in _followed(board, horizon)}
        self.jobs = {job_id: _settled(entry.job) for job_id, entry in entries.items()}
        self._measured = {job_id: e.remaining for job_id, e in entries.items() if e.remaining}
        queues = {job.spec.queue for job in self.jobs.values()}
        users = {f"{job.spec.queue}/{job.user}" for job in self.jobs.values()}
        accounts = board.state.accounts
        self._accounts = {key: copy(accounts[key]) for key in queues | users if key in accounts}

    def run(self) -> Generator[None, None, dict[str, list[float]]]:
        """Each waiting job's start in every scenario, rising. It yields wherever it can pause."""
        lengths = yield from self._sample()
        starts: dict[str, list[float]] = {}
        for scenario in range(SCENARIOS):
            left = {job_id: times[scenario] for job_id, times in lengths.items()}
            board = yield from self.board()
            for job_id, time in (yield from _play(board, left, self.now)).items():
                starts.setdefault(job_id, []).append(time)
        return {job_id: sorted(t) for job_id, t in starts.items() if len(t) == SCENARIOS}

    def board(self) -> Generator[None, None, Board]:
        accounts = {key: copy(account) for key, account in self._accounts.items()}
        state = State(self._settings, self._hosts, accounts=accounts, starts=self._starts)
        board = Board(state, self._policy, self._fleet.copy())
        for job_id, job in self.jobs.items():
            state.jobs[job_id] = copy(job)
            board.add(state.jobs[job_id]).remaining = self._measured.get(job_id)
            yield
        return board

    def _sample(self) -> Generator[None, None, dict[str, list[float]]]:
        """Each job's time left in each scenario. Every job is long in some and short in others."""
        dice = random.Random(self._seed)
        run_times = RunTimes(self._history, (j for j in self.jobs.values() if j.runs), self.now)

        def spread(share: float) -> list[float]:
            strata = sorted(range(SCENARIOS), key=lambda _: dice.random())
            chances = ((n + 0.001 + 0.998 * dice.random()) / SCENARIOS for n in strata)
            return [math.sqrt(share) * _NORMAL.inv_cdf(chance) for chance in chances]

        lengths, moods = {}, dict[str, list[float]]()
        for job_id, job in self.jobs.items():
            ran = job.run_time(self.now)
            if (left := sum(self._measured.get(job_id, ())) - ran) > 0:
                lengths[job_id] = [left] * SCENARIOS
                continue
            group = groups(job)[-1]
            mood = moods.get(group) or moods.setdefault(group, spread(_LIKENESS))
            own = spread(1 - _LIKENESS)
            quantiles = [_NORMAL.cdf(a + b) for a, b in zip(mood, own, strict=True)]
            lengths[job_id] = run_times.left(job, ran, quantiles)
            yield
        return lengths


def _followed(board: Board, horizon: int) -> Iterator[Entry]:
    yield from board.holders.values()
    yield from board.urgent.values()
    waiting = sum(len(lane.items) for lane in board.lanes.values())
    for lane in islice(board.lanes.values(), horizon):
        for _, entry in lane.items[: math.ceil(horizon * len(lane.items) / waiting)]:
            yield entry
    followers = (job for jobs in board.followers.values() for job in jobs.values())
    for job in islice(followers, horizon // 4):
        if job.awaited and not job.stop:
            yield board.entries[job.job_id]


def _settled(job: Job) -> Job:
    """A copy for which layout has answered, and all that it gave up is free."""
    job = copy(job)
    job.placed, job.plans, job.releasing = job.shares, (), ()
    job.asking, job.refusals = False, 0
    return job


def _play(
    board: Board, left: dict[str, float], now: float
) -> Generator[None, None, dict[str, float]]:
    """With no new arrivals, until every job that can start has."""
    waiting = {i for i, e in board.entries.items() if not e.job.runs and can_start(board, e)}
    total = {
        job_id: min(entry.job.run_time(now) + left[job_id], entry.time_limit)
        for job_id, entry in board.entries.items()
    }
    starts: dict[str, float] = {}
    ends: list[tuple[float, str, int]] = []

    def watch(job: Job) -> None:
        if job.runs:
            end = max(now, job.since + total[job.job_id] - job.ran_s)
            heapq.heappush(ends, (end, job.job_id, job.allocation))

    def emit(event: Any) -> None:
        apply(board, event, at_once=True)
        if type(event) is Allocated:
            job = board.entries[event.job_id].job
            watch(job)
            if job.runs and job.job_id in waiting:
                starts.setdefault(job.job_id, now)
            # What it gave up is free already, and no `Released` will come to say so.
            board.dirty |= event.cause != "started"

    for entry in board.holders.values():
        watch(entry.job)
    for _ in range(_PASSES_PER_JOB * len(board.entries)):
        Planner(Grants(board, emit, now), defragment=False).run()
        yield
        if not board.dirty:
            now = min(ends[0][0] if ends else math.inf, board.wake_at)
        if len(starts) == len(waiting) or now == math.inf:
            break
        while ends and ends[0][0] <= now:
            _, job_id, allocation = heapq.heappop(ends)
            job = board.entries[job_id].job
            if job.allocation == allocation:
                job.stop = "cancelled"
                emit(Revoked(job_id, allocation + 1, "ended", "", now))
                if job_id in board.followers:
                    emit(StateChanged(job_id, "completed", "", now))
    return starts
