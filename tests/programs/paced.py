"""A program whose time goes where a test says."""

import os
import time
from collections import UserList

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

BATCH, WIDTH, SAMPLES = 4, 8, 400


def program(stall_step, stall_s):
    """A partition takes 20 ms, and one step's data is `stall_s` late in the first generation."""
    inputs = np.random.default_rng(0).normal(size=(SAMPLES, WIDTH)).astype(np.float32)
    stalls = [stall_s]

    def transform(sample, rng):
        is_first = os.environ.get("PODYARD_GENERATION") == "1"
        if is_first and sample["index"] == stall_step * BATCH and stalls:
            time.sleep(stalls.pop())
        return sample

    def slowly(x):
        time.sleep(0.02)
        return x

    def loss(weights, batch, key):
        x = jax.pure_callback(slowly, jax.ShapeDtypeStruct(batch["x"].shape, "float32"), batch["x"])
        error = x @ weights - x.sum(axis=1)
        return jnp.mean(error**2), {"accuracy": jnp.mean(abs(error) < 1)}

    return podyard.Train(
        init=lambda key: jnp.zeros(WIDTH),
        loss=loss,
        optimizer=optax.sgd(0.01),
        # A plain list would not be cached.
        data=UserList({"x": x, "index": index} for index, x in enumerate(inputs)),
        transform=transform,
        batch_size=BATCH,
        partitions=2,
        shuffle=False,
    )
