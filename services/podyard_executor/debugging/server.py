"""Answering the scheduler's requests to look inside a job. It has checked whose job that is."""

import asyncio
import contextlib
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path

import msgspec
import psutil
from nats.aio.client import Client
from nats.aio.msg import Msg

from podyard_executor.common.protocol import WriteStacks
from podyard_executor.debugging import stacks
from podyard_executor.debugging.commands import RunningCommand
from podyard_executor.debugging.profiles import Profiles
from podyard_executor.job.hosted import HostedJob
from podyard_executor.processes import stack_dumps
from podyard_executor.processes.process_tree import ProcessSetup
from podyard_proto import debug_verbs, subjects
from podyard_proto.base import Message
from podyard_proto.parsing import InvalidInput
from podyard_proto.replies import Refused
from podyard_shared import bus
from podyard_shared.masking import StreamMasker, masked
from podyard_shared.shell.intake import MALFORMED, reply_address

_AT_ONCE = 32
#: How many commands may run beside one job's worker, and how many a host remembers.
_RUNNING_COMMANDS = 8
_KNOWN_COMMANDS = 256


class InsideServer:
    """Serves `stacks`, `profile` and `exec` for the jobs of one host."""

    def __init__(
        self, client: Client, host: str, root: Path, job: Callable[[str], HostedJob | None]
    ) -> None:
        self._client, self._host, self._job = client, host, job
        self._profile_folder = root / "profiles"
        self._profiles = Profiles(self._profile_folder, host)
        #: By job and request. A refusal is kept for whoever asks for the output.
        self._commands: dict[tuple[str, str], RunningCommand | Refused] = {}
        #: A job's processes all write their stacks to one file, so requests share one collection.
        self._collecting: dict[str, asyncio.Task[Message]] = {}
        self._answering: set[asyncio.Task[None]] = set()

    async def serve(self) -> None:
        await asyncio.to_thread(shutil.rmtree, self._profile_folder, ignore_errors=True)
        subject = subjects.ask(self._host, debug_verbs.HOST_VERB)
        subscription = await self._client.subscribe(subject, cb=self._on_request)
        try:
            await asyncio.Event().wait()
        finally:
            with contextlib.suppress(*bus.BUS_ERRORS):
                await subscription.unsubscribe()
            commands = (
                one.task for one in self._commands.values() if isinstance(one, RunningCommand)
            )
            await bus.cancel(*self._answering, *self._collecting.values(), *commands)

    async def _on_request(self, message: Msg) -> None:
        try:
            request = msgspec.json.decode(message.data, type=debug_verbs.HostRequest)
        except MALFORMED:
            return
        reply_to = reply_address(message)
        if isinstance(request, debug_verbs.Exec):
            self._start(request)
        elif reply_to and len(self._answering) >= _AT_ONCE:
            await bus.send(self._client, reply_to, Refused("unavailable", f"{self._host} is busy"))
        elif reply_to:
            task = asyncio.create_task(self._reply(request, reply_to))
            self._answering.add(task)
            task.add_done_callback(self._answering.discard)

    async def _reply(
        self,
        request: debug_verbs.Stacks | debug_verbs.Profile | debug_verbs.ReadExec,
        reply_to: str,
    ) -> None:
        job_id, job = request.job_id, self._job(request.job_id)
        try:
            match request:
                case debug_verbs.Stacks():
                    if job_id not in self._collecting:
                        self._collecting[job_id] = asyncio.create_task(self._stacks(job_id))
                    answer = await asyncio.shield(self._collecting[job_id])
                case debug_verbs.Profile():
                    worker = job.worker if job and job.working else None
                    answer = await self._profiles.answer(request, worker)
                case debug_verbs.ReadExec():
                    unknown = Refused("conflict", f"{self._host} does not know of that command")
                    found = self._commands.get((job_id, request.request_id), unknown)
                    answer = (
                        await found.read(request) if isinstance(found, RunningCommand) else found
                    )
        except InvalidInput as error:
            answer = Refused("invalid", str(error))
        except OSError as error:
            answer = Refused("conflict", f"{self._host}: {error}")
        await bus.send(self._client, reply_to, answer)

    async def _stacks(self, job_id: str) -> Message:
        try:
            job = self._job(job_id)
            if job is None or (setup := job.setup) is None:
                return Refused("conflict", f"{self._host} is still fetching code and packages")
            worker, spec = job.worker if job.working else None, job.assignment.spec
            pid = worker.report().pid if worker else None
            found = await stacks.collect(
                [pid] if pid else await asyncio.to_thread(_under_wardens, job.root_pids),
                Path(setup.environment[stack_dumps.VARIABLE]),
                setup.workdir,
                lambda: bool(worker and worker.tell(WriteStacks())),
                partial(masked, env=_secrets(job), secrets=spec.secrets),
            )
            if not found:
                return Refused("conflict", f"the job has no process on {self._host} now")
            return debug_verbs.HostStacks(worker.rank if worker else None, tuple(found))
        finally:
            del self._collecting[job_id]

    def _start(self, request: debug_verbs.Exec) -> None:
        key = request.job_id, request.request_id
        if key in self._commands:
            return
        for old, one in list(self._commands.items()):
            if isinstance(one, RunningCommand) and one.task.done():
                del self._commands[old]
            elif len(self._commands) >= _KNOWN_COMMANDS and not _is_running(one):
                if isinstance(one, RunningCommand):
                    one.task.cancel()
                del self._commands[old]
        try:
            self._commands[key] = self._new_command(request)
        except OSError as error:
            self._commands[key] = Refused("conflict", f"{self._host}: {error}")

    def _new_command(self, request: debug_verbs.Exec) -> RunningCommand | Refused:
        job = self._job(request.job_id)
        if job is None or job.setup is None or not job.worker_variables:
            return Refused("conflict", f"{request.job_id} has no worker on {self._host} now")
        own = (one for (job_id, _), one in self._commands.items() if job_id == request.job_id)
        if sum(map(_is_running, own)) >= _RUNNING_COMMANDS:
            return Refused("limit", f"{_RUNNING_COMMANDS} commands run beside that worker already")
        # The worker owns the chips, and a second process of its rank would break up the gang.
        apart = {"JAX_PLATFORMS": "cpu", "JAX_COORDINATOR_ADDRESS": None}
        merged = {**job.setup.environment, **job.worker_variables, **apart}
        environment = {name: value for name, value in merged.items() if value is not None}

        def why_end() -> str:
            is_gone = job.closing or job.assignment.share is None
            return f"{request.job_id} has ended, or left {self._host}" if is_gone else ""

        setup, secrets = ProcessSetup(job.setup.workdir, environment), _secrets(job)
        return RunningCommand(request.command, setup, lambda: StreamMasker(secrets), why_end)


def _is_running(command: RunningCommand | Refused) -> bool:
    return (
        isinstance(command, RunningCommand)
        and command.exit_code is None
        and not command.task.done()
    )


def _secrets(job: HostedJob) -> dict[str, str]:
    spec = job.assignment.spec
    return {name: spec.env.get(name, "") for name in spec.secrets}


def _under_wardens(wardens: list[int]) -> list[int]:
    """The processes that wardens run. A warden is two processes, so they are its grandchildren."""
    found = []
    for pid in wardens:
        with contextlib.suppress(psutil.Error):
            found += [p.pid for inner in psutil.Process(pid).children() for p in inner.children()]
    return found
