"""Publishing a job's progress: at once for a generation's first step, then ten times a second."""

import asyncio

from nats.aio.client import Client

from podyard_executor.common.protocol import WorkerProgress
from podyard_proto import subjects
from podyard_proto.hosts import Assignment
from podyard_proto.output import Partitions, Progress
from podyard_shared import bus

_INTERVAL_S = 0.1


class ProgressPublisher:
    def __init__(self, client: Client, assignment: Assignment, host: str) -> None:
        self._client, self._job, self._host = client, assignment, host
        #: The newest message for each subject, until it is sent.
        self._unsent: dict[str, Progress | Partitions] = {}
        self.warnings: dict[str, str] = {}
        self.newest: Progress | None = None
        self._fresh = asyncio.Event()

    def note(self, pulse: WorkerProgress, generation: int, cache_hit_rate: float | None) -> None:
        names = self._job.user, self._job.job_id
        self.warnings |= pulse.warnings
        if pulse.tracked:
            tracked = Partitions(self._host, generation, tuple(pulse.tracked), tuple(pulse.stages))
            self._unsent[subjects.partitions(*names)] = tracked
        if pulse.rows:
            row = pulse.rows[-1]
            self.newest = self._unsent[subjects.progress(*names)] = Progress(
                job_id=self._job.job_id,
                step=row.step,
                steps=pulse.steps,
                time=row.time,
                generation=row.generation,
                metrics=pulse.metrics,
                partitions_completed=row.step * pulse.partitions,
                partitions_total=pulse.steps * pulse.partitions,
                step_s=pulse.step_s,
                outcome=row.outcome,
                mean_step_s=pulse.mean_step_s,
                partitions_by_device=pulse.partitions_by_device,
                cache_hit_rate=cache_hit_rate,
                batch_size=pulse.batch_size,
                step_flops=pulse.step_flops,
                spent=pulse.spent,
            )
        if self._unsent:
            self._fresh.set()

    async def run(self) -> None:
        while True:
            await self._fresh.wait()
            self._fresh.clear()
            unsent, self._unsent = self._unsent, {}
            for subject, message in unsent.items():
                await bus.send(self._client, subject, message)
            if any(isinstance(message, Progress) for message in unsent.values()):
                await asyncio.sleep(_INTERVAL_S)
