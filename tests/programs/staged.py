"""A `Pipeline` with unlike stages, a mask that is passed along, and a weighted loss."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

RNG = np.random.default_rng(0)
DATA = [
    {"x": x, "y": np.sin(x).sum(), "counts": x[0] > -0.5}
    for x in RNG.normal(size=(96, 8)).astype(np.float32)
]
WEIGHTS = {"middle": RNG.normal(size=(16, 6)).astype(np.float32) / 4}
BATCH_SIZE, PARTITIONS, CLIP_NORM = 32, 4, 1.5
#: Unlike Adam, it would show a gradient of the wrong scale.
OPTIMIZER = optax.sgd(0.05, momentum=0.5)


def init(key, weights):
    one, two = jax.random.split(key)
    first = {"w": jax.random.normal(one, (8, 16)) / 3, "b": jnp.zeros(16)}
    return [first, weights["middle"], None, jax.random.normal(two, (6,))]


STAGES = [
    lambda params, batch, key: (jnp.tanh(batch["x"] @ params["w"] + params["b"]), batch["counts"]),
    lambda params, x, key: {"counts": x[1], "hidden": x[0] @ params},
    lambda params, x, key: x | {"hidden": jnp.sin(x["hidden"])},
    lambda params, x, key: x["hidden"] @ params * x["counts"],
]


def loss(output, batch):
    return podyard.Mean(
        jnp.sum((output - batch["y"]) ** 2 * batch["counts"]), batch["counts"].sum()
    )


def program(pace=0.0, **changes):
    def transform(sample, rng):
        time.sleep(pace / BATCH_SIZE * ("PODYARD_RANK" in os.environ))
        return sample

    given = {"init": init, "stages": STAGES, "loss": loss, "optimizer": OPTIMIZER} | changes
    return podyard.Pipeline(
        weights=WEIGHTS,
        data=DATA,
        transform=transform,
        batch_size=BATCH_SIZE,
        partitions=PARTITIONS,
        clip_norm=CLIP_NORM,
        shuffle=False,
        **given,
    )


def unsplit(steps):
    """The parameters, and each step's loss, of the whole model on the whole batch."""

    @jax.jit
    @jax.value_and_grad
    def gradient(params, batch):
        x = batch
        for stage, own in zip(STAGES, params, strict=True):
            x = stage(own, x, None)
        total, weight = loss(x, batch)
        return total / weight

    optimizer = optax.chain(optax.clip_by_global_norm(CLIP_NORM), OPTIMIZER)
    params, losses, update = init(jax.random.key(0), WEIGHTS), [], jax.jit(optimizer.update)
    opt_state = optimizer.init(params)
    for number in range(steps):
        samples = [DATA[(number * BATCH_SIZE + i) % len(DATA)] for i in range(BATCH_SIZE)]
        value, gradients = gradient(params, jax.tree.map(lambda *x: np.stack(x), *samples))
        updates, opt_state = update(gradients, opt_state)
        params = optax.apply_updates(params, updates)
        losses.append(float(value))
    return params, losses
