"""Fine-tunes distilgpt2 with FSDP: each device holds a share of every matrix and of its moments."""

import gpt2
import jax
import optax
from jax.sharding import PartitionSpec

import podyard


def fsdp(shapes, mesh):
    """By columns, since the vocabulary's 50,257 rows divide by almost nothing."""
    return jax.tree.map(
        lambda x: PartitionSpec(None, "data") if x.ndim == 2 else PartitionSpec(), shapes
    )


def program(model=gpt2.MODEL, learning_rate=5e-5, batch_size=8, context=64, layers=None):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(learning_rate))

    def init(key, weights):
        params = gpt2.init(key, weights, layers)
        return {"params": params, "opt_state": optimizer.init(params)}

    def loss(params, rows):
        logits = gpt2.logits(params, rows[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, rows[:, 1:]).mean()

    def step(state, rows, key):
        value, gradients = jax.value_and_grad(loss)(state["params"], rows)
        updates, opt_state = optimizer.update(gradients, state["opt_state"], state["params"])
        params = optax.apply_updates(state["params"], updates)
        return {"params": params, "opt_state": opt_state}, {"loss": value}

    return podyard.Step(
        init=init,
        weights=gpt2.load_weights(model),
        step=step,
        data=gpt2.load_text(context, model),
        batch_size=batch_size,
        mesh={"data": -1},
        sharding=fsdp,
    )
