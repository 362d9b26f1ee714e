"""The program that these tests ship, and train again in an ordinary loop."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

BATCH, LENGTH = 12, 5


def samples():
    """Sequences padded to very different lengths. The first partition is all padding."""
    rng = np.random.default_rng(0)
    lengths = [0, 0, 0, *rng.integers(0, LENGTH + 1, 47)]
    inputs = rng.normal(size=(50, LENGTH, 3)).astype("f")
    return [
        {"x": x, "y": np.sin(x.sum(-1)), "mask": (np.arange(LENGTH) < length).astype("f")}
        for x, length in zip(inputs, lengths, strict=True)
    ]


def init(key):
    first, second = jax.random.split(key)
    return {"hidden": jax.random.normal(first, (3, 8)), "out": jax.random.normal(second, (8,))}


def errors(params, batch):
    return (jnp.tanh(batch["x"] @ params["hidden"]) @ params["out"] - batch["y"]) ** 2


def optimizer():
    # Adam would hide a gradient that is wrong by a constant factor.
    return optax.sgd(0.02, momentum=0.9)


def program(masked=False):
    def loss(params, batch, key):
        if masked:
            return podyard.Mean((errors(params, batch) * batch["mask"]).sum(), batch["mask"].sum())
        return errors(params, batch).mean()

    return podyard.Train(
        init=init,
        loss=loss,
        optimizer=optimizer(),
        data=samples(),
        batch_size=BATCH,
        partitions=4,
        shuffle=False,
    )


def ordinary_loop(seed, steps, masked=False):
    """The final parameters, and each step's loss, from whole batches on one device."""

    @jax.jit
    @jax.value_and_grad
    def gradient(params, batch):
        return jnp.average(errors(params, batch), weights=batch["mask"] if masked else None)

    data, params, losses = samples(), init(jax.random.key(seed)), []
    state = optimizer().init(params)
    for step in range(steps):
        rows = [data[(step * BATCH + i) % len(data)] for i in range(BATCH)]
        loss, gradients = gradient(params, jax.tree.map(lambda *parts: np.stack(parts), *rows))
        updates, state = optimizer().update(gradients, state)
        params = optax.apply_updates(params, updates)
        losses.append(float(loss))
    return params, losses
