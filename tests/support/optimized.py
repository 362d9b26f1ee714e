"""One model under several optimizers. As a script, it prints a hash of each array after training.

It uses only what the first release has too, so that both can run it.
"""

import hashlib
import json
import sys

import jax.numpy as jnp
import numpy as np
import optax

import podyard

SCHEDULE = optax.warmup_cosine_decay_schedule(1e-3, 1e-2, 2, 6)
OPTIMIZERS = {
    "momentum": optax.sgd(1e-2, momentum=0.9),
    "adamw": optax.adamw(1e-2),
    "lion": optax.lion(1e-3),
    "clipped": optax.chain(optax.clip_by_global_norm(0.5), optax.adamw(SCHEDULE)),
}
#: "square" is large enough for a bucket of its own.
SHAPES = {"in": (8, 512), "bias": (512,), "square": (512, 512), "out": (512, 3), "shift": ()}


def program(optimizer):
    def init(key):
        rng = np.random.default_rng(1)
        params = {name: np.float32(rng.normal(size=shape) / 9) for name, shape in SHAPES.items()}
        return params, {"mean": np.zeros(512, np.float32)}

    def loss(params, state, batch, key):
        hidden = jnp.tanh(batch["x"] @ params["in"] + params["bias"])
        out = jnp.tanh(hidden @ params["square"]) @ params["out"] + params["shift"]
        mean = 0.9 * state["mean"] + 0.1 * hidden.mean(0)
        return jnp.mean((out - batch["x"][:, :3]) ** 2), {}, {"mean": mean}

    return podyard.Train(
        init=init,
        loss=loss,
        optimizer=OPTIMIZERS[optimizer],
        data=[{"x": x} for x in np.random.default_rng(0).normal(size=(48, 8)).astype(np.float32)],
        batch_size=12,
        partitions=3,
        mutable=True,
    )


def hashes(solo):
    return [hashlib.sha256(bits).hexdigest() for bits in solo.bits]


if __name__ == "__main__":
    from support.solo import Solo

    runs = {name: Solo(program(name), sys.argv[1], steps=4).run() for name in OPTIMIZERS}
    print(json.dumps({name: hashes(solo) for name, solo in runs.items()}))
