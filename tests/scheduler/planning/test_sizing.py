"""Elastic sizes, and what becomes of a job that loses hosts."""

from podyard_proto import layout, membership
from podyard_proto.job_verbs import Scale
from podyard_proto.scheduler import Allocated
from support.yard import Yard


def test_an_elastic_job_starts_small_and_grows_to_its_target():
    yard = Yard(4)
    other = yard.submit(2)
    job = yard.submit(elastic={"initial_workers": 3})
    before = yard.hosts(job)
    assert yard.status(job).reason == "waits for room to grow from 2 to 3 workers"
    yard.finish(other)
    assert len(yard.hosts(job)) == 3
    assert set(before) < set(yard.hosts(job))


def test_a_lost_host_is_replaced_before_a_waiting_job_is_served():
    yard = Yard(3)
    job, waiting = yard.submit(2), yard.submit(2)
    gone, kept = yard.hosts(job)
    yard.lose(gone)
    assert yard.states(job, waiting) == ["running", "pending"]
    assert set(yard.hosts(job)) == {"h0", "h1", "h2"} - {gone} > {kept}


def test_an_elastic_job_shrinks_and_regains_its_host_ahead_of_others():
    yard = Yard(3)
    job = yard.submit(elastic={"initial_workers": 3})
    yard.lose("h1")
    assert yard.status(job).reason.startswith("left h1 (lost); goes on with 2 workers of 3")
    waiting = yard.submit()
    yard.restore("h1")
    assert (len(yard.hosts(job)), yard.states(waiting)) == (3, ["pending"])


def test_seven_hosts_stay_with_their_job_when_the_eighth_is_lost():
    yard = Yard(8, strategy="priority")
    job, low = yard.submit(8), yard.submit(1, priority="low")
    yard.lose("h3")
    assert (len(yard.hosts(job)), yard.states(job, low)) == (7, ["pending", "pending"])
    assert "has 7 of the 8 workers it needs" in yard.status(job).reason
    yard.restore("h3")
    assert yard.states(job, low) == ["running", "pending"]


def test_two_part_held_jobs_do_not_deadlock():
    yard = Yard(6)
    old, young = yard.submit(3), yard.submit(3)
    yard.lose(yard.hosts(old)[0], yard.hosts(young)[0])
    assert yard.states(old, young) == ["running", "pending"]
    yard.finish(old)
    assert yard.states(young) == ["running"]


def test_a_job_that_lost_every_host_goes_first():
    yard = Yard(1)
    job, waiting = yard.submit(), yard.submit()
    yard.lose("h0")
    assert yard.states(job) == ["pending"]
    yard.restore("h0")
    assert yard.states(job, waiting) == ["running", "pending"]


def test_a_host_that_is_gone_for_good_is_forgotten():
    yard = Yard(2)
    yard.lose("h1")
    job = yard.submit(2)
    yard.tell(layout.HostUnmapped("h1"), layout.HostUnmapped("h1"))
    assert list(yard.replayed().state.hosts) == ["h0"]
    assert yard.status(job).reason.startswith("can never fit")


def test_a_job_leaves_a_host_that_is_lost_and_forgotten_in_one_turn():
    """A scheduler that has been down hears both at once."""
    yard = Yard(3)
    job = yard.submit(2)
    gone = yard.hosts(job)[1]
    yard.tell(layout.HostMapped(yard.infos[gone], False, "lost"), layout.HostUnmapped(gone))
    assert sorted(yard.hosts(job)) == sorted({"h0", "h1", "h2"} - {gone})
    assert f"left {gone} (lost)" in yard.status(job).reason
    assert gone not in yard.replayed().state.hosts


def test_scale_keeps_to_the_range_and_to_what_the_program_can_use():
    yard = Yard(6)
    fixed, job = yard.submit(), yard.submit(elastic={"min_workers": 2, "max_workers": 5})
    assert "fixed size" in yard.ask(Scale(fixed, 2)).message
    assert "min_workers = 2 to max_workers = 5" in yard.ask(Scale(job, 1)).message
    yard.tell(membership.Described(job, 3))
    assert len(yard.hosts(job)) == 3
    assert "can use 3 workers" in yard.ask(Scale(job, 4)).message
    yard.ask(Scale(job, 2))
    assert len(yard.hosts(job)) == 2


def test_pending_scales_are_bounded_and_the_newest_wins():
    yard = Yard(6)
    job = yard.submit(elastic={"initial_workers": 1, "max_pending_scales": 2})
    yard.slow = True
    yard.ask(Scale(job, 4))
    yard.ask(Scale(job, 3))
    assert "max_pending_scales" in yard.ask(Scale(job, 2)).message
    yard.catch_up()
    assert len(yard.hosts(job)) == 3
    assert yard.ask(Scale(job, 2)).state == "running"


def test_an_avoided_host_is_swapped_once_another_is_free():
    yard = Yard(3)
    job, other = yard.submit(2), yard.submit()
    slow = yard.hosts(job)[0]
    yard.tell(membership.HostAvoided(job, slow, "three times slower"))
    assert len(yard.events(Allocated, job)) == 1
    yard.finish(other)
    assert set(yard.hosts(job)) == {"h0", "h1", "h2"} - {slow}


def test_a_program_that_runs_only_at_some_sizes_gets_only_those():
    yard = Yard(4)
    other = yard.submit()
    job = yard.submit(elastic={"initial_workers": 4})
    yard.tell(membership.Described(job, 8, (2, 4, 8)))
    assert len(yard.hosts(job)) == 2
    assert "its program can run on 2, 4 or 8 workers" in yard.ask(Scale(job, 3)).message
    yard.finish(other)
    assert len(yard.hosts(job)) == 4
    yard.lose("h0")
    assert len(yard.hosts(job)) == 2
    yard.lose("h1", "h2")
    assert (yard.states(job), yard.events(Allocated, job)[-1].min_workers) == (["pending"], 2)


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
