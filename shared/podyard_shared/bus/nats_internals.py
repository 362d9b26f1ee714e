"""Every private name of nats-py that Podyard uses. Check these when nats-py is upgraded."""

import asyncio

from nats.aio.client import Client


def server_id(client: Client) -> str:
    """The id of the server that the client is connected to, which its system subjects carry."""
    return str(client._server_info["server_id"])


def reconnection(client: Client) -> asyncio.Task[None] | None:
    """The task of the client's last attempt to reconnect, if it has made one."""
    return client._reconnection_task
