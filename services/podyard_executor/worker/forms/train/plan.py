"""A `Train` program, traced. Tracing opens no backend, so a template can do it before it forks.

No traced function depends on the job's size: each covers one partition, or the update, on one
device. None has a class of the user's in its signature, so that its executable can be stored.
"""

import math
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.reduction import Buckets, Reduction
from podyard_executor.worker.forms import divergence, evaluation, flops, tracing
from podyard_executor.worker.forms.base import TIMED_VOTES, Plan
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.train import mutable_state
from podyard_executor.worker.forms.train.full_batch_fields import FullBatchFields
from podyard_executor.worker.state import casts
from podyard_executor.worker.state.arrays import (
    Manifest,
    PyTree,
    StateArray,
    describe,
    from_arrays,
    to_arrays,
)
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Train

_BUCKET_ELEMENTS = 2**26


class PartitionGradient(NamedTuple):
    """What the traced `gradient` returns for one partition."""

    #: The gradient, then the encoded mutable state. The first bucket ends with the metrics' sums.
    buckets: Buckets
    #: The keys are the metrics' names, "loss" first. A traced function can return text only as
    #: part of a pytree's structure.
    metric_names: OrderedDict[str, None]


class Updated(NamedTuple):
    """What the traced `update` returns."""

    #: The next state if `is_good`, and the old state if not.
    state: list[jax.Array]
    metrics: jax.Array
    is_good: jax.Array
    is_skipped: jax.Array


class _LossExtras(NamedTuple):
    """What the loss gives besides the value that is differentiated."""

    metric_sums: OrderedDict[str, list[jax.Array]]
    mutable_state: list[jax.Array]


class TrainPlan(Plan):
    """A `Train` program as three traced functions: `gradient`, `add` and `update`."""

    def __init__(self, program: Train, seed: int, memo: Path | None = None) -> None:
        self.program = program
        self.seed = seed
        self.max_devices = program.partitions
        self.batches = Batches(program, seed)
        self.fields = FullBatchFields(program, self.batches)
        self._optimizer = optax.with_extra_args_support(program.optimizer)
        self._init = Initializer(program, seed, memo)
        self._params, self._mutable = self._split(self._init.shapes)
        params = jax.tree.leaves(self._params)
        opt_state = jax.eval_shape(self._optimizer.init, self._params)
        self._state_shapes = self._params, self._mutable, opt_state
        recipe = {"partitions": program.partitions, "batch_size": program.batch_size}
        # The model comes first, so the gradient's arguments are a prefix of the state.
        model = describe({"params": self._params, "state": self._mutable})
        leaves = model + describe({"opt_state": opt_state})
        self.manifest = Manifest(leaves, {k: int(v) for k, v in recipe.items()})
        self.param_leaves, self.model_size = leaves[: len(params)], len(model)
        tracing.check_params(
            self.param_leaves, ". Counters and keys belong in the state of mutable=True"
        )
        self._dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in params))

        arrays = [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in leaves]
        #: The number of floats that each array of the model takes in its bucket.
        self._sizes = [leaf.size for leaf in params]
        self._sizes += map(mutable_state.size, arrays[len(params) : len(model)])
        self._bucket_leaves = _group_into_buckets(self._sizes)
        counter = jax.ShapeDtypeStruct((2,), np.uint32)
        batch = self.fields.shapes
        self.gradient = jax.jit(self._gradient).trace(arrays[: len(model)], batch, counter)
        self.metric_names = list(self.gradient.out_info.metric_names)
        self.buckets = tracing.shapes_of(self.gradient.out_info.buckets)
        self.add = jax.jit(_add, donate_argnums=0).trace(self.buckets, self.buckets)
        self.update = jax.jit(self._update, donate_argnums=0).trace(arrays, self.buckets, np.True_)
        self.evaluations = evaluation.trace(program, self._init.shapes, seed)

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """The state before the first step, from `init` or from given parameters."""

        def init_optimizer(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            return to_arrays(self._optimizer.init(from_arrays(self._params, arrays)))

        count = len(self.param_leaves)
        needs_init = params is None or self.model_size > count
        model = to_arrays(self._init()) if needs_init else []
        if params is not None:
            model[:count] = params
        model = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(model, self.manifest.leaves, strict=False)
        ]
        # The optimizer's state is copied to the host, or the first device would hold it twice.
        return [*model, *map(np.array, jax.jit(init_optimizer)(model[:count]))]

    def step_flops(self) -> float:
        return flops.count(self.gradient.jaxpr) * self.program.partitions

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.samples.use_cache(cache)
        for traced in self.evaluations:
            traced.batches.samples.use_cache(cache)

    def compile_ahead(self, executables: Executables) -> None:
        runs = sum_order.even_runs(self.program.partitions, len(executables.gang.devices))
        Reduction(executables.gang, executables, runs, self.buckets, TIMED_VOTES)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.load(0, range(self.program.partitions))
        for traced in self.evaluations:
            traced.check()
        return {"partitions": self.program.partitions}

    def _split(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The parameters and the mutable state in what `init` returned."""
        if not self.program.mutable:
            return model, None
        if not isinstance(model, tuple | list) or len(model) != 2:
            raise InvalidInput("with mutable=True, init must return (params, state)")
        return model[0], model[1]

    def _gradient(
        self, model: list[jax.Array], batch: list[jax.Array], counter: jax.Array
    ) -> PartitionGradient:
        """Differentiate one partition's total loss. `counter` holds the step and the partition."""
        step, partition = counter[0], counter[1]
        key = tracing.step_key(self.seed, step, partition)
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)

        params, old = model[: len(self.param_leaves)], model[len(self.param_leaves) :]

        def total_loss(arrays: list[jax.Array]) -> tuple[jax.Array, _LossExtras]:
            result, new = self._loss(arrays, old, samples, key)
            sums = OrderedDict(
                (name, [jnp.asarray(part, self._dtype) for part in mean])
                for name, mean in tracing.means_of_loss(result).items()
            )
            total, _ = sums["loss"]
            return total, _LossExtras(sums, new)

        gradients, (metric_sums, new) = jax.grad(total_loss, has_aux=True)(params)
        flat = [gradient.astype(self._dtype).reshape(-1) for gradient in gradients]
        flat += [
            mutable_state.encode(before, after, partition == 0, self._dtype)
            for before, after in zip(old, new, strict=True)
        ]
        contents = [[flat[index] for index in group] for group in self._bucket_leaves]
        contents[0].append(jnp.array(list(metric_sums.values())).reshape(-1))
        buckets = [jnp.concatenate(bucket) for bucket in contents]
        return PartitionGradient(buckets, OrderedDict.fromkeys(metric_sums))

    def _loss(
        self, arrays: list[jax.Array], old: list[jax.Array], batch: PyTree, key: jax.Array
    ) -> tuple[PyTree, list[jax.Array]]:
        """Call the user's loss. Returns its value and metrics, and its new mutable state."""
        params = from_arrays(self._params, arrays)
        if not self.program.mutable:
            return self.program.loss(params, batch, key), []
        result = self.program.loss(params, from_arrays(self._mutable, old), batch, key)
        if not isinstance(result, tuple) or len(result) != 3:
            raise InvalidInput("with mutable=True, the loss must return (loss, metrics, state)")
        mutable_state.check_unchanged(self._mutable, result[2])
        leaves = self.manifest.leaves[len(self.param_leaves) : self.model_size]
        new = to_arrays(result[2])
        for array, leaf in zip(new, leaves, strict=True):
            casts.check_fits(array, leaf)
        return result[:2], new

    def _update(self, arrays: list[jax.Array], sums: Buckets, may_skip: jax.Array) -> Updated:
        """Apply the optimizer to `sums`, the buckets of all of a step's partitions added up."""
        totals, weights = sums[0][-2 * len(self.metric_names) :].reshape(-1, 2).T
        weights = jnp.where(weights == 0, 1, weights)  # The batch may be nothing but padding.
        means = totals / weights
        gradients, state = [], []
        for bucket, group in zip(sums, self._bucket_leaves, strict=True):
            at = 0
            for index in group:
                old, part = arrays[index], bucket[at : at + self._sizes[index]]
                if index < len(self.param_leaves):
                    gradients.append((part / weights[0]).reshape(old.shape).astype(old.dtype))
                else:
                    state.append(mutable_state.decode(old, part, self.program.partitions))
                at += self._sizes[index]
        params, _, opt_state = from_arrays(self._state_shapes, arrays)
        updates, opt_state = self._optimizer.update(
            from_arrays(self._params, gradients), opt_state, params, value=means[0]
        )
        new = to_arrays((optax.apply_updates(params, updates), state, opt_state))
        if [np.shape(a) for a in new] != [a.shape for a in arrays]:
            raise InvalidInput("the optimizer's update changes the shape of its state")
        for array, leaf in zip(new, self.manifest.leaves, strict=True):
            casts.check_fits(array, leaf)
        count, size = len(self.param_leaves), self.model_size
        is_finite = jnp.isfinite(means[0])
        is_skipped = (
            ~is_finite
            & ~divergence.all_finite(gradients)
            & may_skip
            & divergence.stays_finite(arrays[size:], new[size:])
        )
        is_good = (is_finite | is_skipped) & divergence.stays_finite(arrays[:count], new[:count])
        # The optimizer knows nothing of mutable state, which a skipped step must not spoil either.
        keeps = [is_good] * count + [is_good & is_finite] * (size - count)
        keeps += [is_good] * (len(arrays) - size)
        kept = [
            jnp.where(keep, jnp.asarray(after, before.dtype), before)
            for keep, after, before in zip(keeps, new, arrays, strict=True)
        ]
        return Updated(kept, means, is_good, is_skipped)


def _add(left: Buckets, right: Buckets) -> Buckets:
    return [a + b for a, b in zip(left, right, strict=True)]


def _group_into_buckets(sizes: Sequence[int]) -> list[list[int]]:
    """The leaves in each bucket. Neighbours share, so collectives are few and no array is huge."""
    groups: list[list[int]] = []
    filled = math.inf
    for index, size in enumerate(sizes):
        if filled + size > _BUCKET_ELEMENTS:
            groups.append([])
            filled = 0
        groups[-1].append(index)
        filled += size
    return groups
