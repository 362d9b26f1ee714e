"""A `Train` program, traced. Tracing opens no backend, so a template can do it before it forks.

No traced function depends on the job's size: each covers one partition, or the update, on one
device. None has a class of the user's in its signature, so that its executable can be stored.
"""

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from podyard_executor.common.sample_cache import SampleCache
from podyard_executor.worker.data.streams.batches import batches_of
from podyard_executor.worker.devices import sum_order
from podyard_executor.worker.devices.executables import Executables
from podyard_executor.worker.devices.reduction import Buckets, Reduction
from podyard_executor.worker.forms import evaluation, flops, tracing
from podyard_executor.worker.forms.base import TIMED_VOTES, Plan
from podyard_executor.worker.forms.initializer import Initializer
from podyard_executor.worker.forms.train import mutable_state
from podyard_executor.worker.forms.train.frozen import Frozen
from podyard_executor.worker.forms.train.full_batch_fields import FullBatchFields
from podyard_executor.worker.forms.train.optimizer_update import OptimizerUpdate
from podyard_executor.worker.forms.train.packing import Packing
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

#: The attributes of a plan that hold a traced function.
PROGRAMS = "gradient", "add", "update"


class PartitionGradient(NamedTuple):
    """What the traced `gradient` returns for one partition."""

    #: The gradient, the encoded mutable state and the metrics' sums, as `Packing` lays them out.
    buckets: Buckets
    #: Any small array, on which the host can wait after the buckets have been donated.
    marker: jax.Array
    #: The keys are the metrics' names, "loss" first. A traced function can return text only as
    #: part of a pytree's structure.
    metric_names: OrderedDict[str, None]


class _LossExtras(NamedTuple):
    """What the loss gives besides the value that is differentiated."""

    metric_sums: OrderedDict[str, list[jax.Array]]
    mutable_state: list[jax.Array]


class TrainPlan(Plan):
    """A `Train` program as three traced functions: `gradient`, `add` and `update`."""

    def __init__(self, program: Train, seed: int, memo: Path | None = None) -> None:
        self.program = program
        self.seed, self.exact = seed, program.exact
        self.max_devices = program.partitions
        self.batches = batches_of(program, seed)
        self.fields = FullBatchFields(program, self.batches)
        self._optimizer = optax.with_extra_args_support(program.optimizer)
        self._init = Initializer(program, seed, memo)
        self._params, self._mutable = self._split(self._init.shapes)
        self.param_leaves = describe({"params": self._params})
        self.frozen = Frozen(program.frozen, self.param_leaves)
        self._trained = self.frozen.without(self._params)
        trained = self.frozen.split(self.param_leaves)[0]
        tracing.check_params(trained, ". Counters and keys belong in the state of mutable=True")
        opt_state = jax.eval_shape(self._optimizer.init, self._trained)
        self.trees = {"params": self._params, "opt_state": opt_state}
        self.trees |= {"state": self._mutable} if program.mutable else {}
        recipe = {"partitions": program.partitions, "batch_size": program.batch_size}
        # The model comes first, so the gradient's arguments are a prefix of the state.
        model = describe({"params": self._params, "state": self._mutable})
        leaves = self.frozen.marked(model + describe({"opt_state": opt_state}))
        self.manifest = Manifest(leaves, {k: int(v) for k, v in recipe.items()})
        self.model_size = len(model)
        #: In a state without its frozen arrays, where the parameters end, and where the model does.
        self._trained_count = len(trained)
        self.changing_model_size = len(model) - len(self.frozen.indices)
        self._dtype = jnp.result_type(np.float32, *(leaf.dtype for leaf in trained))

        arrays, frozen = self.frozen.split(
            [jax.ShapeDtypeStruct(leaf.shape, jnp.dtype(leaf.dtype)) for leaf in leaves]
        )
        mutable = arrays[len(trained) : self.changing_model_size]
        self._packing = Packing(
            [*(leaf.shape for leaf in trained), *((mutable_state.size(x),) for x in mutable)]
        )
        counter = jax.ShapeDtypeStruct((2,), np.uint32)
        arguments = arrays[: self.changing_model_size], frozen, self.fields.shapes, counter
        # The buckets' shapes are known only after tracing, and the loss is not to be traced twice.
        gradient = jax.jit(self._gradient, inline=True)
        self.buckets = tracing.shapes_of(gradient.trace(*arguments).out_info.buckets)
        self.gradient = jax.jit(
            lambda spare, *arguments: gradient(*arguments), donate_argnums=0, keep_unused=True
        ).trace(self.buckets, *arguments)
        self.metric_names = list(self.gradient.out_info.metric_names)
        self.add = jax.jit(_add, donate_argnums=0).trace(self.buckets, self.buckets)
        update = OptimizerUpdate(
            self._optimizer,
            self._packing,
            program.partitions,
            shapes=(self._trained, self._mutable, opt_state),
            leaves=self.frozen.split(leaves)[0],
            trained_count=self._trained_count,
            model_size=self.changing_model_size,
        )
        jitted = jax.jit(update.apply, donate_argnums=0)
        self.update = jitted.trace(arrays, self.buckets, np.int32(0))
        self.evaluations = evaluation.trace(program, self._init.shapes, seed)

    def initial(self, params: Sequence[StateArray] | None = None) -> list[StateArray]:
        """The state before the first step, from `init` or from given parameters."""

        def init_optimizer(arrays: Sequence[jax.Array]) -> list[jax.Array]:
            return to_arrays(self._optimizer.init(from_arrays(self._trained, arrays)))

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
        trained = self.frozen.split(model[:count])[0]
        return [*model, *map(np.array, jax.jit(init_optimizer)(trained))]

    def step_flops(self) -> float:
        return flops.count(self.gradient.jaxpr) * self.program.partitions

    def use_cache(self, cache: SampleCache) -> None:
        self.batches.use_cache(cache)
        for traced in self.evaluations:
            traced.batches.samples.use_cache(cache)

    def compile_ahead(self, executables: Executables) -> None:
        runs = sum_order.even_runs(self.program.partitions, len(executables.gang.devices))
        Reduction(executables.gang, executables, runs, self.buckets, TIMED_VOTES, exact=self.exact)

    def check_spec(self, spec: JobSpec) -> None:
        if spec.verify_every and not self.exact:
            raise InvalidInput(
                "verify_every compares the bits that two hosts compute, which exact=False lets "
                "differ; leave out one of them"
            )

    def check(self, spec: JobSpec) -> dict[str, object]:
        self.check_spec(spec)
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
        self,
        model: list[jax.Array],
        frozen: list[jax.Array],
        batch: list[jax.Array],
        counter: jax.Array,
    ) -> PartitionGradient:
        """Differentiate one partition's total loss. `counter` holds the step and the partition."""
        step, partition = counter[0], counter[1]
        key = tracing.step_key(self.seed, step, partition)
        samples = jax.tree.unflatten(jax.tree.structure(self.batches.shapes), batch)

        params, old = model[: self._trained_count], model[self._trained_count :]

        def total_loss(arrays: list[jax.Array]) -> tuple[jax.Array, _LossExtras]:
            result, new = self._loss(self.frozen.join(arrays, frozen), old, samples, key)
            sums = OrderedDict(
                (name, [jnp.asarray(part, self._dtype) for part in mean])
                for name, mean in tracing.means_of_loss(result).items()
            )
            total, _ = sums["loss"]
            return total, _LossExtras(sums, new)

        gradients, (metric_sums, new) = jax.grad(total_loss, has_aux=True)(params)
        arrays = [gradient.astype(self._dtype) for gradient in gradients]
        arrays += [
            mutable_state.encode(before, after, partition == 0, self._dtype)
            for before, after in zip(old, new, strict=True)
        ]
        buckets = self._packing.pack(arrays, jnp.array(list(metric_sums.values())))
        return PartitionGradient(buckets, partition + 1, OrderedDict.fromkeys(metric_sums))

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


def _add(left: Buckets, right: Buckets) -> Buckets:
    return [a + b for a, b in zip(left, right, strict=True)]
