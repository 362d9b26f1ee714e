"""Publishing a job's progress: at once for a generation's first step, then ten times a second."""

import asyncio

from nats.aio.client import Client

from podyard_executor.protocol import Pulse
from podyard_proto import subjects
from podyard_proto.hosts import Assignment
from podyard_proto.output import Progress
from podyard_shared import bus

_INTERVAL_S = 0.1


class Announcer:
    def __init__(self, client: Client, assignment: Assignment) -> None:
        self._client, self._job = client, assignment
        self._latest: Progress | None = None
        self._fresh = asyncio.Event()

    def note(self, pulse: Pulse) -> None:
        row = pulse.rows[-1]
        self._latest = Progress(
            job_id=self._job.job_id,
            step=row.step,
            steps=self._job.spec.steps or 0,
            time=row.time,
            generation=row.generation,
            metrics=row.metrics,
            partitions_completed=row.step * pulse.partitions,
            partitions_total=(self._job.spec.steps or 0) * pulse.partitions,
            step_s=pulse.step_s,
        )
        self._fresh.set()

    async def run(self) -> None:
        subject = subjects.progress(self._job.user, self._job.job_id)
        while True:
            await self._fresh.wait()
            self._fresh.clear()
            assert self._latest is not None
            await bus.send(self._client, subject, self._latest)
            await asyncio.sleep(_INTERVAL_S)
