import asyncio
import time

import msgspec

from podyard_executor.job.output import OutputPublisher
from podyard_proto import limits, subjects
from podyard_proto.output import Lines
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
