"""Having a running server read its configuration again. Nobody's connection is touched."""

import asyncio
import ssl
from pathlib import Path
from typing import Any

import msgspec
from nats.aio.client import Client

from podyard.access.roster import ACCOUNTS_FILE, Server
from podyard_shared import bus
from podyard_shared.bus.nats_internals import server_id

CONNECT_S = 2.0
_RELOAD_S = 60.0


async def reload_server(url: str, tag: str | None, home: Path) -> str:
    """Reload the server at a URL that has the system's key. Returns why that failed, or nothing.

    The server must then show the `tag` of the accounts that are in the folder `home`.
    """
    try:
        client = await bus.connect(url, name="access", timeout=CONNECT_S)
    except bus.Unreachable as error:
        return str(error)
    try:
        server = f"$SYS.REQ.SERVER.{server_id(client)}"
        for _ in range(2):  # Version 2.10 connects a new account's imports only at the second.
            answer = await client.request(f"{server}.RELOAD", b"", timeout=_RELOAD_S)
            if failure := msgspec.json.decode(answer.data).get("error"):
                return f"it refused to reload: {failure.get('description')}"
        if tag and tag not in (await _variables(client)).get("tags", ()):
            return f"it has an old {ACCOUNTS_FILE}; copy {home / ACCOUNTS_FILE}"
    except bus.BUS_ERRORS as error:
        return f"it did not answer: {bus.describe(error)}"
    finally:
        await bus.close(client)
    return ""


async def variables(url: str) -> dict[str, Any]:
    """What the server at a URL that has the system's key says of itself."""
    client = await bus.connect(url, name="access", timeout=CONNECT_S)
    try:
        return await _variables(client)
    finally:
        await bus.close(client)


async def _variables(client: Client) -> dict[str, Any]:
    answer = await client.request(f"$SYS.REQ.SERVER.{server_id(client)}.VARZ", timeout=_RELOAD_S)
    return dict(msgspec.json.decode(answer.data)["data"])


async def shown_certificate(server: Server) -> str:
    address = server.host, server.port
    return await asyncio.to_thread(ssl.get_server_certificate, address, timeout=CONNECT_S)


async def check_certificate(server: Server, home: Path) -> str:
    """Why the server does not show the certificate that is in the folder `home`, or nothing."""
    try:
        shown = await shown_certificate(server)
        wanted = (home / "cert.pem").read_text()
    except OSError as error:
        return f"its certificate cannot be compared: {error}"
    if ssl.PEM_cert_to_DER_cert(shown) != ssl.PEM_cert_to_DER_cert(wanted):
        return f"it has an old certificate; copy cert.pem and key.pem from {home}"
    return ""
