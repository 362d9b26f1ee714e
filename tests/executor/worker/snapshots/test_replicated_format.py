import os

import jax
import numpy as np

from podyard_executor.common.snapshot_slots import Slot
from podyard_executor.worker.snapshots.replicated_format import pack, unpack
from podyard_executor.worker.state.arrays import Manifest, ProgramState, describe


def test_restored_arrays_do_not_change_with_their_slot():
    slot = Slot.create()
    tree = [np.full(size, 1, np.float32) for size in range(1, 40)]
    manifest = Manifest(describe(tree), {})
    slot.seal(1, slot.fill(pack(ProgramState(1, manifest, tree))))
    restored = jax.block_until_ready(jax.device_put(unpack(1, slot.body()).arrays))
    slot.fill(pack(ProgramState(2, manifest, [array * 2 for array in tree])))
    os.close(slot.fd)
    assert all(np.array_equal(a, b) for a, b in zip(restored, tree, strict=True))
