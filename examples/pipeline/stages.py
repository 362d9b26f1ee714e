"""A character-level model in three stages: an embedding, a tower of layers, and a head."""

from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

VOCABULARY = 128  # ASCII
CONTEXT = 8


def windows():
    """Each stretch of the English that ships with Python, with the character that follows it."""
    text = " ".join(" ".join(topics.values()).split()).encode("ascii", "ignore")
    characters = np.frombuffer(text, np.uint8).astype(np.int32)
    return np.lib.stride_tricks.sliding_window_view(characters, CONTEXT + 1)


def embed(table, batch, key):
    return table[batch[:, :-1]].reshape(len(batch), -1)


def tower(layers, x, key):
    for up, down in layers:
        x += jax.nn.gelu(x @ up) @ down
    return x


def head(matrix, x, key):
    return x @ matrix


def loss(logits, batch):
    mean = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, -1]).mean()
    return mean, {"accuracy": jnp.mean(logits.argmax(-1) == batch[:, -1])}


def program(width=128, depth=2, partitions=8, learning_rate=3e-3):
    def init(key):
        keys = iter(jax.random.split(key, 2 + 2 * depth))

        def dense(rows, columns):
            return jax.random.normal(next(keys), (rows, columns)) / rows**0.5

        return [
            dense(VOCABULARY, width // CONTEXT),
            [(dense(width, 4 * width), dense(4 * width, width)) for _ in range(depth)],
            dense(width, VOCABULARY),
        ]

    return podyard.Pipeline(
        init=init,
        stages=[embed, tower, head],
        loss=loss,
        optimizer=optax.adamw(learning_rate),
        clip_norm=1.0,
        data=windows(),
        batch_size=256,
        partitions=partitions,
    )
