"""What in a new AsyncAPI document would break a program written against an older one.

Whatever the program sent must still be accepted, and whatever it is sent must still be what it
expects. Fields may be added, and so may the members of an open union: the events of a log.
"""

import math
from collections.abc import Iterator

from generate_schemas.structs import Schema

_LOWER = ("minimum", "exclusiveMinimum", "minLength", "minItems")
_UPPER = ("maximum", "exclusiveMaximum", "maxLength", "maxItems")


def breaks(old: Schema, new: Schema) -> list[str]:
    found = []
    for name, channel in old["channels"].items():
        now = new["channels"].get(name)
        if now is None or now["address"] != channel["address"]:
            found.append(f"{name}: its subject is gone or has changed")
            continue
        is_sent = old["operations"].get(name, {}).get("action") == "receive"
        comparison = _Comparison(old, new, is_sent)
        for kind, message in channel["messages"].items():
            if kind not in now["messages"]:
                found.append(f"{name}: {kind} is gone")
            else:
                payload = now["messages"][kind]["payload"]
                found += comparison.compare(message["payload"], payload, f"{name}: {kind}")
    return found


class _Comparison:
    """`is_sent` says that the program writes these messages; otherwise it reads them."""

    def __init__(self, old: Schema, new: Schema, is_sent: bool) -> None:
        self._old, self._new, self._is_sent = old, new, is_sent

    def compare(self, old: Schema, new: Schema, where: str) -> Iterator[str]:
        before, after = _options(old, self._old), _options(new, self._new)
        writer, reader = (before, after) if self._is_sent else (after, before)
        if old.get("x-open"):
            yield from (f"{where}: {kind} is gone" for kind in before.keys() - after.keys())
        elif "any" not in reader:
            yield from (f"{where}: one side lacks {kind}" for kind in writer.keys() - reader.keys())
        for kind in sorted(before.keys() & after.keys()):
            inner = f"{where}[{kind}]" if old.get("x-open") else where
            yield from self._same_kind(before[kind], after[kind], inner)

    def _same_kind(self, old: Schema, new: Schema, where: str) -> Iterator[str]:
        writer, reader = (old, new) if self._is_sent else (new, old)
        for key in _LOWER:
            if writer.get(key, -math.inf) < reader.get(key, -math.inf):
                yield f"{where}: its {key} has changed"
        for key in _UPPER:
            if writer.get(key, math.inf) > reader.get(key, math.inf):
                yield f"{where}: its {key} has changed"
        for key in ("pattern", "contentEncoding", "propertyNames"):
            if key in reader and _bare(writer.get(key)) != _bare(reader[key]):
                yield f"{where}: its {key} has changed"
        if "enum" in reader and not set(writer.get("enum", [None])) <= set(reader["enum"]):
            yield f"{where}: its values have changed"
        for name in sorted(set(reader.get("required", ())) - set(writer.get("required", ()))):
            yield f"{where}.{name}: only one side requires it"
        for name, field in old.get("properties", {}).items():
            if (now := new.get("properties", {}).get(name)) is None:
                yield f"{where}.{name}: it is gone"
                continue
            if "default" in field and now.get("default", field["default"]) != field["default"]:
                yield f"{where}.{name}: its default has changed"
            yield from self.compare(field, now, f"{where}.{name}")
        for key in ("items", "additionalProperties"):
            for one, other in zip(_listed(old.get(key)), _listed(new.get(key)), strict=False):
                yield from self.compare(one, other, f"{where}[]")


def _options(schema: Schema, document: Schema) -> dict[str, Schema]:
    """A schema's alternatives, by their tag or else their JSON type."""
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _options(document["components"]["schemas"][name], document)
    if "anyOf" in schema:
        return {k: v for one in schema["anyOf"] for k, v in _options(one, document).items()}
    if tag := schema.get("properties", {}).get("type", {}).get("enum"):
        return {tag[0]: schema}
    return {schema.get("type", "string" if "enum" in schema else "any"): schema}


def _listed(value: object) -> list[Schema]:
    if isinstance(value, dict):
        return [value]
    return value if isinstance(value, list) else []


def _bare(value: object) -> object:
    return value.get("pattern") if isinstance(value, dict) else value
