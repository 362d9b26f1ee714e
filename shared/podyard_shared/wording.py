"""Phrases that many of Podyard's messages share."""

from collections.abc import Iterable


def counted(number: float, noun: str) -> str:
    """A number with its noun, such as "1 host" or "2.5 devices"."""
    figure = f"{number:g}" if isinstance(number, float) else str(number)
    return f"{figure} {noun}" if number == 1 else f"{figure} {noun}s"


def ranks_in_words(ranks: Iterable[int]) -> str:
    """Such as "rank 3" or "ranks 0-2, 5"."""
    runs: list[list[int]] = []
    for rank in (ordered := sorted(set(ranks))):
        if runs and runs[-1][1] == rank - 1:
            runs[-1][1] = rank
        else:
            runs.append([rank, rank])
    listed = ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)
    return f"rank {listed}" if len(ordered) == 1 else f"ranks {listed}"
