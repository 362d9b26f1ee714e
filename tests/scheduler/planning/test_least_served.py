"""When `least_served` holds back from a stop that its order would allow."""

import pytest

from podyard_proto.scheduler import Revoked
from podyard_scheduler.forecast.predictions import finish, forecast
from support.yard import Yard


def least_served(hosts, **settings):
    return Yard(hosts, strategy="least_served", service_quantum=100, **settings)


def long_running(yard, workers):
    job = yard.submit(workers, resumable=True)
    yard.wait(200)
    return job


def run_to_their_ends(yard, run_times):
    for seconds in run_times:
        job = yard.submit()
        yard.wait(seconds)
        yard.finish(job)


@pytest.mark.parametrize(("workers", "patience_s"), [(1, 2700), (3, 900)])
def test_a_stop_waits_in_proportion_to_the_devices_that_it_would_idle(workers, patience_s):
    yard = least_served(4)
    large = long_running(yard, 4)
    new = yard.submit(workers)
    assert finish(forecast(yard.core.index, yard.now)).predictions[new].start == pytest.approx(
        yard.now + patience_s
    )
    yard.wait(patience_s - 1)
    assert yard.states(large, new) == ["running", "pending"]
    yard.wait(1)
    assert yard.states(large, new) == ["pending", "running"]


@pytest.mark.parametrize(
    ("hosts", "workers", "settings"),
    [(4, 4, {}), (4, 1, {"idle_patience": 0}), (8, 4, {"max_devices": 4})],
    ids=["nothing is idled", "no patience", "idle devices are beyond the cap"],
)
def test_a_stop_that_costs_nothing_is_made_at_once(hosts, workers, settings):
    yard = least_served(hosts, **settings)
    large = long_running(yard, 4)
    assert yard.states(large, yard.submit(workers)) == ["pending", "running"]


def test_room_that_comes_free_in_time_saves_the_stop():
    yard = least_served(4)
    fragile, large = yard.submit(), long_running(yard, 3)
    new = yard.submit()
    yard.wait(500)
    yard.finish(fragile)
    assert yard.states(large, new) == ["running", "running"]
    assert not yard.events(Revoked, large)


def test_patience_ends_at_the_starvation_limit():
    yard = least_served(4, idle_patience="30d", starvation_limit=1000)
    large, new = long_running(yard, 4), yard.submit()
    yard.wait(1000)
    assert yard.states(large, new) == ["pending", "running"]


def test_jobs_of_like_length_do_not_take_turns():
    yard = least_served(1)
    run_to_their_ends(yard, [1000] * 10)
    old, new = long_running(yard, 1), yard.submit(resumable=True)
    yard.wait(800)
    assert yard.states(old, new) == ["running", "pending"]
    # Once it has outlasted all like jobs, nothing says that it will end soon.
    yard.wait(400)
    assert yard.states(old, new) == ["pending", "running"]


def test_a_long_job_gives_way_where_most_jobs_are_short():
    yard = least_served(1)
    run_to_their_ends(yard, [20] * 30 + [50_000] * 10)
    old, new = long_running(yard, 1), yard.submit(resumable=True)
    assert yard.states(old, new) == ["pending", "running"]
