"""All that the command line does, as coroutines."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncIterator, Iterable
from datetime import date
from pathlib import Path
from typing import TYPE_CHECKING, Any, overload

import msgspec
from nats.aio.msg import Msg

from podyard.client import many_jobs
from podyard.client.debugging import Looker
from podyard.client.finding import JobStatus as JobStatus
from podyard.client.paging import pages
from podyard.client.partitions import merge_partitions, merge_stages
from podyard.comparing import Mode
from podyard.errors import PodyardError
from podyard_proto import host_verbs, job_verbs, storage_verbs, subjects
from podyard_proto.accounting import Usage, UsagePage, UsageRow
from podyard_proto.host_verbs import HostStatus
from podyard_proto.output import Line, Partition, Partitions, Stage
from podyard_proto.parsing import parse_duration
from podyard_proto.provisioning import PodList, Pods, PodStatus, SourceStatus
from podyard_proto.states import ENDED
from podyard_shared.bus.connection import BUS_ERRORS

if TYPE_CHECKING:
    from podyard.client.fetching import Fetched, OnProgress
    from podyard.client.job_files import JobFiles
#: Jobs outlive an outage of the control plane, so following one waits this long for it.
OUTAGE_S = 300.0
POLL_S = 0.2
_HOSTS_POLL_S = 0.5
#: Workers tell of their partitions once a second.
_PARTITIONS_S = 3.0


class AsyncClient(Looker):
    """A connection to a cluster, with a coroutine for each thing that a user can ask.

    The cluster is `url`, else `PODYARD_URL`, else the local one in the default folder. A job is
    given by its id, a unique prefix of that, or its name.
    """

    async def queues(self) -> list[job_verbs.QueueStatus]:
        return list((await self.request("queue", job_verbs.Queues(), job_verbs.QueueList)).queues)

    async def usage(self, since: date | None = None, until: date | None = None) -> list[UsageRow]:
        """Device-hours and cost by user and queue, over whole days of UTC, both ends included."""
        first, last = (max(0, (d - date(1970, 1, 1)).days) if d else None for d in (since, until))
        found = pages(self, "usage", Usage(first or 0, last, 0), UsagePage)
        return [row async for page in found for row in page.rows]

    async def cancel(self, job_id: str) -> JobStatus:
        request = job_verbs.Cancel(await self.resolve(job_id))
        return await self.request("cancel", request, JobStatus)

    async def pause(self, job_id: str) -> JobStatus:
        request = job_verbs.Pause(await self.resolve(job_id))
        return await self.request("pause", request, JobStatus)

    async def resume(self, job_id: str) -> JobStatus:
        request = job_verbs.Resume(await self.resolve(job_id))
        return await self.request("resume", request, JobStatus)

    async def scale(self, job_id: str, workers: int) -> JobStatus:
        request = job_verbs.Scale(await self.resolve(job_id), workers)
        return await self.request("scale", request, JobStatus)

    async def steer(self, order: many_jobs.Order, jobs: str | Iterable[str]) -> many_jobs.Steered:
        """Cancel, pause or resume several jobs or sweeps. One that refuses stops no other."""
        return await many_jobs.steer(self, order, [jobs] if isinstance(jobs, str) else jobs)

    async def compare(
        self, jobs: str | Iterable[str], metric: str | None = None, mode: Mode | None = None
    ) -> list[dict[str, Any]]:
        """A row for each job, best first, with its `job_id`, `params`, `differs` and `metrics`."""
        return await many_jobs.compare(self, jobs, metric, mode)

    async def jobs(self) -> list[JobStatus]:
        """The user's jobs, oldest first."""
        found = pages(self, "jobs", job_verbs.Jobs(0), job_verbs.JobList)
        jobs = {job.job_id: job async for page in found for job in page.jobs}
        in_order = sorted(jobs.values(), key=lambda job: job.submitted_at)
        return [JobStatus(**msgspec.structs.asdict(job)) for job in in_order]

    async def hosts(self) -> list[HostStatus]:
        found = pages(self, "hosts", host_verbs.Hosts(0), host_verbs.HostList)
        return [host async for page in found for host in page.hosts]

    async def pods(self) -> list[PodStatus]:
        """The pods that the provisioner has asked for and not yet seen deleted."""
        return [pod async for page in pages(self, "pods", Pods(0), PodList) for pod in page.pods]

    async def sources(self) -> list[SourceStatus]:
        """The sources of pods, each with what keeps it from making more."""
        return list((await self.request("pods", Pods(0), PodList)).sources)

    async def cordon(
        self, host: str, wait: bool = False, timeout: float | str | None = None
    ) -> HostStatus:
        """Give a host no new jobs, while its own finish. `wait` and `timeout` are as in `drain`."""
        seconds = None if timeout is None else parse_duration(timeout)
        request = host_verbs.Cordon(_id(host, "host name"), self.user)
        status = await self.request("cordon", request, HostStatus, user=subjects.ADMIN)
        return await self._until_empty(status, seconds) if wait else status

    async def drain(
        self, host: str, wait: bool = False, timeout: float | str | None = None
    ) -> HostStatus:
        """Move the jobs off a host, and give it no more. With `wait`, return once it is empty.

        Raises `TimeoutError` after `timeout`, and leaves the host drained.
        """
        seconds = None if timeout is None else parse_duration(timeout)
        status = await self.request("drain", host_verbs.Drain(_id(host, "host name")), HostStatus)
        return await self._until_empty(status, seconds) if wait else status

    async def _until_empty(self, host: HostStatus, seconds: float | None) -> HostStatus:
        deadline = None if seconds is None else time.monotonic() + seconds
        while host.jobs:
            if host.state == "ready" and not host.cordoned:
                raise PodyardError(f"{host.host} was undrained before it was empty", "conflict")
            if deadline is not None and time.monotonic() >= deadline:
                raise TimeoutError(f"{host.host} still holds {', '.join(host.jobs)}")
            await asyncio.sleep(_HOSTS_POLL_S)
            found = (other for other in await self.hosts() if other.host == host.host)
            # Only an empty host is ever forgotten.
            host = next(found, msgspec.structs.replace(host, state="lost", jobs=()))
        return host

    async def undrain(self, host: str) -> HostStatus:
        return await self.request("undrain", host_verbs.Undrain(_id(host, "host name")), HostStatus)

    @overload
    async def wait(self, id_or_ids: str, timeout: float | str | None = None) -> JobStatus: ...  # type: ignore[overload-overlap]
    @overload
    async def wait(
        self, id_or_ids: Iterable[str], timeout: float | str | None = None
    ) -> list[JobStatus]: ...
    async def wait(
        self, id_or_ids: str | Iterable[str], timeout: float | str | None = None
    ) -> JobStatus | list[JobStatus]:
        """The final status of a job, or a list for several or a sweep, however they ended.

        Raises `TimeoutError` after `timeout`, and leaves the jobs running.
        """
        given = [id_or_ids] if isinstance(id_or_ids, str) else id_or_ids
        named = [await self.find(job) for job in given]
        ids = [job_id for one in named for job_id in one.job_ids]
        seconds = None if timeout is None else parse_duration(timeout)
        await self.bus()
        now = asyncio.get_running_loop().time()
        deadline = None if seconds is None else now + seconds
        found: dict[str, JobStatus] = {}
        try:
            # One look at each comes first: a wrong id is told at once, and so is an ended job.
            async with asyncio.timeout_at(deadline and max(deadline, now + 2)):
                for job_id in ids:
                    found[job_id] = await self._patient_status(job_id)
            async with asyncio.timeout_at(deadline):
                for job_id in ids:
                    if found[job_id].state not in ENDED:
                        async for status in self.watch(job_id):
                            found[job_id] = status
        except TimeoutError:
            late = [i for i in ids if i not in found or found[i].state not in ENDED]
            more = f" and {len(late) - 10} more" if len(late) > 10 else ""
            raise TimeoutError(f"timed out waiting for {', '.join(late[:10])}{more}") from None
        is_one = isinstance(id_or_ids, str) and not named[0].sweep
        return found[ids[0]] if is_one else [found[i] for i in ids]

    async def watch(self, job_id: str, interval: float = 2.0) -> AsyncIterator[JobStatus]:
        """The status at each change of state, and every `interval` seconds, up to the final one."""
        job_id, changed = await self.resolve(job_id), asyncio.Event()

        async def on_change(_: Msg) -> None:
            changed.set()

        subject = subjects.job(self.user, job_id)
        subscription = await (await self.bus()).subscribe(subject, cb=on_change)
        try:
            while True:
                changed.clear()
                status = await self._patient_status(job_id)
                yield status
                if status.state in ENDED:
                    return
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(interval):
                        await changed.wait()
        finally:
            with contextlib.suppress(*BUS_ERRORS):
                await subscription.unsubscribe()

    async def logs(self, job_id: str, follow: bool = False) -> AsyncIterator[Line]:
        """What the job has printed; with `follow`, until it ends."""
        async for lines in self.log_pages(job_id, follow):
            for line in lines:
                yield line

    async def log_pages(self, job_id: str, follow: bool = False) -> AsyncIterator[tuple[Line, ...]]:
        """The same lines as `logs` gives, many at a time."""
        job_id, cursor = await self.resolve(job_id), 0
        patience = OUTAGE_S if follow else None
        while True:
            ended = not follow or await self._has_ended(job_id)
            request = storage_verbs.Logs(job_id, cursor)
            async for page in pages(self, "logs", request, storage_verbs.LogPage, timeout=patience):
                yield page.lines
                cursor = page.cursor
            if ended:
                if cursor == 0:
                    await self.status(job_id)  # Tells a wrong id from a silent job.
                return
            await asyncio.sleep(POLL_S)

    async def history(self, job_id: str) -> list[dict[str, Any]]:
        """A row for each finished step, with its `step`, `time`, `generation` and `metrics`.

        Steps that a restart has undone are left out until they are taken again.
        """
        rows: dict[int, dict[str, Any]] = {}
        request = storage_verbs.History(job_id := await self.resolve(job_id), 0)
        async for page in pages(self, "history", request, storage_verbs.HistoryPage):
            for row in page.rows:
                known = rows.get(row.step)
                if known is None or row.generation > known["generation"]:
                    rows[row.step] = msgspec.structs.asdict(row)
                elif row.generation == known["generation"]:
                    known["metrics"] |= row.metrics
        if not rows:
            await self.status(job_id)
            return []
        _, last_step = max((row["generation"], step) for step, row in rows.items())
        return [rows[step] for step in sorted(rows) if step <= last_step]

    async def files(
        self, job_id: str, *, checkpoint: bool = False, best: bool = False
    ) -> "JobFiles":
        """The job's outputs, or its newest or `best` checkpoint, as files to list and to read."""
        from podyard.client.job_files import JobFiles

        return await JobFiles.open(self, await self.resolve(job_id), checkpoint, best)

    async def fetch(
        self,
        job_id: str,
        path: str | None = None,
        to: str | os.PathLike[str] | None = None,
        *,
        checkpoint: bool = False,
        best: bool = False,
        on_progress: "OnProgress | None" = None,
    ) -> "Fetched":
        """Copy the job's outputs, or its checkpoint, into a folder. Calling it again resumes."""
        from podyard.client.fetching import fetch

        job_id = await self.resolve(job_id)
        folder = Path(job_id if to is None else to).expanduser().absolute()
        return await fetch(
            await self.files(job_id, checkpoint=checkpoint, best=best), path, folder, on_progress
        )

    async def partitions(self, job_id: str) -> list[Partition]:
        """The partitions of a running job's batch in progress, and of the batch before."""
        return merge_partitions(await self._tracked(job_id))

    async def stages(self, job_id: str) -> list[Stage]:
        """What each stage of a running pipeline is doing, as its workers tell."""
        return merge_stages(await self._tracked(job_id))

    async def _tracked(self, job_id: str) -> list[Partitions]:
        """Listen until each of a job's workers has reported its partitions, or time is up."""
        status = await self.status(job_id)
        job_id, workers = status.job_id, len(status.workers)
        heard: dict[str, Partitions] = {}
        subscription = await (await self.bus()).subscribe(subjects.partitions(self.user, job_id))
        try:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PARTITIONS_S):
                    while len(heard) < workers:
                        message = await subscription.next_msg(None)
                        told = msgspec.json.decode(message.data, type=Partitions)
                        heard[told.host] = told
        finally:
            with contextlib.suppress(*BUS_ERRORS):
                await subscription.unsubscribe()
        return [heard[host] for host in sorted(heard)]

    async def events(
        self, job_id: str | None = None, follow: bool = False
    ) -> AsyncIterator[dict[str, Any]]:
        """What happened to hosts and to the user's jobs, or to one job, oldest first.

        A reader that falls behind what the cluster keeps gets an event of the type `EventsMissed`.
        """
        async for events in self.event_pages(job_id, follow):
            for event in events:
                yield event

    async def event_pages(
        self, job_id: str | None = None, follow: bool = False
    ) -> AsyncIterator[list[dict[str, Any]]]:
        """The same events as `events` gives, many at a time."""
        if job_id:
            job_id = (await self.status(job_id)).job_id
        request = storage_verbs.Events(job_id)
        patience = OUTAGE_S if follow else None
        while True:
            found = pages(self, "events", request, storage_verbs.EventPage, timeout=patience)
            async for page in found:
                yield [_missed(service) for service in page.missed] + [
                    {"time": group.time, "service": group.service, **event}
                    for group in page.groups
                    for event in group.events
                ]
                request = storage_verbs.Events(job_id, page.cursor)
            if not follow:
                return
            await asyncio.sleep(POLL_S)

    async def _patient_status(self, job_id: str) -> JobStatus:
        return await self.request("status", job_verbs.Status(job_id), JobStatus, OUTAGE_S)

    async def _has_ended(self, job_id: str) -> bool:
        try:
            return (await self._patient_status(job_id)).state in ENDED
        except PodyardError as error:
            if error.code != "not_found":
                raise
            return True  # Its output may outlive the scheduler's memory of it.


def _missed(service: str) -> dict[str, Any]:
    reason = f"the {service} log no longer reaches back to the last event that was read"
    return {"time": time.time(), "service": service, "type": "EventsMissed", "reason": reason}


def _id(name: str, what: str = "job id") -> str:
    return subjects.token(name, what)
