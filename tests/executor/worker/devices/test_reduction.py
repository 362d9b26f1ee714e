import itertools
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest

from podyard_executor.common.protocol import Context
from podyard_executor.worker.devices import reduction, sum_order
from podyard_executor.worker.devices.executables import Executables
from support.solo import SoloGang

#: A flat bucket, one that is cut along its second axis, and one that no size divides.
SHAPES = (50,), (5, 12), (5, 7)


def reduce_on(folder, levels, runs, exact=True):
    """Returns what was reduced, and the sum in the fixed order, of some ill-conditioned numbers."""
    root, random = range(runs[-1].stop), np.random.default_rng(0)
    parts = [np.float32(random.normal(size=(len(root), *shape)) ** 9) for shape in SHAPES]

    def subtree_sum(node):
        return [sum_order.total(node, lambda leaf, x=x: x[leaf.start], np.add) for x in parts]

    gang = SoloGang(len(runs))
    executables = Executables(Context("j-1", None, "a", "", (), str(folder)), gang)
    buckets = [jax.ShapeDtypeStruct(shape, np.float32) for shape in SHAPES]
    with mock.patch.object(reduction, "levels_of", return_value=levels):
        reduce = reduction.Reduction(gang, executables, runs, buckets, 2, exact=exact)
    sums = []
    for device, run in zip(gang.devices, runs, strict=True):
        own = [subtree_sum(node) for node in (sum_order.subtrees(root, run) if exact else [run])]
        filler = [np.full(shape, np.nan, np.float32) for shape in SHAPES]
        sums.append(jax.device_put(own + [filler] * (reduce.sums_per_device - len(own)), device))
    ballots = [[device, 0.5] for device in range(len(runs))]
    reduced = reduce(sums, ballots)
    assert np.asarray(reduced.ballots).tolist() == ballots
    assert subtree_sum(root)[0].tobytes() != sum(parts[0]).tobytes()
    return reduced, subtree_sum(root)


@pytest.mark.parametrize(
    ("levels", "edges"),
    [
        ((1,), (0, 7)),
        ((3,), (0, 3, 5, 7)),
        ((2, 2), (0, 2, 4, 6, 8)),
        ((2, 2), (0, 1, 3, 10, 13)),
    ],
)
def test_every_device_gets_the_same_bits_and_everybodys_ballot(tmp_path, levels, edges):
    runs = [range(*pair) for pair in itertools.pairwise(edges)]
    reduced, expected = reduce_on(tmp_path, levels, runs)
    for total in reduced.totals:
        assert [np.asarray(x).tobytes() for x in total] == [x.tobytes() for x in expected]


def test_the_compilers_own_sum_is_close(tmp_path):
    reduced, expected = reduce_on(tmp_path, (2, 2), sum_order.even_runs(7, 4), exact=False)
    for got, wanted in zip(reduced.totals[-1], expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("hosts_of_slices", "levels"),
    [
        ([[4, 4, 4], [4, 4, 4]], (2, 3, 4)),
        ([[8], [8]], (2, 8)),
        ([[4, 2]], (6,)),
        ([[4, 4], [4]], (3, 4)),
        ([[1]], (1,)),
    ],
)
def test_levels_follow_the_hardware_where_it_is_regular(hosts_of_slices, levels):
    devices = [
        SimpleNamespace(platform="tpu", slice_index=index, process_index=(index, host))
        for index, hosts in enumerate(hosts_of_slices)
        for host, chips in enumerate(hosts)
        for _ in range(chips)
    ]
    assert reduction.levels_of(devices) == levels
