"""JSON Schema for structs, in draft 7, which AsyncAPI builds on."""

import inspect
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect as types

Schema = dict[str, Any]


class StructSchemas(NamedTuple):
    refs: dict[type, Schema]
    definitions: dict[str, Schema]


def describe(roots: Iterable[type], template: str, *, written: bool = False) -> StructSchemas:
    """With `written`, as people may write them: quantities as text too, and no unknown field."""
    structs = _reachable(roots)
    refs, definitions = msgspec.json.schema_components(list(structs), ref_template=template)
    prefix = template.partition("{")[0]
    for (cls, struct), ref in zip(structs.items(), refs, strict=True):
        definition = definitions[ref["$ref"].removeprefix(prefix)]
        comments = _comments(cls)
        for field in struct.fields:
            fields = definition["properties"]
            if written and _has_unit(field.type):
                plain = fields[field.encode_name]
                default = {"default": plain.pop("default")} if "default" in plain else {}
                fields[field.encode_name] = {"anyOf": [plain, {"type": "string"}], **default}
            if field.name in comments:
                fields[field.encode_name]["description"] = comments[field.name]
        if written:
            definition["additionalProperties"] = False
    return StructSchemas(dict(zip(structs, refs, strict=True)), _draft_7(definitions))


def _reachable(roots: Iterable[type]) -> dict[type, types.StructType]:
    found: dict[type, types.StructType] = {}
    pending: list[Any] = list(types.multi_type_info(list(roots)))
    while pending:
        kind = pending.pop(0)
        if isinstance(kind, types.StructType):
            if kind.cls in found:
                continue
            found[kind.cls] = kind
        if isinstance(kind, types.Type | types.Field):
            pending += msgspec.structs.astuple(kind)
        elif isinstance(kind, tuple):
            pending += kind
    return found


def _has_unit(kind: types.Type) -> bool:
    options = kind.types if isinstance(kind, types.UnionType) else (kind,)
    return any(isinstance(one, types.Metadata) and "unit" in (one.extra or {}) for one in options)


def _comments(cls: type) -> dict[str, str]:
    """The `#:` comments above a struct's fields."""
    found = re.findall(r"((?:^    #: .*\n)+)    (\w+):", inspect.getsource(cls), re.MULTILINE)
    return {name: " ".join(text.replace("#:", "").split()) for text, name in found}


def _draft_7(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_draft_7(item) for item in value]
    if not isinstance(value, dict):
        return value
    schema = {key: _draft_7(item) for key, item in value.items() if key != "discriminator"}
    if "prefixItems" in schema:
        schema["items"] = schema.pop("prefixItems")
    return schema
