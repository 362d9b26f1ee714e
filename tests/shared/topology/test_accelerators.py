from math import prod

import pytest

from podyard_proto.parsing import InvalidInput
from podyard_shared.topology.accelerators import TPUS, canonical_kind, parse_slice


@pytest.mark.parametrize(
    ("name", "own_name", "topology", "devices"),
    [
        ("v2-8", "v2-8", "2x2", 8),
        ("v3-2048", "v3-2048", "32x32", 2048),
        ("v4-8", "v4-8", "2x2x1", 4),
        ("v4-512", "v4-512", "4x8x8", 256),
        ("v5e-16", "v5litepod-16", "4x4", 16),
        ("V5litepod-8", "v5litepod-8", "2x4", 8),
        ("v5p-128", "v5p-128", "4x4x4", 64),
        ("v5p-7808", "v5p-7808", "4x4x244", 3904),
        ("v5p-17920", "v5p-17920", "16x20x28", 8960),
        ("v5p-4x4x16", "v5p-512", "4x4x16", 256),
        ("v6e-1", "v6e-1", "1x1", 1),
        ("tpu7x-2", "tpu7x-2", "1x1x1", 2),
        ("v7x-8", "tpu7x-8", "2x2x1", 8),
        ("tpu7x-18432", "tpu7x-18432", "16x24x24", 18432),
    ],
)
def test_names_count_cores_on_some_generations_and_chips_on_others(
    name, own_name, topology, devices
):
    tpu, shape = parse_slice(name)
    assert tpu.accelerator_type(shape) == own_name
    assert tpu.format(shape) == topology
    assert prod(shape) * tpu.devices_per_chip == devices


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("v5e-12", "the number counts chips, and the nearest are v5e-8 and v5e-16"),
        ("v4-4", "the number counts cores, two to a chip"),
        ("v2-64", "nearest are v2-8 and v2-32"),
        ("v4-8320", "nearest are v4-8064 and v4-8192"),
        ("v5q-8", "unknown TPU generation 'v5q'"),
        ("v5e-2x8", "v5e has no shape 2x8"),
        ("v4-4x4", "v4 has no shape 4x4"),
        ("v4-0x4x4", "v4 has no shape 0x4x4"),
        ("big", "not a TPU type"),
    ],
)
def test_a_slice_that_does_not_exist_is_refused(name, message):
    with pytest.raises(InvalidInput, match=message):
        parse_slice(name)


def test_a_device_name_is_matched_whole():
    assert [canonical_kind(n) for n in ("TPU v5", "TPU v5 lite", "TPU7x")] == ["v5p", "v5e", "v7x"]
    assert canonical_kind("TPU v4 lite") == "tpu v4 lite"


@pytest.mark.parametrize(
    ("kind", "shape", "wrap"),
    [
        ("v4", (4, 4, 8), (True, True, True)),
        ("v5p", (2, 4, 4), (False, False, False)),
        ("v5e", (8, 16, 1), (False, True, False)),
        ("v6e", (8, 8, 1), (False, False, False)),
        ("v3", (16, 16, 1), (False, False, False)),
    ],
)
def test_which_axes_wrap(kind, shape, wrap):
    assert TPUS[kind].wrap(shape) == wrap
