"""Searching all of a user's jobs: those in the core's memory, and those only in the archive."""

import asyncio
import time
from typing import NamedTuple

import msgspec
from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.job_verbs import JobStatus
from podyard_proto.replies import Refused
from podyard_proto.search_verbs import Find, Found, GetSpec, Listed, Search, SearchPage, Spec
from podyard_scheduler.core import Scheduler
from podyard_scheduler.reports import searching
from podyard_scheduler.reports.searching import Entry
from podyard_scheduler.state.model import EndedJob
from podyard_scheduler.storage import archive
from podyard_scheduler.storage.bundle_retention import BundleRetention
from podyard_scheduler.storage.uploads import is_stored
from podyard_shared.bus import streams
from podyard_shared.bus.bundle_store import object_name
from podyard_shared.shell.lease import patiently

#: How much of the archive can be searched. Older jobs are still found by their ids.
ARCHIVED_JOBS = 100_000
ARCHIVED_BYTES = 32 * limits.MIB
_READ_EVERY_S = 10.0
#: A search lets the core take a turn after so many jobs.
_AT_A_TIME = 2000

_decode_entry = msgspec.json.Decoder(Entry).decode


class _Archived(NamedTuple):
    sequence: int
    user: str
    number: int
    #: An `Entry`, encoded, which takes a fraction of the memory.
    entry: bytes


class Catalog:
    """Answers `find`, `search` and `spec`.

    Once jobs have left the core's memory, it follows the archive and keeps an entry for each.
    """

    def __init__(self, core: Scheduler, retention: BundleRetention) -> None:
        self._core, self._retention = core, retention
        self._archived: dict[str, _Archived] = {}
        self._bytes = self._cursor = 0
        self._reading = asyncio.Lock()

    async def keep_reading(self, client: Client) -> None:
        """Follow the archive, so that a request seldom waits for that."""
        while True:
            await patiently(lambda: self._read_archive(client))
            await asyncio.sleep(_READ_EVERY_S)

    async def find(self, client: Client, user: str, request: Find) -> Found | Refused:
        return searching.find(await self._entries(client, user, Search()), user, request.text)

    async def search(self, client: Client, user: str, request: Search) -> SearchPage:
        rows = searching.rows(await self._entries(client, user, request), request)
        page: list[Listed] = []
        cursor, size = request.cursor, 0
        for members in rows[cursor : cursor + request.limit]:
            if status := await self._status(client, members[0]):
                is_folded = request.fold and status.sweep
                row = Listed(status, searching.summary(members) if is_folded else None)
                size += len(msgspec.json.encode(row))
                if page and size > limits.CHUNK_BYTES:
                    break
                page.append(row)
            cursor += 1
        return SearchPage(tuple(page), len(rows), cursor if cursor < len(rows) else None)

    async def spec(self, client: Client, user: str, request: GetSpec) -> Spec | Refused:
        """Only the owner gets it, since `env` often holds keys and bundles are kept by user."""
        state, job_id = self._core.state, request.job_id
        owner = spec = None
        if job := state.jobs.get(job_id):
            owner, spec = job.user, job.spec
        elif job_id in (unarchived := state.unarchived or {}):
            owner, spec = state.ended[job_id].user, unarchived[job_id]
        elif archived := await archive.read(client, user, job_id):
            owner, spec = archived.ended.user, archived.spec
        if owner is None or user not in (owner, subjects.ADMIN):
            return Refused("not_found", f"there is no job {job_id}")
        if owner != user:
            return Refused("conflict", f"only its owner, {owner}, may read the spec of {job_id}")
        if spec is None:
            return Refused("conflict", f"{job_id} ended under a release that kept no specs")
        fields = msgspec.to_builtins(spec)
        fields["env"] = {k: v for k, v in spec.env.items() if k not in spec.secrets}
        if not spec.bundle:
            return Spec(fields)
        self._retention.touch(bundle := object_name(user, spec.bundle))
        return Spec(fields, await is_stored(client, bundle))

    async def _entries(self, client: Client, user: str, search: Search) -> list[Entry]:
        """The jobs that the user may see and that pass the search's filters."""
        await self._read_archive(client)
        state, now, sees_all = self._core.state, time.time(), user == subjects.ADMIN
        # These are listed at one instant, so a job that ends meanwhile is there exactly once.
        jobs: list[Entry | EndedJob | _Archived] = [
            searching.live_entry(live, now)
            for live in self._core.index.live_jobs.values()
            if sees_all or live.job.user == user
        ]
        jobs += [job for job in state.ended.values() if sees_all or job.user == user]
        jobs += [
            job
            for job_id, job in self._archived.items()
            if (sees_all or job.user == user)
            and job_id not in state.ended
            and job_id not in state.jobs
        ]
        found = []
        for count, job in enumerate(jobs, 1):
            if not isinstance(entry := job, Entry):
                entry = _decode_entry(entry.status if isinstance(entry, EndedJob) else entry.entry)
                entry.number = job.number
            if searching.passes(entry, search):
                found.append(entry)
            if count % _AT_A_TIME == 0:
                await asyncio.sleep(0)
        return found

    async def _status(self, client: Client, entry: Entry) -> JobStatus | None:
        if isinstance(status := self._core.status(entry.job_id), JobStatus):
            return status
        archived = await archive.read(client, entry.user, entry.job_id)
        return msgspec.json.decode(archived.ended.status, type=JobStatus) if archived else None

    async def _read_archive(self, client: Client) -> None:
        if not self._core.state.forgotten:
            return
        async with self._reading:
            held = (await client.jetstream().stream_info(subjects.ARCHIVE_STREAM)).state
            after = max(self._cursor, held.last_seq - ARCHIVED_JOBS)
            async for batch in streams.scan(client, subjects.ARCHIVE_STREAM, after):
                for stored in batch:
                    job = archive.decode(stored)
                    entry = msgspec.json.encode(_decode_entry(job.ended.status))
                    self._drop(job.job_id)
                    self._archived[job.job_id] = _Archived(
                        stored.sequence, job.ended.user, job.ended.number, entry
                    )
                    self._bytes += len(entry)
                    self._cursor = stored.sequence
                self._drop_oldest(held.first_seq)
            self._drop_oldest(held.first_seq)

    def _drop_oldest(self, first_sequence: int) -> None:
        """Keep within the limits, and to what the archive still has."""
        while self._archived:
            job_id, oldest = next(iter(self._archived.items()))
            fits = len(self._archived) <= ARCHIVED_JOBS and self._bytes <= ARCHIVED_BYTES
            if fits and oldest.sequence >= first_sequence:
                return
            self._drop(job_id)

    def _drop(self, job_id: str) -> None:
        if dropped := self._archived.pop(job_id, None):
            self._bytes -= len(dropped.entry)
