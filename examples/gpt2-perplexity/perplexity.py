"""distilgpt2's perplexity on a text, in one pass. With a cluster up, run this file."""

import math
import sys
from pathlib import Path

import gpt2
import jax.numpy as jnp
import optax

import podyard


def score(params, rows):
    """Each output has one row for each sample. `aggregate` says what becomes of the rows."""
    logits, targets = gpt2.logits(params, rows[:, :-1]), rows[:, 1:]
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
    return {
        "loss": podyard.Mean(losses.sum(axis=1), targets.shape[1]),
        "accuracy": jnp.mean(logits.argmax(axis=-1) == targets, axis=1),
        "passages": losses.mean(axis=1),
    }


def program(model=gpt2.MODEL, context=128, passages=200, batch_size=16):
    return podyard.Map(
        init=gpt2.init,
        weights=gpt2.load_weights(model),
        fn=score,
        aggregate={"loss": "average", "accuracy": "average", "passages": "gather"},
        data=gpt2.load_text(context, model)[:passages],
        batch_size=batch_size,
    )


if __name__ == "__main__":
    with podyard.Client() as client:
        status = client.wait(client.submit(Path(__file__).with_name("job.toml")))
    if status.state != "completed":
        sys.exit(status.reason)
    result = podyard.load(status.checkpoint)["result"]
    print(f"perplexity {math.exp(result['loss']):.1f}, accuracy {result['accuracy']:.1%}")
    print(f"the hardest passage is number {result['passages'].argmax()}")
