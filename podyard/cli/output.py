"""Printing, and exit codes. Text from jobs and other users never acts on the terminal."""

import re
import shlex
import sys
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import msgspec

from podyard_shared.printable import printable as printable

if TYPE_CHECKING:
    from rich.console import Console

FAILED = 1
BAD_INPUT = 2
TIMED_OUT = 124
INTERRUPTED = 130


def say(text: str) -> None:
    """Print a result, on standard output."""
    print(_encodable(printable(text), sys.stdout.encoding), flush=True)


def note(text: str) -> None:
    """Print a remark, on standard error."""
    print(printable(text), file=sys.stderr, flush=True)


def export_line(name: str, value: object) -> str:
    """A line that sets a variable when it is pasted into a shell, whatever the value holds."""
    return f"export {name}={shlex.quote(str(value))}"


def print_json(value: object) -> None:
    text = msgspec.json.encode(value, enc_hook=str).decode()
    print(re.sub("[^\x00-\x7e]", _json_escape, text), flush=True)


def console(stderr: bool = False) -> "Console":
    """A Rich console that reads no markup. Pass user text through `printable` all the same."""
    from rich.console import Console

    # In a pipe, lines are as long as they need to be.
    width = None if (sys.stderr if stderr else sys.stdout).isatty() else 10_000
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=width)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich.table import Table

    table = Table(box=None, pad_edge=False)
    for header in headers:
        table.add_column(header.upper(), overflow="fold", no_wrap=header == headers[0])
    for row in rows:
        table.add_row(*("" if cell is None else printable(str(cell)) for cell in row))
    screen = console()
    with screen.capture() as captured:
        screen.print(table)
    for line in captured.get().splitlines():
        print(_encodable(line.rstrip(), sys.stdout.encoding))


def _encodable(text: str, encoding: str) -> str:
    return text.encode(encoding, "backslashreplace").decode(encoding)


def _json_escape(found: re.Match[str]) -> str:
    units = found[0].encode("utf-16-be").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in units)
