"""A program's `distribution`, matched with the fields of its samples."""

from collections.abc import Mapping
from typing import Any

import jax

from podyard_proto.parsing import InvalidInput, suggest


def ways(distribution: Any, sample: Any) -> list[str]:
    """One for each leaf of the sample. A field that a dict leaves out is scattered."""
    if isinstance(distribution, str):
        return [distribution] * len(jax.tree.leaves(sample))
    children, _ = jax.tree.flatten_with_path(sample, is_leaf=lambda node: node is not sample)
    fields = {jax.tree_util.keystr(path, simple=True): child for path, child in children if path}
    given = distribution.items() if isinstance(distribution, Mapping) else enumerate(distribution)
    named = {str(name): way for name, way in given}
    for name in named:
        if name not in fields:
            hint = suggest(name, fields) if fields else "each is a single array"
            raise InvalidInput(f"distribution: the samples have no field {name!r}; {hint}")
    if not fields:
        return ways("scatter", sample)
    return [
        way for name, child in fields.items() for way in ways(named.get(name, "scatter"), child)
    ]
