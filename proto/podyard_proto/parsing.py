"""From what people write to structs, with errors in the writer's own terms.

Messages between services are decoded by msgspec alone. Job specs and settings come from people,
so here unknown fields are refused, and durations, sizes and choices may be spelt in several ways.
"""

import difflib
import math
import re
from collections.abc import Hashable, Iterable
from functools import cache
from typing import Any, TypeVar, cast

import msgspec
from msgspec import inspect as types

T = TypeVar("T")

_NUMBER = r"(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?"
_SECONDS = {
    spelling: factor
    for spellings, factor in {
        "ms msec millisecond milliseconds": 0.001,
        "s sec secs second seconds": 1.0,
        "m min mins minute minutes": 60.0,
        "h hr hrs hour hours": 3600.0,
        "d day days": 86400.0,
        "w week weeks": 604800.0,
    }.items()
    for spelling in spellings.split()
}
# Memory is sold in powers of two, so GB and GiB mean the same here.
_GIGABYTES = {
    prefix + suffix: 1024.0**power
    for prefix, power in {"k": -2, "m": -1, "g": 0, "t": 1}.items()
    for suffix in ("", "b", "i", "ib")
}


class InvalidInput(ValueError):
    """Something a person wrote cannot be used. The message says what, and is fit to show them."""


def parse_duration(value: float | str) -> float:
    """Seconds, from a number or from text such as "90s", "10m", "1h30m" or "01:30:00"."""
    # Slurm's form. With two parts it could be hours or minutes, so that is refused.
    if clock := re.fullmatch(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)", str(value).strip()):
        value = "{}d{}h{}m{}s".format(*clock.groups("0"))
    return _quantity(value, _SECONDS, "a duration, such as 90, '90s', '10m' or '1h30m'")


def parse_gigabytes(value: float | str) -> float:
    return _quantity(value, _GIGABYTES, "a size, such as 32, '32GB' or '512MB'")


def format_duration(seconds: float) -> str:
    """At most two units, in a form that `parse_duration` reads."""
    if seconds < 9.95:
        return f"{round(seconds, 1):g}s"
    whole = round(seconds)
    for large, size, small, part in (
        ("d", 86400, "h", 3600),
        ("h", 3600, "m", 60),
        ("m", 60, "s", 1),
    ):
        if whole >= size:
            rest = whole % size // part
            return f"{whole // size}{large}" + (f"{rest}{small}" if rest else "")
    return f"{whole}s"


def suggest(word: str, known: Iterable[str]) -> str:
    """The tail of an error message: the likely word, else all of them."""
    choices = sorted(known)
    if close := difflib.get_close_matches(word.lower(), choices, n=1):
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(choices) if choices else "there are none"


def parse(kind: type[T], data: object) -> T:
    """Check decoded TOML, YAML or JSON against a struct. Raises `InvalidInput`."""
    try:
        return _convert(_tidy(_describe(cast(Hashable, kind)), data, ""), kind, "")
    except RecursionError:
        raise InvalidInput("the values are nested too deeply") from None


def _convert(value: object, kind: type[T], path: str) -> T:
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        cause, _, where = str(error).partition(" - at ")
        where = (path + re.sub(r"[`$]", "", where)).lstrip(".")
        raise InvalidInput(f"{where}: {cause}" if where else cause) from None


def _entry(kind: types.Type, value: Any, path: str) -> Any:
    """One value of a table. It is checked here, since msgspec would not name its key."""
    value = _tidy(kind, value, path)
    if isinstance(kind, types.StructType):
        _convert(value, kind.cls, path)
    return value


def _quantity(value: float | str, units: dict[str, float], expected: str) -> float:
    text = str(value).strip().lower()
    amount = math.nan
    if len(text) > 64:
        pass
    elif re.fullmatch(_NUMBER, text):
        amount = float(text)
    elif re.fullmatch(rf"(?:{_NUMBER}\s*[a-z]++\s*)+", text):
        terms = re.findall(rf"({_NUMBER})\s*([a-z]+)", text)
        amount = sum(float(number) * units.get(unit, math.nan) for number, unit in terms)
    if not math.isfinite(amount):
        raise InvalidInput(f"{str(value)[:80]!r} is not {expected}")
    return amount


@cache
def _describe(kind: Hashable) -> types.Type:
    return types.type_info(kind)


def _tidy(kind: types.Type, value: Any, path: str) -> Any:
    """Rewrite the spellings that we accept, and refuse what msgspec would explain poorly."""
    match kind, value:
        case _, None:
            return None
        case types.UnionType(types=(only, types.NoneType())), _:
            return _tidy(only, value, path)
        case types.Metadata(extra={"unit": unit}), str():
            try:
                return parse_duration(value) if unit == "seconds" else parse_gigabytes(value)
            except InvalidInput as error:
                raise InvalidInput(f"{path}: {error}") from None
        case types.Metadata(type=types.StrType(pattern=str(pattern))), str():
            if (kind.extra_json_schema or {}).get("description", "").startswith("a shape"):
                value = re.sub(r"\s*[xX*\u00d7]\s*", "x", value.strip())
            if not re.search(pattern, value):
                rule = (kind.extra_json_schema or {}).get("description", pattern)
                shown = "its value" if path.startswith("env.") else repr(value[:80])  # A secret.
                raise InvalidInput(f"{path}: {shown} is not allowed: use {rule}")
        case types.Metadata(), _:
            return _tidy(kind.type, value, path)
        case types.LiteralType(), str():
            choice = value.strip().lower().replace("-", "_")
            if choice not in kind.values:
                hint = suggest(value, map(str, kind.values))
                raise InvalidInput(f"{path}: unknown value {value[:80]!r}; {hint}")
            return choice
        case types.StructType(), dict():
            return _tidy_fields(kind, value, path)
        case types.DictType(), dict():
            return {
                _tidy(kind.key_type, key, path): _entry(kind.value_type, item, f"{path}.{key}")
                for key, item in value.items()
            }
        case types.ListType() | types.VarTupleType(), list() | tuple():
            return [_tidy(kind.item_type, item, f"{path}[{i}]") for i, item in enumerate(value)]
        case types.IntType(), float() if value.is_integer():
            return int(value)  # `steps = 1e4`
        case types.IntType() | types.FloatType() | types.BoolType(), str():
            if re.fullmatch(rf"[-+]?{_NUMBER}|true|false", value[:80].lower()):
                raise InvalidInput(f"{path}: {value[:80]!r} is text; write it without quotes")
    return value


def _tidy_fields(kind: types.StructType, table: dict[Any, Any], path: str) -> dict[str, Any]:
    fields = {field.encode_name: field.type for field in kind.fields}
    prefix = f"{path}." if path else ""
    for key in table:
        if key not in fields and key != kind.tag_field:
            raise InvalidInput(
                f"unknown field {prefix + str(key)[:80]!r}; {_hint(str(key), fields)}"
            )
    return {key: _tidy(fields[key], table[key], prefix + key) for key in table if key in fields}


def _hint(key: str, fields: dict[str, types.Type]) -> str:
    for name, kind in fields.items():
        inner = kind.types[0] if isinstance(kind, types.UnionType) else kind
        if isinstance(inner, types.StructType) and any(f.name == key for f in inner.fields):
            return f"did you mean '{name}.{key}'?"
    return suggest(key, fields)
