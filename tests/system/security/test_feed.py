"""The role `feed`, which an outside service has."""

import msgspec
import pytest

from podyard import Client, PodyardError
from podyard_proto.subjects import SERVICES
from support import wait_until
from support.secured import Secured


def test_a_feed_reads_everybodys_ended_jobs_through_a_restart_and_nothing_else(tmp_path):
    (code := tmp_path / "code").mkdir()
    job = {"command": ["echo", "s3cret-word"], "workdir": code, "env": {"KEY": "s3cret-value"}}
    with Secured(tmp_path, user=["alice", "bob"], feed=["billing"]) as secured:
        secured.start(*SERVICES)
        alice, bob, feed = (Client(secured.url(name)) for name in ("alice", "bob", "billing"))
        with alice, bob, feed:
            first = alice.submit(job | {"name": "one", "labels": {"team": "a"}})
            alice.cancel(first)
            page = wait_until(lambda: (page := feed.ended()).jobs and page)
            (one,) = page.jobs
            assert (one.job_id, one.user, one.name) == (first, "alice", "one")
            assert (one.state, one.labels) == ("cancelled", {"team": "a"})
            assert b"s3cret" not in msgspec.json.encode(page)

            bob.cancel(second := bob.submit(job))
            secured.stop("scheduler")
            secured.start("scheduler")
            later = wait_until(lambda: feed.ended(page.cursor).jobs)
            assert {ending.job_id for ending in later} - {first} == {second}
            assert [ending.job_id for ending in bob.ended().jobs] == [second]
            assert feed.ended(10**6).missed
            for ask in (feed.jobs, feed.hosts, lambda: feed.status(first)):
                with pytest.raises(PodyardError, match=r"may not|not allowed"):
                    ask()
