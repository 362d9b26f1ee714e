"""Streams on a small disk, and purges that hold nobody up."""

import asyncio
import contextlib
import random
import re
from types import SimpleNamespace

import pytest

from podyard_proto import subjects
from podyard_proto.limits import MIB
from podyard_shared import bus
from podyard_shared.bus import streams
from podyard_shared.settings.cluster import ClusterSettings
from podyard_shared.settings.retention import Retention
from support.nats import NatsServer

OUTPUT = subjects.output("host", "ann", "j-1", "log")


@contextlib.asynccontextmanager
async def started_with(server, room):
    """A client of the server, whose store now has this much room."""
    file = server.folder / "nats.conf"
    limited = f"max_file_store: {room}, store_dir"
    file.write_text(re.sub(r"(max_file_store: \w+, )?store_dir", limited, file.read_text()))
    with server:
        client = await bus.connect(server.url, name="test")
        try:
            yield client
        finally:
            await bus.close(client)


async def output_config(client):
    return (await client.jetstream().stream_info(subjects.OUTPUT_STREAM)).config


async def test_a_small_disk_keeps_less_output_and_room_for_the_logs(tmp_path, caplog):
    async with started_with(NatsServer(tmp_path), "300MB") as client:
        await asyncio.gather(*(streams.ensure_streams(client.jetstream()) for _ in range(3)))
        settings = ClusterSettings(retention=Retention(output=600))
        await streams.adjust_streams(client.jetstream(), settings)
        config = await output_config(client)
    assert 32 * MIB <= config.max_bytes <= 150 * MIB
    assert config.max_age == 600
    assert "no room for retention.output_size" in caplog.text


async def test_output_outlasts_a_disk_that_has_become_small(tmp_path):
    server = NatsServer(tmp_path)
    async with started_with(server, "10GB") as client:
        await streams.ensure_streams(client.jetstream())
        await client.jetstream().publish(OUTPUT, b"kept")
    async with started_with(server, "300MB") as client:
        await streams.ensure_streams(client.jetstream())
        await streams.adjust_streams(client.jetstream(), ClusterSettings())
        await client.jetstream().publish(subjects.log("scheduler"), b"taken")
        assert (await streams.last_stored(client, subjects.OUTPUT_STREAM, OUTPUT)).data == b"kept"
    async with started_with(server, "10GB") as client:
        await streams.adjust_streams(client.jetstream(), ClusterSettings())
        assert (await output_config(client)).max_bytes == 2048 * MIB


async def test_a_purge_takes_only_its_subject_and_lets_others_in_between(tmp_path):
    stream, lease, log = (f("layout") for f in (subjects.log_stream, subjects.lease, subjects.log))
    async with started_with(NatsServer(tmp_path), "10GB") as client:
        js = client.jetstream()
        await streams.ensure_streams(js)
        for sequence in range(1, 101):
            await js.publish(lease if sequence % 10 else log, b"x")
        purge, counts = asyncio.create_task(streams.purge_subject(client, stream, lease, 98)), {100}
        while not purge.done():
            counts.add((await js.stream_info(stream)).state.messages)
        await purge
        left = [one.sequence async for batch in streams.scan(client, stream, 0) for one in batch]
    assert left == [*range(10, 100, 10), 98, 99, 100]
    assert len(counts) > 4


async def test_a_scan_gets_past_a_server_that_is_cut_off_and_often_answers_first(
    tmp_path, monkeypatch
):
    async with started_with(NatsServer(tmp_path), "10GB") as client:
        await streams.ensure_streams(client.jetstream())
        for _ in range(100):
            await client.jetstream().publish(OUTPUT, b"x")
        request, chance, share = client.request, random.Random(0), 0.4

        async def raced(*question, **options):
            if chance.random() < share:
                return SimpleNamespace(data=b'{"error": {"code": 503, "err_code": 10008}}')
            return await request(*question, **options)

        async def scanned():
            batches = streams.scan(client, subjects.OUTPUT_STREAM, 0)
            return [one.sequence async for batch in batches for one in batch]

        monkeypatch.setattr(client, "request", raced)
        assert await scanned() == list(range(1, 101))
        share = 1
        with pytest.raises(bus.BUS_ERRORS, match="10008"):
            await scanned()
