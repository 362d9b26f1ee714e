"""A program's `distribution`, matched with the fields of its samples."""

from collections.abc import Mapping

import jax

from podyard_executor.worker.state.arrays import PyTree
from podyard_proto.parsing import InvalidInput, suggest


def modes(distribution: PyTree, sample: PyTree) -> list[str]:
    """The mode of each leaf of a sample. A field that `distribution` leaves out is scattered."""
    if isinstance(distribution, str):
        return [distribution] * len(jax.tree.leaves(sample))
    children, _ = jax.tree.flatten_with_path(sample, is_leaf=lambda node: node is not sample)
    fields = {jax.tree_util.keystr(path, simple=True): child for path, child in children if path}
    given = distribution.items() if isinstance(distribution, Mapping) else enumerate(distribution)
    named = {str(name): mode for name, mode in given}
    for name in named:
        if name not in fields:
            hint = suggest(name, fields) if fields else "each is a single array"
            raise InvalidInput(f"distribution: the samples have no field {name!r}; {hint}")
    if not fields:
        return modes("scatter", sample)
    return [
        mode for name, child in fields.items() for mode in modes(named.get(name, "scatter"), child)
    ]
