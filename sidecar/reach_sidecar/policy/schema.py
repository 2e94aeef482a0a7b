"""The policy's JSON Schema, for editors, made from the same types that check it."""

from typing import Any

import msgspec

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.policy.spec import PolicySpec, RouteSpec, ToolSpec
from reach_sidecar.policy.typed import fields_of
from reach_sidecar.settings import Section

# A key with nothing under it stands for an empty one.
_MAPPING, _LIST = ["object", "null"], ["array", "null"]


def _describe(info: Any) -> dict[str, Any]:
    inspect = msgspec.inspect
    match info:
        case inspect.Metadata():
            return _describe(info.type) | (info.extra_json_schema or {})
        case inspect.StructType() if issubclass(info.cls, Section):
            return section_schema(info.cls)
        case inspect.UnionType():
            return {"anyOf": [_describe(option) for option in info.types]}
        case inspect.DictType():
            return {"type": _MAPPING, "additionalProperties": _describe(info.value_type)}
        case inspect.ListType() | inspect.VarTupleType():
            item = _describe(info.item_type)
            return {"anyOf": [{"type": _LIST, "items": item}, item]}
        case inspect.LiteralType():
            return {"enum": list(info.values)}
        case inspect.CustomType():
            return dict(getattr(info.cls, "json_schema", {}))
        case inspect.IntType() | inspect.FloatType():
            bounds = {"minimum": info.ge, "maximum": info.le, "exclusiveMinimum": info.gt}
            kind = "integer" if isinstance(info, inspect.IntType) else "number"
            return {"type": kind} | {key: bound for key, bound in bounds.items() if bound is not None}
        case inspect.StrType():
            return {"type": "string"} | ({"pattern": info.pattern} if info.pattern else {})
    return {inspect.BoolType: {"type": "boolean"}, inspect.NoneType: {"type": "null"}}.get(type(info), {})


def section_schema(section: type[Section], **given: Any) -> dict[str, Any]:
    fields = fields_of(section)
    return {
        "type": "object" if any(field.required for field in fields.values()) else _MAPPING,
        "properties": {
            key: given.get(key) or _describe(msgspec.inspect.type_info(field.type)) for key, field in fields.items()
        },
        "required": [key for key, field in fields.items() if field.required],
        "additionalProperties": False,
    }


def policy_schema(catalogue: Catalogue) -> dict[str, Any]:
    # A level may give only some of a plugin's settings, so none is required.
    plugins = {
        name: {
            "description": plugin.doc.partition("\n")[0],
            "anyOf": [{"type": "boolean"}, section_schema(plugin.settings) | {"type": "object", "required": []}],
        }
        for name, plugin in catalogue.items()
    }
    shared = {"$ref": "#/$defs/plugins"}
    routes = {"type": _LIST, "items": section_schema(RouteSpec, plugins=shared)}
    tool = section_schema(ToolSpec, plugins=shared)
    for key, plugin in catalogue.by_key.items():
        one = section_schema(plugin.settings)["properties"].get(key)
        tool["properties"][key] = one or {"$ref": f"#/$defs/plugins/properties/{plugin.name}"}
    tools = {"type": _MAPPING, "additionalProperties": tool}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "Agent-Reach policy",
        **section_schema(PolicySpec, plugins=shared, routes=routes, tools=tools),
        "patternProperties": {"^x-": {}},
        "$defs": {"plugins": {"type": _MAPPING, "properties": plugins, "additionalProperties": False}},
    }
