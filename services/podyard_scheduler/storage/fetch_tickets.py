"""The verb `fetch`: finding hosts that can read a job's files, and getting tickets from them.

Storage may be a disk of the host that wrote a file, so that host is asked first. If it is gone, any
other will do where storage is shared.
"""

import asyncio
import re
from collections.abc import Iterable
from itertools import islice
from typing import TypeVar

import msgspec
from nats.aio.client import Client

from podyard_proto import subjects
from podyard_proto.base import Message
from podyard_proto.files import Fetch, FolderOpened, OpenFolder, Ticket, Tickets
from podyard_proto.job import JobSpec
from podyard_proto.job_verbs import JobStatus
from podyard_proto.replies import Refused
from podyard_scheduler.state.job import Job
from podyard_scheduler.state.model import EndedJob, State
from podyard_scheduler.storage import archive as archived
from podyard_shared import bus, storage

M = TypeVar("M", bound=Message)

_ANSWER_S = 3.0
#: How many hosts are asked in place of one that is gone, and for the parts of a checkpoint.
_STAND_INS = 3
_WRITERS = 256
#: Each list of outputs is asked for by itself, and a host answers only so many requests at once.
_AT_ONCE = 16
_WRITER = re.compile(r".*/step-\d+-g\d+-([\w-]+)")


class _Silent(Exception):
    """A host that is up has not answered, so it is too early to say that a folder is gone."""


async def issue(
    state: State, archive: archived.Archive, client: Client, user: str, request: Fetch
) -> Tickets | Refused:
    job = await archive.find(client, user, request.job_id)
    if job is None:
        return Refused("not_found", f"there is no job {request.job_id}")
    folder = job.checkpoint if request.checkpoint else job.outputs_dir
    if request.checkpoint and request.best and (folder := _best_checkpoint(job)) is None:
        why = "`checkpoint.keep_best` keeps one, once its metric has been reported"
        return Refused("not_found", f"{request.job_id} has no best checkpoint; {why}")
    if folder is None:
        no_checkpoint = Refused("not_found", f"{request.job_id} has no checkpoint")
        return no_checkpoint if request.checkpoint else Tickets("", ())
    env: dict[str, str] = {}
    if storage.is_url(folder) and (spec := await _spec(state, client, job, request.job_id)):
        env = {name: spec.env[name] for name in storage.variables_of(folder) if name in spec.env}
    search = _Search(state, client, OpenFolder(user, folder, env=env), job.hosts)
    try:
        if request.checkpoint:
            tickets = await search.checkpoint(request.job_id)
            return msgspec.structs.replace(tickets, best=request.best)
        return await search.outputs(job.output_hosts)
    except _Silent as error:
        return Refused("unavailable", str(error))


async def ask_host(
    client: Client,
    host: str,
    verb: str,
    request: Message,
    kind: type[M],
    timeout: float = _ANSWER_S,
) -> M | Refused:
    try:
        reply = await client.request(subjects.ask(host, verb), bus.encode(request), timeout=timeout)
        answer: M | Refused = msgspec.json.decode(reply.data, type=kind | Refused)
        return answer
    except (*bus.BUS_ERRORS, msgspec.DecodeError, UnicodeDecodeError):
        hint = "after an upgrade, its executor must restart and `podyard access reload` run"
        return Refused("unavailable", f"{host} does not answer; {hint}")


def _best_checkpoint(job: Job | EndedJob) -> str | None:
    status = job if isinstance(job, Job) else msgspec.json.decode(job.status, type=JobStatus)
    return status.best_checkpoint


async def _spec(state: State, client: Client, job: Job | EndedJob, job_id: str) -> JobSpec | None:
    if isinstance(job, Job):
        return job.spec
    if spec := (state.unarchived or {}).get(job_id):
        return spec
    found = await archived.read(client, job.user, job_id)
    return found.spec if found else None


class _Search:
    """Looks for one folder of a job on the hosts that are up."""

    def __init__(self, state: State, client: Client, order: OpenFolder, own: Iterable[str]) -> None:
        self._state, self._client, self._order = state, client, order
        self._own = self._up(own, _WRITERS)
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._refusal = "no host is up"

    async def outputs(self, hosts: dict[str, str]) -> Tickets:
        async def find(name: str) -> list[Ticket]:
            order = msgspec.structs.replace(self._order, having=f"{name}.json")
            async with self._turns:
                return await self._find(order, name, [hosts[name]])

        found = dict(zip(hosts, await asyncio.gather(*map(find, hosts)), strict=True))
        missing = (self._gone(f"/{name}", hosts[name]) for name in hosts if not found[name])
        tickets = tuple(some[0] for some in found.values() if some)
        return Tickets(self._order.folder, tickets, tuple(missing))

    async def checkpoint(self, job_id: str) -> Tickets:
        """A ticket for each host that has any of it, since each may have only its own part."""
        folder = self._order.folder
        writer = named[1] if (named := _WRITER.fullmatch(folder)) else ""
        hosts = self._up([writer, *self._own], 1 if storage.is_url(folder) else _WRITERS)
        if not (tickets := await self._find(self._order, "", hosts)):
            return Tickets(folder, (), (self._gone("", writer or "a host"),))
        # A `Map` keeps the rows that are too many for its checkpoint in a folder beside it.
        # So does a `Train` its frozen parameters.
        for name in f"outputs-{job_id}", "frozen":
            beside = f"{folder.rpartition('/')[0]}/{name}"
            order = msgspec.structs.replace(self._order, folder=beside)
            tickets += await self._find(order, name, hosts or [tickets[0].host], stand_ins=0)
        return Tickets(folder, tuple(tickets))

    async def _find(
        self, order: OpenFolder, name: str, likely: list[str], stand_ins: int = _STAND_INS
    ) -> list[Ticket]:
        others = (host for some in (self._own, self._state.hosts) for host in some)
        silent = ""
        for hosts in (
            self._up(likely, _WRITERS),
            self._up((host for host in others if host not in likely), stand_ins),
        ):
            tickets = []
            asked = (ask_host(self._client, host, "open", order, FolderOpened) for host in hosts)
            answers = await asyncio.gather(*asked)
            for host, answer in zip(hosts, answers, strict=True):
                if isinstance(answer, FolderOpened):
                    tickets.append(Ticket(host, answer.token, name))
                elif answer.code == "unavailable":
                    silent = silent or answer.message
                else:
                    self._refusal = answer.message
            if tickets:
                return tickets
        if silent:
            raise _Silent(silent)
        return []

    def _up(self, hosts: Iterable[str], most: int) -> list[str]:
        known = self._state.hosts
        up = dict.fromkeys(h for h in hosts if h in known and known[h].state != "lost")
        return list(islice(up, most))

    def _gone(self, part: str, host: str) -> str:
        return f"no host can read {self._order.folder}{part}, which {host} wrote: {self._refusal}"
