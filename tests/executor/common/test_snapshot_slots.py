import os

import pytest

from podyard_executor.common.snapshot_slots import HEADER_BYTES, Damaged, Slot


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
