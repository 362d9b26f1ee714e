"""Having running servers take up a changed roster. Nobody else's connection is touched."""

import asyncio
import ssl
from urllib.parse import quote

import msgspec

from podyard.access.folder import AccessFolder
from podyard.access.roles import SYSTEM
from podyard.access.roster import ACCOUNTS_FILE, Roster
from podyard_shared import bus
from podyard_shared.bus.nats_internals import server_id

_CONNECT_S = 2.0
_RELOAD_S = 60.0


async def reload_servers(
    folder: AccessFolder, roster: Roster, *, certificates: bool = False
) -> dict[str, str]:
    """Reload every server. Returns, by address, why each that is still out of date is so.

    With `certificates`, a server must also show the certificate that the folder has for it.
    """

    async def reload(number: int) -> str:
        cause = await _reload(folder, roster, number)
        if certificates and not cause:
            return await asyncio.to_thread(_check_certificate, folder, roster, number)
        return cause

    numbers = range(len(roster.servers))
    causes = await asyncio.gather(*map(reload, numbers))
    return {roster.servers[n].address(): cause for n, cause in enumerate(causes) if cause}


async def _reload(folder: AccessFolder, roster: Roster, number: int) -> str:
    credentials = quote(str(folder.credentials("system", SYSTEM)))
    url = f"tls://{roster.servers[number].address()}?creds={credentials}"
    try:
        client = await bus.connect(url, name="access", timeout=_CONNECT_S)
    except bus.Unreachable as error:
        return str(error)
    try:
        server = f"$SYS.REQ.SERVER.{server_id(client)}"
        for _ in range(2):  # Version 2.10 connects a new account's imports only at the second.
            answer = await client.request(f"{server}.RELOAD", b"", timeout=_RELOAD_S)
            if failure := msgspec.json.decode(answer.data).get("error"):
                return f"it refused to reload: {failure.get('description')}"
        answer = await client.request(f"{server}.VARZ", b"", timeout=_RELOAD_S)
        if roster.tag not in msgspec.json.decode(answer.data)["data"].get("tags", ()):
            return f"it has an old {ACCOUNTS_FILE}; copy {folder.server(number) / ACCOUNTS_FILE}"
    except bus.BUS_ERRORS as error:
        return f"it did not answer: {bus.describe(error)}"
    finally:
        await bus.close(client)
    return ""


def _check_certificate(folder: AccessFolder, roster: Roster, number: int) -> str:
    server, home = roster.servers[number], folder.server(number)
    try:
        shown = ssl.get_server_certificate((server.host, server.port), timeout=_CONNECT_S)
        wanted = (home / "cert.pem").read_text()
    except OSError as error:
        return f"its certificate cannot be compared: {error}"
    if ssl.PEM_cert_to_DER_cert(shown) != ssl.PEM_cert_to_DER_cert(wanted):
        return f"it has an old certificate; copy cert.pem and key.pem from {home}"
    return ""
