"""Which job each request id gave, kept for 30 days in 16 bytes a request."""

from array import array
from bisect import bisect_left
from hashlib import blake2b

from msgspec import Struct

from podyard_proto.limits import REQUEST_ID_SECONDS
from podyard_shared import job_ids

_PAGE = 4096


class _Page(Struct, frozen=True):
    """Hashes in rising order, and the job of each, as two arrays of 64-bit numbers."""

    keys: bytes
    jobs: bytes
    sealed_at: float


class RequestIds(Struct):
    """A table from a user's request id to its job, so that a repeated submit makes no second job.

    It keeps hashes. The newest are in a dict, and older ones in sorted pages that expire whole.
    """

    recent: dict[int, int] = {}
    pages: list[_Page] = []

    def find(self, user: str, request_id: str) -> str | None:
        key = _key(user, request_id)
        job = self.recent.get(key)
        for page in self.pages if job is None else ():
            keys = memoryview(page.keys).cast("Q")
            position = bisect_left(keys, key)
            if position < len(keys) and keys[position] == key:
                job = memoryview(page.jobs).cast("Q")[position]
        return None if job is None else job_ids.from_number(job)

    def add(self, user: str, request_id: str, job_id: str, now: float) -> None:
        self.recent[_key(user, request_id)] = job_ids.to_number(job_id)
        if len(self.recent) == _PAGE:
            keys = array("Q", sorted(self.recent))
            jobs = array("Q", (self.recent[key] for key in keys))
            self.pages.append(_Page(keys.tobytes(), jobs.tobytes(), now))
            self.recent = {}
        while self.pages and self.pages[0].sealed_at < now - REQUEST_ID_SECONDS:
            del self.pages[0]


def _key(user: str, request_id: str) -> int:
    return int.from_bytes(blake2b(f"{user} {request_id}".encode(), digest_size=8).digest())
