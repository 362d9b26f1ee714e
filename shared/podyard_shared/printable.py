"""Users' text in a form that no terminal, spreadsheet or XML parser acts on."""

import re

_COLOURS = re.compile(r"\x1b\[[0-9;]*[mK]")
#: Control characters, those that turn the direction of text, and those that XML forbids.
_CONTROLS = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]"
)


def printable(text: str) -> str:
    """The text without its colours, and with every other control character spelt out."""
    return _CONTROLS.sub(lambda found: ascii(found[0])[1:-1], _COLOURS.sub("", text))


def cell(text: str) -> str:
    """Text as a CSV cell. One that starts like a formula is quoted, or a spreadsheet runs it."""
    text = printable(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
