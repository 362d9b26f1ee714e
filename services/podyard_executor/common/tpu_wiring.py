"""How a TPU slice is wired, which an executable depends on and its devices do not tell."""

from collections.abc import Iterable

VARIABLE = "PODYARD_TPU_WIRING"


def describe(wrap: Iterable[bool], *, twisted: bool = False) -> str:
    """The variable's value, for a slice whose axes close into rings where `wrap` says so."""
    return ",".join("ring" if closed else "line" for closed in wrap) + (",twisted" * twisted)
