import asyncio
import os
import socket
import threading

import msgspec
import pytest
from msgspec import structs

from podyard_executor.common import peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.snapshot_slots import (
    HEADER_BYTES,
    Damaged,
    SnapshotHeader,
    hash_of,
)
from podyard_proto.hosts import Peer
from podyard_proto.job import JobSpec


async def test_a_peer_gives_a_snapshot_only_whole_and_only_for_the_token(slots, flip_a_bit):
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


@pytest.fixture
async def served(slots):
    """A peer that serves the first slot, which has 20 MiB of step 7."""
    slots[0].seal(7, slots[0].fill([os.urandom(20 << 20)]))
    context = Context("j", JobSpec(program="a:b"), "a", "token", (slots[0].fd,), "")
    async with await peers.serve("127.0.0.1", {"j": context}.get) as server:
        yield context, Peer("a", *server.sockets[0].getsockname())


async def test_each_byte_is_sent_once_in_ranges_and_not_by_the_loop(slots, served, monkeypatch):
    sent, really = [], socket.socket.sendfile

    def sendfile(connection, file, offset, count):
        sent.append((offset - HEADER_BYTES, count, threading.current_thread()))
        return really(connection, file, offset, count)

    monkeypatch.setattr(socket.socket, "sendfile", sendfile)
    monkeypatch.setattr(peers, "_RANGE_BYTES", 8 << 20)
    await asyncio.to_thread(peers.fetch_snapshot, *served, slots[1], 0)
    assert slots[1].body() == slots[0].body()
    assert sorted((start >> 20, count >> 20) for start, count, _ in sent) == [
        (0, 8),
        (8, 8),
        (16, 4),
    ]
    assert threading.current_thread() not in [thread for *_, thread in sent]


async def test_a_peer_that_does_not_read_holds_up_no_other(slots, served):
    with socket.create_connection((served[1].address, served[1].port)) as stuck:
        stuck.sendall(msgspec.json.encode(peers.PeerRequest("j", "token")) + b"\n")
        await asyncio.to_thread(peers.fetch_snapshot, *served, slots[1], 0)
    assert slots[1].step == 7


async def test_a_snapshot_of_the_released_format_is_still_fetched_and_read(slots, served):
    theirs, ours = slots
    body = theirs.body()
    theirs.seal_with(SnapshotHeader(7, len(body), hash_of(body), format=1))
    await asyncio.to_thread(peers.fetch_snapshot, *served, ours, 0)
    assert ours.body() == body
