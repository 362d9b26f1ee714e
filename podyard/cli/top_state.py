"""What `podyard top` knows of a cluster, kept up to date with a bounded effort each time."""

from collections import deque
from typing import Any, NamedTuple

from podyard.cli.event_summaries import headline
from podyard.client import AsyncClient
from podyard.client.paging import pages
from podyard_proto.job_verbs import JobList, Jobs, JobStatus, QueueStatus
from podyard_proto.layout_verbs import GetMap, MapPage, MappedHost, PodStatistics
from podyard_proto.storage_verbs import EventPage, Events, History, HistoryPage

CURVES = 2
_POINTS = 400
_EVENTS = 20
#: How far back in each log the first look goes, and how many pages one look reads.
_RECORDS = 150
_PAGES = 3


class _LossSum(NamedTuple):
    """The sum of the losses of some steps, and their number."""

    total: float
    steps: int


class LossCurve:
    """A job's loss over its steps, in a bounded number of points.

    Each point is the mean of a run of steps. When there are too many, the runs double in length.
    """

    def __init__(self) -> None:
        self.cursor = 0
        self._stride = 1
        self._sums: dict[int, _LossSum] = {}

    def add(self, step: int, loss: float | None) -> None:
        if loss is not None:
            self._merge(step, loss, 1)
        while len(self._sums) > _POINTS:
            finer, self._sums = self._sums, {}
            self._stride *= 2
            for first, (total, count) in finer.items():
                self._merge(first, total, count)

    def points(self) -> list[tuple[int, float]]:
        return sorted((step, total / count) for step, (total, count) in self._sums.items())

    def _merge(self, step: int, total: float, count: int) -> None:
        first = step - step % self._stride
        before = self._sums.get(first, _LossSum(0.0, 0))
        self._sums[first] = _LossSum(before.total + total, before.steps + count)


class Overview:
    """The jobs, queues, pods, losses and events that one frame of `podyard top` shows."""

    def __init__(self) -> None:
        #: Running jobs, largest first, and then waiting ones; at most one page of each.
        self.jobs: list[JobStatus] = []
        self.queues: list[QueueStatus] = []
        self.pods: list[PodStatistics] = []
        self.hosts: list[MappedHost] = []
        self.curves: dict[str, LossCurve] = {}
        self.events: deque[dict[str, Any]] = deque(maxlen=_EVENTS)
        self._next_events = Events(recent=_RECORDS)

    async def refresh(self, client: AsyncClient) -> None:
        running = await client.request("jobs", Jobs(states=("running",)), JobList)
        waiting = await client.request("jobs", Jobs(states=("pending", "paused")), JobList)
        self.jobs = [*sorted(running.jobs, key=lambda job: -job.devices), *waiting.jobs]
        self.queues = await client.queues()
        self.pods, self.hosts = await read_map(client)
        drawn = [job for job in self.jobs if "loss" in job.metrics][:CURVES]
        self.curves = {job.job_id: self.curves.get(job.job_id) or LossCurve() for job in drawn}
        for job in drawn:
            await self._extend(client, job)
        async for page in pages(client, "events", self._next_events, EventPage, at_most=_PAGES):
            for group in page.groups:
                heading = {"time": group.time, "service": group.service}
                self.events += (heading | event for event in group.events if headline(event))
            self._next_events = Events(cursor=page.cursor)

    async def _extend(self, client: AsyncClient, job: JobStatus) -> None:
        curve = self.curves[job.job_id]
        async for page in pages(
            client, "history", History(job.job_id, curve.cursor), HistoryPage, at_most=_PAGES
        ):
            for row in page.rows:
                curve.add(row.step, row.metrics.get("loss"))
            curve.cursor = page.cursor
        curve.add(job.step, job.metrics["loss"])  # A long history takes several looks.


async def read_map(client: AsyncClient) -> tuple[list[PodStatistics], list[MappedHost]]:
    pods: list[PodStatistics] = []
    hosts: list[MappedHost] = []
    async for page in pages(client, "map", GetMap(0), MapPage):
        pods += page.pods
        hosts += page.hosts
    return pods, hosts
