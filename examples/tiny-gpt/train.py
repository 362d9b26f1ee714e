"""A character-level transformer, trained on the English that ships with Python."""

from functools import partial
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import podyard

VOCABULARY = 128  # ASCII
CONTEXT = 32
HEADS = 4


class Windows:
    """Every stretch of the text. Anything with `__len__` and `__getitem__` is a dataset."""

    def __init__(self):
        text = " ".join(" ".join(topics.values()).split())
        self.characters = np.frombuffer(text.encode("ascii", "ignore"), np.uint8).astype(np.int32)

    def __len__(self):
        return len(self.characters) - CONTEXT

    def __getitem__(self, index):
        return self.characters[index : index + CONTEXT + 1]


def init(key, width, layers):
    keys = iter(jax.random.split(key, 3 + 4 * layers))

    def dense(rows, columns, scale=1.0):
        return jax.random.normal(next(keys), (rows, columns)) * scale / rows**0.5

    return {
        "embed": dense(VOCABULARY, width, 4),
        "position": dense(CONTEXT, width, 2),
        "blocks": [
            {
                "qkv": dense(width, 3 * width),
                "mix": dense(width, width, 0.2),
                "up": dense(width, 4 * width),
                "down": dense(4 * width, width, 0.2),
            }
            for _ in range(layers)
        ],
        "unembed": dense(width, VOCABULARY, 0.2),
    }


def predict(params, characters, key=None, dropout=0.0):
    """The logits of the next character, at each position."""

    def norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, axis=-1, keepdims=True) + 1e-6)

    x = params["embed"][characters] + params["position"]
    for layer, block in enumerate(params["blocks"]):
        qkv = (norm(x) @ block["qkv"]).reshape(*x.shape[:2], 3 * HEADS, -1)
        attended = jax.nn.dot_product_attention(*jnp.split(qkv, 3, axis=2), is_causal=True)
        x += attended.reshape(x.shape) @ block["mix"]
        update = jax.nn.gelu(norm(x) @ block["up"]) @ block["down"]
        if dropout:
            keep = jax.random.bernoulli(jax.random.fold_in(key, layer), 1 - dropout, x.shape)
            update *= keep / (1 - dropout)
        x += update
    return norm(x) @ params["unembed"]


def program(learning_rate=6e-3, decay_steps=250, width=128, layers=2, dropout=0.05):
    """The job's `[params]` arrive as keywords."""

    def loss(params, batch, key):
        logits = predict(params, batch[:, :-1], key, dropout)
        mean = optax.softmax_cross_entropy_with_integer_labels(logits, batch[:, 1:]).mean()
        return mean, {"accuracy": jnp.mean(logits.argmax(-1) == batch[:, 1:])}

    schedule = optax.warmup_cosine_decay_schedule(0, learning_rate, 20, decay_steps, 3e-4)
    return podyard.Train(
        init=partial(init, width=width, layers=layers),
        loss=loss,
        optimizer=optax.adamw(schedule, b2=0.95),
        data=Windows(),
        batch_size=24,
        partitions=6,
    )


def sample(params, prompt="The value of the expression is a ", length=200, temperature=0.6):
    last_logits = jax.jit(lambda params, window: predict(params, window[None])[0, -1])
    characters = list(prompt.rjust(CONTEXT).encode("ascii"))
    rng = np.random.default_rng(0)
    for _ in range(length):
        logits = np.asarray(last_logits(params, np.array(characters[-CONTEXT:])))
        characters.append(int(np.argmax(logits / temperature + rng.gumbel(size=VOCABULARY))))
    return bytes(characters).decode().strip()
