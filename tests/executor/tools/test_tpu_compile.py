"""Adding up a step's memory. The tests that need the real compiler are in libtpu/."""

from types import SimpleNamespace

import pytest

from podyard_executor.tools import tpu_compile


def program(output, alias=0, temp=0):
    sizes = {"argument": 0, "output": output, "alias": alias, "temp": temp, "generated_code": 0}
    stats = SimpleNamespace(**{f"{name}_size_in_bytes": size for name, size in sizes.items()})
    return SimpleNamespace(memory_analysis=lambda: stats)


@pytest.mark.parametrize(
    ("partitions", "devices", "waiting"), [(4, 4, 0), (4, 2, 1), (8, 1, 3), (3, 1, 1), (8, 3, 2)]
)
def test_sums_that_wait_in_the_tree_count_towards_the_peak(partitions, devices, waiting):
    compiled = {"gradient": program(10, temp=5), "add": program(10, 10), "update": program(30, 30)}
    assert tpu_compile.train_memory(compiled, partitions, devices) == {
        "state": 30,
        "gradient": 30 + 10 * waiting + 15,
        "update": 40,
    }
