"""One log on a real server: its writer and its readers."""

import asyncio

import pytest

from podyard_proto import limits, records, subjects
from podyard_proto.records import Record, UnreadableLog
from podyard_proto.scheduler import Advised
from podyard_shared import bus
from podyard_shared.bus import eventlog
from podyard_shared.bus.eventlog import Fenced, LogReader, LogWriter, Missing
from podyard_shared.shell import lease

LOG, STREAM = subjects.log("scheduler"), subjects.log_stream("scheduler")


def events(*names, size=0):
    return [Advised(str(name), "x" * size) for name in names]


async def names(reader):
    """By turn, up to the log's end."""
    turns = []
    while (entries := await lease.patiently(lambda: reader.read(0))) is not None:
        turns += [[event.job_id for event in entry.events] for entry in entries]
    return turns


async def test_a_reader_gets_what_was_stored_after_its_cursor_and_then_what_follows(client):
    writer = LogWriter(client, "scheduler")
    for name in "abc":
        await writer.append(events(name), {"layout": 7}, 0)
    async with LogReader(client, "scheduler", 1).listening() as reader:
        assert await names(reader) == [["b"], ["c"]]
        waiting = asyncio.create_task(reader.read(200))
        await writer.append(events("d", "e"), {"layout": 9}, 0)
        (entry,) = await waiting
    assert (entry.sequence, entry.events, entry.cursors) == (4, events("d", "e"), {"layout": 9})


async def test_a_turn_in_several_parts_arrives_whole(client):
    writer = LogWriter(client, "scheduler")
    await writer.append(events(*"abcde", size=limits.RECORD_BYTES // 3), {}, 0)
    assert writer.sequence == 3
    assert await names(LogReader(client, "scheduler", 0)) == [list("abcde")]


async def test_a_turn_whose_writer_died_in_the_middle_counts_for_nothing(client):
    first = Record(records.FORMAT, 0, "dead", {}, events("a"), part=0, parts=2)
    await client.jetstream().publish(LOG, bus.encode(first))
    reader = LogReader(client, "scheduler", 0)
    assert await names(reader) == []
    await LogWriter(client, "scheduler", reader.sequence).append(events("b"), {}, 0)
    assert await names(reader) == [["b"]]


async def test_a_slow_reader_keeps_little_in_memory_and_misses_nothing(client, monkeypatch):
    monkeypatch.setattr(eventlog, "_LIVE_BYTES", limits.MIB)
    writer = LogWriter(client, "scheduler")
    async with LogReader(client, "scheduler", 0).listening() as reader:
        assert await names(reader) == []
        for number in range(400):
            await writer.append(events(number, size=600_000 if number % 20 == 9 else 0), {}, 0)
        assert sum(len(stored.data) for stored in reader._live) < 2 * limits.MIB
        assert await names(reader) == [[str(number)] for number in range(400)]


async def test_of_two_racing_writers_exactly_one_is_fenced(client):
    for sequence in range(10):
        rivals = [LogWriter(client, "scheduler", sequence) for _ in range(2)]
        tries = (writer.append(events(sequence), {}, 0) for writer in rivals)
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert sorted(type(outcome).__name__ for outcome in outcomes) == ["Fenced", "NoneType"]
    assert len(await names(LogReader(client, "scheduler", 0))) == 10


async def test_an_append_that_timed_out_is_stored_once(client, nats_server, monkeypatch):
    monkeypatch.setattr("podyard_shared.bus.streams.TIMEOUT_S", 0.05)
    writer = LogWriter(client, "scheduler")
    nats_server.freeze()
    appending = asyncio.create_task(writer.append(events("a"), {}, 0))
    await asyncio.sleep(0.5)
    assert not appending.done()
    nats_server.thaw()
    await appending
    await writer.append(events("b"), {}, 0)
    assert await names(LogReader(client, "scheduler", 0)) == [["a"], ["b"]]


async def test_writer_and_reader_go_on_after_the_server_is_killed(client, nats_server):
    writer = LogWriter(client, "scheduler")
    async with LogReader(client, "scheduler", 0).listening() as reader:
        await writer.append(events("a"), {}, 0)
        assert await names(reader) == [["a"]]
        nats_server.stop()
        appending = asyncio.create_task(writer.append(events("b"), {}, 0))
        await asyncio.to_thread(nats_server.start)
        await appending
        assert await names(reader) == [["b"]]


async def test_a_stray_message_stops_neither_writer_nor_reader(client):
    writer = LogWriter(client, "scheduler")
    await writer.append(events("a"), {}, 0)
    await client.jetstream().publish(LOG, b'{"stream": "PODYARD_OUTPUT", "seq": 4}')
    await writer.append(events("b"), {}, 0)
    assert await names(LogReader(client, "scheduler", 0)) == [["a"], ["b"]]


@pytest.mark.parametrize("purged_below", [3, None])
async def test_a_gap_is_never_passed_over(client, purged_below):
    writer = LogWriter(client, "scheduler")
    for name in "abc":
        await writer.append(events(name), {}, 0)
    await client.jetstream().purge_stream(STREAM, purged_below)
    with pytest.raises(Missing, match="record 2 of the scheduler log is missing"):
        await names(LogReader(client, "scheduler", 1))
    with pytest.raises(Fenced):
        await LogWriter(client, "scheduler", 1).append(events("d"), {}, 0)


async def test_a_log_that_has_lost_its_end_is_refused(client, monkeypatch):
    monkeypatch.setattr(eventlog, "_STALE_S", 0.1)
    await LogWriter(client, "scheduler").append(events("a"), {}, 0)
    with pytest.raises(UnreadableLog, match="ends at 1, but was read up to 5"):
        await names(LogReader(client, "scheduler", 5))
