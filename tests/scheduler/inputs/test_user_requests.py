"""What users may submit and see."""

import pytest

from podyard_proto.job_verbs import Cancel, Jobs, Status
from podyard_scheduler.state import apply
from support.yard import Yard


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


def test_users_see_only_their_own_jobs():
    yard = Yard()
    mine, theirs = yard.submit(), yard.submit(user="bob")
    assert yard.ask(Status(theirs)).code == yard.ask(Cancel(theirs)).code == "not_found"
    assert [s.job_id for s in yard.ask(Jobs()).jobs] == [mine]
    assert [s.job_id for s in yard.ask(Jobs(), "admin").jobs] == [mine, theirs]


def test_ended_jobs_and_waiting_jobs_are_bounded(monkeypatch):
    monkeypatch.setattr(apply, "ENDED_JOBS", 10)
    yard = Yard(1, max_pending_jobs_per_user=2)
    for _ in range(40):
        yard.finish(last := yard.submit())
    assert len(yard.core.state.ended) <= 10
    assert yard.states(last) == ["completed"]
    assert [getattr(yard.try_submit(), "code", "") for _ in range(4)] == ["", "", "", "limit"]
