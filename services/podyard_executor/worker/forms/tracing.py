"""What the forms do alike as they trace a user's functions."""

import operator
from collections.abc import Container, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from podyard_executor.worker.state.arrays import Leaf, PyTree
from podyard_proto.parsing import InvalidInput
from podyard_shared.programs import Mean

#: Folding this in first keeps the steps' keys apart from any that `init` makes from the seed.
_STEP_KEYS = 2**32 - 1


def shapes_of(tree: PyTree) -> PyTree:
    """Only the shape and dtype of each leaf, without its sharding or weak type."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def step_key(seed: int, *counters: ArrayLike) -> jax.Array:
    """The random key for some counters, such as a step and a partition, on whichever device."""
    key = jax.random.key(seed)
    for word in (np.uint32(_STEP_KEYS), *counters):
        key = jax.random.fold_in(key, word)
    return key


def check_params(leaves: Sequence[Leaf], advice: str = "") -> None:
    """Raises `InvalidInput` unless there are parameters and each can have a gradient."""
    if not leaves:
        raise InvalidInput("init returned no parameters")
    for leaf in leaves:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            raise InvalidInput(
                f"init returned {leaf.name} as {leaf.dtype}; parameters must be real floats{advice}"
            )


def means_of_loss(result: PyTree) -> dict[str, Mean]:
    """Whatever `loss` returned, as a total and a weight for each name; "loss" comes first."""
    is_pair = isinstance(result, tuple) and not isinstance(result, Mean) and len(result) == 2
    loss, metrics = result if is_pair else (result, {})
    if not isinstance(metrics, dict):
        found = "an array" if hasattr(metrics, "shape") else f"a {type(metrics).__name__}"
        raise InvalidInput(
            f"the loss's metrics must be a dict, not {found}; "
            'name each, as in `return loss, {"accuracy": accuracy}`'
        )
    named = {"loss": _mean("loss", loss)}
    for name, mean in means(metrics).items():
        # Many programs repeat the loss among their metrics, which needs no second name.
        if name != "loss" or any(map(operator.is_not, mean, named["loss"])):
            named[_unused(name, named)] = mean
    return named


def means(metrics: dict[str, PyTree]) -> dict[str, Mean]:
    """A total and a weight for each metric, by its flat name, such as "norms/embedding"."""
    leaves = jax.tree.leaves_with_path(metrics, is_leaf=lambda x: isinstance(x, Mean))
    named: dict[str, Mean] = {}
    for path, value in leaves:
        name = _unused(jax.tree_util.keystr(path, simple=True, separator="/"), named)
        named[name] = _mean(name, value)
    return named


def _unused(name: str, taken: Container[str]) -> str:
    """The name, with as many "~" added as keep it from replacing another metric."""
    while name in taken:
        name += "~"
    return name


def _mean(name: str, value: PyTree) -> Mean:
    mean = value if isinstance(value, Mean) else Mean(value, 1)
    for part in mean:
        if not isinstance(part, int | float) and getattr(part, "shape", None) != ():
            found = f"shape {part.shape}" if hasattr(part, "shape") else type(part).__name__
            what = "the loss" if name == "loss" else f"the metric {name!r}"
            raise InvalidInput(f"{what} must be a scalar, not {found}; take its mean or sum")
    return mean
