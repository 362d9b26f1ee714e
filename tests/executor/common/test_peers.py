import asyncio
import os

import pytest
from msgspec import structs

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import HEADER_BYTES, Damaged, Slot
from podyard_proto.hosts import Peer
from podyard_proto.job import JobSpec


@pytest.fixture
def slots():
    made = [Slot.create() for _ in range(2)]
    yield made
    for slot in made:
        os.close(slot.fd)


def flip_a_bit(slot):
    os.pwrite(slot.fd, bytes([os.pread(slot.fd, 1, HEADER_BYTES)[0] ^ 1]), HEADER_BYTES)


async def test_a_peer_gives_a_snapshot_only_whole_and_only_for_the_token(slots):
    theirs, ours = slots
    theirs.seal(7, theirs.fill([os.urandom(3 << 20)]))
    context = Context("j", JobSpec(program="a:b"), "a", "token", (theirs.fd,), "")

    async with await peers.serve("127.0.0.1", {"j": context}.get) as server:
        peer = Peer("a", *server.sockets[0].getsockname())

        async def fetch(step, token="token"):
            asking = structs.replace(context, token=token)
            await asyncio.to_thread(peers.fetch_snapshot, asking, peer, ours, step, step)

        for step, token in ((8, "token"), (7, "guess")):
            with pytest.raises(Damaged, match="does not have it"):
                await fetch(step, token)
        await fetch(7)
        assert (ours.step, ours.body()) == (7, theirs.body())
        flip_a_bit(theirs)
        with pytest.raises(Damaged, match="checksum"):
            await fetch(7)
        assert ours.step == -1
