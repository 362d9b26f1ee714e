"""Answering `curve`, without reading a job's whole history for each request."""

import asyncio
import math
import time
from collections.abc import Iterator

from nats.aio.client import Client

from podyard_proto import limits, subjects
from podyard_proto.replies import Refused
from podyard_proto.search_verbs import Curve, GetCurve
from podyard_proto.storage_verbs import History
from podyard_scheduler.core import Scheduler
from podyard_scheduler.reports.curve_thinning import ThinHistory, thinned
from podyard_scheduler.storage.archive import Archive
from podyard_scheduler.storage.logs_and_history import read_history
from podyard_shared import bus

CACHE_BYTES = 64 * limits.MIB
#: A request reads for this long, and then says that there is more.
_REQUEST_S = 0.4
#: A running job's history is read ahead whenever it has grown by so many steps.
_AHEAD_STEPS = 500
_AHEAD_EVERY_S = 2.0
#: The most of the scheduler's time that reading ahead may take.
_AHEAD_SHARE = 0.1

#: A job, its first and last step, and the only metric that is wanted.
_Key = tuple[str, int, int | None, str | None]


class _Reading:
    """A thinned history, and how far the job's rows have been read into it."""

    def __init__(self, key: _Key) -> None:
        self.job_id, self.history = key[0], ThinHistory(*key[1:])
        self.cursor = self.counted_bytes = 0
        self.lock = asyncio.Lock()


class Curves:
    """A cache of thinned histories, each of which is brought up to date when it is asked for."""

    def __init__(self, core: Scheduler, archive: Archive) -> None:
        self._core, self._archive = core, archive
        #: The least recently used is first.
        self._readings: dict[_Key, _Reading] = {}
        self._bytes = 0

    async def curve(self, client: Client, user: str, request: GetCurve) -> Curve | Refused:
        if not await self._archive.find(client, user, request.job_id):
            return Refused("not_found", f"there is no job {request.job_id}")
        span = request.job_id, request.first_step, request.last_step
        shared = self._readings.get((*span, None))
        is_full = shared and shared.history.has_no_room_for(request.metric)
        key = (*span, request.metric if is_full else None)
        history, more = await self._read(client, key, _REQUEST_S)
        series = history.series.get(request.metric)
        points = thinned(series.points(), request.points) if series else []
        return Curve(
            tuple(step for step, _ in points),
            tuple(value for _, value in points),
            tuple(history.names),
            more or history.has_no_room_for(request.metric),
        )

    async def keep_reading(self, client: Client) -> None:
        """Read running jobs' histories as they grow, so that the first request is quick too."""
        read_to: dict[str, int] = {}
        while True:
            await asyncio.sleep(_AHEAD_EVERY_S)
            reached = dict(self._steps())
            # A job that has just stopped is read once more, to its end.
            due = [job_id for job_id, step in read_to.items() if step and job_id not in reached]
            read_to = {job_id: read_to.get(job_id, 0) for job_id in reached}
            due += [i for i, step in reached.items() if abs(step - read_to[i]) >= _AHEAD_STEPS]
            for job_id in due:
                began, more = time.monotonic(), True
                try:
                    _, more = await self._read(client, (job_id, 0, None, None), _REQUEST_S)
                except bus.BUS_ERRORS:
                    await asyncio.sleep(_AHEAD_EVERY_S)
                read_to[job_id] = max(read_to.get(job_id, 0), 1) if more else reached.get(job_id, 0)
                await asyncio.sleep((time.monotonic() - began) * (1 / _AHEAD_SHARE - 1))

    def _steps(self) -> Iterator[tuple[str, int]]:
        for job_id, live in self._core.index.live_jobs.items():
            if live.progress:
                yield job_id, live.progress.step

    async def _read(self, client: Client, key: _Key, seconds: float) -> tuple[ThinHistory, bool]:
        """The history after some more reading, and whether there is more still."""
        reading = self._readings.pop(key) if key in self._readings else _Reading(key)
        self._readings[key] = reading
        deadline, now, more = time.monotonic() + seconds, -math.inf, True
        try:
            async with reading.lock:
                while more and now < deadline:
                    request = History(reading.job_id, reading.cursor)
                    page = await read_history(self._archive, client, subjects.ADMIN, request)
                    reading.history.add(page.rows)
                    reading.cursor, more, now = page.cursor, page.more, time.monotonic()
        finally:
            if self._readings.get(key) is reading:
                self._bytes += reading.history.size - reading.counted_bytes
                reading.counted_bytes = reading.history.size
            while self._bytes > CACHE_BYTES:
                self._bytes -= self._readings.pop(next(iter(self._readings))).counted_bytes
        return reading.history, more
