"""Listing jobs."""

import msgspec

from podyard_proto import limits
from podyard_proto.job_verbs import Jobs
from support.yard import Yard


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
