"""What a job needs on a host before any process of it starts: its code, folder and environment."""

import asyncio
import collections
import contextlib
import itertools
import os
import shutil
import socket
from pathlib import Path

from nats.aio.client import Client
from nats.errors import Error as NatsError

from podyard_executor.common import checkpoint_paths
from podyard_executor.processes import stack_dumps
from podyard_executor.processes.pipes import OnLine, Pipes, Stream
from podyard_executor.processes.process_tree import ProcessSetup, ProcessTree
from podyard_executor.workspace import bundle_cache, job_variables
from podyard_executor.workspace.environments import Environment
from podyard_proto.hosts import Assignment, Checkpoint
from podyard_proto.inventory import HostInfo
from podyard_proto.parsing import InvalidInput
from podyard_shared import current_job, storage

#: How many of a failed installer's last lines go into the job's reason.
_INSTALLER_LINES = 30
_MOST_FOUND = 8


class Workspace:
    """One job's folder on this host, with its code, its packages and a port for its coordinator."""

    def __init__(self, root: Path, host: HostInfo, job: Assignment) -> None:
        self._root, self._host, self._job = root, host, job
        self.folder = root / "jobs" / job.job_id
        self.executables = self.folder / "executables"
        self._port: socket.socket | None = None
        self._workdir: Path | None = None
        self._packages: Environment | None = None
        #: How to start the job's processes; `None` until the workspace is prepared.
        self.setup: ProcessSetup | None = None
        #: Tells whether hosts share the checkpoint folder; see `checkpoint_paths.prepare`.
        self.folder_mark = ""
        #: The newest checkpoints that were in the job's folder when it was prepared, oldest first.
        self.found: tuple[Checkpoint, ...] = ()

    @property
    def environment(self) -> dict[str, str]:
        """The environment variables of the job's processes."""
        return job_variables.of_job(self._job, self._host, self._root)

    async def resolve(self, client: Client, on_line: OnLine) -> tuple[str, ...]:
        """Install the job's packages in versions of this host's choice, and return their pins."""
        return (await self._install(await self._code(client), (), on_line)).pins

    async def prepare(
        self, client: Client, on_line: OnLine, pins: tuple[str, ...] = ()
    ) -> ProcessSetup:
        """Fetch the code, make the checkpoint folder and install the packages, once.

        Raises `InvalidInput` if the job is at fault, and `OSError` if the host is.
        """
        if self.setup is None:
            workdir = await self._code(client)
            job = self._job
            is_subfolder = job.folder != job.spec.checkpoint.dir
            marked = os.path.dirname(job.folder) if is_subfolder else job.folder
            try:
                self.folder_mark = await asyncio.to_thread(
                    checkpoint_paths.prepare, job.folder, marked
                )
            except (OSError, ValueError) as error:
                raise InvalidInput(
                    f"cannot use the checkpoint folder {job.folder}: {error}"
                ) from None
            if job.spec.program:
                self.found = await asyncio.to_thread(self._find_checkpoints)
            about = current_job.variables(job.job_id, job.spec, workdir)
            about[stack_dumps.VARIABLE] = str(self.folder / "stacks")
            setup = ProcessSetup(workdir, self.environment | about)
            if job.spec.has_packages:
                packages = await self._install(workdir, pins, on_line)
                setup = ProcessSetup(workdir, packages.activate(setup.environment), packages.python)
            self.setup = setup
        return self.setup

    @property
    def port(self) -> int:
        """A port for the next generation's coordinator, kept bound so that nothing else gets it."""
        if self._port is None:
            family = socket.AF_INET6 if ":" in self._host.address else socket.AF_INET
            self._port = socket.socket(family)
            # JAX sets this option too, and can bind the same port since we never listen.
            self._port.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            self._port.bind((self._host.address, 0))
        return int(self._port.getsockname()[1])

    def take_port(self) -> socket.socket:
        """Hand the port to a generation; the caller closes the socket when that ends.

        The next generation gets another port, so that a stale worker finds no coordinator.
        """
        _ = self.port
        assert self._port is not None
        taken, self._port = self._port, None
        return taken

    async def remove(self, *, is_over: bool = False) -> None:
        """A job that `is_over` also loses the checkpoint folder that was made for it, if empty."""
        if self._port:
            self._port.close()
        if self._packages:
            self._packages.close()
        await asyncio.to_thread(shutil.rmtree, self.folder, ignore_errors=True)
        job = self._job
        if is_over and job.folder != job.spec.checkpoint.dir and not storage.is_url(job.folder):
            with contextlib.suppress(OSError):
                await asyncio.to_thread(os.rmdir, str(storage.locate(job.folder)))

    def _find_checkpoints(self) -> tuple[Checkpoint, ...]:
        job = self._job
        whole = checkpoint_paths.whole_checkpoints(storage.locate(job.folder, self.environment))
        try:
            newest = itertools.islice(whole, min(job.spec.checkpoint.keep, _MOST_FOUND))
            return tuple(newest)[::-1]
        except OSError:
            return ()  # The job's worker will say what is wrong with its storage.

    async def _install(self, workdir: Path, pins: tuple[str, ...], on_line: OnLine) -> Environment:
        job = self._job
        self._packages = packages = self._packages or await asyncio.to_thread(
            Environment, self._root / "environments", job.user, job.spec, workdir
        )
        await asyncio.to_thread(packages.require, pins)
        while installer := packages.installer:
            what = ", ".join(job.spec.all_requirements) or "the project's uv.lock"
            on_line(f"installing {what}"[:1000], "podyard")
            await self._run_installer(installer, workdir, packages.name, on_line)
            # Another job may have installed the same list meanwhile, with other pins.
            await asyncio.to_thread(packages.require, pins)
        return packages

    async def _run_installer(
        self, installer: list[str], workdir: Path, name: str, on_line: OnLine
    ) -> None:
        """Raises `InvalidInput` with the installer's last words if it fails."""
        last_lines = collections.deque[str](maxlen=_INSTALLER_LINES)

        def note(text: str, stream: Stream) -> None:
            last_lines.append(text)
            if text.startswith("podyard: "):
                on_line(text, stream)

        pipes = Pipes(note)
        process = await ProcessTree.start(installer, ProcessSetup(workdir, self.environment), pipes)
        try:
            code = await process.exit_code()
        finally:
            process.kill()
            await process.wait_until_gone()
            await pipes.drain()
        if code:
            failure = f"cannot install {name} on {self._host.name}"
            raise InvalidInput("\n".join([failure, *last_lines]))

    async def _code(self, client: Client) -> Path:
        """The folder in which the job's processes run. It is filled once."""
        if self._workdir is None:
            self.executables.mkdir(parents=True, exist_ok=True)
            self._workdir = await self._fetch_code(client)
        return self._workdir

    async def _fetch_code(self, client: Client) -> Path:
        spec, copy = self._job.spec, self.folder / "work"
        if spec.bundle is None and spec.workdir:
            if not os.path.isdir(spec.workdir):
                raise InvalidInput(f"the workdir {spec.workdir} is not a folder on this host")
            return Path(spec.workdir)
        copy.mkdir(exist_ok=True)
        while spec.bundle:
            try:
                cached = await bundle_cache.fetch(
                    client, self._host.name, self._root / "bundles", self._job.user, spec.bundle
                )
            except (NatsError, TimeoutError):
                await asyncio.sleep(0.5)  # Membership bounds how long a host may take.
                continue
            # Each job gets a copy, so that what it writes never becomes another job's code.
            await asyncio.to_thread(
                shutil.copytree, cached, copy, symlinks=True, dirs_exist_ok=True
            )
            break
        return copy
