"""A Flax NNX image classifier, with batch norm, dropout, a Grain dataset and evaluation."""

import grain
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import podyard

SIDE = 16


def draw(number):
    """A noisy disc, ring, square or cross. It stands in for reading and decoding an image."""
    rng, label = np.random.default_rng(number), number % 4
    x, y = np.abs(np.mgrid[:SIDE, :SIDE] - rng.uniform(6, 9, (2, 1, 1)))
    r, size = np.hypot(x, y), rng.uniform(3.5, 6)
    box = np.maximum(x, y) < size
    shape = [r < size, abs(r - size + 1) < 1, box, box & (np.minimum(x, y) < 1)][label]
    image = shape + rng.normal(0, 0.2, shape.shape)
    return {"image": image[..., None].astype(np.float32), "label": label}


def turn(sample, rng):
    """Augmentation goes here, after the cache, so that it differs in each epoch."""
    return sample | {"image": np.rot90(sample["image"], rng.integers(4))}


class Net(nnx.Module):
    def __init__(self, width, rngs):
        self.first = nnx.Conv(1, width, (3, 3), strides=2, rngs=rngs)
        self.second = nnx.Conv(width, 2 * width, (3, 3), strides=2, rngs=rngs)
        self.first_norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.second_norm = nnx.BatchNorm(2 * width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(2 * width, 4, rngs=rngs)

    def __call__(self, x):
        x = nnx.relu(self.first_norm(self.first(x)))
        x = nnx.relu(self.second_norm(self.second(x)))
        return self.head(self.dropout(x.mean(axis=(1, 2))))


def score(model, batch):
    logits = model(batch["image"])
    return {
        "loss": optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]),
        "accuracy": logits.argmax(axis=-1) == batch["label"],
    }


def program(width=16, learning_rate=2e-2, decay_steps=300, eval_every=50):
    # Only shapes are made here. A real array would open the JAX backend, and slow each recovery.
    graph = nnx.graphdef(nnx.eval_shape(lambda: Net(width, nnx.Rngs(0))))

    def split(model):
        return nnx.state(model, nnx.Param, ...)

    def loss(params, state, batch, key):
        model = nnx.merge(graph, params, state, copy=True)
        nnx.reseed(model, default=key)  # Each partition of each step drops other units.
        scores = {name: jnp.mean(rows) for name, rows in score(model, batch).items()}
        return scores.pop("loss"), scores, split(model)[1]

    def held_out(variables, batch):
        model = nnx.merge(graph, *variables)
        model.eval()
        return score(model, batch)

    images = grain.MapDataset.range(2500).map(draw)
    schedule = optax.cosine_decay_schedule(learning_rate, decay_steps)
    return podyard.Train(
        init=lambda key: split(Net(width, nnx.Rngs(key))),
        loss=loss,
        mutable=True,
        optimizer=optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule)),
        data=images[:2000],
        transform=turn,
        batch_size=64,
        partitions=4,
        evaluate={"val": podyard.Map(fn=held_out, data=images[2000:], batch_size=128)},
        eval_every=eval_every,
    )
