"""What has gone wrong for other tools that make TPUs. Each test names one story's lesson."""

from itertools import pairwise

from podyard_provisioner.orders import Create, Delete
from support.provisioning import ProvisionedYard, source


def running_job(**settings):
    yard = ProvisionedYard(spot=source(**settings))
    job = yard.submit(2, resumable=True)
    yard.run(20)
    assert yard.states(job) == ["running"]
    return yard, job


def test_a_create_that_times_out_does_not_cost_a_job_its_pod():
    yard = ProvisionedYard(spot=source())
    yard.cloud.timing_out = (Create,)
    job = yard.submit(2)
    yard.run(700)
    assert yard.states(job) == ["running"] and len(yard.pods("ready")) == 1
    assert len(yard.cloud.machines) == 1 and not yard.cloud.asked(Delete)


def test_idleness_counts_from_when_a_pod_is_ready_and_spares_the_warm_minimum():
    yard = ProvisionedYard(spot=source(min_pods=1, idle_for=60))
    yard.cloud.boot_s = 100
    jobs = yard.submit(2), yard.submit(2)
    yard.run(90)
    for job in jobs:
        yard.finish(job, "cancelled")
    yard.run(70)
    assert len(yard.pods("ready")) == 2, "both took longer to start than `idle_for`"
    yard.run(200)
    assert len(yard.pods()) == len(yard.pods("ready")) == len(yard.cloud.machines) == 1


def test_dead_pods_and_stale_records_do_not_outlive_a_restart():
    yard = ProvisionedYard(spot=source(min_pods=3))
    yard.run(20)
    dead, vanished, _ = old = list(yard.cloud.machines)
    yard.cloud.stop(dead)
    yard.cloud.stop(vanished)
    del yard.cloud.machines[vanished]
    yard.restart_provisioner()
    yard.run(30)
    assert {pod.name for pod in yard.pods("ready")} == yard.cloud.machines.keys()
    assert len(yard.pods()) == 3 and yard.cloud.machines.keys() & old == {old[2]}


def test_a_pod_that_is_deleting_for_days_holds_nothing_up():
    yard, job = running_job(max_pods=1)
    yard.cloud.delete_s = 3 * 86400
    yard.cloud.stop(first := yard.pod_of(job))
    yard.run(30)
    assert yard.states(job) == ["running"] and yard.pod_of(job) != first
    assert [pod.name for pod in yard.pods("leaving")] == [first]
    assert sum(isinstance(order, Delete) for order in yard.cloud.orders) == 1


def test_a_preemption_during_launch_leaves_nothing_behind():
    yard = ProvisionedYard(spot=source())
    yard.cloud.timing_out = (Create,)
    job = yard.submit(2)
    yard.run(5)
    (first,) = yard.cloud.machines
    yard.cloud.stop(first)
    yard.run(60)
    assert list(yard.cloud.machines) == [yard.pod_of(job)] != [first]


def test_a_preempted_pod_that_is_still_listed_as_running_is_deleted_and_replaced():
    yard, job = running_job(max_pods=1, broken_after=30)
    yard.cloud.stop(first := yard.pod_of(job), state="running")
    yard.run(60)
    assert list(yard.cloud.machines) == [yard.pod_of(job)] != [first]
    calls = [type(order) for order in yard.cloud.orders if isinstance(order, Create | Delete)]
    assert calls == [Create, Delete, Create]


def test_one_dead_host_gets_the_whole_slice_replaced():
    yard = ProvisionedYard(spot=source(accelerator="v5e-16", hosts=None, broken_after=30))
    job = yard.submit(resources={"accelerator": "v5e", "topology": "4x4"}, resumable=True)
    yard.run(20)
    first = yard.pod_of(job)
    yard.set_host(f"{first}-2", "lost")
    yard.run(60)
    assert yard.states(job) == ["running"] and len(yard.hosts(job)) == 4
    assert list(yard.cloud.machines) == [yard.pod_of(job)] != [first]


def test_sixty_seven_idle_pods_go_as_fast_as_they_came():
    yard = ProvisionedYard(spot=source(max_pods=100, idle_for=30))
    jobs = [yard.submit(2) for _ in range(67)]
    yard.run(20)
    assert len(yard.pods("ready")) == 67
    for job in jobs:
        yard.finish(job)
    yard.run(45)
    assert not yard.cloud.machines and not yard.pods() and not yard.states_of_hosts


def test_ready_pods_are_not_counted_against_a_job_that_they_cannot_serve():
    small = source(accelerator="v5e-8", hosts=None, min_pods=4)
    yard = ProvisionedYard(small=small, large=source(accelerator="v5e-16", hosts=None))
    yard.run(20)
    job = yard.submit(resources={"accelerator": "v5e", "topology": "4x4"})
    yard.run(20)
    assert yard.states(job) == ["running"]
    assert [pod.source for pod in yard.pods()] == ["small"] * 4 + ["large"]


def test_a_retry_does_not_go_back_to_the_zone_that_has_just_failed():
    yard = ProvisionedYard(spot=source(zones=["a", "b", "c"]))
    yard.cloud.refusals = {"a": ("stock_out", "no capacity"), "b": ("quota", "limit: 0")}
    first = yard.submit(2)
    yard.run(30)
    second = yard.submit(2)
    yard.run(30)
    assert yard.states(first, second) == ["running"] * 2
    assert [o.site.zone for o in yard.cloud.orders if isinstance(o, Create)] == list("abcc")


def test_short_lives_slow_requests_to_a_steady_rate_and_never_to_a_halt():
    yard, requested = ProvisionedYard(spot=source(min_pods=1)), []
    for _ in range(2400):
        yard.run(1)
        for pod in yard.pods("ready"):
            if yard.cloud.machines[pod.name].state == "running":
                yard.cloud.stop(pod.name)
                requested.append(pod.requested_at)
    gaps = [later - earlier for earlier, later in pairwise(requested)]
    assert max(gaps[:2]) < 30, "a few early deaths are bad luck"
    assert len(gaps) > 7 and set(gaps[2:]) == {300}
