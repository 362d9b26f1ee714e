"""Fetching a bundle over a real bus. The test plays membership."""

from podyard import bundles
from podyard_executor.workspace import bundle_cache
from podyard_proto import subjects
from podyard_proto.bundle_reads import BundleChunk
from podyard_proto.replies import Refused
from podyard_shared import bus
from support import write_files


async def test_a_replaced_leader_that_does_not_know_the_job_fails_nothing(nats_server, tmp_path):
    code = write_files(tmp_path / "code", {"word": "shipped"})
    digest, data = bundles.pack(code, bundles.scan(code))
    answers = [Refused("conflict", "no job of a has the bundle"), BundleChunk(data, 1, len(data))]

    async def answer(message):
        await message.respond(bus.encode(answers.pop(0)))

    client = await bus.connect(nats_server.url, name="a")
    await client.subscribe(subjects.bundle("a"), cb=answer)
    folder = await bundle_cache.fetch(client, "a", tmp_path / "cache", "ann", digest)
    await bus.close(client)
    assert ((folder / "word").read_text(), answers) == ("shipped", [])
