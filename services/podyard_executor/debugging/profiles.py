"""Having workers record profiles, and keeping the newest for their users to fetch.

They are kept outside the jobs' folders, so that one can still be fetched when its job has ended.
"""

import asyncio
import contextlib
import os
import shutil
import time
from pathlib import Path
from typing import NamedTuple

import msgspec

from podyard_executor.common.protocol import RECORDED_FILE, Recorded, RecordProfile
from podyard_executor.job.program_worker import ProgramWorker
from podyard_executor.job.worker_handle import WorkerHandle
from podyard_proto.debug_verbs import Profile, RankProfile
from podyard_proto.replies import Refused

#: How many profiles a host keeps, unless more have been asked about lately.
_KEPT = 8
_LATELY_S = 600.0
_MOST = 64
#: A profile that nobody has asked about for this long gives way to the job's next one.
_ABANDONED_S = 5.0


class _Entry(NamedTuple):
    folder: Path
    worker: WorkerHandle
    asked_at: float


class Profiles:
    """The profiles of all of a host's jobs."""

    def __init__(self, folder: Path, host: str) -> None:
        self._folder, self._host = folder, host
        #: By job and request, with the one that was last asked about at the end.
        self._entries: dict[tuple[str, str], _Entry] = {}

    async def answer(self, request: Profile, worker: WorkerHandle | None) -> RankProfile | Refused:
        """`worker` is the job's live one, if it has one here."""
        key, now = (request.job_id, request.request_id), time.monotonic()
        if entry := self._entries.pop(key, None):
            self._entries[key] = entry._replace(asked_at=now)
            return self._state(entry)
        if request.hosts:
            return Refused("conflict", f"{self._host} no longer has that profile")
        if worker is None:
            return Refused("unavailable", f"{request.job_id} has no worker on {self._host} now")
        for other in self._entries.values():
            is_wanted = now - other.asked_at < _ABANDONED_S
            if other.worker is worker and is_wanted and not self._result(other):
                return Refused("conflict", f"{request.job_id} is being profiled already")
        folder = self._folder / request.job_id / request.request_id
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        run = f"{request.job_id}-{request.request_id}"
        if not worker.tell(RecordProfile(request.steps, str(folder), run, f"rank-{worker.rank}")):
            await asyncio.to_thread(_remove, folder)
            if isinstance(worker, ProgramWorker):
                return Refused("unavailable", f"the worker on {self._host} has not started yet")
            why = "has not called podyard.report yet, which is how a profile counts steps"
            return Refused("conflict", f"the command of rank {worker.rank} {why}")
        entry = self._entries[key] = _Entry(folder, worker, now)
        await self._make_room(now)
        return self._state(entry)

    def _state(self, entry: _Entry) -> RankProfile:
        result, rank = self._result(entry), entry.worker.rank
        if result is None:
            return RankProfile(self._host, rank)
        if result.error:
            return RankProfile(self._host, rank, error=result.error)
        trace = str(entry.folder / "trace")
        return RankProfile(self._host, rank, result.first_step, result.last_step, folder=trace)

    def _result(self, entry: _Entry) -> Recorded | None:
        # The worker may not have written the file yet, or only a part of it.
        with contextlib.suppress(OSError, ValueError, msgspec.DecodeError):
            flags = os.O_RDONLY | os.O_NONBLOCK
            with open(os.open(entry.folder / RECORDED_FILE, flags), "rb") as file:
                return msgspec.json.decode(file.read(4096) or b"", type=Recorded)
        if entry.worker.exit:
            return Recorded(error="its worker ended before it had recorded the steps")
        return None

    async def _make_room(self, now: float) -> None:
        while len(self._entries) > _KEPT:
            key, oldest = next(iter(self._entries.items()))
            if now - oldest.asked_at < _LATELY_S and len(self._entries) <= _MOST:
                break
            del self._entries[key]
            await asyncio.to_thread(_remove, oldest.folder)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        folder.parent.rmdir()
