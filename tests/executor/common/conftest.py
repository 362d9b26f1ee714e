import os

import pytest

from podyard_executor.common.snapshot_slots import HEADER_BYTES, Slot


@pytest.fixture
def slots():
    made = [Slot.create() for _ in range(2)]
    yield made
    for slot in made:
        os.close(slot.fd)


@pytest.fixture
def flip_a_bit():
    def flip(slot):
        os.pwrite(slot.fd, bytes([os.pread(slot.fd, 1, HEADER_BYTES)[0] ^ 1]), HEADER_BYTES)

    return flip
