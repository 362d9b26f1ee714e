import asyncio
import os

import jax
import numpy as np
import pytest
from msgspec import structs

from podyard_executor.common import checkpoint_paths, peers
from podyard_executor.common.protocol import Context
from podyard_executor.common.slots import HEADER_BYTES, Damaged, Slot
from podyard_executor.worker.state import arrays as states
from podyard_proto.hosts import Checkpoint, Peer
from podyard_proto.job import JobSpec


@pytest.fixture
def slots():
    made = [Slot.create() for _ in range(2)]
    yield made
    for slot in made:
        os.close(slot.fd)


def flip_a_bit(slot):
    os.pwrite(slot.fd, bytes([os.pread(slot.fd, 1, HEADER_BYTES)[0] ^ 1]), HEADER_BYTES)


def test_a_snapshot_counts_only_once_it_is_whole_and_while_it_is_intact(slots):
    slot = slots[0]
    size = slot.fill([b"state"])
    assert slot.step == -1
    slot.seal(7, size)
    assert (slot.step, bytes(slot.body())) == (7, b"state")
    flip_a_bit(slot)
    with pytest.raises(Damaged, match="step 7 fails its checksum"):
        slot.body()
    assert slot.step == -1


def test_restored_arrays_do_not_change_with_their_slot(slots):
    tree = [np.full(size, 1, np.float32) for size in range(1, 40)]
    manifest = states.Manifest(states.describe(tree), {})
    slots[0].seal(1, slots[0].fill(states.pack(states.State(1, manifest, tree))))
    restored = jax.block_until_ready(jax.device_put(states.unpack(1, slots[0].body()).arrays))
    slots[0].fill(states.pack(states.State(2, manifest, [array * 2 for array in tree])))
    assert all(np.array_equal(a, b) for a, b in zip(restored, tree, strict=True))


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


def test_pruning_spares_what_is_kept_what_is_newer_and_what_is_not_ours(tmp_path):
    stays = ["notes", "step-00000020-g2-a", "step-00000020-g3-b", "step-00000030-g2-a.orbax-tmp"]
    goes = ["step-00000010-g1-a", "step-00000015-g1-b.orbax-checkpoint-tmp", "step-00000020-g1-b"]
    for name in stays + goes:
        (tmp_path / name).mkdir()
    checkpoint_paths.prune(str(tmp_path), [Checkpoint(20, 2, str(tmp_path / stays[1]))])
    assert sorted(os.listdir(tmp_path)) == stays


def test_hosts_read_one_mark_only_in_a_folder_that_they_share(tmp_path):
    one, again, other = (
        checkpoint_paths.prepare(str(tmp_path / root / "job"), str(tmp_path / root))
        for root in "aab"
    )
    assert one == again != other
