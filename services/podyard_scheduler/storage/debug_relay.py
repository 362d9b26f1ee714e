"""The verbs `stacks`, `profile` and `exec-output`: passing a user's question to a job's hosts.

The verb `exec` is the core's, since it must be logged before it is carried out.
"""

import asyncio
from collections.abc import Iterable
from functools import partial
from typing import TypeVar

import msgspec
from nats.aio.client import Client

from podyard_proto import debug_verbs
from podyard_proto.base import Message
from podyard_proto.debug_verbs import HostStacks, RankProfile
from podyard_proto.files import FolderOpened, OpenFolder, Ticket, Tickets
from podyard_proto.replies import Refused
from podyard_scheduler.core import Scheduler
from podyard_scheduler.inputs import debug_requests, user_requests
from podyard_scheduler.reports.stacks import grouped
from podyard_scheduler.storage.fetch_tickets import ask_host
from podyard_shared.shell.service import Handler

M = TypeVar("M", bound=Message)

#: A host may have to wait for each of a worker's processes in turn.
_STACKS_S = 6.0
_AT_ONCE = 256


def handlers(core: Scheduler) -> dict[str, Handler]:
    return {
        "stacks": Handler(debug_verbs.Stacks, partial(_answer, core)),
        "profile": Handler(debug_verbs.Profile, partial(_answer, core)),
        "exec-output": Handler(debug_verbs.ReadExec, partial(_answer, core)),
    }


async def _answer(
    core: Scheduler,
    client: Client,
    user: str,
    request: debug_verbs.Stacks | debug_verbs.Profile | debug_verbs.ReadExec,
) -> Message:
    index, job_id = core.index, request.job_id
    try:
        match request:
            case debug_verbs.Stacks():
                return await _stacks(client, request, debug_requests.ranks(index, user, job_id))
            case debug_verbs.Profile(hosts=()):
                hosts = debug_requests.working_hosts(index, user, job_id, request.rank)
                return await _profile(client, user, request, hosts)
            case debug_verbs.Profile():
                debug_requests.require_hosts(index, user, job_id, request.hosts)
                return await _profile(client, user, request, list(dict.fromkeys(request.hosts)))
            case debug_verbs.ReadExec():
                debug_requests.require_hosts(index, user, job_id, [request.host])
                return await ask_host(
                    client, request.host, debug_verbs.HOST_VERB, request, debug_verbs.ExecOutput
                )
    except user_requests.Refusal as refusal:
        is_early = isinstance(request, debug_verbs.Profile) and refusal.reply.code == "unavailable"
        return debug_verbs.Profiled(()) if is_early else refusal.reply


async def _stacks(client: Client, request: debug_verbs.Stacks, ranks: dict[str, int]) -> Message:
    found, problems = {}, []
    for host, answer in await _ask_all(client, ranks, request, HostStacks, _STACKS_S):
        if isinstance(answer, Refused):
            problems.append(f"rank {ranks[host]}: {answer.message}")
        else:
            found[ranks[host] if answer.rank is None else answer.rank] = answer.stacks
    return grouped(found, problems)


async def _profile(
    client: Client, user: str, request: debug_verbs.Profile, hosts: list[str]
) -> Message:
    # A host needs no list of the others, only to know whether this is the first request.
    asked = msgspec.structs.replace(request, hosts=request.hosts[:1])
    ranks = []
    for _, answer in await _ask_all(client, hosts, asked, RankProfile):
        if isinstance(answer, Refused):
            return answer
        ranks.append(answer)
    if any(one.last_step is None and not one.error for one in ranks):
        return debug_verbs.Profiled(tuple(ranks))
    whole = [one for one in ranks if not one.error]
    opened = await asyncio.gather(
        *(ask_host(client, r.host, "open", OpenFolder(user, r.folder), FolderOpened) for r in whole)
    )
    tickets = []
    for one, ticket in zip(whole, opened, strict=True):
        if isinstance(ticket, Refused):
            return ticket
        tickets.append(Ticket(one.host, ticket.token))
    return debug_verbs.Profiled(tuple(ranks), Tickets(request.request_id, tuple(tickets)))


async def _ask_all(
    client: Client, hosts: Iterable[str], request: Message, kind: type[M], timeout: float = 3.0
) -> list[tuple[str, M | Refused]]:
    turns = asyncio.Semaphore(_AT_ONCE)

    async def ask(host: str) -> tuple[str, M | Refused]:
        async with turns:
            return host, await ask_host(client, host, debug_verbs.HOST_VERB, request, kind, timeout)

    return await asyncio.gather(*map(ask, hosts))
