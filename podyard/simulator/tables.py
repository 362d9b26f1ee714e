"""Reading a table however a spreadsheet saved it. A bad row is named by its line."""

import csv
import gzip
import json
import math
import re
import zlib
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from bs4 import UnicodeDammit

from podyard_proto.limits import MIB
from podyard_proto.parsing import InvalidInput, parse_duration

#: A file's limits, once it is unpacked.
MAX_BYTES = 64 * MIB
MAX_LINES = 1_000_000
_LINE_CHARS = 100_000
_NUMBER_CHARS = 64
#: Beyond this, a float cannot tell one millisecond from the next.
_MAX_SECONDS = 4e12

#: What a file is read as if it is not Unicode. Excel's plain CSV is Windows-1252. Latin-1 fits
#: anything, so nothing is ever left to a statistical guess.
_LEGACY_ENCODINGS = ("windows-1252", "latin-1")
DELIMITERS = ",;\t|"
TITLE_LINES = 50
_MISSING = {"", "na", "n/a", "#n/a", "nan", "null", "none", "-"}
_PLAIN = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?")
_GROUPED = r"[-+]?[1-9]\d{{0,2}}({0}\d{{3}})+({1}\d*)?"


def read_text(path: Path) -> str:
    """The text of a file, which may be gzipped."""
    try:
        with path.open("rb") as file:
            is_gzipped = file.peek(2).startswith(b"\x1f\x8b")
            data = (gzip.GzipFile(fileobj=file) if is_gzipped else file).read(MAX_BYTES + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise InvalidInput(f"{path}: {getattr(error, 'strerror', None) or error}") from None
    if len(data) > MAX_BYTES or max(map(data.count, (b"\n", b"\r"))) > MAX_LINES:
        limit = f"{MAX_BYTES // MIB} MiB and {MAX_LINES:,} lines"
        raise InvalidInput(f"{path}: it is too large: the limits are {limit}; replay a part of it")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidInput(f"{path}: this is a workbook or an archive; save the sheet as CSV")
    encodings = json.detect_encoding(data), *_LEGACY_ENCODINGS
    text = UnicodeDammit(data, user_encodings=encodings).unicode_markup or ""
    if "\0" in text:
        raise InvalidInput(f"{path}: it holds NUL bytes, so it is not text; save it as UTF-8")
    return text.lstrip("\ufeff").rstrip("\x1a")  # Some tools add a second BOM, or end with Ctrl-Z.


def lines_of(text: str) -> Iterator[str]:
    """The lines, one at a time, each ending in a plain newline whatever it ended in."""
    for line in re.finditer(r"(?!\Z)([^\r\n]*)(?:\r\n?|\n)?", text):
        yield line[1] + "\n"


@dataclass(frozen=True, slots=True)
class TableRow:
    """One row of a table. It reads its cells as text, numbers or durations, by column."""

    #: The file and the line.
    where: str
    cells: dict[str, str]
    #: The file's decimal mark, if its numbers or its delimiter tell.
    decimal: str | None

    def text(self, column: str) -> str:
        return self.cells.get(column, "")

    def is_missing(self, column: str) -> bool:
        return self.text(column).lower() in _MISSING

    def error(self, column: str, expected: str) -> InvalidInput:
        found = repr(self.text(column)[:40]) if self.text(column) else "empty"
        return InvalidInput(f"{self.where}: {column} is {found}; expected {expected}")

    def number(self, column: str, expected: str = "a number, 0 or more") -> float:
        text = self.text(column)
        if text.isascii() and text.isdigit() and len(text) < 16:
            return int(text)
        if len(text) > _NUMBER_CHARS:
            raise self.error(column, expected)
        text = re.sub(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))", "", text.lower())
        if self.decimal is None and re.fullmatch(_GROUPED.format("[.,]", "x"), text):
            raise self.error(column, "a number without a thousands mark, as it may be a fraction")
        group, mark = (r"\.", ",") if self.decimal == "," else (",", r"\.")
        if re.fullmatch(_GROUPED.format(group, mark), text):
            text = text.replace(group[-1], "")
        text = text.replace(",", ".") if self.decimal == "," else text
        if not (_PLAIN.fullmatch(text) and 0 <= float(text) < math.inf):
            raise self.error(column, expected)
        return float(text)

    def count(self, column: str) -> int:
        expected = "a whole number, 1 or more"
        count = self.number(column, expected)
        if count < 1 or count != int(count):
            raise self.error(column, expected)
        return int(count)

    def seconds(self, column: str) -> float:
        if (seconds := self._duration(column)) > _MAX_SECONDS:
            raise self.error(column, f"at most {_MAX_SECONDS:g} seconds")
        return seconds

    def _duration(self, column: str) -> float:
        if re.search(r"\d\s*[a-df-z]", self.text(column).lower()):
            try:
                return parse_duration(self.text(column))
            except InvalidInput:
                pass
        return self.number(column, "seconds, 0 or more")


class _HeaderLine(NamedTuple):
    """Where a table's header is, and what it says."""

    line_index: int
    delimiter: str
    columns: list[str]


def read_rows(
    path: Path, text: str, required: Collection[str], numeric: Collection[str]
) -> Iterator[TableRow]:
    """The rows under the header that has the `required` columns.

    The `numeric` columns tell whether the file's decimal mark is a point or a comma.
    """
    lines = list(lines_of(text))
    if long := next((n for n, line in enumerate(lines, start=1) if len(line) > _LINE_CHARS), 0):
        raise InvalidInput(f"{path}, line {long}: it has over {_LINE_CHARS:,} characters")
    start, delimiter, header = _find_header(path, lines, required)
    reader = csv.reader(lines[start + 1 :], delimiter=delimiter, skipinitialspace=True, strict=True)
    records, line = [], start + 2
    try:
        for record in reader:
            cells = [cell.strip() for cell in record]
            if (
                any(cells)
                and not cells[0].startswith("#")
                and column_names(cells[:1]) != header[:1]
            ):
                if any(cells[len(header) :]):
                    fields = f"{len(cells)} fields, but the header has {len(header)}"
                    raise InvalidInput(f"{path}, line {line}: {fields}")
                records.append((line, cells[: len(header)]))
            line = start + 2 + reader.line_num
    except csv.Error as error:
        raise InvalidInput(f"{path}, line {line}: {error}") from None
    columns = [index for index, name in enumerate(header) if name in numeric]
    numbers = (cells[i] for _, cells in records for i in columns if i < len(cells))
    decimal = _decimal_mark(numbers) or ("." if delimiter == "," else None)
    for line, cells in records:
        yield TableRow(f"{path}, line {line}", dict(zip(header, cells, strict=False)), decimal)


def _find_header(path: Path, lines: list[str], required: Collection[str]) -> _HeaderLine:
    """The first line that names all the required columns. A title may stand above it."""
    best: list[str] = []
    for index, line in enumerate(lines[:TITLE_LINES]):
        for delimiter in DELIMITERS:
            header = column_names(line[:10_000].split(delimiter))
            found = [name for name in required if name in header]
            if len(found) == len(required):
                if twice := [name for name in header if name and header.count(name) > 1]:
                    raise InvalidInput(f"{path}, line {index + 1}: two columns are {twice[0]}")
                return _HeaderLine(index, delimiter, header)
            best = max(best, found, key=len)
    missing = ", ".join(name for name in required if name not in best)
    raise InvalidInput(f"{path}: found no header line with the columns {missing}")


def column_names(cells: list[str]) -> list[str]:
    return ["_".join(re.findall(r"[a-z0-9]+", cell.lower())) for cell in cells]


def _decimal_mark(numbers: Iterator[str]) -> str | None:
    """The decimal mark of the first number that can be read in only one way."""
    for text in numbers:
        if text.isdigit() or len(text) > _NUMBER_CHARS:
            continue
        for mark, group in (",.", ".,"):
            # A mark that cannot be a thousands mark, or a repeated one that can be nothing else.
            decimal = re.fullmatch(rf"[\d\s'{group}]*[{mark}]\d+([eE].*)?", text)
            if decimal and not re.fullmatch(_GROUPED.format(f"[{mark}]", "x"), text):
                return mark
            if text.count(group) > 1:
                return mark
    return None
