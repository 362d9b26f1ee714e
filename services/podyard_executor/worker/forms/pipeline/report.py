"""What each group of a pipeline tells the others at the end of a step."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from podyard_executor.worker.forms.base import VOTES
from podyard_executor.worker.state.arrays import StateArray

#: The numbers that the host gives: its ballot, and the group's `busy_s` and `step_s`.
FROM_HOST = VOTES + 2


class Reports(NamedTuple):
    """All groups' accounts of a step. Each is gathered as a row of floats from every device."""

    ballots: StateArray
    #: For each group, from the last step that its host has seen end.
    busy_s: StateArray
    step_s: StateArray
    #: For each group, the cycle in which its last task ran, counted from 1.
    last_cycle: StateArray
    #: For each group, the sum of the squares of its gradients, for the global norm.
    gradient_squares: StateArray
    #: A total and a weight for each metric, which come from the last group.
    metric_sums: StateArray


def width(metrics: int) -> int:
    """The length of a row."""
    return FROM_HOST + 2 + 2 * metrics


def to_rows(
    from_host: jax.Array, cycle: jax.Array, sums: Sequence[jax.Array], metric_sums: jax.Array
) -> jax.Array:
    """A group's report, once for each of its devices. `sums` are its gradients."""
    squares = sum((jnp.sum(total**2) for total in sums), jnp.zeros(()))
    common = jnp.tile(jnp.hstack([squares, metric_sums.ravel()]), (len(cycle), 1))
    return jnp.hstack([from_host, cycle[:, None], common]).astype(jnp.float32)


def from_rows(rows: StateArray, devices_per_group: int) -> Reports:
    """Takes every device's row. It works on the host as well, with NumPy's arrays."""
    each = rows[::devices_per_group, VOTES:]
    return Reports._make((rows[:, :VOTES], *each.T[:4], each[-1, 4:].reshape(-1, 2)))
