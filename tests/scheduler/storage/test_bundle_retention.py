"""Which bundles the scheduler drops."""

import pytest

from podyard_proto import subjects
from podyard_proto.parsing import parse
from podyard_scheduler.storage import bundle_retention
from podyard_shared import bus
from podyard_shared.bus import streams
from podyard_shared.settings.cluster import ClusterSettings


@pytest.fixture
async def client(nats_server):
    client = await bus.connect(nats_server.url, name="test")
    await streams.ensure_streams(client.jetstream())
    store = await client.jetstream().object_store(subjects.BUNDLE_BUCKET)
    for name in ("needed", "old", "asked", "new"):
        await store.put(name, bytes(2**20))
    await client.jetstream().publish(f"$O.{subjects.BUNDLE_BUCKET}.C.nameless", bytes(2**20))
    yield client
    await bus.close(client)


@pytest.mark.parametrize(
    ("grace_s", "keep", "left", "megabytes"),
    [
        (600, {"bundles": 1e-6, "bundles_size": "2MB"}, ["asked", "needed", "new", "old"], 5),
        (0, {}, ["asked", "needed", "new", "old"], 4),
        (0, {"bundles_size": "2.5MB"}, ["asked", "needed"], 2),
        (0, {"bundles": 1e-6}, ["needed"], 1),
    ],
)
async def test_bundles_go_by_age_and_by_room_but_never_while_needed(
    client, monkeypatch, grace_s, keep, left, megabytes
):
    monkeypatch.setattr(bundle_retention, "GRACE_S", grace_s)
    keeper = bundle_retention.BundleRetention(lambda: {"needed"})
    keeper.touch("asked")
    for _ in range(2):
        await keeper.sweep(client, parse(ClusterSettings, {"retention": keep}))
    js = client.jetstream()
    assert (
        sorted(o.name for o in await (await js.object_store(subjects.BUNDLE_BUCKET)).list()) == left
    )
    assert (await js.stream_info(subjects.BUNDLE_STREAM)).state.bytes // 2**20 == megabytes
