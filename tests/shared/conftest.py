import pytest

from podyard_shared import bus
from podyard_shared.bus.streams import ensure_streams


@pytest.fixture
async def client(nats_server):
    client = await bus.connect(nats_server.url, name="test")
    await ensure_streams(client.jetstream())
    yield client
    await bus.close(client)
