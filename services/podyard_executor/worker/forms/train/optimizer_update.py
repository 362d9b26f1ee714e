"""From a step's summed gradients to the next state: the optimizer, and the guard around it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_executor.worker.devices.reduction import Buckets
from podyard_executor.worker.forms import divergence
from podyard_executor.worker.forms.train import mutable_state
from podyard_executor.worker.forms.train.packing import Packing
from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import Leaf, PyTree, from_arrays, to_arrays
from podyard_proto.parsing import InvalidInput

#: Stands for the count of skipped steps once a step has diverged. No later step changes the state.
_HALTED = -1

_Divide = Callable[[jax.Array, jax.Array], jax.Array]


class Updated(NamedTuple):
    """What the traced `update` returns."""

    #: The next state, without frozen arrays. It is the old one unless the step is good.
    state: list[jax.Array]
    skips_in_a_row: jax.Array
    #: All that the host reads: whether the step is good, whether it was skipped, and the metrics.
    summary: jax.Array


@dataclass(frozen=True, eq=False)
class OptimizerUpdate:
    """The function that a `TrainPlan` traces as its `update`. It never sees a frozen array."""

    optimizer: optax.GradientTransformationExtraArgs
    packing: Packing
    partitions: int
    #: The shapes of the trained parameters, the mutable state and the optimizer's state.
    shapes: tuple[PyTree, PyTree, PyTree]
    leaves: Sequence[Leaf]
    #: Among the state's arrays, where the parameters end, and where the mutable state does.
    trained_count: int
    model_size: int

    def apply(self, arrays: list[jax.Array], sums: Buckets, skips: jax.Array) -> Updated:
        """Apply `sums`, the buckets of all of a step's partitions added up, if the result is good.

        To hold the new state until that is known would be to hold the state twice. So the optimizer
        runs twice: once into the verdict alone, and once into the old state's memory. Only a CPU
        still holds the new state, to keep the first release's bits.
        """
        count, size = self.trained_count, self.model_size
        step = jax.jit(self._apply_optimizer, static_argnums=2, inline=True)
        new, gradients, means = step(arrays, sums, jnp.divide)
        is_finite = jnp.isfinite(means[0])
        is_skipped = jnp.array(False)
        if self._can_skip(gradients, means[0]):
            is_skipped = (
                ~is_finite
                & ~divergence.all_finite(gradients)
                & (skips < divergence.MOST_SKIPS)
                & divergence.stays_finite(arrays[size:], new[size:])
            )
        may_apply = (is_finite | is_skipped) & (skips != _HALTED)

        def next_state(old: list[jax.Array], sums: Buckets, divide: _Divide) -> list[jax.Array]:
            pairs = zip(step(old, sums, divide)[0], old, strict=True)
            new = [jnp.asarray(after, before.dtype) for after, before in pairs]
            # The optimizer knows nothing of mutable state, which a skipped step must not spoil.
            new[count:size] = _select(is_finite, new[count:size], old[count:size])
            return new

        def in_place() -> tuple[list[jax.Array], jax.Array]:
            is_good = may_apply & divergence.stays_finite(arrays[:count], new[:count])
            # The barrier keeps the compiler from sharing the two runs' work.
            old, total, is_good = jax.lax.optimization_barrier((arrays, sums, is_good))
            return _select(is_good, next_state(old, total, jnp.divide), old), is_good

        def as_released() -> tuple[list[jax.Array], jax.Array]:
            """A CPU's rounding depends on what is fused, so this is the first release's update.

            It runs in a branch, where nothing else is fused with it.
            """
            new = next_state(arrays, sums, _divide_flat)
            is_good = divergence.stays_finite(arrays[:count], new[:count])
            return _select(is_good, new, arrays), is_good

        # Other devices have less memory to spare, and a GPU's host would wait for a branch.
        kept, is_good = jax.lax.platform_dependent(
            cpu=lambda: jax.lax.cond(may_apply, as_released, lambda: (arrays, may_apply)),
            default=in_place,
        )
        skips = jnp.where(is_good, jnp.where(is_skipped, skips + 1, 0), _HALTED)
        return Updated(kept, skips, jnp.hstack([is_good, is_skipped, means]))

    def _can_skip(self, gradients: list[jax.Array], loss: jax.Array) -> bool:
        """Whether the optimizer might drop a step. Looking for that doubles the update's code."""

        def update(gradients: list[jax.Array], loss: jax.Array, state: list[jax.Array]) -> object:
            params, _, opt_state = from_arrays(self.shapes, state)
            tree = from_arrays(self.shapes[0], gradients)
            return self.optimizer.update(tree, opt_state, params, value=loss)

        state = [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in self.leaves]
        jaxpr = jax.make_jaxpr(update)(gradients, loss, state).jaxpr
        return divergence.tests_any_of(jaxpr, jaxpr.invars[: len(gradients) + 1])

    def _apply_optimizer(
        self, arrays: list[jax.Array], sums: Buckets, divide: _Divide
    ) -> tuple[list[jax.Array], list[jax.Array], jax.Array]:
        """Returns the next state, the mean gradient and the metrics."""
        parts, metric_sums = self.packing.unpack(sums)
        totals, weights = metric_sums.reshape(-1, 2).T
        weights = jnp.where(weights == 0, 1, weights)  # The batch may be nothing but padding.
        means = totals / weights
        pairs, count = list(zip(arrays, parts, strict=False)), self.trained_count
        gradients = [divide(part, weights[0]).astype(old.dtype) for old, part in pairs[:count]]
        state = [mutable_state.decode(*pair, self.partitions) for pair in pairs[count:]]
        params, _, opt_state = from_arrays(self.shapes, arrays)
        updates, opt_state = self.optimizer.update(
            from_arrays(self.shapes[0], gradients), opt_state, params, value=means[0]
        )
        new = to_arrays((optax.apply_updates(params, updates), state, opt_state))
        if [np.shape(a) for a in new] != [a.shape for a in arrays]:
            raise InvalidInput("the optimizer's update changes the shape of its state")
        for array, leaf in zip(new, self.leaves, strict=True):
            casts.check_fits(array, leaf)
        return new, gradients, means


def _divide_flat(array: jax.Array, weight: jax.Array) -> jax.Array:
    """Divide a gradient so that a CPU's optimizer rounds as it did in the first release.

    In a moment's `a * gradient + b * old`, a CPU fuses one product with the sum and rounds the
    other. Which one depends on the code around it, and that release divided flat arrays. The
    barrier keeps the array flat, which is free on a CPU but would be a copy on a TPU.
    """
    flat: jax.Array = jax.lax.optimization_barrier(array.reshape(-1))
    return (flat / weight).reshape(array.shape)


def _select(is_new: jax.Array, new: list[jax.Array], old: list[jax.Array]) -> list[jax.Array]:
    return [jnp.where(is_new, after, before) for after, before in zip(new, old, strict=True)]
