"""Remembering which job each request id gave."""

from podyard_proto import limits
from podyard_scheduler.state import request_ids


def test_request_ids_last_thirty_days():
    known = request_ids.RequestIds()
    for n in range(5000):
        known.add("ann", str(n), f"j-{n:010x}", 0)
    known.add("ann", "late", "j-00000fffff", limits.REQUEST_ID_SECONDS)
    assert [known.find("ann", n) for n in ("7", "4999", "x")] == [
        "j-0000000007",
        "j-0000001387",
        None,
    ]
    known.add("ann", "later", "j-00000ffffe", limits.REQUEST_ID_SECONDS + 1)
    assert known.find("ann", "7") is None
