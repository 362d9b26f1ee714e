"""Order, quotas, backfill and reservation types."""

import pytest

from podyard_proto import membership
from podyard_proto.inventory import HostInfo
from podyard_proto.job_verbs import Queues
from podyard_proto.scheduler import Allocated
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


def test_a_queue_at_its_limit_holds_up_no_other():
    yard = Yard(6, backfill=False, max_devices=5, queues={"a": {"quota": 1, "borrow_limit": 1}})
    within, beyond, never = (
        yard.submit(2, queue="a"),
        yard.submit(queue="a"),
        yard.submit(3, queue="a"),
    )
    spare = yard.submit(queue="a", reservation="preemptible")
    other, capped = yard.submit(2), yard.submit(2)
    assert yard.states(within, beyond, spare, other) == ["running", "pending", "running", "running"]
    assert (
        "quota: needs 1 device; queue a holds 2 of the 2 it may, 1 short"
        in yard.status(beyond).reason
    )
    assert "the pool holds 5 of its cap of 5, 2 short" in yard.status(capped).reason
    assert (yard.status(never).reason[:15], yard.status(never).start_eta_s) == (
        "can never start",
        None,
    )


def test_cores_memory_and_percentages_are_counted():
    yard = Yard(1, chips=2)
    half = {"devices_per_worker": 1, "device_percent": 50, "cpu_cores": 2}
    halves = [yard.submit(resources=half) for _ in range(3)]
    hungry = yard.submit(resources=half | {"cpu_cores": 3})
    assert yard.states(*halves, hungry) == ["running"] * 3 + ["pending"]
    assert "needs 3 CPU cores a worker; 2 free, 1 short" in yard.status(hungry).reason


def test_an_exclusive_job_has_its_host_alone_and_is_never_evicted():
    yard = Yard(1, chips=4, strategy="priority")
    one = {"devices_per_worker": 1}
    alone = yard.submit(resources=one, reservation="exclusive", priority="low")
    assert yard.states(alone, yard.submit(resources=one, priority="critical")) == [
        "running",
        "pending",
    ]


@pytest.mark.parametrize("backfill", [True, False])
def test_backfill_uses_only_room_that_the_head_will_not_miss(backfill):
    yard = Yard(4, backfill=backfill)
    yard.submit(2, estimate=100)
    head = yard.submit(4)
    jobs = [yard.submit(), yard.submit(estimate=101), yard.submit(estimate=100)]
    assert yard.states(head, *jobs) == ["pending"] * 3 + ["running" if backfill else "pending"]


def test_a_backfilled_job_that_overruns_gives_way_if_it_can_resume():
    yard = Yard(2)
    first = yard.submit(estimate=100)
    head, liar = yard.submit(2), yard.submit(estimate=50, resumable=True)
    yard.wait(100)
    yard.finish(first)
    assert yard.states(head, liar) == ["running", "pending"]
    assert "overran its estimate" in yard.status(liar).reason


def test_a_whole_pod_job_starts_on_time_amid_small_ones_and_other_hardware_runs():
    yard = Yard(4)
    yard.add(HostInfo("gpu", 1, platform="gpu", kind="h100", pod="gpus"))
    small = {"estimate": 30, "resources": {"accelerator": "cpu"}}
    ends = {}
    for second in range(90):
        for job in [job for job, end in ends.items() if end == second]:
            yard.finish(job)
        if second == 20:
            whole = yard.submit(4, resources={"accelerator": "cpu"})
            reserved = 1000 + max(ends.values())
            assert yard.states(yard.submit(resources={"accelerator": "h100"})) == ["running"]
        if second % 8 == 0:
            yard.submit(**small)
        for event in yard.events(Allocated):
            if event.spec.estimate:
                ends.setdefault(event.job_id, second + 30)
        yard.wait(1)
    assert yard.status(whole).started_at == reserved


def test_a_job_that_can_never_fit_gets_that_reason_and_blocks_nobody():
    yard = Yard(4, backfill=False)
    status = yard.status(yard.submit(5))
    assert status.reason.startswith("can never fit any pod: it needs 5 hosts")
    assert (status.start_eta_s, yard.states(yard.submit())) == (None, ["running"])


def test_the_resource_policy_borrows_idle_hosts_within_its_cooldown():
    yard = Yard(4)
    job = yard.submit(elastic={"initial_workers": 1, "policy": "resource", "cooldown": 60})
    yard.tell(membership.ResizeRequested(job, 64, "hosts are idle", yard.now, idle_only=True))
    yard.wait(59)
    assert len(yard.hosts(job)) == 1
    yard.wait(1)
    assert len(yard.hosts(job)) == 4
    waiting = yard.submit(2)
    assert yard.states(waiting) == ["pending"]
    yard.wait(60)
    assert (len(yard.hosts(job)), yard.states(waiting)) == (2, ["running"])


def test_the_queue_verb():
    (empty,) = Yard(0).ask(Queues()).queues
    assert (empty.total_devices, empty.utilization, empty.eta_s) == (0, 1.0, None)
    yard = Yard(2)
    first, _, _ = yard.submit(2), yard.submit(2, estimate=100), yard.submit()
    yard.wait(40)
    yard.finish(first)
    yard.wait(10)
    (queue,) = yard.ask(Queues()).queues
    assert (queue.queue_depth, queue.running, queue.avg_wait_s, queue.eta_s) == (1, 1, 20, 90)
    assert (queue.available_devices, queue.total_devices, queue.utilization) == (0, 2, 1.0)
