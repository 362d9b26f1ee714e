import jax
import numpy as np
import pytest

from podyard_executor.common.protocol import Context
from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.gang import SingleProcessGang
from podyard_executor.worker.devices.reduction import Reduction

#: Their sizes differ so much that another order of addition gives other bits.
PARTITIONS = np.float32(np.random.default_rng(0).normal(size=(7, 50)) ** 9)


def subtree_sum(node):
    return sum_order.total(node, lambda leaf: PARTITIONS[leaf.start], np.add)


@pytest.mark.parametrize("devices", [1, 3, 4])
def test_every_device_gets_the_same_bits_and_everybodys_ballot(tmp_path, devices):
    gang, root = SingleProcessGang(), range(len(PARTITIONS))
    gang.devices = gang.local = jax.devices()[:devices]
    executables = Executables(Context("j-1", None, "a", "", (), str(tmp_path)), gang)
    runs = sum_order.even_runs(len(root), devices)
    reduce = Reduction(gang, executables, runs, [jax.ShapeDtypeStruct((50,), np.float32)], 2)
    sums = [
        [[jax.device_put(subtree_sum(node), device)] for node in sum_order.subtrees(root, run)]
        for device, run in zip(gang.devices, runs, strict=True)
    ]
    ballots = [[device, 0.5] for device in range(devices)]
    reduced = reduce(sums, ballots)
    assert reduced.ballots.tolist() == ballots
    assert subtree_sum(root).tobytes() != sum(PARTITIONS).tobytes()
    totals = [np.asarray(total).tobytes() for (total,) in reduced.totals]
    assert totals == [subtree_sum(root).tobytes()] * devices
