"""A job's life: submission, stopping, dependencies and status."""

import msgspec
import pytest

from podyard_proto import layout, limits, membership
from podyard_proto.hosts import Checkpoint
from podyard_proto.job_verbs import Cancel, Jobs, Pause, Resume, Status, Submit
from podyard_proto.output import Progress
from podyard_proto.scheduler import Allocated, Revoked
from podyard_scheduler.state import apply, request_ids
from podyard_shared.shell.core import Command, Report
from support.yard import Yard


def progress(job_id, step, generation=1, time=1000.0):
    return Report(job_id, Progress(job_id, step, 100, time, generation, {"loss": 2.0}, 1, 1, 0.5))


def checkpoint(job_id, path):
    return membership.CheckpointCommitted(job_id, Checkpoint(1, 1, path))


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


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"stepz": 1}, "did you mean 'steps'?"),
        ({"workdir": "src"}, "absolute path"),
        ({"after": ["j-0"]}, "after: there is no job j-0"),
        ({"checkpoint": {"resume_from": "j-0"}}, "checkpoint: there is no job j-0"),
        ({"resources": {"accelerator": "v5e", "device_percent": 50}}, "a TPU chip has one owner"),
        ({"queue": "reserch"}, "did you mean 'research'?"),
        ({"queue": "research", "time_limit": "2h"}, "allows 1h at most"),
    ],
)
def test_bad_jobs_are_refused(fields, message):
    yard = Yard(queues={"research": {"time_limit": "1h"}})
    reply = yard.try_submit(**fields)
    assert reply.code == "invalid"
    assert message in reply.message
    assert not yard.core.state.jobs


def test_a_request_id_gives_one_job_for_each_user():
    yard = Yard()
    first = yard.submit(request_id="r")
    yard.finish(first)
    yard.core = yard.replayed()
    assert yard.submit(request_id="r") == first != yard.submit(request_id="r", user="bob")


def test_receipts_last_thirty_days():
    book = request_ids.Receipts()
    for n in range(5000):
        book.add("ann", str(n), f"j-{n:010x}", 0)
    book.add("ann", "late", "j-00000fffff", limits.REQUEST_ID_SECONDS)
    assert [book.find("ann", n) for n in ("7", "4999", "x")] == [
        "j-0000000007",
        "j-0000001387",
        None,
    ]
    book.add("ann", "later", "j-00000ffffe", limits.REQUEST_ID_SECONDS + 1)
    assert book.find("ann", "7") is None


def test_users_see_only_their_own_jobs():
    yard = Yard()
    mine, theirs = yard.submit(), yard.submit(user="bob")
    assert yard.ask(Status(theirs)).code == yard.ask(Cancel(theirs)).code == "not_found"
    assert [s.job_id for s in yard.ask(Jobs()).jobs] == [mine]
    assert [s.job_id for s in yard.ask(Jobs(), "admin").jobs] == [mine, theirs]


def test_pages_fit_a_message_and_miss_no_job():
    yard = Yard()
    ids = [yard.submit(labels={"note": "x" * 100_000}) for _ in range(12)]
    yard.finish(ids[1])
    listed, cursor = [], 0
    while cursor is not None:
        page = yard.ask(Jobs(cursor))
        assert len(msgspec.json.encode(page)) < limits.MESSAGE_BYTES
        listed, cursor = listed + [s.job_id for s in page.jobs], page.cursor
    assert listed == ids


def test_ended_jobs_and_waiting_jobs_are_bounded(monkeypatch):
    monkeypatch.setattr(apply, "ENDED_JOBS", 10)
    yard = Yard(1, max_pending_jobs_per_user=2)
    for _ in range(40):
        yard.finish(last := yard.submit())
    assert len(yard.core.state.ended) <= 10
    assert yard.states(last) == ["completed"]
    assert [getattr(yard.try_submit(), "code", "") for _ in range(4)] == ["", "", "", "limit"]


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


def test_a_job_id_stands_for_its_newest_checkpoint():
    yard = Yard()
    a, bare = yard.submit(), yard.submit()
    assert "no checkpoint yet" in yard.try_submit(checkpoint={"init_from": a}).message
    b = yard.submit(after=[a], checkpoint={"init_from": a})
    c = yard.submit(after=[bare], checkpoint={"resume_from": bare})
    yard.tell(checkpoint(a, "/old"), checkpoint(a, "/new"))
    yard.finish(a)
    yard.finish(bare)
    assert yard.events(Allocated, b)[0].spec.checkpoint.init_from == "/new"
    assert "completed without one" in yard.status(c).reason


def test_progress_is_merged_unless_it_is_stale():
    yard = Yard()
    job = yard.submit()
    yard.tell(progress(job, 20), membership.Warned(job, "disk", "the disk is full"))
    status = yard.status(job)
    assert (status.step, status.steps, status.finish_eta_s) == (20, 100, 40)
    assert status.warnings == ("the disk is full",)
    yard.tell(membership.GenerationEnded(job, 1, "lost", "", yard.now, 21), progress(job, 19))
    assert (yard.status(job).step, yard.status(job).metrics) == (21, {"loss": 2.0})
    yard.tell(progress(job, 22, generation=2))
    assert yard.status(job).step == 22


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
