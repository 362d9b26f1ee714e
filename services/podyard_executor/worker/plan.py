"""A `Train` program, traced. Tracing opens no backend, so a template can do it before it forks.

None of these programs depends on the job's size: each covers one partition, or the update, on one
device. They take and give flat lists of arrays, so that their executables can be stored.
"""

import contextlib
import math
import pickle
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_executor.worker import state as states
from podyard_executor.worker.batches import Batches
from podyard_executor.worker.executables import Executables
from podyard_executor.worker.forms import Plan, Runner
from podyard_executor.worker.gang import Gang
from podyard_executor.worker.reduction import Buckets
from podyard_executor.worker.train import Trainer
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Mean, Train

_BUCKET_ELEMENTS = 2**26
#: Keeps the steps' keys apart from any that `init` splits from the same seed.
_STEP_KEYS = 2**32 - 1


class TrainPlan(Plan):
    def __init__(self, program: Train, seed: int, memo: Path | None = None) -> None:
        """`memo` is a file that spares a later process the call to `init`."""
        self.program = program
        self.seed = seed
        self.max_devices = program.partitions
        self.batches = Batches(program, seed)
        self._optimizer = optax.with_extra_args_support(program.optimizer)
        self._params = self._shapes_of_params(memo)
        params = jax.tree.leaves(self._params)
        self._like = self._params, jax.eval_shape(self._optimizer.init, self._params)
        recipe = {"partitions": program.partitions, "batch_size": program.batch_size}
        # Parameters come first, so the gradient's arguments are a prefix of the state.
        leaves = states.describe({"params": self._like[0]}) + states.describe(
            {"opt_state": self._like[1]}
        )
        self.manifest = states.Manifest(leaves, {k: int(v) for k, v in recipe.items()})
        self.param_leaves = leaves[: len(params)]
        self._check_params()
        self._dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in params))
        self._groups = _group([leaf.size for leaf in params])
        #: "loss" first; known once the gradient is traced.
        self.metrics: list[str] = []

        arrays = [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in leaves]
        counter = jax.ShapeDtypeStruct((2,), np.uint32)
        batch = jax.tree.leaves(self.batches.shapes)
        self.gradient = jax.jit(self._gradient).trace(arrays[: len(params)], batch, counter)
        self.buckets = [jax.ShapeDtypeStruct(b.shape, b.dtype) for b in self.gradient.out_info]
        self.add = jax.jit(_add, donate_argnums=0).trace(self.buckets, self.buckets)
        self.update = jax.jit(self._update, donate_argnums=0).trace(arrays, self.buckets)

    def initial(self, params: Sequence[Any] | None = None) -> list[Any]:
        """The state before the first step, from `init` or from given parameters."""

        def complete(arrays: Sequence[Any]) -> list[Any]:
            tree = states.from_arrays(self._params, arrays)
            return states.to_arrays(self._optimizer.init(tree))

        if params is None:
            params = states.to_arrays(self._call_init())
        params = [
            np.asarray(array, jnp.dtype(leaf.dtype))
            for array, leaf in zip(params, self.param_leaves, strict=True)
        ]
        return [*params, *jax.jit(complete)(params)]

    def runner(self, spec: JobSpec, gang: Gang, executables: Executables, votes: int) -> Runner:
        return Trainer(self, spec, gang, executables, votes)

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.batches.load(0, range(self.program.partitions))
        return {"partitions": self.program.partitions}

    def _init(self) -> Any:
        return self.program.init(jax.random.key(self.seed))

    def _call_init(self) -> Any:
        with contextlib.suppress(jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            traced = jax.jit(self._init).trace()
            # Arrays that `init` read or made with NumPy would be compiled into the executable.
            if sum(np.size(constant) for constant in traced.jaxpr.consts) < 2**16:
                return traced.lower().compile()()
        return self._init()

    def _shapes_of_params(self, memo: Path | None) -> Any:
        if memo and memo.exists():
            return pickle.loads(memo.read_bytes())
        try:
            shapes = jax.eval_shape(self._init)
        except (jax.errors.JAXTypeError, jax.errors.JAXIndexError):
            shapes = jax.eval_shape(lambda params: params, self._init())
        shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), shapes)
        with contextlib.suppress(OSError, TypeError, AttributeError, pickle.PicklingError):
            if memo:
                memo.with_suffix(".partial").write_bytes(pickle.dumps(shapes))
                memo.with_suffix(".partial").rename(memo)
        return shapes

    def _check_params(self) -> None:
        if not self.param_leaves:
            raise InvalidInput("init returned no parameters")
        for leaf in self.param_leaves:
            if not jnp.issubdtype(leaf.dtype, jnp.floating):
                raise InvalidInput(
                    f"init returned {leaf.name} as {leaf.dtype}; parameters must be real floats"
                )

    def _gradient(self, params: list[Any], batch: list[Any], counter: Any) -> Buckets:
        """One partition's totals and weights, then the gradient of its total loss."""
        key = jax.random.key(self.seed)
        for word in (np.uint32(_STEP_KEYS), counter[0], counter[1]):
            key = jax.random.fold_in(key, word)
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)

        def total_loss(arrays: list[Any]) -> tuple[Any, Any]:
            result = self.program.loss(states.from_arrays(self._params, arrays), samples, key)
            means = _means(result)
            self.metrics = list(means)
            pairs = [[jnp.asarray(x, self._dtype) for x in mean] for mean in means.values()]
            return pairs[0][0], jnp.array(pairs).reshape(-1)

        gradients, tally = jax.grad(total_loss, has_aux=True)(params)
        flat = [gradient.astype(self._dtype).reshape(-1) for gradient in gradients]
        pieces = [[flat[index] for index in group] for group in self._groups]
        pieces[0].append(tally)
        return [jnp.concatenate(bucket) for bucket in pieces]

    def _update(self, arrays: list[Any], sums: Buckets) -> tuple[list[Any], Any, Any]:
        """The next state, the metrics, and whether all is finite. If not, the state stays."""
        totals, weights = sums[0][-2 * len(self.metrics) :].reshape(-1, 2).T
        weights = jnp.where(weights == 0, 1, weights)  # A batch of nothing but padding.
        means = totals / weights
        gradients = []
        for bucket, group in zip(sums, self._groups, strict=True):
            at = 0
            for index in group:
                old = arrays[index]
                part = bucket[at : at + old.size] / weights[0]
                gradients.append(part.reshape(old.shape).astype(old.dtype))
                at += old.size
        params, opt_state = states.from_arrays(self._like, arrays)
        updates, opt_state = self._optimizer.update(
            states.from_arrays(self._params, gradients), opt_state, params, value=means[0]
        )
        new = states.to_arrays((optax.apply_updates(params, updates), opt_state))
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


def _means(result: Any) -> dict[str, Mean]:
    """Whatever `loss` returned, as a total and a weight for each name."""
    is_pair = isinstance(result, tuple) and not isinstance(result, Mean) and len(result) == 2
    loss, metrics = result if is_pair else (result, {})
    if not isinstance(metrics, dict):
        raise InvalidInput(f"the loss's metrics must be a dict, not a {type(metrics).__name__}")
    named = {"loss": loss}
    for path, value in jax.tree.leaves_with_path(metrics, is_leaf=lambda x: isinstance(x, Mean)):
        named.setdefault(jax.tree_util.keystr(path, simple=True, separator="/"), value)
    means = {}
    for name, value in named.items():
        means[name] = value if isinstance(value, Mean) else Mean(value, 1)
        for part in means[name]:
            if not isinstance(part, int | float) and getattr(part, "shape", None) != ():
                found = f"shape {part.shape}" if hasattr(part, "shape") else type(part).__name__
                what = "the loss" if name == "loss" else f"the metric {name!r}"
                raise InvalidInput(f"{what} must be a scalar, not {found}; take its mean or sum")
    return means
