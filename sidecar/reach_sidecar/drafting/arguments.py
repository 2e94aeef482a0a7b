"""An operation's path, query, headers and body as one tool's arguments, the way that the sidecar reads a request."""

import re
from collections.abc import Mapping
from typing import Any

from reach_sidecar.drafting import names
from reach_sidecar.drafting.schemas import SCALARS, Schemas, branches_of, is_nullable, is_writable, notes_of, types_of
from reach_sidecar.protocols.values import Json, mapping, string

_SECRET = re.compile(r"(x_)?((access|auth|api|private)_?)?token|(x_)?api_?key|authorization")
# These differ between a call and its retry, or say nothing about the call.
_PLUMBING = re.compile(r"accept.*|content_.*|user_agent|cookie|.*(idempotency|request_id|correlation|trace).*")
_LINKABLE = re.compile(r"[^.\[\]]+")


def _carrier(media_type: str) -> str:
    kind = media_type.partition(";")[0].strip().lower()
    if kind in ("application/x-www-form-urlencoded", "multipart/form-data"):
        return "form"
    return found[1] if (found := re.search(r"[/+](json|xml)$", kind)) else "raw"


def _is_scalar(schema: Json) -> bool:
    kinds = types_of(schema)
    return "anyOf" not in schema and (all(kind in SCALARS for kind in kinds) if kinds else "enum" in schema)


def _as_text(schema: Json, commas: bool = True) -> Json:
    """What can be checked of a value that travels as text, which the sidecar reads as scalars and lists of them."""
    if _is_scalar(schema):
        return schema
    if "array" not in types_of(schema) or not _is_scalar(items := mapping(schema.get("items"))):
        return notes_of(schema)
    # A lone value is split at its commas, which is right only if no item can hold one.
    whole = "string" not in types_of(items) or not any("," in str(choice) for choice in items.get("enum", ","))
    if commas and whole:
        return schema
    return {"type": ["array", "string"], "items": items} | notes_of(schema)


def _as_json_or_text(schema: Json) -> Json:
    if (as_text := _as_text(schema)) is schema or not types_of(schema) or "anyOf" in schema:
        return as_text
    return schema | {"type": list(dict.fromkeys([*types_of(schema), "string"]))}


class Arguments:
    def __init__(self, schemas: Schemas, secrets: set[tuple[str, str]]) -> None:
        self._schemas, self._whole, self._secrets = schemas, schemas.references.whole, secrets
        self._properties: Json = {}
        self._required: list[str] = []
        self._unless_text: list[str] = []
        self.link: dict[str, str] = {}
        self.comments: list[str] = []
        # The kinds of body that it takes: json, form, xml or raw.
        self.carriers: set[str] = set()

    def schema(self) -> Json:
        found: Json = {"type": "object"} | ({"required": self._required} if self._required else {})
        if self._unless_text:
            found |= {"if": {"required": ["body"]}, "else": {"required": self._unless_text}}
        return found | {"properties": self._properties}

    def _add(self, place: str, name: str, schema: Json) -> str:
        """Returns the argument's name, which is another if its own is taken."""
        own = name
        if place == "headers" or name in self._properties:
            own = names.snake_case(name) or "value"
            own = names.unique(f"{place}_{own}" if {own, name} & {*self._properties, "body"} else own, self._properties)
            self.link[own] = f"{place}.{name.lower() if place == 'headers' else name}"
        self._properties[own] = schema
        return own

    def _is_secret(self, place: str, name: str) -> bool:
        if secret := (place, name.lower()) in self._secrets or bool(_SECRET.fullmatch(names.snake_case(name))):
            self.comments.append(f"{name} looks like a credential, so it is not among the parameters.")
        return secret

    def _converted(self, parameter: Json) -> Json:
        # Swagger 2.0 has the schema's keys on the parameter itself.
        own = {key: value for key, value in parameter.items() if key != "required"}
        words = {key: parameter[key] for key in ("description", "example") if key in parameter}
        schema = {"allOf": [parameter["schema"]]} | words if "schema" in parameter else own
        found: Json = self._schemas.described({"properties": {"it": schema}})["properties"]["it"]
        style = parameter.get("collectionFormat") or parameter.get("style") or "form"
        if parameter.get("allowEmptyValue") or style in ("label", "matrix"):
            return notes_of(found)
        return _as_text(found, commas=style in ("form", "simple", "csv", "multi"))

    def add_path(self, variables: Mapping[str, Json]) -> None:
        for name, parameter in variables.items():
            self._required.append(self._add("path", name, self._converted(parameter)))

    def add_query(self, parameters: list[Json]) -> None:
        fields = {each["name"]: each for each in parameters if not self._is_secret("query", each["name"])}
        found = {name: self._converted(parameter) for name, parameter in fields.items()}
        required = [name for name, parameter in fields.items() if parameter.get("required") is True]
        found, required = self._unbracketed(found, required)
        for name, schema in found.items():
            own = self._add("query", name, schema)
            self._required += [own] * (name in required)

    def add_headers(self, parameters: list[Json]) -> None:
        """None is required, since the agent's code may add it to what the model asked for."""
        for parameter in parameters:
            name = parameter["name"]
            wanted = _LINKABLE.fullmatch(name) and not _PLUMBING.fullmatch(names.snake_case(name))
            if wanted and not self._is_secret("header", name):
                self._add("headers", name, self._converted(parameter))

    def _unbracketed(self, fields: Json, required: list[str]) -> tuple[Json, list[str]]:
        """In a query or a form, `ids[]` is the list `ids` and `page[size]` is in the object `page`."""
        found: Json = {}
        for name, schema in fields.items():
            root = nested[1] if (nested := re.fullmatch(r"([^\[\]]+)(\[[^\[\]]*\])+", name)) else name
            if root in found and root in fields:
                self.carriers.add("raw")
            found[root] = {} if root in found else schema if root == name else notes_of(schema)
        # An empty list leaves no trace, and an object may be spread over fields of other names.
        sure = [name for name in required if _is_scalar(mapping(found.get(name))) and "default" not in found[name]]
        return found, sure

    def add_body(self, body: Json) -> None:
        content = {media_type: mapping(media) for media_type, media in mapping(body.get("content")).items()}
        self.carriers |= (carriers := set(map(_carrier, content)))
        readable = {kind: media for kind, media in content.items() if _carrier(kind) in ("json", "form")}
        sources = [self._whole(media.get("schema")) for media in readable.values()]
        if not content:
            return
        textual = bool(carriers & {"xml", "raw"})
        required = body.get("required") is True and not any(map(is_nullable, sources))
        if not (sources and all(map(self._is_flat, sources))):
            self._add_whole(sources, required and carriers == {"json"}, carriers)
            return
        encodings = {name: mapping(how) for m in readable.values() for name, how in mapping(m.get("encoding")).items()}
        fields, needed = self._fields(sources, carriers, encodings)
        if any(name in self._properties and not _LINKABLE.fullmatch(name) for name in fields):
            self._add_whole(sources, False, carriers)
            return
        if textual:
            self._free_the_name_body()
            self._properties["body"] = {}
        own = {name: self._add("body", name, schema) for name, schema in fields.items()}
        if required:
            (self._unless_text if textual else self._required).extend(own[name] for name in needed if name in own)
        if textual:
            del self._properties["body"]
            self._properties["body"] = {"description": "The whole body, if it is neither JSON nor a form."}

    def _is_flat(self, schema: Json) -> bool:
        """Whether it is an object whose fields are known by name."""
        brings_fields = any(self._whole(branch).keys() - {"required", "title"} for branch in branches_of(schema))
        is_object = types_of(schema) in ([], ["object"]) and bool(mapping(schema.get("properties")))
        return is_object and not brings_fields and not schema.get("additionalProperties")

    def _fields(self, sources: list[Json], carriers: set[str], encodings: Json) -> tuple[Json, list[str]]:
        """What holds whichever of its media types is sent."""
        shapes = [self._schemas.described(source) for source in sources]
        fields: Json = {}
        for name, schema in (pair for shape in shapes for pair in mapping(shape.get("properties")).items()):
            fields[name] = schema if fields.get(name, schema) == schema else notes_of(schema)
        needed = [n for n in shapes[0].get("required", ()) if all(n in shape.get("required", ()) for shape in shapes)]
        if "form" not in carriers:
            return fields, needed
        for name, schema in fields.items():
            commas = mapping(encodings.get(name)).get("style") in (None, "form", "csv", "multi")
            fields[name] = _as_json_or_text(schema) if "json" in carriers and commas else _as_text(schema, commas)
        return self._unbracketed({name: each for name, each in fields.items() if not self._is_secret("", name)}, needed)

    def _free_the_name_body(self) -> None:
        """From the query. A path's variable never has it."""
        if "body" in self._properties:
            moved = self._add("query", "body", self._properties["body"])
            self._required = [moved if name == "body" else name for name in self._required]
            del self._properties["body"]

    def _add_whole(self, sources: list[Json], required: bool, carriers: set[str]) -> None:
        self._free_the_name_body()
        schema: Any = {}
        if sources and "form" not in carriers and all(source == sources[0] for source in sources):
            schema = self._schemas.described({"properties": {"body": sources[0]}})["properties"]["body"]
        if carriers & {"xml", "raw"} and schema:
            schema = {"anyOf": [schema, {"type": "string"}]}
        self._properties["body"] = schema or {"description": "The whole body."}
        self.link["body"] = "body"
        # A body of null reads as none at all.
        self._required += ["body"] * (required and bool(types_of(schema)) and "null" not in types_of(schema))


def usable(parameters: list[Json], place: str) -> list[Json]:
    return [
        each
        for each in parameters
        if each.get("in") == place and is_writable(each.get("name")) and string(each["name"])
    ]
