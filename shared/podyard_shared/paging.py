"""Answering a request for a long list one page at a time.

Each item of a list has a number, and the numbers rise. A *cursor* is the number of the last item
that the client has been given: 0 asks for the first page, and `None` marks the last.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    """Some items of a list, and the cursor that asks for the next ones, if there are any."""

    items: tuple[T, ...]
    cursor: int | None


def by_position(items: Sequence[T], cursor: int) -> Iterable[tuple[int, T]]:
    """The items after the cursor, numbered by their position in the list."""
    return enumerate(items[cursor:], cursor + 1)


def fill_page(
    numbered: Iterable[tuple[int, T]],
    *,
    max_items: float = math.inf,
    max_size: float = math.inf,
    size_of: Callable[[T], int] = lambda _: 0,
) -> Page[T]:
    """Take items up to the limits. The first is taken whatever its size, so paging always ends."""
    items: list[T] = []
    size = last = 0
    for number, item in numbered:
        size += size_of(item)
        if items and (len(items) >= max_items or size > max_size):
            return Page(tuple(items), last)
        items.append(item)
        last = number
    return Page(tuple(items), None)
