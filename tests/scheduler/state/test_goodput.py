"""The scheduler's books, for runs whose every second is known."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple

from podyard.cli.commands.usage import cell
from podyard_proto import job_verbs, membership
from podyard_proto.accounting import Goodput, Spent, Usage
from podyard_proto.hosts import Generation, Member, Peer
from podyard_proto.inventory import HostInfo
from podyard_proto.output import Progress
from podyard_scheduler.metrics import cluster
from podyard_scheduler.metrics import jobs as job_metrics
from podyard_scheduler.metrics.waits import MeteredScheduler
from podyard_scheduler.state import usage
from podyard_scheduler.state.model import State
from podyard_shared.shell.core import Report
from support.yard import Yard

PROGRAM = {"program": "train:program", "command": None, "steps": 100}


def end(yard, job, cause, ago=0, step=10, **parts):
    timed = Goodput(**{name: float(seconds) for name, seconds in parts.items()})
    spent = Spent(timed, yard.now - ago) if parts else None
    number = yard.status(job).generation
    yard.tell(membership.GenerationEnded(job, number, cause, "", yard.now, step, spent=spent))


def restart(yard, job):
    shares = yard.core.state.jobs[job].shares
    members = tuple(Member(share, Peer(share.host, "", 0)) for share in shares)
    generation = Generation(yard.status(job).generation + 1, members, 0)
    yard.tell(membership.GenerationStarted(job, generation, yard.now, ""))


def report(yard, job, step, **parts):
    spent, number = Spent(Goodput(**parts), yard.now), yard.status(job).generation
    yard.tell(Report(job, Progress(job, step, 100, yard.now, number, {}, 0, 0, 1, spent=spent)))


def scrape(yard):
    return {
        (sample.name, *sample.labels.values()): sample.value
        for family in cluster.collect(yard.core.index, yard.now)
        for sample in family.samples
    }


def test_each_second_of_a_run_with_a_hang_falls_in_its_own_part():
    yard = Yard()
    job = yard.submit(2, **PROGRAM)
    yard.wait(1 + 2 + 7 + 50 + 4 + 3 + 60)
    end(yard, job, "hung", 60, startup_s=2, compile_s=7, productive_s=50, data_s=4, saving_s=3)
    yard.wait(5)
    restart(yard, job)
    yard.wait(1 + 6 + 20)
    end(yard, job, "finished", startup_s=1, repeated_s=6, productive_s=20)
    yard.wait(9)
    yard.finish(job)

    expected = Goodput(70, 3, 7, 4, 12, 6, 66)
    assert yard.status(job).goodput == expected
    assert sum(astuple(expected)) == yard.status(job).run_time_s
    assert yard.core.state.device_seconds == Goodput(*(2 * s for s in astuple(expected)))
    stored = msgspec.json.decode(msgspec.json.encode(yard.core.state), type=State)
    for state in (stored, yard.replayed().state):
        assert (state.ended, state.usage) == (yard.core.state.ended, yard.core.state.usage)


def test_a_lost_hosts_last_progress_counts_if_it_is_newer_than_its_heartbeat():
    yard = Yard()
    job = yard.submit(1, **PROGRAM)
    yard.wait(20)
    report(yard, job, 18, startup_s=2, productive_s=18)
    yard.wait(3)
    end(yard, job, "lost", step=0)
    assert yard.status(job).goodput == Goodput(productive_s=18, startup_s=2, recovery_s=3)


def test_waiting_and_pauses_are_not_allocated_time():
    yard = Yard(hosts=1)
    first, job = yard.submit(), yard.submit()
    yard.wait(100)
    yard.finish(first)
    yard.wait(30)
    yard.ask(job_verbs.Pause(job))
    end(yard, job, "stopped")
    yard.wait(500)
    yard.ask(job_verbs.Resume(job))
    yard.wait(12)
    assert yard.status(job).goodput == Goodput(productive_s=42)


def test_holding_hosts_while_waiting_for_a_lost_one_is_recovery():
    yard = Yard(hosts=2)
    job = yard.submit(2, **PROGRAM)
    yard.wait(10)
    end(yard, job, "lost", productive_s=10)
    yard.lose("h1")
    yard.wait(40)
    assert yard.status(job).goodput == Goodput(productive_s=10, recovery_s=40)
    assert usage.page(yard.core.state, "ann", Usage(), yard.now).rows[0].device_hours == 60 / 3600


seconds = st.floats(0, 100)


@settings(max_examples=40, deadline=None)
@given(
    st.lists(
        st.tuples(
            seconds,
            st.sampled_from(["lost", "stopped", "finished"]),
            st.floats(-50, 200),
            st.dictionaries(st.sampled_from(Goodput.__struct_fields__), seconds),
        ),
        max_size=4,
    )
)
def test_the_parts_add_up_whatever_the_workers_clocks_say(generations):
    yard = Yard()
    job, began = yard.submit(1, **PROGRAM), yard.now
    for lasts, cause, ago, parts in generations:
        yard.wait(lasts)
        end(yard, job, cause, ago, **parts)
        yard.wait(1)
        restart(yard, job)
    found = asdict(yard.status(job).goodput)
    assert sum(found.values()) == pytest.approx(yard.now - began, abs=1e-6)
    assert min(found.values()) >= 0


def test_usage_is_by_user_queue_and_day_at_the_hosts_prices():
    yard = Yard(hosts=0)
    yard.add(HostInfo("dear", 4, price_per_hour=8.0, cpu_cores=8, memory_gb=32))
    yard.now = 10 * usage.DAY_S - 3600
    half = yard.submit(resources={"devices_per_worker": 2}, queue="research")
    yard.add(HostInfo("unpriced", 4, cpu_cores=8, memory_gb=32))
    yard.submit(user="bob")
    yard.now += 3 * 3600
    yard.finish(half)
    yard.now += 3600

    def rows(user, **days):
        page = usage.page(yard.core.state, user, Usage(**days), yard.now)
        return [astuple(row) for row in page.rows]

    ann, bob = ("ann", "research", 6, 12, 0), ("bob", "default", 16, 0, 16)
    assert rows("admin") == [ann, bob]
    assert rows("bob") == [bob]
    assert rows("admin", last_day=9) == [("ann", "research", 2, 4, 0), ("bob", "default", 4, 0, 4)]
    assert rows("ann", first_day=10) == [("ann", "research", 4, 8, 0)]
    assert rows("admin", first_day=11) == []

    yard.now += 500 * usage.DAY_S
    yard.finish(next(iter(yard.core.state.jobs)))
    assert len(yard.core.state.usage) == usage.DAYS


@pytest.mark.parametrize("text", ["=1+1", "+1", "-2-A1", "@SUM(A1)", "\t=1", " =1"])
def test_no_csv_cell_is_a_formula(text):
    assert cell(text) == f"'{text}"
    assert cell("ann-1") == "ann-1"


def test_a_jobs_series_outlive_it_for_a_while_and_are_then_removed():
    yard = Yard()
    job = yard.submit(1, **PROGRAM)
    yard.wait(10)
    report(yard, job, 8, startup_s=2, productive_s=8)
    yard.wait(30)
    assert scrape(yard)["podyard_job_step_age_seconds", job] == 30
    end(yard, job, "finished", step=100, startup_s=2, productive_s=38)
    yard.finish(job)
    yard.wait(job_metrics.LINGER_S - 1)
    assert scrape(yard)["podyard_job_time_seconds", job, "productive"] == 38
    assert ("podyard_job_step_age_seconds", job) not in scrape(yard)
    yard.wait(2)
    assert not [key for key in scrape(yard) if job in key]


def test_only_so_many_jobs_have_series_and_a_stuck_one_is_among_them(monkeypatch):
    monkeypatch.setattr(job_metrics, "LISTED", 2)
    yard = Yard(hosts=4)
    jobs = [yard.submit(1, **PROGRAM) for _ in range(7)]
    yard.wait(200)
    for job in jobs[:3]:
        report(yard, job, 5, productive_s=5)
    found = scrape(yard)
    assert {key[1] for key in found if key[0] == "podyard_job_info"} == {jobs[0], jobs[3]}
    assert found["podyard_jobs_unlisted",] == 2
    assert found["podyard_queue_longest_wait_seconds", "default"] == 200


def test_a_start_is_held_against_its_forecast():
    yard = Yard(hosts=0)
    yard.core = MeteredScheduler()
    yard.add(HostInfo("h0", 1, cpu_cores=8, memory_gb=32))
    first, second = yard.submit(estimate=100), yard.submit()
    told = yard.status(second).start_eta_s
    yard.wait(130)
    yard.finish(first)
    found = {s.name: s.value for family in yard.core.metrics(yard.now) for s in family.samples}
    assert (found["podyard_wait_seconds_count"], found["podyard_wait_seconds_sum"]) == (2, 130)
    assert found["podyard_estimate_error_seconds_sum"] == pytest.approx(abs(130 - told))
