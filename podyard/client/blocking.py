"""`AsyncClient` for ordinary code. It has a loop of its own, so it works inside a notebook's."""

import asyncio
import os
import threading
import weakref
from collections.abc import AsyncIterator, Coroutine, Iterable, Iterator, Mapping, Sequence
from datetime import date
from typing import TYPE_CHECKING, Any, Self, TypeVar, overload

from podyard.client.asynchronous import AsyncClient, JobStatus
from podyard.client.debugging import ExecResult, FetchedProfile, OnOutput
from podyard.client.many_jobs import Order, Steered
from podyard.comparing import Mode
from podyard.errors import PodyardError
from podyard_proto.accounting import UsageRow
from podyard_proto.base import Message
from podyard_proto.debug_verbs import StackGroups
from podyard_proto.feed import EndedPage
from podyard_proto.host_verbs import HostStatus
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import Estimate, QueueStatus
from podyard_proto.output import Line, Partition, Stage
from podyard_proto.provisioning import PodStatus, SourceStatus
from podyard_proto.search_verbs import Curve, Found, Listed, SearchPage
from podyard_proto.storage_verbs import TailPage
from podyard_shared import bus

if TYPE_CHECKING:
    from podyard.client.fetching import Fetched, OnProgress
    from podyard.client.job_files import JobFile
    from podyard.job_file import JobSource
    from podyard.sweeps import Grid

T = TypeVar("T")
M = TypeVar("M", bound=Message)


class Client:
    """A connection to a cluster, with a blocking method for each thing that a user can ask.

    The cluster is `url`, else `PODYARD_URL`, else the local one in the default folder. Bad input
    raises `InvalidInput`, and any other failed request `PodyardError`.
    """

    def __init__(
        self, url: str | None = None, *, user: str | None = None, timeout: float | str = 30.0
    ) -> None:
        self._client = AsyncClient(url, user=user, timeout=timeout)
        self.user = self._client.user
        self._loop = asyncio.new_event_loop()
        thread = threading.Thread(
            target=_serve, args=(self._loop, self._client), name="podyard-client", daemon=True
        )
        thread.start()
        self._stop = weakref.finalize(self, _stop, self._loop, thread)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._stop()

    def request(
        self, verb: str, message: Message, reply_type: type[M], timeout: float | None = None
    ) -> M:
        return self._run(self._client.request(verb, message, reply_type, timeout))

    def submit(
        self,
        spec_or_path: "JobSource",
        params: Mapping[str, Any] | None = None,
        request_id: str | None = None,
        *,
        ship: bool = True,
    ) -> str:
        """Ship the job's folder and return its id. The same `request_id` gives the same job."""
        return self._run(self._client.submit(spec_or_path, params, request_id, ship=ship))

    def estimate(
        self, spec_or_path: "JobSource", params: Mapping[str, Any] | None = None
    ) -> Estimate:
        """When the job would start if it were submitted now. Nothing is shipped or stored."""
        return self._run(self._client.estimate(spec_or_path, params))

    def sweep(
        self,
        spec_or_path: "JobSource",
        grid: "Grid",
        overrides: Iterable[str] = (),
        request_id: str | None = None,
        *,
        ship: bool = True,
    ) -> Found:
        """Submit a job for each combination, as of `{"params.lr": [0.1, 0.01], "seed": [0, 1]}`."""
        return self._run(self._client.sweep(spec_or_path, grid, overrides, request_id, ship=ship))

    def rerun(
        self,
        job: str,
        overrides: Iterable[str] = (),
        request_id: str | None = None,
        *,
        resume: bool = False,
    ) -> str:
        """Submit a job's code and spec again; with `resume`, from its last checkpoint."""
        return self._run(self._client.rerun(job, overrides, request_id, resume=resume))

    def spec(self, job: str) -> JobSpec:
        return self._run(self._client.spec(job))

    def steer(self, order: Order, jobs: str | Iterable[str]) -> Steered:
        """Cancel, pause or resume several jobs or sweeps."""
        return self._run(self._client.steer(order, jobs))

    def compare(
        self, jobs: str | Iterable[str], metric: str | None = None, mode: Mode | None = None
    ) -> list[dict[str, Any]]:
        """A row for each job, best first, with its `job_id`, `params`, `differs` and `metrics`."""
        return self._run(self._client.compare(jobs, metric, mode))

    def queues(self) -> list[QueueStatus]:
        return self._run(self._client.queues())

    def usage(self, since: date | None = None, until: date | None = None) -> list[UsageRow]:
        return self._run(self._client.usage(since, until))

    def status(self, job_id: str) -> JobStatus:
        return self._run(self._client.status(job_id))

    def cancel(self, job_id: str) -> JobStatus:
        return self._run(self._client.cancel(job_id))

    def pause(self, job_id: str) -> JobStatus:
        return self._run(self._client.pause(job_id))

    def resume(self, job_id: str) -> JobStatus:
        return self._run(self._client.resume(job_id))

    def scale(self, job_id: str, workers: int) -> JobStatus:
        return self._run(self._client.scale(job_id, workers))

    def jobs(self) -> list[JobStatus]:
        return self._run(self._client.jobs())

    def resolve(self, job: str) -> str:
        """The id of a job that is given by its id, a unique prefix of that, or its name."""
        return self._run(self._client.resolve(job))

    def resolve_all(self, jobs: str | Iterable[str]) -> list[str]:
        """As `resolve`, for several. A sweep's id stands for its jobs."""
        return self._run(self._client.resolve_all(jobs))

    def search(self, text: str = "", **options: Any) -> SearchPage:
        """One page of the jobs that match; see `AsyncClient.search` for the options."""
        return self._run(self._client.search(text, **options))

    def ended(self, cursor: int = 0) -> EndedPage:
        return self._run(self._client.ended(cursor))

    def search_all(self, text: str = "", **options: Any) -> Iterator[Listed]:
        return self._iterate(self._client.search_all(text, **options))

    def tail(self, job: str, lines: int = 200, **options: Any) -> TailPage:
        """About the last `lines` of a job's log, however long that is."""
        return self._run(self._client.tail(job, lines, **options))

    def curve(
        self,
        job: str,
        metric: str = "loss",
        points: int = 1000,
        *,
        first_step: int = 0,
        last_step: int | None = None,
    ) -> Curve:
        """A metric's `steps` and `values`, thinned to at most `points` so that spikes survive."""
        call = self._client.curve(job, metric, points, first_step=first_step, last_step=last_step)
        return self._run(call)

    def hosts(self) -> list[HostStatus]:
        return self._run(self._client.hosts())

    def pods(self) -> list[PodStatus]:
        return self._run(self._client.pods())

    def sources(self) -> list[SourceStatus]:
        return self._run(self._client.sources())

    def cordon(
        self, host: str, wait: bool = False, timeout: float | str | None = None
    ) -> HostStatus:
        return self._run(self._client.cordon(host, wait, timeout))

    def drain(
        self, host: str, wait: bool = False, timeout: float | str | None = None
    ) -> HostStatus:
        return self._run(self._client.drain(host, wait, timeout))

    def undrain(self, host: str) -> HostStatus:
        return self._run(self._client.undrain(host))

    @overload
    def wait(self, id_or_ids: str, timeout: float | str | None = None) -> JobStatus: ...  # type: ignore[overload-overlap]
    @overload
    def wait(
        self, id_or_ids: Iterable[str], timeout: float | str | None = None
    ) -> list[JobStatus]: ...
    def wait(
        self, id_or_ids: str | Iterable[str], timeout: float | str | None = None
    ) -> JobStatus | list[JobStatus]:
        """The final status of a job, or of each of several. Raises `TimeoutError` if late."""
        return self._run(self._client.wait(id_or_ids, timeout))

    def history(self, job_id: str) -> list[dict[str, Any]]:
        """A row for each finished step, with its `step`, `time`, `generation` and `metrics`."""
        return self._run(self._client.history(job_id))

    def files(
        self, job_id: str, *, checkpoint: bool = False, best: bool = False
    ) -> list["JobFile"]:
        """All the job's outputs, or the files of its newest or `best` checkpoint."""
        return self._run(self._client.files(job_id, checkpoint=checkpoint, best=best)).under(None)

    def fetch(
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
        return self._run(
            self._client.fetch(
                job_id, path, to, checkpoint=checkpoint, best=best, on_progress=on_progress
            )
        )

    def stacks(self, job: str) -> StackGroups:
        """What each thread of each rank is doing, grouped where they are alike."""
        return self._run(self._client.stacks(job))

    def profile(
        self,
        job: str,
        steps: int = 3,
        to: str | os.PathLike[str] | None = None,
        *,
        rank: int | None = None,
        timeout: float | str = "15m",
    ) -> FetchedProfile:
        """Record JAX's trace of the next steps, on every rank or one, and copy it into a folder."""
        return self._run(self._client.profile(job, steps, to, rank=rank, timeout=timeout))

    def exec(
        self, job: str, command: Sequence[str], *, rank: int = 0, on_output: OnOutput | None = None
    ) -> ExecResult:
        """Run a command in the folder and environment of a worker, and wait for its end."""
        return self._run(self._client.exec(job, command, rank=rank, on_output=on_output))

    def partitions(self, job_id: str) -> list[Partition]:
        """The partitions of a running job's batch in progress, and of the batch before."""
        return self._run(self._client.partitions(job_id))

    def stages(self, job_id: str) -> list[Stage]:
        """What each stage of a running pipeline is doing, as its workers tell."""
        return self._run(self._client.stages(job_id))

    def watch(self, job_id: str, interval: float = 2.0) -> Iterator[JobStatus]:
        return self._iterate(self._client.watch(job_id, interval))

    def logs(self, job_id: str, follow: bool = False) -> Iterator[Line]:
        # Crossing threads costs far more than reading a line, so a whole page crosses at once.
        pages = self._iterate(self._client.log_pages(job_id, follow))
        return (line for page in pages for line in page)

    def events(self, job_id: str | None = None, follow: bool = False) -> Iterator[dict[str, Any]]:
        pages = self._iterate(self._client.event_pages(job_id, follow))
        return (event for page in pages for event in page)

    def _run(self, call: Coroutine[Any, Any, T]) -> T:
        if not self._stop.alive:
            call.close()
            raise PodyardError("the client is closed", "closed")
        future = asyncio.run_coroutine_threadsafe(call, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.

    def _iterate(self, items: AsyncIterator[T]) -> Iterator[T]:
        async def take() -> T | None:
            return await anext(items, None)

        while (item := self._run(take())) is not None:
            yield item


def _serve(loop: asyncio.AbstractEventLoop, client: AsyncClient) -> None:
    async def tidy() -> None:
        await client.close()
        await bus.cancel(*asyncio.all_tasks() - {asyncio.current_task()})
        await loop.shutdown_asyncgens()

    loop.run_forever()
    loop.run_until_complete(tidy())
    loop.close()


def _stop(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    loop.call_soon_threadsafe(loop.stop)
    if thread is not threading.current_thread():
        thread.join(timeout=5)
