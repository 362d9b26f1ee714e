"""The replay: a clock, the two real cores, and a stand-in for membership and the hosts."""

import heapq
import math
import re
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import blake2b

from msgspec.structs import replace

from podyard.simulator.pools import Pool, outages
from podyard.simulator.results import DevicesInUse, Outcome, Result, WaitForecast
from podyard.simulator.traces import Fault, TraceJob
from podyard_layout.core import LayoutCore
from podyard_proto import layout, membership, scheduler
from podyard_proto.base import NAME_PATTERN, Message
from podyard_proto.inventory import Share
from podyard_proto.job import JobSpec, Resources
from podyard_proto.parsing import InvalidInput
from podyard_proto.states import ENDED
from podyard_scheduler.core import Scheduler
from podyard_scheduler.forecaster import ReplayForecaster
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.scheduling import QueueSettings
from podyard_shared.shell.core import Configured, Input

_FOR_LAYOUT = (scheduler.Allocated, scheduler.Revoked, scheduler.Blocked)
#: A job's arrival and its end take an instant each. Time slices take more, and there is no end to
#: them if jobs are far longer than a slice.
_SPARE_INSTANTS, _INSTANTS_PER_JOB = 5_000, 2_000
_is_name = re.compile(NAME_PATTERN).match


def simulate(
    jobs: Sequence[TraceJob],
    pool: Pool,
    settings: ClusterSettings | None = None,
    *,
    faults: Sequence[Fault] = (),
    runtimes_known: bool = True,
    restart_cost: float = 0,
    eta: bool = False,
    on_progress: Callable[[int], None] | None = None,
) -> Result:
    """Replay jobs, which are in order of submission. `on_progress` is told how many have ended."""
    replay = _Replay(
        jobs, pool, settings or ClusterSettings(), faults, runtimes_known, restart_cost
    )
    return replay.run(eta, on_progress)


@dataclass(slots=True)
class _Run:
    """What really becomes of a job, with its true run time, which the scheduler never sees."""

    outcome: Outcome
    left_s: float
    shares: tuple[Share, ...] = ()
    ends_at: float | None = None


class _Replay:
    """One discrete-event simulation of a trace.

    The scheduler and layout are the real cores, driven through their public methods. This class
    plays membership and the hosts, and moves the clock from one instant with work to the next.
    """

    def __init__(
        self,
        jobs: Sequence[TraceJob],
        pool: Pool,
        settings: ClusterSettings,
        faults: Sequence[Fault],
        runtimes_known: bool,
        restart_cost: float,
    ) -> None:
        self._known, self._restart_cost = runtimes_known, restart_cost
        # A strategy orders one queue, so a trace's queues count only where a policy uses them.
        self._queued = bool(settings.queues) or settings.reservation_policy != "first_come"
        named = {_name(job.queue, "default") for job in jobs} if self._queued else ()
        settings = replace(
            settings,
            queues=dict.fromkeys(named, QueueSettings()) | settings.queues,
            max_pending_jobs_per_user=len(jobs) + 1,
            layout=replace(settings.layout, topology=None),
        )
        self._scheduler, self._layout = Scheduler(publish=False), LayoutCore()
        self._now = jobs[0].submit_s
        self._runs: dict[str, _Run] = {}
        self._ends: list[tuple[float, str]] = []
        self._ending: list[str] = []
        self._ended = 0

        nodes = pool.nodes(divided=bool(faults))
        self._outages = deque(outages(faults, nodes))
        configured = Configured(settings)
        joined = [membership.HostJoined(host, "", 0) for node in nodes for host in node]
        self._exchange([configured], [configured, *joined], plan=False)
        self._result = Result(self._scheduler.total_devices, [])
        self._arrivals: deque[tuple[Outcome, Resources]] = deque()
        requests: dict[tuple[int, str | None], tuple[Resources, int]] = {}
        for job in jobs:
            size = job.devices, job.topology
            if size not in requests:
                requests[size] = pool.request(job, divided=bool(faults))
            resources, devices = requests[size]
            if devices > self._result.devices:
                raise InvalidInput(
                    f"{_place(job)} needs {devices} devices, and the pool has "
                    f"{self._result.devices}"
                )
            self._result.outcomes.append(Outcome(job, devices))
            self._arrivals.append((self._result.outcomes[-1], resources))

    def run(self, eta: bool, on_progress: Callable[[int], None] | None) -> Result:
        core, result, reported = self._scheduler, self._result, 0
        forecaster = ReplayForecaster(core)
        allowed = _SPARE_INSTANTS + len(self._outages)
        while self._ended < len(result.outcomes):
            if (allowed := allowed - 1) < 0:
                raise self._endless()
            self._now = max(self._now, self._next_instant())
            # Jobs end, then jobs arrive, and only then is there a pass, which sees them all.
            self._exchange(self._finishes(), self._host_changes(), plan=False)
            arrived = self._submit()
            allowed += _INSTANTS_PER_JOB * len(arrived)
            self._exchange([], [], plan=True)
            for job_id, outcome in arrived if eta else ():
                seconds, low, high = forecaster.wait(job_id, self._now)
                outcome.forecast = WaitForecast(round(seconds, 3), round(low, 3), round(high, 3))
            held = core.held_devices
            if not result.in_use or result.in_use[-1].devices != held:
                result.in_use.append(DevicesInUse(self._now, held))
            if on_progress and self._ended >= reported + 50:
                on_progress(reported := self._ended)
        result.preemptions, result.migrations = core.state.preemptions, core.state.moves
        return result

    def _endless(self) -> InvalidInput:
        job = max((run.outcome.job for run in self._runs.values()), key=lambda job: job.runtime_s)
        return InvalidInput(
            f"{_place(job)} runs for {job.runtime_s:g} s, and the replay needs more than "
            f"{_INSTANTS_PER_JOB:,} passes for each job; check that the times are in seconds, "
            "or make the time slices longer"
        )

    def _next_instant(self) -> float:
        while self._ends and not self._is_current(*self._ends[0]):
            heapq.heappop(self._ends)
        instant = min(
            self._ends[0][0] if self._ends else math.inf,
            self._arrivals[0][0].job.submit_s if self._arrivals else math.inf,
            self._outages[0].time if self._outages else math.inf,
            self._scheduler.wake_at,
        )
        if instant == math.inf:
            job_id, reason = self._scheduler.stuck_job()
            raise InvalidInput(f"{_place(self._runs[job_id].outcome.job)} never starts: {reason}")
        return instant

    def _is_current(self, time: float, job_id: str) -> bool:
        return job_id in self._runs and self._runs[job_id].ends_at == time

    def _finishes(self) -> list[Input]:
        finished: list[Input] = []
        while self._ends and self._ends[0][0] <= self._now:
            time, job_id = heapq.heappop(self._ends)
            if self._is_current(time, job_id):
                self._runs[job_id].ends_at = None
                finished.append(membership.Finished(job_id, "completed", ""))
        return finished

    def _host_changes(self) -> list[Input]:
        """The hosts that fail or return now.

        If a host does both at one instant, the second change waits for the next round, so that the
        fault is felt.
        """
        changes: dict[str, Input] = {}
        while self._outages and self._outages[0].time <= self._now:
            _, up, host = self._outages[0]
            if host.name in changes:
                break
            self._outages.popleft()
            changes[host.name] = membership.HostChanged(host.name, "ready" if up else "lost", "")
        return list(changes.values())

    def _submit(self) -> list[tuple[str, Outcome]]:
        arrived = []
        while self._arrivals and self._arrivals[0][0].job.submit_s <= self._now:
            outcome, resources = self._arrivals.popleft()
            job = outcome.job
            queue = _name(job.queue, "default") if self._queued else "default"
            estimate = job.estimate_s
            if self._known:
                # Backfill plans with a user's own estimate where that is long enough.
                ordered = self._scheduler.strategy_of(queue) == "sjf"
                estimate = max(job.runtime_s, 1e-3, 0 if ordered else estimate or 0)
            spec = JobSpec(
                name=_name(job.name, "job"),
                command=("job",),
                resumable=True,
                queue=queue,
                priority=job.priority,
                estimate=estimate,
                resources=resources,
            )
            job_id = self._scheduler.submit(_name(job.user, "user"), spec, self._now)
            self._runs[job_id] = _Run(outcome, job.runtime_s)
            arrived.append((job_id, outcome))
        return arrived

    def _exchange(self, to_scheduler: list[Input], to_layout: list[Input], plan: bool) -> None:
        """Pass messages until there are none; no time goes by."""
        while plan or to_scheduler or to_layout:
            for event in self._scheduler.decide(to_scheduler, self._now, plan=plan).events:
                if isinstance(event, _FOR_LAYOUT):
                    to_layout.append(event)
                    if isinstance(event, scheduler.Allocated) and event.cause == "repaired":
                        self._result.interruptions += self._runs[event.job_id].ends_at is not None
                elif isinstance(event, scheduler.StateChanged) and event.state in ENDED:
                    self._ending.append(event.job_id)
            to_scheduler = []
            while to_layout:
                answers, to_layout = self._layout.decide(to_layout, self._now).events, []
                for answer in answers:
                    to_scheduler.append(answer)
                    self._carry_out(answer, to_scheduler, to_layout)
            while self._ending:
                self._runs.pop(self._ending.pop()).outcome.finish_s = self._now
                self._ended += 1
            if not to_scheduler:
                return

    def _carry_out(self, event: Message, to_scheduler: list[Input], to_layout: list[Input]) -> None:
        """Play membership: processes start and stop at once, and each restart costs time."""
        if not isinstance(event, layout.Placed | layout.Withdrawn):
            return
        run = self._runs.get(event.job_id)
        if run is None:
            return
        shares = event.shares if isinstance(event, layout.Placed) else ()
        for share in set(run.shares).difference(shares) if shares else run.shares:
            to_layout.append(membership.Freed(event.job_id, share.host, event.allocation))
        run.shares = shares
        if run.ends_at is not None:
            run.left_s, run.ends_at = run.ends_at - self._now + self._restart_cost, None
        if isinstance(event, layout.Withdrawn):
            if event.cause != "ended":
                to_scheduler.append(membership.Settled(event.job_id, event.allocation))
        elif len(shares) >= event.min_workers:
            run.ends_at = self._now + run.left_s
            heapq.heappush(self._ends, (run.ends_at, event.job_id))
            if math.isnan(run.outcome.start_s):
                run.outcome.start_s = self._now


def _name(text: str, default: str) -> str:
    """A trace's text as a legal name; a hash of it if it is not one."""
    if not text:
        return default
    return text if _is_name(text) else blake2b(text.encode(), digest_size=8).hexdigest()


def _place(job: TraceJob) -> str:
    """Where a job stands in its trace, for an error message."""
    return f"{job.where}: job {job.job_id}" if job.where else f"job {job.job_id}"
