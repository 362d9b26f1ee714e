"""A small `Step` program whose state has a bit of everything."""

import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.sharding import PartitionSpec as P

import podyard

OPTIMIZER = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(1e-2))
INPUTS = np.random.default_rng(0).normal(size=(100, 8)).astype(np.float32)
DATA = [{"x": x, "y": np.sin(x).sum(), "index": i} for i, x in enumerate(INPUTS)]
BATCH_SIZE = 24


def init(key):
    one, two, dropout = jax.random.split(key, 3)
    params = {"in": jax.random.normal(one, (8, 16)) / 3, "out": jax.random.normal(two, (16,)) / 4}
    return {
        "params": params,
        "opt_state": OPTIMIZER.init(params),
        "key": dropout,
        "frozen": jnp.arange(8, dtype=jnp.bfloat16),
        "empty": jnp.zeros((0, 4)),
        "seen": 0,
    }


def step(state, batch, key):
    dropout, following = jax.random.split(state["key"])

    def loss(params):
        hidden = jnp.tanh(batch["x"] @ params["in"])
        hidden *= jax.random.bernoulli(dropout, 0.9, hidden.shape)
        return jnp.mean((hidden @ params["out"] - batch["y"]) ** 2)

    value, gradients = jax.value_and_grad(loss)(state["params"])
    updates, opt_state = OPTIMIZER.update(gradients, state["opt_state"])
    # Any sample that is missed, repeated or out of place changes this for good.
    seen = (state["seen"] * 31 + batch["index"] @ jnp.arange(1, BATCH_SIZE + 1)) % 1_000_003
    params = optax.apply_updates(state["params"], updates)
    changed = {"params": params, "opt_state": opt_state, "key": following, "seen": seen}
    return state | changed, {"loss": value, "noise": jax.random.uniform(key)}


def sharding(shapes, mesh):
    """Three devices do not divide it."""
    rows, columns = mesh.axis_names[0], (*mesh.axis_names, None)[1]
    return jax.tree.map(lambda x: [P(), P(rows), P(rows, columns)][x.ndim], shapes)


def program(pace=0.0, poison_at=None, mesh=None, **changes):
    def transform(sample, rng):
        if "PODYARD_RANK" in os.environ:
            time.sleep(pace * int(os.environ["PODYARD_WORLD_SIZE"]) / BATCH_SIZE)
        return sample | ({"y": np.nan} if sample["index"] == poison_at else {})

    given = {"init": init, "step": step, "data": DATA, "sharding": sharding} | changes
    return podyard.Step(
        transform=transform,
        batch_size=BATCH_SIZE,
        shuffle=False,
        mesh=mesh or {"data": -1},
        **given,
    )


def plainly(steps):
    """The same on one device, with no Podyard."""
    state, run = init(jax.random.key(0)), jax.jit(step)
    for number in range(steps):
        samples = [DATA[(number * BATCH_SIZE + i) % len(DATA)] for i in range(BATCH_SIZE)]
        state, _ = run(state, jax.tree.map(lambda *x: np.stack(x), *samples), jax.random.key(0))
    return state


class Watched:
    """Pretrained weights that say what is read of them."""

    shape, dtype = (8, 16), np.dtype(np.float32)

    def __init__(self, name):
        self.name = name

    def __getitem__(self, index):
        part = np.arange(128, dtype=np.float32).reshape(self.shape)[index]
        print(f"read {self.name} {part.shape}", flush=True)
        return part


def pretrained():
    return podyard.Step(
        init=lambda key, weights: {"turned": weights["used"].T},
        weights={"used": Watched("used"), "unused": Watched("unused")},
        step=lambda state, batch, key: (state, {}),
        sharding=lambda shapes, mesh: P("data"),
        data=DATA,
        batch_size=BATCH_SIZE,
    )
