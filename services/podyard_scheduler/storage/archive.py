"""Ended jobs on disk, for as long as `retention.jobs` says.

The core keeps only the newest ended jobs. Each is copied to a stream when it ends, and is read back
when a request names it, so the core never has to ask whether a job is old.
"""

import asyncio
import time
from collections.abc import Callable, Collection, Iterable
from itertools import islice

import msgspec
from msgspec.structs import replace
from nats.aio.client import Client

from podyard_proto import job_verbs, limits, records, subjects
from podyard_proto.base import Message, Value
from podyard_proto.files import Fetch
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import JobList, Jobs, JobStatus
from podyard_proto.parsing import InvalidInput, parse
from podyard_proto.scheduler import Archived, Recalled
from podyard_proto.search_verbs import GetCurve, GetSpec
from podyard_proto.states import ENDED, JOB
from podyard_proto.storage_verbs import Events, History, Logs, Tail
from podyard_scheduler.core import Scheduler
from podyard_scheduler.reports.job_status import list_jobs
from podyard_scheduler.state.apply import source_of
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.model import EndedJob
from podyard_shared import bus, job_ids
from podyard_shared.bus import streams
from podyard_shared.shell.core import Input
from podyard_shared.shell.lease import patiently

_POLL_S = 0.25
#: How many jobs are written at once, and how many before the core is told.
_AT_ONCE = 32
_BATCH = 1000
_PAGE_S = 0.3
#: A cursor of `jobs` from here on is this plus a sequence of the archive.
_ARCHIVE_CURSOR = 2**30


class ArchivedJob(Value, frozen=True):
    """One message of the archive."""

    format: int
    job_id: str
    ended: EndedJob
    #: `None` for a job that ended under a release that kept no specs.
    spec: JobSpec | None


class Archive:
    """Copies the core's ended jobs to the archive's stream, and finds them there again."""

    def __init__(self, core: Scheduler) -> None:
        self._core = core
        self._enqueue: Callable[[Input], None] = lambda _: None
        if core.state.unarchived is None:
            core.state.unarchived = dict.fromkeys(core.state.ended)

    async def keep_archiving(self, client: Client, enqueue: Callable[[Input], None]) -> None:
        """Store jobs in the order in which they ended, and tell the core which it may forget."""
        self._enqueue, state = enqueue, self._core.state
        while True:
            await asyncio.sleep(_POLL_S)
            jobs = [
                ArchivedJob(records.FORMAT, job_id, state.ended[job_id], spec)
                for job_id, spec in islice((state.unarchived or {}).items(), _BATCH)
            ]
            for first in range(0, len(jobs), _AT_ONCE):
                await _store(client, jobs[first : first + _AT_ONCE])
            if jobs:
                enqueue(Archived(tuple(job.job_id for job in jobs)))

    async def find(self, client: Client, user: str, job_id: str) -> Job | EndedJob | None:
        """The user's job, from memory or from the archive."""
        state = self._core.state
        if found := state.jobs.get(job_id) or state.ended.get(job_id):
            return found if user in (found.user, subjects.ADMIN) else None
        archived = await read(client, user, job_id)
        return archived.ended if archived else None

    def forgotten(self, request: Message) -> list[str]:
        """The jobs that a request names and that only the archive could know."""
        state = self._core.state
        named = dict.fromkeys(_named_by(request)) if state.forgotten else {}
        return [name for name in named if name not in state.jobs and name not in state.ended]

    async def recall(self, client: Client, user: str, request: Message) -> None:
        """Return once the core has each of the user's archived jobs that the request names."""
        for job_id in self.forgotten(request):
            if archived := await read(client, user, job_id):
                ended = msgspec.to_builtins(replace(archived.ended, recalled=True))
                while job_id not in self._core.state.ended:
                    self._enqueue(Recalled(job_id, ended))
                    await asyncio.sleep(0.01)

    async def list_jobs(self, client: Client, user: str, request: Jobs) -> JobList:
        """A page of `jobs`. Memory comes first, so a job that leaves it meanwhile is not missed."""
        core, states = self._core, request.states or JOB
        if request.cursor >= _ARCHIVE_CURSOR:
            return await self._list_archived(client, user, request.cursor - _ARCHIVE_CURSOR, states)
        page = list_jobs(core.state, core.status, user, request.cursor, states)
        if page.cursor is None and core.state.forgotten and any(s in ENDED for s in states):
            return JobList(page.jobs, _ARCHIVE_CURSOR)
        return page

    async def _list_archived(
        self, client: Client, user: str, after: int, states: Collection[str]
    ) -> JobList:
        subject, state = _subject(user, subjects.ANY), self._core.state
        statuses: list[JobStatus] = []
        size, deadline = 0, time.monotonic() + _PAGE_S
        while stored := await streams.next_stored(client, subjects.ARCHIVE_STREAM, after, subject):
            job = decode(stored)
            if (recent := state.ended.get(job.job_id)) and not recent.recalled:
                break  # Jobs leave memory in the archive's order, so the rest have been listed.
            if job.ended.state in states and job.job_id not in state.jobs:
                statuses.append(msgspec.json.decode(job.ended.status, type=JobStatus))
                size += len(job.ended.status)
            after = stored.sequence
            if size > limits.CHUNK_BYTES // 2 or time.monotonic() > deadline:
                return JobList(tuple(statuses), _ARCHIVE_CURSOR + after)
        return JobList(tuple(statuses))


async def read(client: Client, user: str, job_id: str) -> ArchivedJob | None:
    """The user's job as the archive has it, with its spec."""
    stored = await streams.last_stored(client, subjects.ARCHIVE_STREAM, _subject(user, job_id))
    return decode(stored) if stored else None


async def _store(client: Client, jobs: list[ArchivedJob]) -> None:
    """A message replaces any earlier one of its job, so storing it twice does no harm."""
    js = client.jetstream()
    messages = [(subjects.archived(job.ended.user, job.job_id), bus.encode(job)) for job in jobs]
    await patiently(lambda: asyncio.gather(*(js.publish(*message) for message in messages)))


def _subject(user: str, job_id: str) -> str:
    return subjects.archived(subjects.ANY if user == subjects.ADMIN else user, job_id)


def decode(stored: streams.StoredMessage) -> ArchivedJob:
    return records.decode_stored(stored.data, ArchivedJob, f"job {stored.sequence} of the archive")


def _named_by(request: Message) -> Iterable[str]:
    # These are answered from storage, which leaves the core alone.
    is_read = isinstance(request, Logs | Tail | History | Events | Fetch | GetCurve | GetSpec)
    names = [None if is_read else getattr(request, "job_id", None)]
    if isinstance(request, job_verbs.Submit | job_verbs.DryRun):
        try:
            spec = parse(JobSpec, request.job)
        except InvalidInput:
            return ()  # Whoever answers the request says what is wrong with it.
        names = [*spec.after, source_of(spec)]
    return [name for name in names if name and job_ids.is_job_id(name)]
