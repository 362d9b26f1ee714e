import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AbstractMesh, PartitionSpec

from podyard_executor.worker.forms import flops

ONE_LAYER = 2 * 4 * 8 * 8


def layers(weights, x):
    return jax.lax.scan(lambda x, w: (jax.nn.relu(x @ w), None), x, weights)[0].sum()


def convolve(kernel, image):
    return jax.lax.conv(image, kernel, (2, 2), "SAME").sum()


def by_shard(w, x):
    rows = PartitionSpec("data")
    mesh = AbstractMesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))
    return jax.shard_map(jnp.matmul, mesh=mesh, in_specs=(rows, PartitionSpec()), out_specs=rows)(
        x, w
    )


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (layers, [(5, 8, 8), (4, 8)], 5 * ONE_LAYER),
        (jax.grad(layers, (0, 1)), [(5, 8, 8), (4, 8)], 3 * 5 * ONE_LAYER),
        (jax.grad(convolve, (0, 1)), [(6, 3, 3, 3), (1, 3, 8, 8)], 3 * 2 * (6 * 4 * 4) * 27),
        (by_shard, [(8, 8), (4, 8)], ONE_LAYER),
    ],
)
def test_the_count_is_the_textbooks(function, shapes, expected):
    arguments = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
    assert flops.count(jax.jit(function).trace(*arguments).jaxpr) == expected
