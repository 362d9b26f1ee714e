"""The program of `fsdp`, with a state that is large enough for all hosts to share its writing."""

import fsdp
import jax


def program(pace=0.02):
    def init(key):
        return fsdp.init(key) | {"ballast": jax.random.normal(key, (2048, 1536))}

    def step(state, batch, key):
        state, metrics = fsdp.step(state, batch, key)
        return state | {"ballast": state["ballast"] + 1}, metrics

    return fsdp.program(pace, init=init, step=step)
