"""Every type of JAX's, from `weights` through a step, a snapshot and a checkpoint."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import podyard
from support.dtypes import DTYPES
from support.solo import Solo

#: Those that XLA's CPU backend can hold, at JAX's usual 32 bits.
HELD = [name for name in DTYPES if name not in ("int64", "uint64", "float64", "complex128")]
HELD = [name for name in HELD if not name.startswith("float6") and not name.endswith("int1")]
WEIGHTS = {
    name: np.array(
        [1, -1, 2, 1, -2] if "uint" not in name and "e8m0" not in name else [1, 2, 4, 1, 1]
    ).astype(jnp.dtype(name))
    for name in HELD
}
SIZES = {"data": np.zeros(4, "f"), "batch_size": 4}


def train():
    return podyard.Train(
        init=lambda key, weights: (jnp.ones(2), weights),
        loss=lambda params, state, batch, key: (params.sum(), {}, state),
        optimizer=optax.sgd(0.1),
        weights=WEIGHTS,
        mutable=True,
        partitions=2,
        **SIZES,
    )


def step():
    return podyard.Step(
        init=lambda key, weights: weights,
        step=lambda state, batch, key: (state, {}),
        weights=WEIGHTS,
        **SIZES,
    )


@pytest.mark.parametrize("program", [train, step])
def test_every_type_keeps_its_values(program, tmp_path):
    job = Solo(program(), tmp_path, steps=2).run(1)
    job.recover(devices=2)
    loaded = podyard.load(job.run().save())["state"]
    described = jax.tree.map(
        lambda x: (x.dtype.name, x.astype(np.complex64).tolist()), (loaded, WEIGHTS)
    )
    assert described[0] == described[1]
