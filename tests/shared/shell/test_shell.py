"""The shell around a small core: replay, cursors, standbys, snapshots and purging."""

import asyncio
import os

import pytest

from podyard_proto import records, subjects
from podyard_proto.job_verbs import Scale, Status
from podyard_proto.layout import Released
from podyard_proto.parsing import InvalidInput
from podyard_proto.records import StateHead, UnreadableLog
from podyard_proto.scheduler import Advised
from podyard_shared.bus import statestore, streams
from podyard_shared.bus.eventlog import LogWriter
from podyard_shared.bus.statestore import StateSnapshot
from podyard_shared.shell import housekeeping, lease
from support import eventually
from support.shells import Running, ask, running, tally

STREAM = subjects.log_stream("scheduler")


async def add(client, *numbers):
    for number in numbers:
        await ask(client, "scale", Scale("j", number))


async def stream_state(client, name=STREAM):
    return (await client.jetstream().stream_info(name)).state


async def snapshot(client, service, sequence, cursors, state=b"{}"):
    head = StateHead(records.FORMAT, 0, sequence, cursors)
    return await statestore.save(client, StateSnapshot.of(service, head, state))


async def test_a_restart_carries_on_without_waiting_out_its_own_lease(
    client, nats_server, monkeypatch
):
    monkeypatch.setattr(lease, "EXPIRY_S", 1000)
    layout = LogWriter(client, "layout")
    async with running(nats_server.url) as first:
        await add(client, 1, 2)
        await layout.append([Released("before", "h", 1)], {}, 0)
        await first.until(lambda: first.core.state.heard)
        await add(client, 3)
    await layout.append([Released("meanwhile", "h", 1)], {}, 0)
    async with running(nats_server.url) as second:
        await second.until(lambda: len(second.core.state.heard) > 1)
        await add(client, 4)
        assert second.core.state.numbers == [1, 2, 3, 4]
        assert second.core.state.heard == ["before", "meanwhile"]


async def test_nothing_is_answered_until_it_is_stored_and_the_server_may_restart(
    client, nats_server
):
    async with running(nats_server.url) as one:
        await add(client, 1)
        nats_server.stop()
        await one.until(lambda: one.shell.trouble() == "not connected to the bus")
        await asyncio.to_thread(nats_server.start)
        await one.until(lambda: one.shell.leads and client.is_connected)
        await LogWriter(client, "layout").append([Released("after", "h", 1)], {}, 0)
        await one.until(lambda: one.core.state.heard)
        await add(client, 2)
        nats_server.stop()
    await asyncio.to_thread(nats_server.start)
    async with running(nats_server.url) as again:
        assert (again.core.state.numbers, again.core.state.heard) == ([1, 2], ["after"])


async def test_a_standby_keeps_warm_stays_silent_and_takes_over(client, nats_server):
    async with running(nats_server.url) as leader, running(nats_server.url) as standby:
        await add(client, 1, 2)
        await standby.until(lambda: standby.core.state.numbers == [1, 2])
        assert 'podyard_leader{service="scheduler"} 1.0' in await leader.scrape()
        assert 'podyard_leader{service="scheduler"} 0.0' in await standby.scrape()
        await leader.stop()
        await standby.until(lambda: standby.shell.leads)
        await add(client, 3)
        assert standby.core.state.numbers == [1, 2, 3]


async def test_a_fenced_leader_drops_what_it_could_not_store(client, nats_server):
    async with running(nats_server.url) as one:
        await add(client, 1)
        old = one.core
        old.state.numbers.append(99)
        while one.core is old:
            rival = LogWriter(client, "scheduler", (await stream_state(client)).last_seq)
            await asyncio.gather(
                rival.append([Advised("rival", "")], {}, 0), return_exceptions=True
            )
            await asyncio.sleep(0.1)
        await one.until(lambda: one.shell.leads)
        assert await ask(client, "status", Status("j")) == {"type": "Accepted", "job_id": "1"}
        assert "rival" in one.core.state.heard


async def test_a_restart_replays_only_what_followed_the_snapshot(client, nats_server, monkeypatch):
    monkeypatch.setattr(housekeeping, "SNAPSHOT_RECORDS", 10)
    layout = LogWriter(client, "layout")
    await layout.append([Released("once", "h", 1)], {}, 0)

    async def is_recent():
        head = await statestore.read_head(client, "scheduler")
        return (
            head
            and head.sequence >= 50
            and (await stream_state(client, "PODYARD_STATE")).messages == 2
        )

    async with running(nats_server.url):
        await add(client, *range(1, 56))
        await eventually(is_recent)
    async with running(nats_server.url) as again:
        await add(client, 56)
        assert again.core.state.numbers == list(range(1, 57))
        assert again.core.state.heard == ["once"]
        assert again.core.replayed < 10


async def test_a_log_is_purged_only_below_every_snapshot(client):
    writer = LogWriter(client, "scheduler")
    for number in range(20):
        await writer.append([Advised("j", "")] if number % 2 else [], {}, 0)

    async def left(room):
        await statestore.purge(client, "scheduler", room)
        return [s.sequence async for batch in streams.scan(client, STREAM, 0) for s in batch]

    await snapshot(client, "scheduler", 18, {"layout": 0, "membership": 0})
    await snapshot(client, "membership", 1, {"layout": 0})
    assert await left(0) == list(range(1, 21)), "layout may yet read from the start"
    await snapshot(client, "layout", 1, {"scheduler": 11, "membership": 0})
    assert await left(10**6) == [2, 4, 6, 8, 10, *range(11, 21)], "renewals go, and history stays"
    assert await left(0) == list(range(11, 21))
    await snapshot(client, "layout", 2, {"scheduler": 20, "membership": 0})
    assert await left(0) == [18, 19, 20]


async def test_a_stale_snapshot_never_replaces_or_breaks_a_newer_one(client):
    large = b'"%s"' % os.urandom(700_000).hex().encode()
    assert await snapshot(client, "layout", 5, {}, large)
    assert not await snapshot(client, "layout", 4, {})
    raced = await asyncio.gather(*(snapshot(client, "layout", n, {}, large) for n in (6, 7, 8)))
    loaded = await statestore.load(client, "layout")
    assert raced[loaded.head.sequence - 6]
    assert len(loaded.head.chunks) == 2
    assert loaded.open(str) == large[1:-1].decode()


async def test_a_standby_that_fell_behind_a_purge_loads_the_snapshot(client, nats_server):
    writer = LogWriter(client, "scheduler")
    await writer.append([], {}, 0)
    await client.subscribe(subjects.leader("scheduler", writer.name))
    async with running(nats_server.url) as standby:
        await snapshot(client, "scheduler", 3, {}, b'{"numbers": [7]}')
        await client.jetstream().delete_stream(STREAM)
        config = streams.configs(streams.ClusterSettings())[0].evolve(first_seq=4)
        await client.jetstream().add_stream(config)
        await standby.until(lambda: standby.shell.leads)
        assert standby.core.state.numbers == [7]


async def test_settings_reach_the_streams(client, nats_server, tmp_path):
    config = tmp_path / "cluster.toml"
    config.write_text('[retention]\noutput = "1m"\noutput_size = "0.5GB"')

    async def is_applied():
        found = (await client.jetstream().stream_info(subjects.OUTPUT_STREAM)).config
        return (found.max_age, found.max_bytes) == (60, 2**29)

    async with running(nats_server.url, config=config):
        await eventually(is_applied)


async def test_replicas_need_a_cluster(nats_server, tmp_path):
    (config := tmp_path / "cluster.toml").write_text("replicas = 3")
    with pytest.raises(InvalidInput, match="replicas = 3 needs a cluster of NATS servers"):
        await Running(nats_server.url, tally(), config).task


@pytest.mark.parametrize(
    ("subject", "data", "message"),
    [
        (subjects.log("scheduler"), b'{"format": 999}', "record 1 .* has format 999"),
        (subjects.log("scheduler"), b'{"format": 1, "ti', "record 1 .* is damaged"),
        (
            subjects.log("scheduler"),
            b'{"format":1,"time":0,"writer":"w","cursors":{},"events":[{"type":"Scaled"}]}',
            "record 1 .* is damaged: .*job_id",
        ),
        (subjects.state("scheduler", "head"), b'{"format": 999}', "snapshot .* has format 999"),
        (
            subjects.state("scheduler", "head"),
            b'{"format":1,"time":0,"sequence":1,"cursors":{},"chunks":[1]}',
            "snapshot of the scheduler service is damaged",
        ),
        (
            subjects.state("scheduler", "head"),
            b'{"format":1,"time":0,"sequence":1,"cursors":{},"chunks":[9]}',
            "a part of it is missing",
        ),
        (subjects.restoring(), b"", "a restore has not finished"),
    ],
)
async def test_newer_or_damaged_data_is_refused_and_left_untouched(
    client, nats_server, subject, data, message
):
    await client.jetstream().publish(subject, data)
    before = [await stream_state(client, name) for name in (STREAM, subjects.STATE_STREAM)]
    with pytest.raises(UnreadableLog, match=message):
        await Running(nats_server.url, tally(), None).task
    assert [await stream_state(client, n) for n in (STREAM, subjects.STATE_STREAM)] == before
