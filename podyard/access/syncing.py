"""Bringing an admin's folder and the running cluster into step."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from nats.aio.client import Client

from podyard.access import reload
from podyard.access.folder import AccessFolder
from podyard.access.roles import GATEKEEPER, SYSTEM
from podyard.access.roster import tag_of
from podyard.errors import PodyardError
from podyard_proto import access
from podyard_shared import bus
from podyard_shared.bus import join_tokens


async def sync(folder: AccessFolder) -> dict[str, str]:
    """Send the folder's changes to the gatekeepers, and take up the list that results.

    Returns, by address, why it is not in force on a server. Raises `bus.Unreachable`.
    """
    sent = folder.read()
    own = {name: one for name, one in sent.principals.items() if not one.pod}
    async with _connected(folder) as client:
        request = access.Sync(own, sent.revoked)
        synced = await join_tokens.ask(client, access.SYNC_SUBJECT, request, access.Synced)
    folder.adopt(synced.list, sent)
    for name, one in own.items():
        if synced.list.principals.get(name) != one and one.key not in synced.list.revoked:
            raise PodyardError(
                f"the cluster already had the name {name}, so the key that was made for it in "
                f"{folder.path} is void; choose another name, or revoke this one first",
                "conflict",
            )
    return synced.behind


async def put_in_force(folder: AccessFolder, *, certificates: bool = False) -> dict[str, str]:
    """Have every server hold to the folder. Returns, by address, why one does not.

    With `certificates`, a server must also show the certificate that the folder has for it.
    """
    roster = folder.read()
    try:
        behind = await sync(folder)
    except bus.Unreachable as error:
        if roster.revision:
            return {server.address(): str(error) for server in roster.servers}
        # This cluster has never had gatekeepers, so its servers read the admin's own files.
        return await _reload_all(folder, tag_of(roster.principals), certificates)
    return (await _reload_all(folder, None, certificates) if certificates else {}) | behind


async def make_token(
    folder: AccessFolder, pod: str, hosts: int, valid_for_s: float
) -> join_tokens.Token:
    async with _connected(folder) as client:
        token = await join_tokens.make_token(client, pod, hosts, valid_for_s)
    await sync(folder)
    return token


async def _reload_all(folder: AccessFolder, tag: str | None, certificates: bool) -> dict[str, str]:
    servers = folder.read().servers

    async def reload_one(number: int) -> str:
        server, home = servers[number], folder.server(number)
        cause = await reload.reload_server(folder.url("system", SYSTEM, server), tag, home)
        if certificates and not cause:
            return await reload.check_certificate(server, home)
        return cause

    causes = await asyncio.gather(*map(reload_one, range(len(servers))))
    return {servers[n].address(): cause for n, cause in enumerate(causes) if cause}


@contextlib.asynccontextmanager
async def _connected(folder: AccessFolder) -> AsyncIterator[Client]:
    if GATEKEEPER not in folder.read().principals:
        raise join_tokens.NoGatekeeper(
            f"{folder.path} is from before there were gatekeepers; run `podyard access init` again"
        )
    url = folder.url("gatekeeper", GATEKEEPER)
    client = await bus.connect(url, name="access", timeout=2 * reload.CONNECT_S)
    try:
        yield client
    finally:
        await bus.close(client)
