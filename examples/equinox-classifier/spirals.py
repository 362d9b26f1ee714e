"""An Equinox model that tells three spirals apart, and stops once it is good enough."""

import equinox as eqx
import jax
import numpy as np
import optax

import podyard


class Classifier(eqx.Module):
    """Its activation function and dropout rate are no arrays, and Podyard leaves them alone."""

    body: eqx.nn.MLP
    dropout: eqx.nn.Dropout
    head: eqx.nn.Linear

    def __init__(self, key):
        one, two = jax.random.split(key)
        self.body = eqx.nn.MLP(2, 64, 64, depth=2, activation=jax.nn.gelu, key=one)
        self.dropout = eqx.nn.Dropout(0.1)
        self.head = eqx.nn.Linear(64, 3, key=two)

    def __call__(self, point, key=None):
        return self.head(self.dropout(self.body(point), key=key))


def spirals(count, seed):
    rng = np.random.default_rng(seed)
    label, radius = rng.integers(3, size=count), rng.uniform(0.2, 2, count)
    angle = 2 * np.pi * label / 3 + 2.5 * radius + rng.normal(0, 0.2, count)
    return {"point": np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1), "label": label}


def loss(model, batch, key):
    logits = jax.vmap(model)(batch["point"], jax.random.split(key, len(batch["point"])))
    return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()


def score(model, batch):
    logits = jax.vmap(eqx.nn.inference_mode(model))(batch["point"])
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"])
    return {"loss": losses, "accuracy": logits.argmax(-1) == batch["label"]}


def program(good_enough=0.98):
    def stop_if_good(run):
        if run.metrics["val/accuracy"] >= good_enough:
            run.stop()

    return podyard.Train(
        init=Classifier,
        loss=loss,
        optimizer=optax.adam(1e-2),
        data=spirals(2048, seed=0),
        batch_size=128,
        partitions=2,
        evaluate={"val": podyard.Map(fn=score, data=spirals(512, seed=1), batch_size=128)},
        eval_every=32,
        hooks=[podyard.Every(32, stop_if_good)],
    )
