from types import SimpleNamespace

import pytest

from podyard_executor.worker.devices import sharding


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
