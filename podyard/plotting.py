"""What all plots share. Matplotlib is an extra, and is loaded only to draw."""

from importlib.util import find_spec
from pathlib import Path

from podyard_proto.parsing import InvalidInput
from podyard_shared.printable import printable

_FORMATS = (".png", ".svg", ".pdf")


def check(path: Path) -> None:
    """Refuse a plot that could not be drawn, before the work for it and not after."""
    if path.suffix.lower() not in _FORMATS:
        raise InvalidInput(f"{path}: a plot's name must end in {', '.join(_FORMATS)}")
    if not find_spec("matplotlib"):
        raise InvalidInput("--plot needs matplotlib: install podyard[plot]")


def label(text: str) -> str:
    """A user's text, to be drawn as it is.

    Matplotlib reads text between dollar signs as a formula, and hides a label that starts with an
    underscore.
    """
    text = printable(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
