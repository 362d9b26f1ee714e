"""Phrases that many of Podyard's messages share."""


def counted(number: float, noun: str) -> str:
    """A number with its noun, such as "1 host" or "2.5 devices"."""
    figure = f"{number:g}" if isinstance(number, float) else str(number)
    return f"{figure} {noun}" if number == 1 else f"{figure} {noun}s"
