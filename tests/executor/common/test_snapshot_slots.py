import pytest

from podyard_executor.common.snapshot_slots import Damaged


def test_a_snapshot_counts_only_once_it_is_whole_and_while_it_is_intact(slots, flip_a_bit):
    slot = slots[0]
    size = slot.fill([b"state"])
    assert slot.step == -1
    slot.seal(7, size)
    assert (slot.step, bytes(slot.body())) == (7, b"state")
    flip_a_bit(slot)
    with pytest.raises(Damaged, match="step 7 fails its checksum"):
        slot.body()
    assert slot.step == -1
