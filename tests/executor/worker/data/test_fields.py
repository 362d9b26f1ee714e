import jax
import jax.numpy as jnp
import numpy as np
import pytest

from podyard import InvalidInput
from podyard_executor.worker.data.fields import Fields


def stack(*samples):
    return Fields(samples[0], 0).stack(enumerate(samples), len(samples))


@pytest.mark.parametrize(
    ("sample", "shapes"),
    [
        ([1, 2.5, 3], (2, 3)),
        ([[1, 2, 3]] * 4, (2, 4, 3)),
        (list(np.arange(3)), (2, 3)),
        ({"a": [{"b": [True]}]}, {"a": [{"b": (2, 1)}]}),
        ([[1, 2, 3], 4], [(2, 3), (2,)]),
        ((1, 2, 3), ((2,), (2,), (2,))),
        ([np.ones(3), np.ones(3)], [(2, 3), (2, 3)]),
        (np.ones(3, jnp.int4), (2, 3)),
        (np.ones(3, jnp.bfloat16), (2, 3)),
    ],
)
def test_only_a_list_of_numbers_is_one_array(sample, shapes):
    assert jax.tree.map(np.shape, stack(sample, sample)) == shapes


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ((1, 2**31), "sample 1 holds 2147483648, which does not fit JAX's int32"),
        (({"id": np.uint64(2**40)},), r"sample 0\['id'\] holds 1099511627776"),
        ((np.int32(1), 2**40), "sample 1 holds 1099511627776"),
        ((1.0, 1e300), "sample 1 holds 1e.300, which does not fit JAX's float32"),
        ((np.uint8(1), 256), "sample 1 has int64 where sample 0 has uint8"),
        ((np.uint32(1), np.int32(-1)), "sample 1 has int32 where"),
        ((True, 2), "sample 1 has int64 where sample 0 has bool"),
        ((np.float16(1), 0.1), "sample 1 has float64 where sample 0 has float16"),
        ((np.float32(1), 2**24 + 1), "sample 1 has int64 where"),
        ((1.0, 1j), "sample 1 has complex128 where"),
        (([1, None],), "must hold numbers"),
        ((2**70,), "must hold numbers"),
        ((np.datetime64("2020-01-01"),), "must hold numbers"),
        ((np.ma.array([1, 2], mask=[0, 1]),), "has masked values"),
    ],
)
def test_a_value_that_a_cast_would_change_is_refused(samples, message):
    with pytest.raises(InvalidInput, match=message):
        stack(*samples)


def test_values_of_other_types_that_fit_are_kept():
    assert stack(0.5, 3, True, np.float32(2)).tolist() == [0.5, 3, 1, 2]
    assert stack(np.uint8(1), 255).tolist() == [1, 255]


def test_only_rounding_that_loses_more_than_a_fraction_is_warned_of():
    assert not Fields([0.1, 1e30, np.nan, np.inf, 0.0], 0).rounding_warning
    assert "1700000001.0, which becomes 1700000000.0" in Fields(1700000001.0, 0).rounding_warning
    assert "becomes 0.0" in Fields(1e-60, 0).rounding_warning
