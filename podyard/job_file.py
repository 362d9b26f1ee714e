"""From a job file, or a dict like one, to a checked `JobSpec` with absolute paths."""

import datetime
import json
import math
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from podyard import bundles
from podyard_proto.base import NAME_PATTERN
from podyard_proto.job import JobSpec
from podyard_proto.parsing import InvalidInput, parse
from podyard_shared.documents import read_document, read_value

JobSource = JobSpec | Mapping[str, Any] | str | os.PathLike[str]

#: Here `8` and `true` are text, as they were written.
TEXT_FIELDS = ("name", "queue", "workdir", "command", "env", "labels", "after")
TABLES = ("resources", "elastic", "checkpoint")


def load_job(
    source: JobSource, params: Mapping[str, Any] | None = None, overrides: Iterable[str] = ()
) -> JobSpec:
    """Paths are relative to the job file, else to the current folder, as is the default `workdir`.

    Each override is as for `--set`, such as "params.learning_rate=3e-4".
    """
    if isinstance(source, JobSpec):
        source = msgspec.to_builtins(source, enc_hook=lambda value: _json_value(value, "params"))
    if isinstance(source, Mapping):
        return _check(source, Path.cwd(), None, params, overrides)
    path = Path(source).expanduser()
    document = read_document(path, verbatim=TEXT_FIELDS)
    folder = path.parent.resolve()
    name = folder.name if path.stem == "job" else path.stem
    try:
        return _check(document, folder, name, params, overrides)
    except InvalidInput as error:
        raise InvalidInput(f"{path}: {error}") from None


def files_of(spec: JobSpec) -> tuple[bundles.ShippedFile, ...]:
    """What a loaded job ships: its `workdir`, less its own checkpoints."""
    saving = spec.checkpoint
    paths = filter(None, (saving.dir, saving.resume_from, saving.init_from))
    return bundles.scan(Path(spec.workdir or "."), [Path(path).resolve() for path in paths])


def is_bare_name(source: str) -> bool:
    """Whether a `resume_from` or `init_from` is a single word, and so not a path or URL."""
    return bool(re.match(NAME_PATTERN, source))


def _check(
    fields: Mapping[str, Any],
    folder: Path,
    name: str | None,
    params: Mapping[str, Any] | None,
    overrides: Iterable[str],
) -> JobSpec:
    document = _json_value(fields, "")
    for key, value in (params or {}).items():
        _set(document, ["params", key], value)
    for override in overrides:
        key, equals, text = override.partition("=")
        keys = key.strip().split(".")
        if not equals or not all(keys):
            raise InvalidInput(f"--set takes FIELD=VALUE, as in params.x=1, not {override!r}")
        verbatim = keys[0] in ("env", "labels") and len(keys) > 1
        _set(document, keys, text if verbatim else read_value(text, keys[0] in TEXT_FIELDS))
    document = _without_blanks(_json_value(document, ""))

    if isinstance(command := document.get("command"), str):
        document["command"] = _split(command)
    elif isinstance(command, list):
        document["command"] = [_text(word) for word in command]
    for table in ("env", "labels"):
        if isinstance(document.get(table), dict):
            document[table] = {key: _text(value) for key, value in document[table].items()}
    spec = parse(JobSpec, _with_requirement_files(document))

    if "name" not in document:
        name = name or Path((spec.command or [spec.program or ""])[0]).name.partition(":")[0]
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-")[:63]
        spec = msgspec.structs.replace(spec, name=name or spec.name)
    saving = spec.checkpoint
    return msgspec.structs.replace(
        spec,
        workdir=spec.workdir if spec.bundle else _absolute(spec.workdir or ".", folder),
        checkpoint=msgspec.structs.replace(
            saving,
            dir=saving.dir and _absolute(saving.dir, folder),
            resume_from=saving.resume_from and _source(saving.resume_from, folder),
            init_from=saving.init_from and _source(saving.init_from, folder),
        ),
    )


def _set(document: dict[str, Any], keys: list[str], value: object) -> None:
    for depth, key in enumerate(keys[:-1], 1):
        if document.get(key) is None:
            document[key] = {}
        document = document[key]
        if not isinstance(document, dict):
            raise InvalidInput(f"cannot set {'.'.join(keys)}: {'.'.join(keys[:depth])} is no table")
    document[keys[-1]] = value


def _with_requirement_files(document: dict[str, Any]) -> dict[str, Any]:
    """Moves each `-r FILE` out of `requirements`, which on the bus holds only packages."""
    listed, files = document.get("requirements"), document.get("requirement_files", [])
    if not (isinstance(listed, list) and isinstance(files, list)):
        return document
    packages, words = [], iter(listed)
    for word in words:
        if option := re.fullmatch(r"(?:-r|--requirement)[\s=]*(.*)", str(word).strip()):
            files = [*files, option[1] or next(words, "")]
        else:
            packages.append(word)
    return document | {"requirements": packages, "requirement_files": files}


def _without_blanks(document: dict[str, Any]) -> dict[str, Any]:
    """A field that is null takes its default. Inside `params`, null is a value like any other."""
    return {
        key: _without_blanks(value) if key in TABLES and isinstance(value, dict) else value
        for key, value in document.items()
        if value is not None
    }


def _json_value(value: Any, path: str) -> Any:
    """A copy of a value in JSON's types. An infinity is refused, since JSON would make it null."""
    match value:
        case float() if not math.isfinite(value):
            raise InvalidInput(f'{path}: {value} cannot be sent; pass the text "{value}" instead')
        case float():
            return float(value)
        case None | bool() | int():
            return value
        case str():
            if re.search("[\ud800-\udfff]", value):
                raise InvalidInput(f"{path}: {value[:80]!r} is not valid Unicode")
            return str(value)
        case Mapping():
            if odd := [key for key in value if not isinstance(key, str)]:
                raise InvalidInput(f"{path}: the key {odd[0]!r} is not text")
            prefix = f"{path}." if path else ""
            return {key: _json_value(item, prefix + key) for key, item in value.items()}
        case list() | tuple():
            return [_json_value(item, f"{path}[{i}]") for i, item in enumerate(value)]
        case datetime.date() | datetime.time():
            return value.isoformat()
        case os.PathLike():
            return os.fspath(value)
    if hasattr(value, "tolist"):  # NumPy's numbers and arrays, as a sweep often has.
        return _json_value(value.tolist(), path)
    raise InvalidInput(f"{path}: a {type(value).__name__} cannot be sent; use JSON's types")


def _text(value: object) -> object:
    return json.dumps(value) if isinstance(value, int | float) else value


def _split(command: str) -> list[str]:
    if re.search(r"[|&;<>$`*\n]", command.strip()):
        raise InvalidInput('command: no shell runs it; write a list, such as ["sh", "-c", "..."]')
    try:
        return shlex.split(command)
    except ValueError as error:
        raise InvalidInput(f"command: {error}") from None


def _absolute(path: str, folder: Path) -> str:
    return path if "://" in path else os.path.abspath(folder / os.path.expanduser(path))


def _source(source: str, folder: Path) -> str:
    """A `resume_from` or `init_from` as an absolute path, unless it is a word and no folder.

    Such a word is a job id or a mistake, and the client finds out which.
    """
    is_word = is_bare_name(source) and not (folder / source).exists()
    return source if is_word else _absolute(source, folder)
