"""Fine-tunes distilgpt2 with LoRA (Hu et al., 2021): the model is frozen, and adapters learn."""

import gpt2
import jax
import jax.numpy as jnp
import optax

import podyard


def merged(params):
    """The model, with each block's adapter added to its attention's weights."""
    blocks = []
    for block, adapter in zip(params["base"]["blocks"], params["lora"], strict=True):
        weight = block["attn_attn"]["weight"] + adapter["down"] @ adapter["up"]
        blocks.append(block | {"attn_attn": block["attn_attn"] | {"weight": weight}})
    return params["base"] | {"blocks": blocks}


def program(rank=4, learning_rate=1e-3, batch_size=8, partitions=4, context=64, layers=None):
    def init(key, weights):
        base, adapters = gpt2.init(key, weights, layers), []
        for number, block in enumerate(base["blocks"]):
            inputs, outputs = block["attn_attn"]["weight"].shape
            down = jax.random.normal(jax.random.fold_in(key, number), (inputs, rank))
            adapters.append({"down": down / inputs**0.5, "up": jnp.zeros((rank, outputs))})
        return {"base": base, "lora": adapters}

    def loss(params, rows, key):
        logits = gpt2.logits(merged(params), rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    return podyard.Train(
        init=init,
        weights=gpt2.load_weights(),
        frozen=lambda path: path.startswith("base/"),
        loss=loss,
        optimizer=optax.adamw(learning_rate),
        data=gpt2.load_text(context),
        batch_size=batch_size,
        partitions=partitions,
    )
