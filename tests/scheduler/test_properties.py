"""Random clusters, settings and histories, with the real layout core judging every plan."""

from collections import Counter

import msgspec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from podyard.simulator import Pool, TraceJob, simulate
from podyard_layout.core import LayoutCore
from podyard_layout.emulation import emulate
from podyard_proto import layout, membership, scheduler
from podyard_proto.inventory import HostInfo
from podyard_proto.job_verbs import Cancel, Pause, Resume, Scale
from podyard_scheduler.core import Scheduler
from podyard_scheduler.forecast.predictions import finish, forecast
from podyard_scheduler.state.model import State
from podyard_shared.settings.cluster import ClusterSettings
from support.yard import Yard

thorough = settings(max_examples=100, deadline=None, suppress_health_check=list(HealthCheck))


def one_of(*values):
    return st.sampled_from(values)


STRATEGIES = one_of("fifo", "priority", "sjf", "round_robin", "least_served")
QUEUE = st.fixed_dictionaries(
    {"quota": st.integers(0, 12)},
    optional={
        "borrow_limit": st.integers(0, 8),
        "strategy": STRATEGIES,
        "weight": one_of(0.01, 5),
        "priority": one_of("low", "high"),
    },
)
SETTINGS = st.fixed_dictionaries(
    {
        "strategy": STRATEGIES,
        "reservation_policy": one_of("first_come", "priority", "fair"),
        "backfill": st.booleans(),
        "service_quantum": st.just(100),
        "max_devices": one_of(None, None, 12),
        "queues": st.fixed_dictionaries({"a": QUEUE, "b": st.just({}) | QUEUE}),
    }
)
PARTS = one_of(
    {},
    {"devices_per_worker": 1},
    {"devices_per_worker": 2, "cpu_cores": 5},
    {"devices_per_worker": 1, "device_percent": 50},
)
JOB = st.fixed_dictionaries(
    {
        "user": one_of("ann", "bob"),
        "queue": one_of("a", "b"),
        "priority": one_of("low", "normal", "critical"),
        "reservation": one_of("shared", "shared", "shared", "exclusive", "preemptible"),
        "resumable": st.booleans(),
        "estimate": one_of(None, 50, 500),
        "resources": PARTS,
    }
)
SIZE = one_of({"workers": 1}, {"workers": 2}, {"workers": 4}) | st.builds(
    lambda low: {"elastic": {"min_workers": low, "max_workers": 4}}, st.integers(1, 2)
)
SUBMIT = st.tuples(st.just("submit"), JOB, SIZE)
OTHER = one_of("finish", "cancel", "pause", "resume", "scale", "lose", "restore", "wait", "slow")
STEPS = st.lists(
    SUBMIT | st.tuples(OTHER, st.integers(0, 99), st.integers(1, 4)), min_size=12, max_size=40
)


class JudgedYard(Yard):
    """Layout sees every plan too, and must find each one's chips free."""

    def __init__(self, grid, **settings):
        self.judge = LayoutCore()
        super().__init__(0, **settings)
        flat = [HostInfo(f"host-{n}", 4, cpu_cores=8) for n in range(4)]
        self.add(*(emulate("v5e-16") if grid else flat))

    def tell(self, *messages):
        for message in messages:
            if isinstance(message, layout.HostMapped):
                self.judge.apply(message)
        self._free(messages)
        return super().tell(*messages)

    def _answer(self, event):
        if isinstance(event, scheduler.Allocated | scheduler.Revoked):
            (verdict,) = self.judge.decide([event], self.now).events
            assert not isinstance(verdict, layout.PlacementRefused), (event, verdict)
        if isinstance(event, scheduler.Allocated) and event.cause == "started":
            assert len(event.shares) >= (event.spec.resources.workers or event.min_workers)
        if getattr(event, "cause", "") == "preempted":
            assert self.events(scheduler.Submitted, event.job_id)[0].spec.reservation != "exclusive"
        answers = super()._answer(event)
        self._free(answers)
        return answers

    def _free(self, messages):
        released = [m for m in messages if isinstance(m, layout.Released)]
        self.judge.decide([membership.Freed(m.job_id, m.host, m.allocation) for m in released], 0)


def act(yard, step):
    verb, first, second = step
    jobs = list(yard.core.state.jobs.values())
    job = jobs[first % len(jobs)] if jobs and verb != "submit" else None
    if verb == "submit":
        yard.try_submit(**first, **second)
    elif verb in ("lose", "restore"):
        getattr(yard, verb)(f"host-{first % 4}")
    elif verb == "wait":
        yard.wait(first * 5)
    elif verb == "slow":
        yard.slow = not yard.slow
        yard.catch_up()
    elif job and verb == "finish" and job.allocation:
        yard.finish(job.job_id)
    elif job and verb != "finish":
        requests = {"cancel": Cancel, "pause": Pause, "resume": Resume}
        request = Scale(job.job_id, second) if verb == "scale" else requests[verb](job.job_id)
        yard.ask(request, "admin")


def check_limits(yard, config):
    held = Counter()
    for job in yard.core.state.jobs.values():
        devices = yard.core.index.fleet.devices(job.shares)
        held["all"] += devices
        held[job.spec.queue] += 0 if job.spec.reservation == "preemptible" else devices
        assert all(yard.core.index.fleet.usable(share.host) for share in job.shares)
        assert job.state != "running" or job.stop or job.runs
        assert job.state != "pending" or yard.status(job.job_id).reason
    assert held["all"] <= (config["max_devices"] or 16)
    for name, queue in config["queues"].items():
        assert held[name] <= queue.get("quota", 0) + queue.get("borrow_limit", 16)


@thorough
@given(st.booleans(), SETTINGS, STEPS)
def test_limits_hold_replay_agrees_and_every_job_gets_its_turn(grid, config, steps):
    yard = JudgedYard(grid, **config)
    for step in steps:
        act(yard, step)
        check_limits(yard, config)
    finish(forecast(yard.core.index, yard.now))
    assert yard.replayed().state == yard.core.state
    snapshot = msgspec.json.decode(msgspec.json.encode(yard.core.state), type=State)
    assert snapshot == yard.core.state
    yard.core = Scheduler(snapshot)

    # Once the hosts are back and nothing new comes, whatever could start does.
    yard.slow = False
    yard.catch_up()
    yard.restore(*yard.infos)
    yard.wait(7200)
    index = yard.core.index
    while running := [live.job.job_id for live in index.holders.values() if live.job.runs]:
        yard.finish(running[0])
        check_limits(yard, config)
    assert not [e for e in index.live_jobs.values() if e.job.wants_room and index.can_start(e)]
    assert index.capacity.held == 0
    assert index.fleet.free() == 16


TRACE = st.lists(
    st.tuples(st.integers(0, 20), st.integers(1, 60), st.integers(1, 8)), min_size=2, max_size=25
)


def trace_of(rows):
    time = 0
    return [TraceJob(str(n), time := time + gap, *rest) for n, (gap, *rest) in enumerate(rows)]


@thorough
@given(TRACE)
def test_backfill_never_delays_the_head(rows):
    """Once a job is first in line, it starts as soon as the jobs then running let it."""
    outcomes = simulate(trace_of(rows), Pool(8)).outcomes
    for index, head in enumerate(outcomes):
        first_at = max([head.job.submit_s] + [earlier.start_s for earlier in outcomes[:index]])
        in_the_way = outcomes[:index] + [o for o in outcomes[index + 1 :] if o.start_s < first_at]
        times = sorted({first_at} | {o.finish_s for o in in_the_way if o.finish_s > first_at})
        fits_at = next(
            time
            for time in times
            if sum(o.devices for o in in_the_way if o.finish_s > time) + head.devices <= 8
        )
        assert head.start_s <= fits_at


@settings(thorough, max_examples=20)
@given(TRACE, STRATEGIES, st.booleans(), st.data())
def test_a_hidden_run_time_affects_nothing_before_the_job_ends(rows, strategy, backfill, data):
    index = data.draw(st.integers(0, len(rows) - 1))
    longer = [(gap, run + 500 * (n == index), size) for n, (gap, run, size) in enumerate(rows)]
    config = ClusterSettings(strategy=strategy, backfill=backfill, service_quantum=20)
    one, other = (
        simulate(trace_of(each), Pool(8), config, runtimes_known=False, eta=True).outcomes
        for each in (rows, longer)
    )
    end = one[index].finish_s
    assert [o.start_s for o in one if o.start_s < end] == [
        o.start_s for o in other if o.start_s < end
    ]
    assert [o.forecast for o in one if o.job.submit_s < end] == [
        o.forecast for o in other if o.job.submit_s < end
    ]
