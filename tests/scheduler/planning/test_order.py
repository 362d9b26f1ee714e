"""Whose turn it is, by strategy and by fair share."""

from support.yard import Yard


def start_order(yard, blocker, jobs):
    """On one host, one after another."""
    order = []
    for _ in jobs:
        yard.finish(blocker)
        (blocker,) = (job for job in jobs if yard.states(job) == ["running"])
        order.append(jobs.index(blocker))
    return order


def test_ageing_lifts_a_low_job_over_newer_high_ones():
    yard = Yard(1, strategy="priority", ageing="1h")
    blocker, low = yard.submit(priority="critical"), yard.submit(priority="low")
    early = yard.submit(priority="high")
    yard.wait(2 * 3600 + 1)
    assert start_order(yard, blocker, [low, early, yard.submit(priority="high")]) == [1, 0, 2]


def test_sjf_goes_by_estimate_else_by_history():
    yard = Yard(1, strategy="sjf")
    for name, seconds in (("long", 900), ("short", 10)):
        job = yard.submit(name=name)
        yard.wait(seconds)
        yard.finish(job)
    blocker = yard.submit()
    jobs = [yard.submit(name="long"), yard.submit(estimate=100), yard.submit(name="short")]
    assert start_order(yard, blocker, jobs) == [2, 1, 0]


def test_fair_remembers_usage_by_weight_and_forgets_it():
    for idle_s, order in ((0, [1, 0]), (10**7, [0, 1])):
        yard = Yard(1, reservation_policy="fair", usage_half_life=10, queues={"a": {}, "b": {}})
        spent = yard.submit(queue="a")
        yard.wait(100)
        yard.finish(spent)
        yard.now += idle_s
        blocker = yard.submit()
        assert start_order(yard, blocker, [yard.submit(queue=q) for q in "ab"]) == order
    yard = Yard(8, reservation_policy="fair", queues={"a": {"weight": 3}, "b": {}})
    blocker = yard.submit(8)
    jobs = [yard.submit(queue=queue) for queue in "aaaaaaaabbbbbbbb"]
    yard.finish(blocker)
    assert [yard.states(*half).count("running") for half in (jobs[:8], jobs[8:])] == [6, 2]


def test_settings_change_the_order_of_jobs_that_already_wait():
    yard = Yard(1)
    blocker = yard.submit(priority="high")
    jobs = [yard.submit(), yard.submit(priority="high")]
    yard.configure(strategy="priority")
    assert start_order(yard, blocker, jobs) == [1, 0]
