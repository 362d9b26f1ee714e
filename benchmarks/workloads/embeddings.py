"""Batch inference whose gathered output, 4 KB a sample, soon outgrows a shard."""

import jax
import jax.numpy as jnp
import numpy as np

import podyard


class Inputs:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return np.sin(np.arange(64, dtype=np.float32) * index)


def program(samples):
    def init(key):
        one, two = jax.random.split(key)
        return jax.random.normal(one, (64, 1024)), jax.random.normal(two, (1024, 1024)) / 32

    def embed(weights, batch):
        rows = jnp.tanh(batch @ weights[0]) @ weights[1]
        return {"rows": rows, "norm": jnp.linalg.norm(rows, axis=1)}

    return podyard.Map(
        init=init,
        fn=embed,
        data=Inputs(samples),
        batch_size=256,
        aggregate={"rows": "gather", "norm": "average"},
    )
