import os

import jax
import numpy as np
import pytest

from podyard_executor.common.slots import HEADER_BYTES, Damaged, Slot
from podyard_executor.worker.state import arrays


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
    manifest = arrays.Manifest(arrays.describe(tree), {})
    slots[0].seal(1, slots[0].fill(arrays.pack(arrays.ProgramState(1, manifest, tree))))
    restored = jax.block_until_ready(jax.device_put(arrays.unpack(1, slots[0].body()).arrays))
    slots[0].fill(arrays.pack(arrays.ProgramState(2, manifest, [array * 2 for array in tree])))
    assert all(np.array_equal(a, b) for a, b in zip(restored, tree, strict=True))
