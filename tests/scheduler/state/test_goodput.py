"""Dividing a job's allocated time, for runs whose every second is known."""

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import asdict, astuple

from podyard_proto import job_verbs
from podyard_proto.accounting import Goodput, Usage
from podyard_scheduler.state import daily_usage
from podyard_scheduler.state.model import State
from support.scheduler_reports import PROGRAM, end, report, restart
from support.yard import Yard

seconds = st.floats(0, 100)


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
    assert (
        daily_usage.page(yard.core.state, "ann", Usage(), yard.now).rows[0].device_hours
        == 60 / 3600
    )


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
