"""Closing a connection that is in trouble."""

import asyncio

from podyard_shared import bus


async def test_a_client_that_is_closed_as_a_reconnect_fails_stops_trying(nats_server, monkeypatch):
    """Python 3.11's `wait_for` drops a cancellation that comes together with a failure."""
    before, is_failing = asyncio.all_tasks(), asyncio.Event()
    client = await bus.connect(nats_server.url, name="test")

    async def refuse(*_, **__):
        is_failing.set()
        raise ConnectionRefusedError

    monkeypatch.setattr(asyncio, "open_connection", refuse)
    nats_server.stop()
    await is_failing.wait()
    await bus.close(client)
    left = asyncio.all_tasks() - before
    await bus.cancel(*left)
    assert client.is_closed and not left
