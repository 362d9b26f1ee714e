from types import SimpleNamespace

import msgspec

from podyard_proto.hosts import Heartbeat
from podyard_proto.inventory import HostInfo
from podyard_proto.job_verbs import Estimate
from podyard_proto.replies import Refused
from podyard_shared import bus
from podyard_shared.bus.pieces import Joiner, split


def test_a_message_that_lost_a_piece_is_not_mixed_with_the_next():
    first, second, joiner = split(b"a" * 3_000_000), split(b"b" * 3_000_000), Joiner()
    heard = [
        joiner.add(SimpleNamespace(subject="s", data=data, headers=headers))
        for data, headers in [first[0], *second[1:], first[0], first[2], *second]
    ]
    assert list(filter(None, heard)) == [b"b" * 3_000_000]


async def test_a_large_heartbeat_arrives_and_a_large_reply_becomes_a_refusal(nats_server):
    client = await bus.connect(nats_server.url, name="a")
    try:
        heard, joiner = await client.subscribe(inbox := client.new_inbox()), Joiner()
        beat = Heartbeat("boot", HostInfo("a", 1), 1, fault="x" * 2_500_000)
        assert await bus.send(client, inbox, beat)
        *_, whole = [joiner.add(await heard.next_msg(10)) for _ in range(3)]
        assert msgspec.json.decode(whole, type=Heartbeat) == beat

        assert not await bus.send(client, inbox, Estimate("x" * 2_000_000))
        refusal = msgspec.json.decode((await heard.next_msg(10)).data, type=Refused)
        assert "the reply is too large" in refusal.message
    finally:
        await bus.close(client)
