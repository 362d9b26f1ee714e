"""A small model with shuffling, augmentation and dropout, whose faults a test can switch on.

A fault is a file in the `switches` folder, named for the fault and the host. None of them but
`corrupt` and `poison` changes a sample, so a disturbed run must still end with the same bits.
"""

import os
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard


def program(
    partitions=8, batch_size=64, samples=200, width=16, pace=0.02, switches=None, first_step_s=0
):
    """`pace` is the least time for a partition, so that a test has time to interfere."""
    rng = np.random.default_rng(0)
    inputs = rng.normal(size=(samples, 8)).astype(np.float32)
    data = [{"x": x, "y": np.sin(x).sum(), "index": i} for i, x in enumerate(inputs)]
    delay = pace * partitions / batch_size

    waits = [first_step_s]

    def on(fault):
        names = (f"{fault}-{os.environ.get('PODYARD_HOST')}", f"{fault}-all")
        is_worker = switches and "PODYARD_RANK" in os.environ
        return next((p for n in names if is_worker and (p := Path(switches, n)).exists()), None)

    def transform(sample, rng):
        if os.environ.get("PODYARD_GENERATION") == "1" and waits:
            time.sleep(waits.pop())
        if switch := on("hang"):
            switch.unlink()
            wait_for_ever()
        if on("raise"):
            raise ZeroDivisionError("the user's own mistake")
        if on("die"):
            os.kill(os.getpid(), 9)
        if "PODYARD_RANK" in os.environ and delay:
            time.sleep(delay * (3 if on("slow") else 1))
        error = np.nan if on("poison") else 1e-3 if on("corrupt") else 0
        return sample | {"x": sample["x"] + np.float32(0.01 * rng.normal() + error)}

    def init(key):
        one, two = jax.random.split(key)
        return {
            "hidden": [jax.random.normal(one, (8, width)) / 3, jnp.zeros(width)],
            "out": jax.random.normal(two, (width,)) / width,
        }

    def loss(params, batch, key):
        hidden = jnp.tanh(batch["x"] @ params["hidden"][0] + params["hidden"][1])
        hidden *= jax.random.bernoulli(key, 0.9, hidden.shape) / 0.9
        error = hidden @ params["out"] - batch["y"]
        return jnp.mean(error**2), {"indices": podyard.Mean(batch["index"].sum(), 1 / partitions)}

    return podyard.Train(
        init=init,
        loss=loss,
        optimizer=optax.adamw(1e-2),
        data=data,
        transform=transform,
        batch_size=batch_size,
        partitions=partitions,
    )


def wait_for_ever():
    while True:
        time.sleep(1)
