"""One job on this host: it follows its assignment, and reports what is really there."""

import asyncio
import contextlib
import errno
import logging
import os
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace
from nats.aio.client import Client

from podyard_executor.common import sample_cache, snapshot_slots
from podyard_executor.common.protocol import Context, Launch, Loaded, WorkerProgress
from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.hardware import Hardware
from podyard_executor.job import snapshot_mirror
from podyard_executor.job.commands.command_worker import CommandWorker
from podyard_executor.job.commands.hosting import CommandHosting
from podyard_executor.job.log_shipping import OutputPublisher
from podyard_executor.job.outcome_store import Outcomes
from podyard_executor.job.output_copying import OutputKeeper
from podyard_executor.job.precompile import Precompiler
from podyard_executor.job.program_worker import ProgramWorker
from podyard_executor.job.progress import ProgressPublisher
from podyard_executor.job.saver import Saver
from podyard_executor.job.worker_handle import WorkerHandle
from podyard_executor.processes import proxies
from podyard_executor.processes.process_tree import UNKILLABLE_S, ProcessSetup
from podyard_executor.processes.templates import Template
from podyard_executor.workspace.job_variables import gang_variables, override_warning
from podyard_executor.workspace.preparation import Workspace
from podyard_proto.hosts import OUTCOMES, Assignment, Exit, Generation, JobReport, Peer
from podyard_proto.output import Progress
from podyard_proto.parsing import InvalidInput
from podyard_proto.trimming import trim_report
from podyard_shared import bus
from podyard_shared.daemon import process
from podyard_shared.masking import LogMasker, masked

log = logging.getLogger(__name__)

#: How long an outcome waits for its outputs, so that most jobs report both at once.
_KEEPING_S = 0.05


@dataclass(frozen=True)
class HostResources:
    """What the executor lends its jobs."""

    client: Client
    hardware: Hardware
    root: Path
    #: Asks for a heartbeat now.
    changed: Callable[[], None]
    #: Returns once no worker of a job that has left the host is alive.
    wait_for_closing_workers: Callable[[], Awaitable[None]]
    outcomes: Outcomes


class HostedJob:
    """All that one job has on this host: its workspace, slots, template and current worker.

    The agent calls `follow` with each new assignment, and `report` for each heartbeat; neither
    waits. The work is done in `task`, which prepares the job, runs a worker for each generation in
    turn, or mirrors a peer's snapshots. After `close`, the task removes everything and ends.
    """

    def __init__(self, host: HostResources, assignment: Assignment) -> None:
        self._host, self.assignment = host, assignment
        name, spec = host.hardware.info.name, assignment.spec
        self._workspace = Workspace(host.root, host.hardware.info, assignment)
        self._slots = [Slot.create() for _ in range(snapshot_slots.SLOTS if spec.program else 0)]
        self.cache_fd = sample_cache.create(spec.cache) if spec.program else None
        self.context = Context(
            assignment.job_id,
            spec,
            name,
            assignment.token,
            tuple(slot.fd for slot in self._slots),
            str(self._workspace.executables),
            self.cache_fd,
        )
        self._output = OutputPublisher(
            host.client, name, assignment.user, assignment.job_id, LogMasker(spec.env, spec.secrets)
        )
        self._progress = ProgressPublisher(host.client, assignment, name)
        self.saver = Saver(
            assignment.folder,
            self._workspace.environment,
            name,
            self._slots,
            self._output.line,
            self._template_to_save,
            host.changed,
            self._set_pinned,
        )
        self.outputs = OutputKeeper(assignment, host.changed)
        shared = self._workspace, self.saver, self._open_slots, self._on_progress, host.changed
        self._command = CommandHosting(self.context, *shared) if spec.command else None
        self._precompiler = Precompiler(spec, host.hardware.info)
        self._template: Template | None = None
        #: A template without the program, to write checkpoints on a host that has no other.
        self._writer_template: Template | None = None
        #: Set once preparation is over. If that failed, the failure becomes the next worker's exit.
        self._loaded: Loaded | None = None
        #: The number of the newest allocation whose chips are all that the job uses here. It lags
        #: behind the assignment's while a worker of an older allocation is still running.
        self._allocation = 0
        #: Processes that have held the job's chips for too long.
        self._chip_holders: list[int] = []
        #: Whether the worker is past waiting for other jobs to leave its chips.
        self._has_chips = False
        #: Set by `memory.watch`, once the job has used more than it asked for.
        self.memory_warning = ""
        self._env_warning = ""
        #: If this host is the job's resolver: the versions that it chose, or why it could not.
        self._pins: tuple[str, ...] = ()
        self._install_error = ""
        self._wake = asyncio.Event()
        self._closing = asyncio.Event()
        self.worker: WorkerHandle | None = None
        #: What the newest worker's environment has besides that of `setup`.
        self.worker_variables: dict[str, str | None] = {}
        #: Done once nothing of the job is left here.
        self.task = asyncio.create_task(self._run_until_closed())
        self.follow(assignment)

    @property
    def working(self) -> bool:
        """Whether a worker is alive."""
        return self.worker is not None and self.worker.exit is None

    @property
    def holds_chips(self) -> bool:
        """Whether other jobs must wait for the worker. One that is itself waiting holds none."""
        return self.working and self._has_chips

    @property
    def is_saving(self) -> bool:
        """Whether a snapshot is being taken, or a checkpoint or outputs are yet to be written."""
        worker = self.worker if self.working else None
        is_writing = self.assignment.is_being_saved or self.saver.is_busy or self.outputs.is_busy
        return is_writing or bool(worker and worker.report().phase == "saving")

    @property
    def root_pids(self) -> list[int]:
        """The wardens of the job's templates and command. All its processes descend from these."""
        owners = self._template, self._writer_template, self.worker, self._command
        return [pid for owner in owners if owner and (pid := owner.warden_pid)]

    @property
    def progress(self) -> Progress | None:
        """The job's newest progress, if this host has its live worker of rank 0."""
        newest, worker = self._progress.newest, self.worker
        is_live = newest and worker and newest.generation == worker.generation.number
        return newest if is_live and self.working else None

    @property
    def setup(self) -> ProcessSetup | None:
        return self._workspace.setup

    @property
    def closing(self) -> bool:
        return self._closing.is_set()

    def follow(self, assignment: Assignment) -> None:
        """Take in the newest assignment. Repeating one changes nothing."""
        self.assignment = assignment
        if assignment.generation:
            self.saver.peers = [member.peer for member in assignment.generation.members]
        self.saver.follow(assignment.save, assignment.kept)
        if self.worker:
            generation = assignment.generation
            if generation is None or generation.number != self.worker.generation.number:
                self.worker.kill()  # Its generation ended without this host.
            elif assignment.ending:
                self.worker.end(assignment.ending, dump=assignment.dump, store=assignment.store)
        self._wake.set()

    def close(self) -> None:
        """Kill the worker, and start to remove the job from this host."""
        if self.worker:
            self.worker.kill()
        self._closing.set()

    def lend(self) -> Context:
        """The job's context, for a peer that asks for a snapshot.

        The snapshot may then outlive this host, so the history up to it is stored at once.
        """
        self._output.hurry()
        return self.context

    def fault(self) -> str:
        """Why processes that the job left make the host unfit for work; empty if none do."""
        job_id, worker = self.assignment.job_id, self.worker
        if self._chip_holders:
            return f"process {self._chip_holders[0]} still holds a chip that was given to {job_id}"
        killed_at = worker.killed_at if worker and self.working else None
        if killed_at and time.monotonic() - killed_at > UNKILLABLE_S:
            return f"a process of {job_id} does not die of SIGKILL"
        return ""

    def report(self) -> JobReport:
        """The job's entry in a heartbeat."""
        assignment, worker, loaded = self.assignment, self.worker, self._loaded
        if not (worker and self.working and worker.share != assignment.share):
            self._allocation = assignment.allocation
        warnings = self._progress.warnings | (self._command.warnings() if self._command else {})
        if loaded and loaded.why_not_forkable:
            warnings["fork"] = (
                f"recovery is slower, with a fresh process each time: the program "
                f"{loaded.why_not_forkable}"
            )
        if self.memory_warning:
            warnings["memory"] = self.memory_warning
        if self._env_warning:
            warnings["env"] = self._env_warning
        held = [header for slot in self._slots if (header := slot.header())]
        report = JobReport(
            job_id=assignment.job_id,
            allocation=self._allocation,
            # Membership takes a port as the sign that this host is ready for a generation.
            port=self._workspace.port if loaded and not self.closing else None,
            max_devices=loaded.max_devices if loaded else None,
            device_counts=loaded.device_counts if loaded else (),
            folder_mark=self._workspace.folder_mark,
            warnings={topic: self._masked(text) for topic, text in warnings.items()},
            worker=worker.report() if worker else None,
            snapshots=tuple(sorted({header.step for header in held if not header.part})),
            parts=tuple(header.part for header in held if header.part),
            written=tuple(self.saver.written),
            save_error=self._masked(self.saver.error),
            found=() if worker else self._workspace.found,
            pruned=self.saver.pruned,
            pins=self._pins if assignment.resolver else (),
            install_error=self._install_error,
            outputs=self.outputs.kept,
            keeping=self.outputs.is_busy,
        )
        return trim_report(report)

    async def _run_until_closed(self) -> None:
        publishing = asyncio.create_task(self._output.run())
        try:
            await process.race(
                self._follow_assignments(),
                self.saver.run(),
                self._precompiler.run(),
                self.outputs.run(),
                self._progress.run(),
                self._wait_until_closed(),
            )
        finally:
            for template in filter(None, (self._template, self._writer_template)):
                await template.close()
            if self._command:
                await self._command.close()
            await self._output.flush()
            await bus.cancel(publishing)
            while self._slots:
                os.close(self._slots.pop().fd)
            if self.cache_fd:
                os.close(self.cache_fd)
                self.cache_fd = None
            await self._workspace.remove(is_over=self.assignment.is_over)

    async def _wait_until_closed(self) -> None:
        """Returns after `close`, once the worker is dead, or at once if the job is loading."""
        await self._closing.wait()
        while self.working and self._loaded:
            await asyncio.sleep(0.01)

    async def _follow_assignments(self) -> None:
        """Do the next thing that the assignment calls for, for ever."""
        while True:
            self._wake.clear()
            job = self.assignment
            number = self.worker.generation.number if self.worker else 0
            if self._template and self._template.ended.done():
                self._template = self._loaded = None
                self._host.changed()
            if self.closing:
                await self._wake.wait()
            elif job.generation and job.generation.number > number:
                await self._run_generation(job.generation)
            elif job.resolver == self.context.host and not (self._pins or self._install_error):
                await self._resolve()
            elif job.share and not self._loaded and not job.resolver:
                await self._prepare()
            elif job.mirror:
                await self._mirror(job.mirror)
            else:
                await self._wake.wait()

    async def _resolve(self) -> None:
        """Choose the versions of the job's packages for all its hosts, by installing them here."""
        try:
            self._pins = await self._workspace.resolve(self._host.client, self._output.line)
        except (InvalidInput, OSError) as error:
            self._install_error = self._masked(str(error))
            await self._output.flush()
        self._host.changed()

    async def _prepare(self) -> Loaded:
        """Prepare the workspace and load the program, so that a worker can start at once."""
        try:
            client, pins = self._host.client, self.assignment.pins
            setup = await self._workspace.prepare(client, self._output.line, pins)
            await self.outputs.watch(setup)
            loaded = await self._load(setup) if self.assignment.spec.program else Loaded()
            if self._command and (peer := self.assignment.joins):
                await self._command.template.learn_from(peer, self.context, setup)
        except InvalidInput as error:
            loaded = Loaded(failure=Exit("fatal", str(error), time.time()))
        except OSError as error:
            loaded = Loaded(failure=self._failure_to_start("cannot prepare the job", error))
        self._loaded = loaded
        self._host.changed()
        return loaded

    def _failure_to_start(self, what: str, error: OSError) -> Exit:
        """The host's fault, unless the job removed its own folder or gave too long a text."""
        setup = self._workspace.setup
        lost_workdir = setup is not None and str(error.filename) == str(setup.workdir)
        is_own = lost_workdir or error.errno in (errno.E2BIG, errno.ENAMETOOLONG)
        return Exit("fatal" if is_own else "device", f"{what}: {error}", time.time())

    async def _load(self, setup: ProcessSetup) -> Loaded:
        """Start the template. If the program makes it unsafe to fork, start one without it."""
        template = await Template.start(self.context, setup, self._output.line, program=True)
        loaded = template.loaded
        if loaded.why_not_forkable and not loaded.failure:
            await template.close()
            template = await Template.start(self.context, setup, self._output.line, program=False)
        if failure := template.loaded.failure:
            await template.close()
            return Loaded(failure=failure)
        template.ended.add_done_callback(lambda _: self._wake.set())
        self._template = template
        return loaded

    async def _run_generation(self, generation: Generation) -> None:
        """Run this host's worker of a generation, and record its exit once its chips are free."""
        job = self.assignment
        rank = [member.peer.host for member in generation.members].index(self.context.host)
        kind = ProgramWorker if job.spec.program else CommandWorker
        worker = self.worker = kind(job.spec, generation, rank, self._output, self._host.changed)
        self.outputs.note_worker(rank, generation.number)
        if job.ending:
            worker.end(job.ending, store=job.store)
        with self._workspace.take_port():
            try:
                exit = self._host.hardware.classify_exit(await self._run_worker(worker))
            except OSError as error:
                exit = self._failure_to_start("cannot start a process", error)
        await self._await_free_chips(worker)
        exit = worker.failure or exit
        exit = replace(exit, detail=self._masked(exit.detail))
        await self.outputs.keep(_KEEPING_S if exit.kind in OUTCOMES else 0)
        if exit.kind in OUTCOMES:
            if not self.closing:
                ended = replace(worker.report(), exit=exit)
                self._host.outcomes.keep(trim_report(replace(self.report(), worker=ended)))
            await self._output.flush()  # The log is whole by the time the job has ended.
        if exit.kind != "stopped":
            log.info("worker exited", extra={"job_id": job.job_id, "kind": exit.kind})
        worker.finish(exit)
        self._host.changed()

    async def _run_worker(self, worker: WorkerHandle) -> Exit:
        self._has_chips = False
        await self._host.wait_for_closing_workers()
        self._has_chips = True
        await self._await_free_chips(worker)
        loaded = self._loaded or (Loaded() if worker.ending else await self._prepare())
        if failure := loaded.failure:
            self._loaded = None  # A retry loads it again.
            return failure
        if worker.ending:
            return Exit("stopped", time=time.time())
        generation, rank = worker.generation, worker.rank
        addresses = (member.peer.address for member in generation.members)
        variables = gang_variables(generation, rank)
        variables |= proxies.exemptions(self._workspace.environment, addresses)
        variables |= self._host.hardware.environment(generation, rank, self.assignment.spec)
        if self.assignment.spec.program and loaded.exact:
            variables = self._host.hardware.made_exact(variables)
        assert self._workspace.setup is not None
        self.worker_variables = variables
        actual = {**self._workspace.setup.environment, **variables}
        self._env_warning = override_warning(self.assignment.spec.env, actual)
        if isinstance(worker, CommandWorker):
            assert self._command
            return await self._command.run(worker, self._workspace.setup, variables)
        assert isinstance(worker, ProgramWorker) and self._template is not None

        def launch() -> Launch:
            age_s = time.monotonic() - self.saver.saved_at
            return Launch(generation, rank, variables, tuple(self.saver.in_use), age_s)

        return await worker.run(
            self._template,
            launch,
            self._on_progress,
            lambda pinned: self.saver.pin(pinned.slot, generation.number, pinned.cut),
        )

    async def _await_free_chips(self, worker: WorkerHandle) -> None:
        """Wait until no process holds the worker's chips. A long wait is reported as a fault."""
        deadline = time.monotonic() + UNKILLABLE_S
        while holders := await asyncio.to_thread(self._host.hardware.holders, worker.share):
            if time.monotonic() > deadline:
                self._chip_holders = holders
            await asyncio.sleep(0.1)
        self._chip_holders = []

    async def _mirror(self, peer: Peer) -> None:
        """Copy the peer's snapshot if it is newer than ours, and then pause."""
        context = self._open_slots()
        pause_s = await snapshot_mirror.copy_newer(context, peer, self._slots, self.saver.in_use)
        self._host.changed()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._wake.wait(), pause_s)

    async def _template_to_save(self) -> Template:
        for template in (self._template, self._writer_template):
            if template and not template.ended.done():
                return template
        setup = ProcessSetup(self._host.root, self._workspace.environment)
        self._writer_template = await Template.start(
            self.context, setup, self._output.line, program=False
        )
        return self._writer_template

    def _on_progress(self, update: WorkerProgress) -> None:
        assert self.worker is not None
        hit_rate = sample_cache.usage(self.cache_fd).hit_rate if self.cache_fd else None
        self._progress.note(update, self.worker.generation.number, hit_rate)
        if update.steps_taken and self._template and self._loaded:
            self._precompiler.consider(self.worker, self._template, self._loaded)

    def _open_slots(self) -> Context:
        if not self._slots:
            self._slots += [Slot.create() for _ in range(snapshot_slots.SLOTS)]
            self.context = replace(self.context, slots=tuple(slot.fd for slot in self._slots))
        return self.context

    def _masked(self, text: str) -> str:
        return masked(text, self.assignment.spec.env, self.assignment.spec.secrets)

    def _set_pinned(self, slot: int, is_pinned: bool) -> None:
        if self.worker:
            self.worker.set_pinned(slot, is_pinned)
