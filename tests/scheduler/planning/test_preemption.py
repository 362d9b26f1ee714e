"""Who gives way, and who gets the room."""

import pytest

from podyard_layout.emulation import emulate
from podyard_proto.scheduler import Revoked
from support.yard import Yard


def test_exactly_the_small_job_in_the_way_is_evicted():
    yard = Yard(3, chips=4, strategy="priority")
    whole = yard.submit(priority="low")
    small = yard.submit(priority="low", resources={"devices_per_worker": 1})
    large = yard.submit(2, priority="high")
    assert yard.states(whole, small, large) == ["running", "pending", "running"]
    assert f"preempted for {large}: it has a higher priority" in yard.status(small).reason


def test_nothing_is_evicted_for_chips_that_form_no_box():
    yard = Yard(0, strategy="priority")
    yard.add(*emulate("v5e-16"))
    jobs = {yard.hosts(job)[0]: job for job in [yard.submit(priority="high") for _ in range(4)]}
    for host in ("host-0", "host-3"):
        yard.finish(jobs[host])
        yard.submit(priority="low")
    pair = yard.submit(2, priority="high")
    assert (yard.states(pair), yard.core.state.preemptions) == (["pending"], 0)


def test_elastic_jobs_shrink_before_any_job_stops():
    yard = Yard(5, strategy="priority")
    fixed, elastic = yard.submit(), yard.submit(elastic={"min_workers": 2})
    before = yard.hosts(elastic)
    first = yard.submit(2, priority="high")
    assert yard.states(fixed, elastic, first) == ["running"] * 3
    assert set(yard.hosts(elastic)) < set(before)
    second = yard.submit(1, priority="high")
    assert yard.states(fixed, elastic, second) == ["pending", "running", "running"]
    yard.finish(first)
    yard.finish(second)
    assert (yard.states(fixed), len(yard.hosts(elastic))) == (["running"], 4)


def test_a_job_that_can_resume_is_cheaper_and_a_preemptible_one_goes_first():
    yard = Yard(3, strategy="priority")
    spare = yard.submit(reservation="preemptible", priority="critical")
    jobs = [spare, yard.submit(resumable=True), yard.submit()]
    for _ in range(3):
        yard.wait(10)
        yard.submit(priority="high")
    assert [event.job_id for event in yard.events(Revoked)] == jobs


def test_the_room_is_kept_for_the_job_it_was_made_for():
    yard = Yard(3, strategy="priority")
    low = yard.submit(2, priority="low")
    yard.slow = True
    high, small = yard.submit(3, priority="high"), yard.submit(estimate=1)
    assert "to be cleared for it" in yard.status(high).reason
    yard.core = yard.replayed()
    yard.catch_up()
    assert yard.states(low, high, small) == ["pending", "running", "pending"]


def test_reclaim_takes_only_what_was_borrowed():
    yard = Yard(4, queues={"a": {"quota": 2}, "b": {"quota": 3}})
    borrowers = [yard.submit(queue="a") for _ in range(4)]
    owners = [yard.submit(queue="b") for _ in range(3)]
    assert yard.states(*borrowers) == ["running", "running", "pending", "pending"]
    assert yard.states(*owners) == ["running", "running", "pending"]


@pytest.mark.parametrize(("weight", "share"), [(1, 4), (3, 6), (1e-9, 0), (1e9, 7)])
def test_fair_sharing_comes_to_rest_under_fixed_demand(weight, share):
    yard = Yard(8, reservation_policy="fair", queues={"a": {}, "b": {"weight": weight}})
    for queue in "ab":
        jobs = [yard.submit(queue=queue, resumable=True) for _ in range(10)]
    for _ in range(50):
        yard.now += 3600
        yard.tell()
    assert yard.states(*jobs).count("running") == yard.core.state.preemptions == share


def test_fair_sharing_holds_between_a_queues_users():
    yard = Yard(4, reservation_policy="fair")
    for user in ("ann", "bob"):
        jobs = [yard.submit(user=user, resumable=True) for _ in range(4)]
    yard.wait(100)
    assert yard.states(*jobs).count("running") == yard.core.state.preemptions == 2


def test_least_served_stops_only_a_job_that_can_resume():
    yard = Yard(2, strategy="least_served", service_quantum=100)
    old, fragile = yard.submit(resumable=True), yard.submit()
    first, second = yard.submit(), yard.submit()
    yard.wait(99)
    assert yard.states(first) == ["pending"]
    yard.wait(1000)
    assert yard.states(old, fragile, first, second) == ["pending", "running", "running", "pending"]


def test_least_served_starves_no_job_under_endless_new_ones():
    yard = Yard(1, strategy="least_served", service_quantum=100, starvation_limit=1600)
    old = yard.submit(resumable=True)
    yard.wait(500)
    newer = [yard.submit(resumable=True)]
    for _ in range(37):
        newer.append(yard.submit(resumable=True))
        yard.wait(50)
        if yard.states(newer[0]) == ["running"]:
            yard.finish(newer.pop(0))
    assert yard.status(old).run_time_s == 500 + 1600 / 8
