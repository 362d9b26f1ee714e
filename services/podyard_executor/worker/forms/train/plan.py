"""A `Train` program, traced. Tracing opens no backend, so a template can do it before it forks.

None of these programs depends on the job's size: each covers one partition, or the update, on one
device. They take and give flat lists of arrays, so that their executables can be stored.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.batches import Batches
from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.reduction import Buckets, Reduction
from podyard_executor.worker.forms import evaluation, flops, tracing
from podyard_executor.worker.forms.base import TIMED_VOTES, Plan
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.train import mutable_state
from podyard_executor.worker.forms.train.whole_fields import WholeFields
from podyard_executor.worker.state import arrays as states
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Train

_BUCKET_ELEMENTS = 2**26


class TrainPlan(Plan):
    def __init__(self, program: Train, seed: int, memo: Path | None = None) -> None:
        """`memo` is a file that spares a later process the call to `init`."""
        self.program = program
        self.seed = seed
        self.max_devices = program.partitions
        self.batches = Batches(program, seed)
        self.wholes = WholeFields(program, self.batches)
        self._optimizer = optax.with_extra_args_support(program.optimizer)
        self._init = Initializer(program, seed, memo)
        self._params, self._state = self._split(self._init.shapes)
        params = jax.tree.leaves(self._params)
        opt_state = jax.eval_shape(self._optimizer.init, self._params)
        self._like = self._params, self._state, opt_state
        recipe = {"partitions": program.partitions, "batch_size": program.batch_size}
        # The model comes first, so the gradient's arguments are a prefix of the state.
        model = states.describe({"params": self._params, "state": self._state})
        leaves = model + states.describe({"opt_state": opt_state})
        self.manifest = states.Manifest(leaves, {k: int(v) for k, v in recipe.items()})
        self.param_leaves, self.model_size = leaves[: len(params)], len(model)
        tracing.check_params(
            self.param_leaves, ". Counters and keys belong in the state of mutable=True"
        )
        self._dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in params))
        #: "loss" first; known once the gradient is traced.
        self.metrics: list[str] = []

        arrays = [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in leaves]
        self._sizes = [leaf.size for leaf in params]
        self._sizes += map(mutable_state.size, arrays[len(params) : len(model)])
        self._groups = _group(self._sizes)
        counter = jax.ShapeDtypeStruct((2,), np.uint32)
        batch = self.wholes.shapes
        self.gradient = jax.jit(self._gradient).trace(arrays[: len(model)], batch, counter)
        self.buckets = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in self.gradient.out_info]
        self.add = jax.jit(_add, donate_argnums=0).trace(self.buckets, self.buckets)
        self.update = jax.jit(self._update, donate_argnums=0).trace(arrays, self.buckets)
        self.evaluations = evaluation.trace(program, self._init.shapes, seed)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """The state before the first step, from `init` or from given parameters."""

        def complete(arrays: Sequence[Any]) -> list[Any]:
            return states.to_arrays(self._optimizer.init(states.from_arrays(self._params, arrays)))

        count = len(self.param_leaves)
        needs_init = params is None or self.model_size > count
        model = states.to_arrays(self._init()) if needs_init else []
        if params is not None:
            model[:count] = params
        model = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(model, self.manifest.leaves, strict=False)
        ]
        # On the host, or the first device would hold the optimizer's state twice.
        return [*model, *map(np.array, jax.jit(complete)(model[:count]))]

    def step_flops(self) -> float:
        return flops.count(self.gradient.jaxpr) * self.program.partitions

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.samples.use_cache(cache)
        for task in self.evaluations:
            task.batches.samples.use_cache(cache)

    def compile_ahead(self, executables: Executables) -> None:
        runs = sum_order.deal(self.program.partitions, len(executables.gang.devices))
        Reduction(executables.gang, executables, runs, self.buckets, TIMED_VOTES)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.load(0, range(self.program.partitions))
        for task in self.evaluations:
            task.check()
        return {"partitions": self.program.partitions}

    def _split(self, model: Any) -> tuple[Any, Any]:
        if not self.program.mutable:
            return model, None
        if not isinstance(model, tuple | list) or len(model) != 2:
            raise InvalidInput("with mutable=True, init must return (params, state)")
        return model[0], model[1]

    def _gradient(self, model: list[Any], batch: list[Any], counter: Any) -> Buckets:
        """The gradient of one partition's total loss, its new state, its totals and weights."""
        key = tracing.step_key(self.seed, counter[0], counter[1])
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)

        params, old = model[: len(self.param_leaves)], model[len(self.param_leaves) :]

        def total_loss(arrays: list[Any]) -> tuple[Any, Any]:
            result, new = self._loss(arrays, old, samples, key)
            means = tracing.means_of_loss(result)
            self.metrics = list(means)
            pairs = [[jnp.asarray(x, self._dtype) for x in mean] for mean in means.values()]
            return pairs[0][0], (jnp.array(pairs).reshape(-1), new)

        gradients, (tally, new) = jax.grad(total_loss, has_aux=True)(params)
        flat = [gradient.astype(self._dtype).reshape(-1) for gradient in gradients]
        flat += [
            mutable_state.encode(before, after, counter[1] == 0, self._dtype)
            for before, after in zip(old, new, strict=True)
        ]
        pieces = [[flat[index] for index in group] for group in self._groups]
        pieces[0].append(tally)
        return [jnp.concatenate(bucket) for bucket in pieces]

    def _loss(self, arrays: list[Any], old: list[Any], batch: Any, key: Any) -> tuple[Any, Any]:
        """What the user's loss gives, and apart from that the arrays of its new state."""
        params = states.from_arrays(self._params, arrays)
        if not self.program.mutable:
            return self.program.loss(params, batch, key), []
        result = self.program.loss(params, states.from_arrays(self._state, old), batch, key)
        if not isinstance(result, tuple) or len(result) != 3:
            raise InvalidInput("with mutable=True, the loss must return (loss, metrics, state)")
        mutable_state.check_unchanged(self._state, result[2])
        return result[:2], states.to_arrays(result[2])

    def _update(self, arrays: list[Any], sums: Buckets) -> tuple[list[Any], Any, Any]:
        """The next state, the metrics, and whether all is finite. If not, the state stays."""
        totals, weights = sums[0][-2 * len(self.metrics) :].reshape(-1, 2).T
        weights = jnp.where(weights == 0, 1, weights)  # A batch of nothing but padding.
        means = totals / weights
        gradients, state = [], []
        for bucket, group in zip(sums, self._groups, strict=True):
            at = 0
            for index in group:
                old, part = arrays[index], bucket[at : at + self._sizes[index]]
                if index < len(self.param_leaves):
                    gradients.append((part / weights[0]).reshape(old.shape).astype(old.dtype))
                else:
                    state.append(mutable_state.decode(old, part, self.program.partitions))
                at += self._sizes[index]
        params, _, opt_state = states.from_arrays(self._like, arrays)
        updates, opt_state = self._optimizer.update(
            states.from_arrays(self._params, gradients), opt_state, params, value=means[0]
        )
        new = states.to_arrays((optax.apply_updates(params, updates), state, opt_state))
        if [np.shape(a) for a in new] != [a.shape for a in arrays]:
            raise InvalidInput("the optimizer's update changes the shape of its state")
        finite = jnp.isfinite(means[0])
        for index in range(len(self.param_leaves)):
            finite &= jnp.all(jnp.isfinite(new[index]) | (new[index] == arrays[index]))
        kept = [
            jnp.where(finite, jnp.asarray(after, before.dtype), before)
            for after, before in zip(new, arrays, strict=True)
        ]
        return kept, means, finite


def _add(left: Buckets, right: Buckets) -> Buckets:
    return [a + b for a, b in zip(left, right, strict=True)]


def _group(sizes: Sequence[int]) -> list[list[int]]:
    """Adjacent leaves share a bucket, so that collectives are few and no array is huge."""
    groups: list[list[int]] = []
    filled = math.inf
    for index, size in enumerate(sizes):
        if filled + size > _BUCKET_ELEMENTS:
            groups.append([])
            filled = 0
        groups[-1].append(index)
        filled += size
    return groups
