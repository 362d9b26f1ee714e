"""From a job and some values for its fields to a job for each combination."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from typing import Any

from msgspec.structs import replace

from podyard.job_file import JobSource, load_job
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput

#: A table of fields and their values, or texts as for `--sweep`, such as "params.lr=0.1,0.01".
Grid = Mapping[str, Iterable[Any]] | Iterable[str]

MAX_JOBS = 10_000
MAX_FIELDS = 20
#: Quoted text, where a value or an item may begin; else any one character.
_PIECE = re.compile(r"""(?:^|(?<=[,\[{:]))\s*(?:"(?:\\.|[^"\\])*"|'[^']*')|.""", re.DOTALL)


def read_grid(grid: Grid) -> dict[str, list[str]]:
    """Each field with its values, written as for `--set`."""
    if isinstance(grid, Mapping):
        axes = [(field, _written(field, values)) for field, values in grid.items()]
    else:
        axes = [_read_axis(text) for text in ([grid] if isinstance(grid, str) else grid)]
    fields = [field for field, _ in axes]
    if not 1 <= len(axes) <= MAX_FIELDS:
        raise InvalidInput(f"a sweep varies 1 to {MAX_FIELDS} fields, not {len(axes)}")
    for field, values in axes:
        if fields.count(field) > 1:
            raise InvalidInput(f"{field} is swept twice; give all its values at once")
        if not values:
            raise InvalidInput(f"the sweep has no values for {field}")
    if (count := math.prod(len(values) for _, values in axes)) > MAX_JOBS:
        raise InvalidInput(f"the sweep would have {count:,} jobs, and the most is {MAX_JOBS:,}")
    return dict(axes)


def combinations(
    source: JobSource, axes: Mapping[str, Sequence[str]], overrides: Sequence[str] = ()
) -> list[JobSpec]:
    """A checked job for each combination. The last field changes fastest."""
    specs = []
    for values in product(*axes.values()):
        chosen = [f"{field}={value}" for field, value in zip(axes, values, strict=True)]
        try:
            specs.append(load_job(source, overrides=[*overrides, *chosen]))
        except InvalidInput as error:
            raise InvalidInput(f"{error} (with {' '.join(chosen)[:200]})") from None
    return specs


def with_own_folders(specs: list[JobSpec], sweep: str) -> list[JobSpec]:
    """A command writes to the very `checkpoint.dir` that it names, so no two may name the same."""
    folders = [spec.checkpoint.dir for spec in specs if spec.command and spec.checkpoint.dir]
    if len(set(folders)) == len(folders):
        return specs
    return [
        replace(spec, checkpoint=replace(spec.checkpoint, dir=f"{folder.rstrip('/')}/{sweep}-{at}"))
        if spec.command and (folder := spec.checkpoint.dir)
        else spec
        for at, spec in enumerate(specs)
    ]


def _read_axis(text: str) -> tuple[str, list[str]]:
    """A comma inside brackets or quotes belongs to its value."""
    field, equals, listed = text.partition("=")
    if not equals or not all(field.strip().split(".")):
        raise InvalidInput(f"--sweep takes FIELD=A,B, as in params.lr=0.1,0.01, not {text[:80]!r}")
    values, depth = [""], 0
    for piece in _PIECE.findall(listed):
        depth += (piece in ("[", "{")) - (piece in ("]", "}"))
        if piece == "," and depth == 0:
            values.append("")
        else:
            values[-1] += piece
    values = [value.strip() for value in values]
    if depth:
        raise InvalidInput(f"--sweep {text[:80]!r}: its brackets do not match")
    if not all(values):
        raise InvalidInput(f'--sweep {text[:80]!r}: a value is missing; write "" for empty text')
    if _is_verbatim(field := field.strip()):
        values = [
            value[1:-1] if re.fullmatch(r"""(["']).*\1""", value) else value for value in values
        ]
    return field, values


def _written(field: str, values: Iterable[Any]) -> list[str]:
    if isinstance(values, str | Mapping) or not isinstance(values, Iterable):
        raise InvalidInput(f"the sweep needs a list of values for {field}")
    try:
        return [
            value
            if isinstance(value, str) and _is_verbatim(field)
            else json.dumps(value, ensure_ascii=False, allow_nan=False, default=_plain)
            for value in values
        ]
    except ValueError as error:
        raise InvalidInput(f"{field}: {error}") from None


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays.
        return value.tolist()
    raise ValueError(f"a {type(value).__name__} cannot be sent; use JSON's types")


def _is_verbatim(field: str) -> bool:
    """Whether `--set` takes the field's value as it is written, quotes and all."""
    return field.startswith(("env.", "labels."))
