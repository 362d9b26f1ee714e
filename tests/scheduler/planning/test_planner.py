"""What a pass starts, on which hosts, and within which limits."""

from podyard_proto import layout
from podyard_proto.job_verbs import Submit
from podyard_proto.scheduler import Allocated, Revoked
from podyard_shared.shell.core import Command
from support.yard import Yard


def test_gangs_start_whole_and_in_order():
    yard = Yard(4)
    a, b, c = yard.submit(3), yard.submit(2), yard.submit(3)
    assert yard.states(a, b, c) == ["running", "pending", "pending"]
    assert yard.status(b).reason == "needs 2 cpu devices; 1 free, 1 short; it is next"
    assert f"1 job ahead in queue default; room is kept for {b}" in yard.status(c).reason
    yard.finish(a)
    assert yard.states(a, b, c) == ["completed", "running", "pending"]
    assert [s.state for s in yard.published if s.job_id == a] == ["pending", "running", "completed"]
    assert [e.cause for e in yard.events(Revoked, a)] == ["ended"]
    assert yard.replayed().state == yard.core.state


def test_a_refused_plan_is_made_again_elsewhere():
    yard = Yard(2)
    turn = yard.core.decide([Command("ann", Submit({"command": ["true"]}))], yard.now)
    yard.log += turn.events
    (plan,) = yard.events(Allocated)
    host = plan.shares[0].host
    yard.tell(
        layout.HostMapped(yard.infos[host], False, "lost"),
        layout.PlacementRefused(plan.job_id, 1, f"{host} is not usable"),
    )
    assert yard.states(plan.job_id) == ["running"]
    assert yard.hosts(plan.job_id) == list({"h0", "h1"} - {host})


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


def test_a_job_that_can_never_fit_gets_that_reason_and_blocks_nobody():
    yard = Yard(4, backfill=False)
    status = yard.status(yard.submit(5))
    assert status.reason.startswith("can never fit any pod: it needs 5 hosts")
    assert (status.start_eta_s, yard.states(yard.submit())) == (None, ["running"])
