"""`podyard.load`: a checkpoint as the trees that a user's code expects."""

import os
from collections.abc import Iterable

import jax
import msgspec
import numpy as np

from podyard_executor.common.snapshot_slots import Damaged
from podyard_executor.worker.checkpoints.reading import matching_arrays, read_checkpoint
from podyard_executor.worker.forms.map import result
from podyard_executor.worker.state import equinox_static
from podyard_executor.worker.state.arrays import (
    ProgramState,
    PyTree,
    describe,
    from_arrays,
    is_key,
    nest,
)
from podyard_proto.parsing import InvalidInput, suggest


def load(
    checkpoint: str | os.PathLike[str],
    like: dict[str, PyTree] | None = None,
    only: str | Iterable[str] | None = None,
) -> dict[str, PyTree]:
    """A checkpoint as a dict of NumPy trees: `params` and `opt_state`, or `only` some of them.

    The trees are dicts and lists. For those that `like` has too, they take its types, such as
    optax's states and typed keys. Raises `ValueError` if the checkpoint cannot be used, and
    `OSError` if its storage fails.
    """
    path = os.fspath(checkpoint)
    names = None if only is None else [only] if isinstance(only, str) else list(only)
    try:
        # Only the checkpoint of a `Map` has arrays under these names.
        if (state := read_checkpoint(path, result.PARTS)).arrays:
            return _select(nest(result.present(state, path)), names, path)
        state = read_checkpoint(path, names)
    except Damaged as error:
        raise InvalidInput(str(error)) from error
    trees: dict[str, PyTree] = nest(zip(state.manifest.leaves, state.arrays, strict=True)) or {}
    if "params" in trees and names is None:
        trees.setdefault("opt_state", [])  # Plain SGD has no state.
    for name in names or ():
        if name not in trees:
            raise InvalidInput(
                f"{path} has no {name!r}; {suggest(name, ['params', 'opt_state', 'state'])}"
            )
    if like is None:
        return trees
    if not (isinstance(like, dict) and like.keys() & trees.keys()):
        raise InvalidInput(f"`like` must be a dict with some of the keys {sorted(trees)}")
    for name in like.keys() & trees.keys():
        trees[name] = _with_types_of(like[name], name, state, path)
    return trees


def _select(trees: dict[str, PyTree], names: list[str] | None, path: str) -> dict[str, PyTree]:
    for name in names or ():
        if name not in trees:
            raise InvalidInput(f"{path} has no {name!r}; it has {', '.join(trees)}")
    return {name: trees[name] for name in names or trees}


def _with_types_of(like: PyTree, name: str, state: ProgramState, path: str) -> PyTree:
    """The state's tree `name`, built of the same containers and key types as `like`."""
    everything = zip(state.manifest.leaves, state.arrays, strict=True)
    stored = [(leaf, array) for leaf, array in everything if leaf.path[0] == name]
    dtypes = {leaf.name: array.dtype for leaf, array in stored}
    if len(jax.tree.leaves(like)) != len(stored):
        like = equinox_static.hide(like, traced=())
    leaves = []
    for leaf, given in zip(describe({name: like}), jax.tree.leaves(like), strict=True):
        # `describe` gives JAX's types, of 32 bits by default, but the result is NumPy's arrays.
        if leaf.name in dtypes and not is_key(given):
            own_dtype = np.result_type(getattr(given, "dtype", given))
            if own_dtype == dtypes[leaf.name]:
                leaf = msgspec.structs.replace(leaf, dtype=own_dtype.name)
        leaves.append(leaf)
    return equinox_static.reveal(from_arrays(like, matching_arrays(leaves, stored, path)))
