import asyncio
import time

import msgspec

from podyard_executor.job.log_shipping import OutputPublisher
from podyard_proto import limits, subjects
from podyard_proto.output import Lines, Row, Rows
from podyard_shared import bus
from podyard_shared.bus import streams


async def test_a_flood_is_cut_to_the_rate_says_so_and_keeps_its_end(nats_server, monkeypatch):
    monkeypatch.setattr(limits, "LOG_BURST_BYTES", limits.MIB)
    client = await bus.connect(nats_server.url, name="host")
    await streams.ensure_streams(client.jetstream())
    began, output = time.monotonic(), OutputPublisher(client, "host", "alice", "j-1")
    publishing = asyncio.create_task(output.run())
    for number in range(20_000):
        output.line(f"{number:1000}", "stdout")
        if number % 200 == 0:
            await asyncio.sleep(0.005)
    await output.flush(60)
    allowed = limits.MIB + (time.monotonic() - began + 1) * limits.LOG_BYTES_PER_S

    batches = [
        one async for some in streams.scan(client, subjects.OUTPUT_STREAM, 0) for one in some
    ]
    lines = [line for one in batches for line in msgspec.json.decode(one.data, type=Lines).lines]
    kept = [line.text for line in lines if line.stream == "stdout"]
    notes = [line.text for line in lines if line.stream == "podyard"]
    assert limits.MIB / 2 < sum(map(len, kept)) <= allowed
    assert int(kept[-1]) == 19_999
    assert len(kept) + sum(int(note.split()[0]) for note in notes) == 20_000
    assert "256 KiB a second" in notes[0]
    await bus.cancel(publishing)
    await bus.close(client)


async def test_rows_of_any_size_and_spare_rows_reach_the_history(nats_server):
    client = await bus.connect(nats_server.url, name="host")
    await streams.ensure_streams(client.jetstream())
    output = OutputPublisher(client, "host", "alice", "j-1")
    publishing = asyncio.create_task(output.run())
    sizes = {1: 1, 2: 400_000, 3: 400_000, 4: 400_000, 5: 2_000_000}
    output.rows([Row(step, 0, 1, {"m" * size: 1.0}) for step, size in sizes.items()])
    for step in range(6, 106):
        output.rows([Row(step, step, 1, {})], rank=10)
    output.store_spare_rows()
    output.line("[Gloo] Rank 0 is connected to 1 peer ranks.", "stdout")
    output.line("mine: [Gloo] Rank 0 is slow", "stdout")
    await output.flush(60)

    stored = [one async for some in streams.scan(client, subjects.OUTPUT_STREAM, 0) for one in some]
    batches = [msgspec.json.decode(one.data, type=Lines | Rows) for one in stored]
    steps = [row.step for batch in batches for row in getattr(batch, "rows", ())]
    assert steps == [*sizes, 102, 103, 104, 105]
    mine, note = (line.text for batch in batches for line in getattr(batch, "lines", ()))
    assert mine == "mine: [Gloo] Rank 0 is slow"
    assert "lacks the metrics of step 5" in note
    await bus.cancel(publishing)
    await bus.close(client)
