"""One contrastive loss, as a `Train` and as a `Step`: each row is scored against all."""

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

BATCH_SIZE = 12
LEFT, RIGHT = np.random.default_rng(0).normal(size=(2, 36, 4)).astype(np.float32)
DATA = [
    {"left": a, "right": b.astype(jnp.bfloat16), "id": i, "ids": i, "flags": np.array([i % 3 > 0])}
    for i, (a, b) in enumerate(zip(LEFT, RIGHT, strict=True))
]
COMMON = {
    "init": lambda key: jnp.eye(4),
    "data": DATA,
    "batch_size": BATCH_SIZE,
    "shuffle": False,
    "distribution": {"right": "all_gather", "flags": "all_gather", "ids": "broadcast"},
}


def loss(matrix, batch, key):
    scores = batch["left"] @ matrix @ batch["right"].astype(np.float32).T + batch["flags"].T
    return optax.softmax_cross_entropy(scores, batch["id"][:, None] == batch["ids"]).mean()


def descend(matrix, batch, key):
    value, gradient = jax.value_and_grad(loss)(matrix, batch, key)
    return matrix - 0.5 * gradient, {"loss": value}


def train():
    return podyard.Train(loss=loss, optimizer=optax.sgd(0.5), partitions=6, **COMMON)


def step():
    return podyard.Step(step=descend, **COMMON)


def plainly(steps):
    matrix = jnp.eye(4)
    for number in range(steps):
        samples = [DATA[(number * BATCH_SIZE + i) % len(DATA)] for i in range(BATCH_SIZE)]
        matrix, _ = jax.jit(descend)(matrix, jax.tree.map(lambda *x: np.stack(x), *samples), None)
    return matrix
