"""A draft from Swagger 2.0, OpenAPI 3.0 or OpenAPI 3.1."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple
from urllib.parse import urljoin, urlsplit

from reach_sidecar import limits
from reach_sidecar.drafting import names, paths, schemas, servers
from reach_sidecar.drafting.arguments import Arguments, usable
from reach_sidecar.drafting.draft import Draft, DraftError, RouteDraft, ToolDraft
from reach_sidecar.drafting.references import References
from reach_sidecar.protocols.values import Json, mapping, objects, string

_METHODS = ("get", "put", "post", "delete", "patch", "head", "options", "trace", "query")
_ABOUT_CREDENTIALS = (
    "To keep its keys out of the agent, keep those of these that you use. Writes that are none of the tools below are "
    "then refused."
)


class _Operation(NamedTuple):
    method: str
    path: str
    item: Json
    own: Json

    def __str__(self) -> str:
        return f"{self.method} {self.path[:200]}"


class _Drafted(NamedTuple):
    operation: _Operation
    tool: ToolDraft
    # Whether the sidecar can read every body that it takes.
    readable: bool


def from_openapi(document: Any, upstream: str | None) -> Draft:
    version = str(mapping(document).get("openapi") or mapping(document).get("swagger"))
    if not version.startswith(("2", "3")):
        raise DraftError("this is not Swagger 2.0 or OpenAPI 3: it has no `swagger: 2.0` or `openapi: 3.x` at its top")
    return _Drafter(document).draft(upstream)


class _Drafter:
    def __init__(self, document: Json) -> None:
        self._document, self._references = document, References(document)
        self._whole = self._references.whole
        self._title = schemas.brief(mapping(document.get("info")).get("title"), 100)
        self._draft = Draft(f"the description of {self._title or 'an API'}")
        schemes = document.get("securityDefinitions") or mapping(document.get("components")).get("securitySchemes")
        self._schemes = [self._whole(scheme) for scheme in mapping(schemes).values()]

    def draft(self, upstream: str | None) -> Draft:
        self._main = self._main_route(upstream)
        if not (operations := list(self._operations())):
            raise DraftError("; ".join(["the document has no operation under `paths`", *self._draft.warnings[:1]]))
        # So that the whole stays within what a policy may hold.
        self._most = min(schemas.MOST_PARTS, limits.POLICY_VALUES // 20 // len(operations))
        alike: dict[tuple[str | None, str, str], list[_Drafted]] = defaultdict(list)
        for operation in operations:
            try:
                path, route = paths.read(operation.method, operation.path), self._route(operation)
            except ValueError as error:
                self._draft.warn(f"{operation} is left out, since a policy cannot express it ({error})")
            else:
                key = (route.name, operation.method, path.endpoint.pattern.pattern.lower())
                alike[key].append(self._tool(operation, path, route))
        for group in alike.values():
            self._tell_apart(group)
        for route in self._draft.routes.values():
            if found := servers.credentials(route.name, self._schemes):
                route.suggestions[_ABOUT_CREDENTIALS] = {"plugins": {"credentials": found}}
        return self._draft

    def _main_route(self, upstream: str | None) -> RouteDraft:
        urls = servers.urls(self._document) or [url for each in self._operations() for url in self._urls(each)][:1]
        whole = list(filter(servers.is_whole, urls))
        try:
            base = urlsplit((whole or urls or [""])[0]).path.rstrip("/")
            if not (url := upstream or next(iter(whole), None)):
                said = f"gives its server only as {urls[0][:200]}" if urls else "names no server"
                example = "https://HOST" + (base if base.startswith("/") else "")
                raise DraftError(f"the document {said}; give the API's address, as in --upstream {example}")
            route = self._draft.route(names.for_host(url, "api"), "http", url)
        except ValueError as error:
            raise DraftError(f"{'--upstream' if upstream else 'its server'} cannot be used: {error}") from None
        if upstream and base.startswith("/") and not urlsplit(route.upstream).path:
            self._draft.warn(f"the document has its paths below {base}; if yours are too, add that to the upstream")
        if not upstream and whole[1:]:
            route.suggestions[f"The document also names {', '.join(whole[1:6])}."] = None
        return route

    def _urls(self, operation: _Operation) -> list[str]:
        return servers.urls(operation.own) or servers.urls(operation.item)

    def _route(self, operation: _Operation) -> RouteDraft:
        urls = self._urls(operation)
        if not urls or {*urls} & {*servers.urls(self._document)}:
            return self._main
        if not servers.is_whole(url := urljoin(self._main.upstream + "/", urls[0])):
            raise ValueError("its own server is not an http or https URL")
        return self._draft.route(names.for_host(url, "api"), "http", url)

    def _operations(self) -> Iterator[_Operation]:
        for path, node in (mapping(self._document.get("paths")) | mapping(self._document.get("x-ms-paths"))).items():
            if path.startswith("x-"):
                continue
            self._references.lost.clear()
            item = self._whole(node)
            for reference in self._references.lost:
                self._draft.warn(f"{path[:200]} is left out, since {reference[:200]} is not in this document")
            for method in (key for key in item if key.lower() in _METHODS):
                yield _Operation(method.upper(), path, item, self._whole(item[method]))

    def _tool(self, operation: _Operation, path: paths.Path, route: RouteDraft) -> _Drafted:
        self._references.lost.clear()
        method, own = operation.method, operation.own
        name = names.snake_case(string(own.get("operationId")))
        name = name if name[:1].isalpha() else names.for_request(method, name or operation.path)
        tool = ToolDraft(names.unique(name, self._draft.tools), route.name, f"{method} {path.endpoint.template}")
        self._draft.tools[tool.name] = tool
        tool.take_effect_from(method)
        tool.match, tool.description = path.match, _description(own)
        converter = schemas.Schemas(self._references, self._most)
        arguments = self._arguments(operation, path, converter)
        tool.parameters, tool.link = arguments.schema(), arguments.link
        tool.comments += ["Deprecated."] * (own.get("deprecated") is True) + arguments.comments
        for text in (*converter.loosened, *map(schemas.not_followed, self._references.lost)):
            self._draft.warn(text, tool)
        unknown_body = bool(self._references.lost) and not arguments.carriers
        if "raw" in arguments.carriers or unknown_body:
            tool.plugins = {"validate": {"mode": "shadow"}}
            self._draft.warn("it takes requests that may not read as arguments, so faults are only reported", tool)
        return _Drafted(operation, tool, not (unknown_body or arguments.carriers & {"raw", "xml"}))

    def _arguments(self, operation: _Operation, path: paths.Path, converter: schemas.Schemas) -> Arguments:
        listed = map(self._whole, objects(operation.item.get("parameters")) + objects(operation.own.get("parameters")))
        parameters = list({(string(each.get("in")), string(each.get("name"))): each for each in listed}.values())
        in_path = {each["name"].strip("+*"): each for each in usable(parameters, "path")}
        arguments = Arguments(converter, servers.key_places(self._schemes))
        arguments.add_path({name: in_path.get(given, {}) for name, given in path.variables.items()})
        arguments.add_query(usable(parameters, "query"))
        arguments.add_body(self._whole(operation.own.get("requestBody")) or self._swagger_body(operation, parameters))
        arguments.add_headers(usable(parameters, "header"))
        return arguments

    def _swagger_body(self, operation: _Operation, parameters: list[Json]) -> Json:
        """Swagger 2.0's body and form parameters, as OpenAPI 3 would have them."""
        consumes = operation.own.get("consumes") or self._document.get("consumes")
        kinds = [kind for kind in consumes if isinstance(kind, str)] if isinstance(consumes, list) else []
        if body := next((each for each in parameters if each.get("in") == "body"), None):
            media = {"schema": body.get("schema")}
            return {"required": body.get("required"), "content": dict.fromkeys(kinds or ["application/json"], media)}
        if not (fields := {each["name"]: each for each in usable(parameters, "formData")}):
            return {}
        schema = {
            "required": [name for name, each in fields.items() if each.get("required") is True],
            "properties": {
                name: schemas.notes_of(each) if each.get("allowEmptyValue") else each for name, each in fields.items()
            },
        }
        encoding = {name: {"style": each.get("collectionFormat")} for name, each in fields.items()}
        return {"required": True, "content": {"multipart/form-data": {"schema": schema, "encoding": encoding}}}

    def _tell_apart(self, group: list[_Drafted]) -> None:
        """Operations with one method and path, as the sidecar reads paths. Those that look the same share a tool."""
        # With `match:`, a body that cannot be read is refused.
        can_match = len(group) > 1 and all(each.readable for each in group)
        kept: dict[str | None, ToolDraft] = {}
        for operation, tool, _ in group:
            tool.match = tool.match if can_match else None
            if (first := kept.setdefault(tool.match, tool)) is tool:
                continue
            del self._draft.tools[tool.name]
            text = f"it also stands for {operation}, which a policy cannot tell from it"
            if (first.parameters, first.link, first.plugins) != (tool.parameters, tool.link, tool.plugins):
                first.parameters, first.link, text = None, {}, text + ", so it has no parameters"
            self._draft.warn(text, first)


def _description(operation: Json) -> str:
    summary, more = schemas.brief(operation.get("summary")), schemas.brief(operation.get("description"), 500)
    if summary.rstrip(".").lower() in more.lower():
        return more
    return f"{summary}{'.' * summary[-1].isalnum()} {more}" if more else summary
