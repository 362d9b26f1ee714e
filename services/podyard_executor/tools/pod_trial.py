"""The program that `podyard doctor --pod` ships as a job: a small model, on made-up data."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_shared.programs import Train

_WIDTH = 128
_SAMPLES_PER_PARTITION = 4


def program(partitions: int, partition_s: float = 0) -> Train:
    """`partition_s` slows the data, so that there is time to interrupt the job."""
    batch_size = partitions * _SAMPLES_PER_PARTITION
    data = np.random.default_rng(0).normal(size=(2 * batch_size, _WIDTH)).astype(np.float32)

    def wait(sample: Any, _: Any) -> Any:
        time.sleep(partition_s / _SAMPLES_PER_PARTITION)
        return sample

    return Train(
        init=_init,
        loss=_loss,
        optimizer=optax.adam(1e-3),
        data=data,
        transform=wait if partition_s else None,
        batch_size=batch_size,
        partitions=partitions,
    )


def _init(key: jax.Array) -> Any:
    return jax.random.normal(key, (2, _WIDTH, _WIDTH)) / _WIDTH**0.5


def _loss(params: jax.Array, batch: jax.Array, key: jax.Array) -> Any:
    hidden = jnp.tanh(batch @ params[0])
    hidden *= jax.random.bernoulli(key, 0.9, hidden.shape)
    # A loss can hide a difference in a parameter's last bit, which this checksum shows.
    words = jax.lax.bitcast_convert_type(jax.lax.stop_gradient(params), jnp.uint32)
    checksum = (words.sum() % 65521).astype(jnp.float32)
    return jnp.mean((hidden @ params[1] - batch) ** 2), {"checksum": checksum}
