"""Which of a `Train` program's parameters are frozen."""

import itertools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from msgspec.structs import replace

from podyard_executor.worker.state.arrays import Leaf, PyTree
from podyard_proto.parsing import InvalidInput

T = TypeVar("T")

_NAMES_SHOWN = 3


class Frozen:
    """Parts a list that begins with the parameters into those that are frozen, and all the rest."""

    def __init__(self, rule: Callable[[str], bool] | None, params: Sequence[Leaf]) -> None:
        paths = ["/".join(map(str, leaf.path[1:])) for leaf in params]
        self._mask = [bool(rule and rule(path)) for path in paths]
        self.indices = tuple(index for index, is_frozen in enumerate(self._mask) if is_frozen)
        if paths and len(self.indices) == len(paths):
            raise InvalidInput(
                "frozen is true of every array, so nothing would be trained; it is given paths "
                f"such as {', '.join(map(repr, paths[:_NAMES_SHOWN]))}"
            )

    def marked(self, leaves: Sequence[Leaf]) -> tuple[Leaf, ...]:
        """The same leaves, with `is_frozen` set."""
        changing, frozen = self.split(leaves)
        return tuple(self.join(changing, [replace(leaf, is_frozen=True) for leaf in frozen]))

    def split(self, items: Sequence[T]) -> tuple[list[T], list[T]]:
        """The items that change, and the frozen ones."""
        marked = itertools.zip_longest(items, self._mask)
        return [x for x, is_frozen in marked if not is_frozen], [items[i] for i in self.indices]

    def join(self, changing: Sequence[T], frozen: Sequence[T]) -> list[T]:
        """The inverse of `split`."""
        rest, fixed = iter(changing), iter(frozen)
        return [*(next(fixed if is_frozen else rest) for is_frozen in self._mask), *rest]

    def without(self, params: PyTree) -> PyTree:
        """The parameters as the optimizer sees them: with `None` for each frozen array."""
        leaves, structure = jax.tree.flatten(params)
        kept = self.join(self.split(leaves)[0], [None] * len(self.indices))
        return jax.tree.unflatten(structure, kept)
