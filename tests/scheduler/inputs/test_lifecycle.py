"""How a job pauses, resumes and ends, and what becomes of its dependents."""

from podyard_proto.job_verbs import Cancel, Pause, Resume
from podyard_proto.scheduler import Revoked
from support.yard import Yard


def test_chips_and_the_outcome_wait_for_the_processes():
    yard = Yard(1)
    a, b = yard.submit(), yard.submit()
    yard.slow = True
    yard.ask(Cancel(a))
    assert yard.states(a, b) == ["running", "pending"]
    yard.catch_up()
    assert yard.states(a, b) == ["cancelled", "running"]
    assert yard.ask(Cancel(a)).state == "cancelled"
    assert yard.ask(Pause(a)).code == "conflict"


def test_resume_right_after_pause_retakes_the_same_host():
    yard = Yard(1)
    job = yard.submit()
    yard.slow = True
    assert yard.ask(Pause(job)).state == "running"
    yard.ask(Resume(job))
    yard.catch_up()
    assert (yard.states(job), yard.hosts(job)) == (["running"], ["h0"])


def test_a_paused_job_is_cancelled_at_once_with_a_final_revoked():
    yard = Yard(1)
    job, waiting = yard.submit(), yard.submit(2)
    yard.ask(Pause(job))
    assert yard.ask(Pause(waiting)).state == yard.status(job).state == "paused"
    yard.slow = True
    assert yard.ask(Cancel(job)).state == yard.ask(Cancel(waiting)).state == "cancelled"
    assert [e.cause for e in yard.events(Revoked)] == ["paused", "cancelled"]


def test_an_outcome_wins_over_a_pause():
    yard = Yard(1)
    job = yard.submit()
    yard.slow = True
    yard.ask(Pause(job))
    yard.finish(job, step=7, metrics={"loss": 1.0})
    yard.catch_up()
    status = yard.status(job)
    assert (status.state, status.step, status.metrics) == ("completed", 7, {"loss": 1.0})


def test_the_time_limit_counts_run_time_alone():
    yard = Yard(1)
    job = yard.submit(time_limit=100)
    yard.wait(60)
    yard.ask(Pause(job))
    yard.wait(500)
    yard.ask(Resume(job))
    yard.wait(39)
    assert yard.states(job) == ["running"]
    yard.wait(1)
    status = yard.status(job)
    assert (status.state, status.reason) == ("failed", "it reached its time limit of 1m40s")
    assert [e.cause for e in yard.events(Revoked)] == ["paused", "paused", "ended"]


def test_a_job_waits_for_others_and_fails_with_them():
    yard = Yard()
    a, b = yard.submit(), yard.submit()
    c = yard.submit(after=[a])
    d = yard.submit(after=[a, b])
    e = yard.submit(after=[b, d])
    assert yard.status(c).reason == f"waits for {a} to complete"
    yard.finish(a)
    assert yard.states(c, d) == ["running", "pending"]
    yard.finish(b, "failed")
    assert yard.states(d, e, yard.submit(after=[b])) == ["failed"] * 3
    assert yard.status(d).reason == f"it waits for {b}, which failed"
