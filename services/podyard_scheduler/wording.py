"""Phrases that the scheduler's reasons and refusals share."""

from collections.abc import Collection

from podyard_shared.wording import counted

_NAMES_SHOWN = 3


def workers(count: int) -> str:
    return counted(count, "worker")


def listed(names: Collection[str]) -> str:
    """The first few names and a count of the rest, such as "a, b, c and 2 more"."""
    shown, hidden = ", ".join(sorted(names)[:_NAMES_SHOWN]), len(names) - _NAMES_SHOWN
    return f"{shown} and {hidden} more" if hidden > 0 else shown
