"""A `Pipeline`'s stages, loss and optimizer, traced and checked before any device is known."""

from collections import OrderedDict
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.interpreters import partial_eval

from podyard_executor.worker.forms import tracing
from podyard_executor.worker.state.arrays import Manifest, PyTree, describe, is_key
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Pipeline

_RESERVED_METRICS = ("bubble", "bubble_time")
#: The names of `jnp.isfinite` in a jaxpr.
_IS_FINITE = ("isfinite", "is_finite")


class _ForwardPass(NamedTuple):
    #: What each stage but the last passes to the next.
    activations: list[PyTree]
    metric_sums: OrderedDict[str, jax.Array]


class TracedPipeline:
    """The shapes of all that a pipeline's stages hold and pass on, whatever the job's size."""

    def __init__(self, program: Pipeline, seed: int, params: PyTree, micro_batch: PyTree) -> None:
        """`params` and `micro_batch` are the shapes of what `init` returns and of one partition."""
        self.program, self.seed = program, seed
        self.optimizer = optax.with_extra_args_support(program.optimizer)
        self.micro_batch_rows = int(program.batch_size // program.partitions)
        count = len(program.stages)
        if not isinstance(params, list | tuple) or len(params) != count:
            raise InvalidInput(f"init must return a list of {count}: each stage's parameters")
        #: The shapes of each stage's parameters, and of its optimizer's state.
        self.params = list(params)
        self.param_leaves = describe({"params": self.params})
        tracing.check_params(self.param_leaves)
        self.opt_states = [jax.eval_shape(self.optimizer.init, own) for own in self.params]
        self.manifest = Manifest(
            self.param_leaves + describe({"opt_state": self.opt_states}),
            {"partitions": int(program.partitions), "batch_size": int(program.batch_size)},
        )
        self._check_optimizer()
        trace = jax.make_jaxpr(self._forward, return_shape=True)
        self.forward_jaxpr, forward = trace(self.params, micro_batch)
        #: The shapes of what each stage is given.
        self.inputs = [micro_batch, *tracing.shapes_of(forward.activations)]
        #: "loss" comes first.
        self.metric_names = list(forward.metric_sums)

    def metric_sums(self, output: PyTree, batch: PyTree) -> OrderedDict[str, jax.Array]:
        """Apply the loss to the last stage's output. Each metric is a total and a weight."""
        means = tracing.means_of_loss(self.program.loss(output, batch))
        for name in means.keys() & _RESERVED_METRICS:
            raise InvalidInput(f"a pipeline reports {name!r} itself; rename that metric")
        return OrderedDict(
            (name, jnp.array([jnp.asarray(part, jnp.float32) for part in mean]))
            for name, mean in means.items()
        )

    def _forward(self, params: list[PyTree], batch: PyTree) -> _ForwardPass:
        x, activations = batch, []
        for number, (stage, own) in enumerate(zip(self.program.stages, params, strict=True)):
            x = stage(own, x, jax.random.key(0))
            if number + 1 < len(params):
                self._check_activations(number, x)
                # A copy of the containers, since the next stage may change them in place.
                activations.append(jax.tree.map(lambda leaf: leaf, x))
        return _ForwardPass(activations, self.metric_sums(x, batch))

    def _check_activations(self, stage: int, activations: PyTree) -> None:
        rows = self.micro_batch_rows
        for path, leaf in jax.tree.leaves_with_path(activations):
            if getattr(leaf, "shape", ())[:1] != (rows,) or is_key(leaf):
                raise InvalidInput(
                    f"stage {stage} must pass on arrays with a row for each of a partition's "
                    f"{rows} samples, but its result{jax.tree_util.keystr(path)} has "
                    f"shape {jnp.shape(leaf)}"
                )

    def _check_optimizer(self) -> None:
        """Refuse an optimizer whose update of one stage depends on the other stages.

        It would be shown one stage at a time, and so would silently train a different model.
        """

        def first_update(own: PyTree, others: PyTree) -> PyTree:
            both = [own, others]
            updates, _ = self.optimizer.update(both, self.optimizer.init(both), both, value=0.0)
            return updates[0]

        first, *rest = [own for own in self.params if jax.tree.leaves(own)]
        try:
            jaxpr = jax.make_jaxpr(first_update)(first, rest).jaxpr
        except Exception:
            return  # The optimizer accepts only one stage's tree, so it was written for that.
        # It may ask whether all gradients are finite: if one is not, every stage is given NaN.
        asks = [e for e in jaxpr.eqns if e.params.get("name", e.primitive.name) in _IS_FINITE]
        jaxpr = jaxpr.replace(
            eqns=[equation for equation in jaxpr.eqns if equation not in asks],
            constvars=[*jaxpr.constvars, *(equation.outvars[0] for equation in asks)],
        )
        # Dead-code elimination tells which inputs the first stage's update really uses.
        _, used = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))
        # Newer releases of JAX list the constants first, so the others are counted from the end.
        if any(used[len(used) - len(jax.tree.leaves(rest)) :]):
            raise InvalidInput(
                "the optimizer looks at all parameters together, as clip_by_global_norm does, but "
                "each stage has only its own; to clip, use the Pipeline's clip_norm"
            )
