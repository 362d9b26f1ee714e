"""The parts of an Equinox model that are not arrays, such as its activation functions.

Equinox keeps those as leaves, where JAX can trace and store only arrays. So they are *hidden* in
the tree's structure while Podyard holds a state, and *revealed* whenever the user's code gets it.
"""

from dataclasses import dataclass

import jax

from podyard_executor.worker.state.arrays import PyTree


@jax.tree_util.register_static
@dataclass(frozen=True)
class Constant:
    """A node with no leaves, which stands where a value that is no array was."""

    value: object


def hide(tree: PyTree, traced: tuple[type, ...] = (float, int)) -> PyTree:
    """The tree with a `Constant` for each leaf of an Equinox module that is not an array.

    If all such leaves are of the types `traced`, JAX can take the tree, and it stays as it is.
    """
    modules = [node for node in jax.tree.leaves(tree, is_leaf=_is_module) if _is_module(node)]
    if all(_is_array(leaf) or type(leaf) in traced for leaf in jax.tree.leaves(modules)):
        return tree

    def hide_in(node: PyTree) -> PyTree:
        if not _is_module(node):
            return node
        return jax.tree.map(lambda leaf: leaf if _is_array(leaf) else Constant(leaf), node)

    return jax.tree.map(hide_in, tree, is_leaf=_is_module)


def reveal(tree: PyTree) -> PyTree:
    """The inverse of `hide`."""
    return jax.tree.map(lambda x: x.value if _is_constant(x) else x, tree, is_leaf=_is_constant)


def hidden_in(tree: PyTree) -> dict[str, object]:
    """The values that are hidden in a tree, by their paths."""
    leaves = jax.tree.leaves_with_path(tree, is_leaf=_is_constant)
    return {jax.tree_util.keystr(path): x.value for path, x in leaves if _is_constant(x)}


def _is_constant(node: PyTree) -> bool:
    return isinstance(node, Constant)


def _is_array(leaf: object) -> bool:
    return hasattr(leaf, "shape") and hasattr(leaf, "dtype")


def _is_module(node: PyTree) -> bool:
    """Equinox need not be installed, so its class is known by name."""
    classes = ((kind.__module__.partition(".")[0], kind.__name__) for kind in type(node).__mro__)
    return ("equinox", "Module") in classes
