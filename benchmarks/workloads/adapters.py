"""The LoRA example: as it is, and as a `Step` that differentiates only the adapters."""

import sys
from pathlib import Path

import jax
import optax

import podyard

sys.path.insert(0, str(Path(__file__).parents[2] / "examples" / "gpt2-lora"))
import lora


def train(**params):
    return lora.program(**params)


def step(**params):
    model = lora.program(**params)

    def init(key, weights):
        params = model.init(key, weights)
        return params, model.optimizer.init(params["lora"])

    def take(state, rows, key):
        params, opt_state = state
        loss, gradients = jax.value_and_grad(
            lambda adapters: model.loss(params | {"lora": adapters}, rows, key)
        )(params["lora"])
        updates, opt_state = model.optimizer.update(gradients, opt_state, params["lora"])
        adapters = optax.apply_updates(params["lora"], updates)
        return (params | {"lora": adapters}, opt_state), {"loss": loss}

    return podyard.Step(
        init=init, weights=model.weights, step=take, data=model.data, batch_size=model.batch_size
    )
