import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from podyard_executor.worker.devices import sharding
from podyard_executor.worker.state import boxes
from podyard_executor.worker.state.arrays import Leaf
from podyard_executor.worker.state.lazy_arrays import Chunk, LazyArray

MATRIX = np.arange(32, dtype=np.float32).reshape(8, 4)


def split(*spec):
    return NamedSharding(Mesh(np.reshape(jax.devices()[:4], (2, 2)), ("data", "model")), P(*spec))


@pytest.mark.parametrize(("spec", "shards"), [((), 1), (("data",), 2), (("data", "model"), 4)])
def test_a_shard_is_read_once_however_many_devices_hold_it(spec, shards):
    reads = []

    class Stored:
        shape, dtype = MATRIX.shape, MATRIX.dtype

        def __getitem__(self, index):
            reads.append(index)
            return MATRIX[index]

    placed = sharding.place(Stored(), split(*spec))
    assert (placed.sharding, len(reads)) == (split(*spec), shards)
    np.testing.assert_array_equal(placed, MATRIX)


def test_the_arrays_of_a_checkpoint_are_read_at_the_same_time():
    all_reading = threading.Barrier(4, timeout=60)

    def stored(number):
        def read():
            all_reading.wait()
            return MATRIX + number

        chunk = Chunk(boxes.covering(MATRIX.shape), read)
        return LazyArray(Leaf((number,), "float32", MATRIX.shape), lambda: [chunk], in_storage=True)

    arrays = [*map(stored, range(4)), None]
    placed = sharding.place_state(arrays, [split()] * 5, init=lambda: [MATRIX + 4] * 5)
    np.testing.assert_array_equal(placed, [MATRIX + number for number in range(5)])


@pytest.mark.parametrize(
    ("second", "expected"), [(("data",), {range(4), range(4, 8)}), ((), {range(8)})]
)
def test_each_row_of_a_batch_is_read_once(second, expected):
    reads = []

    def read(rows):
        reads.append(rows)
        return {"x": MATRIX[rows], "y": MATRIX[rows, 0]}

    x, y = sharding.global_batch(read, 8, [split("data"), split(*second)])
    assert (set(reads), len(reads)) == (expected, len(expected))
    assert (x.sharding, y.sharding) == (split("data"), split(*second))
    np.testing.assert_array_equal(x, MATRIX)
    np.testing.assert_array_equal(y, MATRIX[:, 0])


@pytest.mark.parametrize(
    ("shape", "order", "slices"),
    [
        ((2, 4), (0, 1), [[0] * 4, [1] * 4]),
        ((4, 2), (1, 0), [[0, 1]] * 4),
        ((1, 8), (0, 1), [[0] * 4 + [1] * 4]),
    ],
)
def test_only_the_batch_s_axis_crosses_slices_where_it_can(shape, order, slices):
    devices = [SimpleNamespace(platform="cpu", id=i, slice=i % 2) for i in range(8)]
    grid = sharding._grid(shape, devices, [device.slice for device in devices], order)
    assert [[device.slice for device in row] for row in grid] == slices
    assert len({device.id for device in grid.flat}) == 8
