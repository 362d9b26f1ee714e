import jax
import pytest

from podyard_executor.worker.state.arrays import describe, from_arrays, nest, to_arrays


@pytest.mark.parametrize("impl", ["threefry2x32", "rbg"])
def test_a_typed_key_comes_back_from_its_bits_given_only_its_shape(impl):
    tree = {"key": jax.random.key(3, impl=impl)}
    again = from_arrays(jax.eval_shape(lambda: tree), to_arrays(tree))
    assert again["key"].dtype == tree["key"].dtype and again["key"] == tree["key"]


def test_leaves_nest_as_dicts_and_lists_with_gaps():
    leaves = describe({"a": (None, 1.0), "b": {"c": 2.0}})
    assert nest(zip(leaves, "xy", strict=True)) == {"a": [None, "x"], "b": {"c": "y"}}
