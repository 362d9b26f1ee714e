"""The executor's main loop: it follows membership's desired state, and sends heartbeats."""

import asyncio
import contextlib
import fcntl
import logging
import secrets
import shutil
import signal
from asyncio import StreamReader, StreamWriter
from collections.abc import Iterator
from pathlib import Path

import msgspec
from nats.aio.client import Client
from nats.aio.msg import Msg
from prometheus_client import Metric
from prometheus_client.core import GaugeMetricFamily

from podyard_executor import hardware, metrics
from podyard_executor.common import peers, sample_cache
from podyard_executor.common.protocol import Context, ShareRequest
from podyard_executor.debugging.server import InsideServer
from podyard_executor.job import memory
from podyard_executor.job.hosted import HostedJob, HostResources
from podyard_executor.job.outcome_store import Outcomes
from podyard_executor.job.worker_handle import LONGEST_SAVE_S
from podyard_executor.processes import os_user
from podyard_executor.settings import ExecutorSettings
from podyard_executor.workspace.file_server import FileServer
from podyard_proto import subjects
from podyard_proto.hosts import Desired, Heartbeat
from podyard_proto.parsing import InvalidInput, format_duration
from podyard_shared import bus
from podyard_shared.bus.login import Login
from podyard_shared.bus.pieces import Joiner
from podyard_shared.daemon import monitoring, process

log = logging.getLogger(__name__)

# The time between heartbeats until membership first answers, and so names the real interval.
_UNANSWERED_INTERVAL_S = 0.1
# How long an exiting executor waits for its jobs to clean up.
_CLOSE_S = 10.0
# How long an executor that is leaving waits, after a save, for what comes next: the order to write
# a snapshot, or the commit of a checkpoint.
_AFTER_SAVING_S = 5.0


def run(settings: ExecutorSettings) -> int:
    """Serve until SIGINT, or until SIGTERM has drained the host; return the exit code."""

    async def serve() -> None:
        login = Login.read(settings.url)
        if settings.worker_user:
            os_user.assume(settings.worker_user, Path(settings.dir).absolute())
        agent, stop, loop = Agent(settings, login), asyncio.Event(), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, stop.set)
        loop.add_signal_handler(signal.SIGTERM, agent.leave, "its executor was sent SIGTERM")
        await agent.serve(stop)

    return process.main(settings.name, serve)


class Agent:
    """The executor of one host.

    It keeps a `HostedJob` for each assignment in the newest desired state, and reports them all in
    each heartbeat. It also serves their snapshots to peers, and drains the host when told to leave.
    """

    def __init__(self, settings: ExecutorSettings, login: Login) -> None:
        self._settings, self._login = settings, login
        self._hardware = hardware.discover(settings)
        self._root = Path(settings.dir).absolute()
        #: Differs for each run of the executor, so that membership can tell a restart.
        self._boot = secrets.token_hex(8)
        self._jobs: dict[str, HostedJob] = {}
        self._outcomes = Outcomes(self._root / "outcomes")
        self._desired: Desired | None = None
        self._joiner = Joiner()
        self._client: Client | None = None
        #: Set to send a heartbeat now, without waiting for the interval.
        self._changed = asyncio.Event()
        self._metrics_address = ""
        #: Why the executor is about to exit; empty while it is not.
        self._leaving = ""
        self._told_to_leave = asyncio.Event()
        #: An exception that is set on this ends the executor.
        self._crash: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def leave(self, reason: str) -> None:
        """Start to drain the host, after which the executor exits."""
        self._leaving = self._leaving or reason
        self._told_to_leave.set()
        self._changed.set()

    async def serve(self, stop: asyncio.Event) -> None:
        """Run until `stop` is set or the host has drained, and then remove every job."""
        async with contextlib.AsyncExitStack() as stack:
            stack.enter_context(self._lock_folder())
            try:
                await process.race(self._connect_and_run(stack), self._drain(), stop.wait())
            finally:
                self._desired = None
                for job in self._jobs.values():
                    job.close()
                if tasks := [job.task for job in self._jobs.values()]:
                    await asyncio.wait(tasks, timeout=_CLOSE_S)

    async def _connect_and_run(self, stack: contextlib.AsyncExitStack) -> None:
        settings, closed = self._settings, asyncio.Event()
        registry = monitoring.new_registry(self._metrics)
        http = await monitoring.serve(settings.http, registry, self._health_problem)
        stack.callback(http.close)
        self._metrics_address = monitoring.address_of(http, self._hardware.info.address)
        server = await peers.serve(self._hardware.info.address, self._context_of, self._write_share)
        stack.callback(server.close)
        client = self._client = await bus.connect(
            self._login,
            name=settings.name,
            timeout=process.CONNECT_TIMEOUT_S,
            on_reconnect=self._changed.set,
            on_close=closed.set,
            on_denied=self._on_denied,
        )
        stack.push_async_callback(bus.close, client)
        await self._claim_name(client)
        await self._hardware.prepare()
        desired = await client.subscribe(subjects.desired(settings.name), cb=self._on_desired)
        try:
            await process.race(
                self._send_heartbeats(client, server.sockets[0].getsockname()[1]),
                self._hardware.watch(client, self.leave),
                FileServer(client, settings.name).serve(),
                InsideServer(
                    client, settings.name, self._root, lambda i: self._jobs.get(i)
                ).serve(),
                memory.watch(lambda: list(self._jobs.values()), self._hardware.info.memory_gb),
                asyncio.wait_for(self._crash, None),
                closed.wait(),
            )
        finally:
            with contextlib.suppress(*bus.BUS_ERRORS):
                await desired.unsubscribe()
        raise bus.Unreachable(f"the server closed the connection: {client.last_error}")

    @contextlib.contextmanager
    def _lock_folder(self) -> Iterator[None]:
        """Keep other executors out of this one's folder."""
        try:
            self._root.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = (self._root / "executor.lock").open("w")
        except OSError as error:
            raise InvalidInput(f"cannot use the folder {self._root}: {error.strerror}") from None
        with lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InvalidInput(f"another executor is using {self._root}") from None
            # An executor that was killed leaves its jobs' folders behind.
            shutil.rmtree(self._root / "jobs", ignore_errors=True)
            yield

    async def _claim_name(self, client: Client) -> None:
        """Refuse a name that is in use, then answer the pings that prove this host alive."""

        async def pong(message: Msg) -> None:
            if message.reply.startswith(("_INBOX.", "_R_.")):
                await client.publish(message.reply, b"")

        subject = subjects.ping(self._settings.name)
        with contextlib.suppress(*bus.BUS_ERRORS):
            await client.request(subject, b"", timeout=1)
            raise InvalidInput(f"an executor named {self._settings.name} is already running")
        await client.subscribe(subject, cb=pong)

    async def _send_heartbeats(self, client: Client, peer_port: int) -> None:
        while True:
            self._changed.clear()
            jobs, desired = list(self._jobs.values()), self._desired
            reports = [job.report() for job in jobs]
            for job, report in zip(jobs, reports, strict=True):
                if not job.closing:
                    self._outcomes.keep(report)
            heartbeat = Heartbeat(
                boot=self._boot,
                info=self._hardware.info,
                peer_port=peer_port,
                metrics_address=self._metrics_address,
                measured=self._hardware.measured,
                version=desired.version if desired else 0,
                leaving=self._leaving,
                fault=next(filter(None, (job.fault() for job in jobs)), ""),
                jobs=self._outcomes.complete(reports),
            )
            await bus.send(client, subjects.heartbeat(self._settings.name), heartbeat)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(
                    desired.heartbeat_interval if desired else _UNANSWERED_INTERVAL_S
                ):
                    await self._changed.wait()

    async def _on_desired(self, message: Msg) -> None:
        if (data := self._joiner.add(message)) is None:
            return
        try:
            desired = msgspec.json.decode(data, type=Desired)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            log.warning("bad desired state", extra={"error": str(error)})
            return
        if desired.boot == self._boot and desired.version >= (self._desired or desired).version:
            self._desired = desired
            self._hardware.order_measurement(desired.measurement)
            self._reconcile()

    def _reconcile(self) -> None:
        """Add, update and close jobs until they match the desired state."""
        self._changed.set()
        if self._desired is None or self._client is None:
            return
        wanted = {assignment.job_id: assignment for assignment in self._desired.assignments}
        for job_id in self._jobs.keys() - wanted.keys():
            self._jobs[job_id].close()
        self._outcomes.forget_all_but(wanted)
        host = HostResources(
            self._client,
            self._hardware,
            self._root,
            self._changed.set,
            self._wait_for_closing_workers,
            self._outcomes,
        )
        for job_id, assignment in wanted.items():
            if (job := self._jobs.get(job_id)) is None:
                job = self._jobs[job_id] = HostedJob(host, assignment)
                job.task.add_done_callback(self._on_job_gone)
            # A job that is closing is created anew once it has gone.
            elif not job.closing:
                job.follow(assignment)

    def _on_denied(self, subject: str) -> None:
        """The bus refused a message. If that was a heartbeat, the executor is of no use."""
        name = self._settings.name
        if subject == subjects.heartbeat(name).lower() and not self._crash.done():
            why = f"these credentials are not those of the host {name}; check --name"
            self._crash.set_exception(InvalidInput(why))

    def _on_job_gone(self, task: asyncio.Task[None]) -> None:
        self._jobs = {job_id: job for job_id, job in self._jobs.items() if job.task is not task}
        if not task.cancelled() and (error := task.exception()) and not self._crash.done():
            # Exit, because membership can replace a lost host, but not a silently broken one.
            self._crash.set_exception(error)
        else:
            self._reconcile()

    async def _wait_for_closing_workers(self) -> None:
        """Wait for those that have the chips: a job that is closing, or a measurement."""
        while self._hardware.is_measuring or any(
            job.closing and job.holds_chips for job in self._jobs.values()
        ):
            await asyncio.sleep(0.01)

    async def _drain(self) -> None:
        """Wait until the executor is told to leave, and then until its jobs are gone.

        Membership moves the jobs away. In case it is slow or out of reach, the executor stops
        commands itself at once, and programs when half of the grace has passed. It outstays the
        grace while a job is being saved, since the host's peers may all be leaving too.
        """
        await self._told_to_leave.wait()
        grace, loop = self._settings.drain_grace, asyncio.get_running_loop()
        log.info("draining", extra={"reason": self._leaving, "grace": format_duration(grace)})
        deadline = loop.time() + grace
        stays_until = deadline
        while self._jobs and loop.time() < min(stays_until, deadline + LONGEST_SAVE_S):
            for job in self._jobs.values():
                if job.is_saving:
                    stays_until = max(stays_until, loop.time() + _AFTER_SAVING_S)
                is_command = job.assignment.spec.command is not None
                if job.worker and (is_command or deadline - loop.time() < grace / 2):
                    job.worker.end("stop", store=True)
            await asyncio.sleep(0.02)

    def _context_of(self, job_id: str) -> Context | None:
        job = self._jobs.get(job_id)
        return job.lend() if job and not job.closing else None

    async def _write_share(
        self, job_id: str, request: ShareRequest, reader: StreamReader, writer: StreamWriter
    ) -> None:
        await self._jobs[job_id].saver.write_share(request, reader, writer)

    def _health_problem(self) -> str:
        """Why /healthz fails; empty if the executor is healthy."""
        if not (self._client and self._client.is_connected):
            return "not connected to the bus"
        return "" if self._desired else "not yet known to membership"

    def _metrics(self) -> Iterator[Metric]:
        workers = GaugeMetricFamily("podyard_host_workers", "Live workers.", labels=["host"])
        workers.add_metric([self._settings.name], sum(j.working for j in self._jobs.values()))
        yield workers
        caches = {job_id: job.cache_fd for job_id, job in self._jobs.items() if job.cache_fd}
        yield from sample_cache.metrics(self._settings.name, caches)
        yield from metrics.of_jobs({i: j.progress for i, j in self._jobs.items() if j.progress})
        yield from self._hardware.metrics()
