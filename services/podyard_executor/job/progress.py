"""Publishing a job's progress: at once for a generation's first step, then ten times a second."""

import asyncio

from nats.aio.client import Client

from podyard_executor.common.protocol import WorkerProgress
from podyard_proto import subjects
from podyard_proto.hosts import Assignment
from podyard_proto.output import Partitions, Progress
from podyard_proto.trimming import trim_metrics
from podyard_shared import bus

_INTERVAL_S = 0.1


class ProgressPublisher:
    """Turns a worker's reports into the messages that clients watch, and sends only the newest."""

    def __init__(self, client: Client, assignment: Assignment, host: str) -> None:
        self._client, self._job, self._host = client, assignment, host
        #: The newest message for each subject, until it is sent.
        self._unsent: dict[str, Progress | Partitions] = {}
        self.warnings: dict[str, str] = {}
        self.newest: Progress | None = None
        self._has_unsent = asyncio.Event()

    def note(self, update: WorkerProgress, generation: int, cache_hit_rate: float | None) -> None:
        """Take in a worker's report. This never waits for the bus."""
        names = self._job.user, self._job.job_id
        self.warnings |= update.warnings
        if update.tracked:
            tracked = Partitions(
                self._host, generation, tuple(update.tracked), tuple(update.stages)
            )
            self._unsent[subjects.partitions(*names)] = tracked
        if update.rows:
            row = update.rows[-1]
            self.newest = self._unsent[subjects.progress(*names)] = Progress(
                job_id=self._job.job_id,
                step=row.step,
                steps=update.steps,
                time=row.time,
                generation=row.generation,
                metrics=trim_metrics(update.metrics),
                partitions_completed=row.step * update.partitions,
                partitions_total=update.steps * update.partitions,
                step_s=update.step_s,
                outcome=row.outcome,
                mean_step_s=update.mean_step_s,
                partitions_by_device=update.partitions_by_device,
                cache_hit_rate=cache_hit_rate,
                batch_size=update.batch_size,
                step_flops=update.step_flops,
                spent=update.spent,
            )
        if self._unsent:
            self._has_unsent.set()

    async def run(self) -> None:
        while True:
            await self._has_unsent.wait()
            self._has_unsent.clear()
            unsent, self._unsent = self._unsent, {}
            for subject, message in unsent.items():
                await bus.send(self._client, subject, message)
            if any(isinstance(message, Progress) for message in unsent.values()):
                await asyncio.sleep(_INTERVAL_S)
