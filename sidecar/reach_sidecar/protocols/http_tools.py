"""An HTTP request as a tool call: path parameters, query and body are its arguments."""

import hashlib
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Self
from urllib.parse import unquote

from reach_sidecar import jsontext
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.fields import MISSING, FieldPath
from reach_sidecar.limits import TooLarge, Unreadable
from reach_sidecar.messages import Headers, Request
from reach_sidecar.protocols import encodings, forms
from reach_sidecar.protocols.urls import climbs, is_one_segment
from reach_sidecar.protocols.values import mapping

_OVERRIDES = ("X-HTTP-Method-Override", "X-HTTP-Method", "X-Method-Override")
# As a field of a query or a body. PHP reads a dot or a space in a name as an underscore.
_OVERRIDING_FIELD = re.compile(r"(?i)([_. ]method|\$httpmethod)(\[|$)")
_OTHER_KIND = "its body is neither JSON nor a form"
_NOT_TEXT = "its body is not text in the charset that it names"
# As in `[INFO] started`. No parser, however forgiving, finds an object or a list of several values in its beginning.
_TAGGED = re.compile(r"\s*\[(?!\s*(?:[-+.\deE]*|true|false|null)\s*\])[\w .:+-]+\]|\s*\[\d+-\d+-\d+\]", re.ASCII)
_BODILESS = ("GET", "HEAD", "DELETE")
_UTF8 = "utf-8-sig"


class Location(FieldPath):
    """Where an argument sits in a request: `path.id`, `query.q`, `body.variables.id` or `headers.x-order`."""

    @classmethod
    def parse(cls, text: str) -> Self:
        found = super().parse(text.lower() if text.startswith("headers.") else text)
        if found.steps[0] not in ("path", "query", "body", "headers"):
            raise ValueError(f"begin with path., query., body. or headers., as in body.{text}")
        return found


# For each argument that the tool moves or renames, where it is. None for one that is not sent at all.
Links = Mapping[str, Location | None]


def methods_of(request: Request) -> list[str]:
    """The request's method, and any other that a framework would take it for."""
    methods = [request.method]
    methods += [request.headers[name].strip().upper() for name in _OVERRIDES if name in request.headers]
    if "_method=" in request.target:
        methods += [found.upper() for found in re.findall(r"[?&]_method=(\w+)", request.target)]
    return [*methods, "GET"] if request.method == "HEAD" else methods


class Parts:
    """What a request says. `flaw` is set when we cannot be sure that the server reads it the same way."""

    def __init__(self, request: Request) -> None:
        assert isinstance(request.body, bytes)
        self.request = request
        self.path: dict[str, str] = {}
        self.query: dict[str, Any] = {}
        self.body: Any = None
        self.form = False
        self.flaw: str | None = None
        self._opaque, self._text, self._charset = request.body, "", _UTF8
        try:
            if query := request.target.partition("?")[2]:
                self.query = forms.read_form(query)
            if request.body:
                self._opaque = encodings.decoded(request.headers, request.body)
                self._read_body(self._opaque, request.headers.get("Content-Type", ""))
            self._opaque = b""
        except TooLarge:
            raise
        except Unreadable as error:
            self.flaw = f"the request cannot be read: {error}"

    def _read_body(self, body: bytes, content_type: str) -> None:
        kind = content_type.partition(";")[0].strip().lower()
        named = re.search(r"(?i)charset=\"?([\w-]+)", content_type)
        charset = self._charset = named[1] if named and named[1].lower() not in ("utf-8", "utf8") else _UTF8
        if len(self.request.headers.getall("Content-Type", ())) > 1:
            raise Unreadable("it has two Content-Type headers")
        if kind == "multipart/form-data":
            self.body, self.form = forms.read_multipart(content_type, body), True
            return
        try:
            text = body.decode(charset)
        except (LookupError, ValueError):
            raise Unreadable(_NOT_TEXT if "json" not in kind else "its JSON does not fit its charset") from None
        is_form = kind == "application/x-www-form-urlencoded"
        # Many servers read JSON whatever the label says, and curl labels JSON as a form.
        if "json" in kind or (text.lstrip()[:1] in ("{", "[") and (is_form or not _TAGGED.match(text))):
            self.body = jsontext.load_arguments(text)
            if is_form and re.search(r"&[^&\"]*=", text):
                raise Unreadable("its body reads both as JSON and as a form")
        elif is_form:
            self.body, self.form, self._text = forms.read_form(text, charset.removesuffix("-sig")), True, text
        else:
            raise Unreadable(_OTHER_KIND)

    def take_body_as_text(self) -> None:
        """For a tool whose parameter `body` says that it takes something other than JSON or a form."""
        if self._opaque and self.flaw and self.flaw.endswith((_OTHER_KIND, _NOT_TEXT)):
            self.body, self.flaw, self._charset = self._opaque.decode(errors="replace"), None, ""

    def whole(self) -> dict[str, Any]:
        """Everything that the URL and body say, in one form however it was spelled."""
        unread = hashlib.sha256(self._opaque).hexdigest() if self._opaque else None
        if self.flaw and not self.query:
            unread = f"{unread} {self.request.target.partition('?')[2]}"
        return {"method": self.request.method, "path": self.path, "query": self.query, "body": self.body, "raw": unread}

    def variables(self) -> dict[str, Any]:
        """What `match:` and `link:` can see."""
        headers = {name.lower(): value for name, value in self.request.headers.items()}
        return {"path": self.path, "query": self.query, "body": self.body, "headers": headers}

    def arguments(self, links: Links) -> tuple[dict[str, Any], frozenset[str]]:
        """The arguments, and the names of those that came as text."""
        if not (self.path or self.query or self.body is not None or links):
            return {}, frozenset()
        places = self.variables() if links else {"path": self.path, "query": self.query, "body": self.body}
        moved = {name: (place, place.get(places)) for name, place in links.items() if place}
        for place, _ in moved.values():
            places = FieldPath("", place.steps[:2]).put(places, MISSING)
        body = places.get("body")
        found = dict(body) if isinstance(body, dict) else {} if body is None else {"body": body}
        textual = set(found) if self.form else set()
        for name, value in [*places.get("query", {}).items(), *places.get("path", {}).items()]:
            if name not in found:
                found[name] = value
                textual.add(name)
            elif jsontext.as_text(found[name]) != jsontext.as_text(value):
                self.flaw = "an argument is given twice, with different values, in the path, the query or the body"
        for name, (place, value) in moved.items():
            if value is not MISSING:
                found[name] = value
                textual |= {name} if self.form or place.steps[0] != "body" else set()
        return found, frozenset(textual)

    def rewritten(
        self,
        endpoint: Endpoint,
        base: str,
        links: Links,
        arguments: Mapping[str, Any],
        only: Iterable[str] | None = None,
    ) -> Request:
        """The request with these arguments, or `only` some of them, each put where its old value was."""
        request, old = self.request, self.arguments(links)[0]
        before = places = self.variables()
        for name in {*old, *arguments} if only is None else only:
            new = arguments.get(name, MISSING)
            if name in old and jsontext.dumps(old[name]) == (b"" if new is MISSING else jsontext.dumps(new)):
                continue
            spots = [FieldPath("", (part, name)) for part in ("path", "query", "body")]
            if name == "body" and not isinstance(self.body, dict | None):
                spots.append(FieldPath("", ("body",)))
            spots = [link] if (link := links.get(name)) else [s for s in spots if s.get(places) is not MISSING]
            for spot in spots:
                in_text = new is not MISSING and (self.form or spot.steps[0] != "body")
                places = spot.put(places, jsontext.map_leaves(new, jsontext.as_text) if in_text else new)
            if not spots:
                part = "body" if isinstance(self.body, dict) else "query"
                places = places | {part: places[part] | {name: new}}
        path, _, query = request.target.partition("?")
        if places["path"] != before["path"]:
            path = base + endpoint.fill(places["path"])
        if places["query"] != before["query"]:
            query = forms.write_form(places["query"], query)
        request = replace(request, target=f"{path}?{query}" if query else path)
        if places["headers"] != before["headers"]:
            request.headers = Headers(places["headers"])
        if jsontext.dumps(places["body"]) == jsontext.dumps(before["body"]):
            return request
        if "multipart" in request.headers.get("Content-Type", "").lower() or self._charset != _UTF8:
            raise Unreadable("a body that is multipart, or is not UTF-8, cannot be rewritten")
        body = forms.write_form(places["body"], self._text).encode() if self.form else jsontext.dumps(places["body"])
        return replace(request, headers=encodings.for_new_body(request.headers), body=body)


def placed(endpoint: Endpoint, links: Links, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Where a call's arguments go: in `path`, `query`, `headers` or `body`."""
    places: dict[str, Any] = {}
    for name, value in arguments.items():
        part = "path" if name in endpoint.names else "query" if endpoint.method in _BODILESS else "body"
        if link := links.get(name, FieldPath("", (part, name))):
            node = places
            for step in link.steps[:-1]:
                if not isinstance(node := node.setdefault(str(step), {}), dict):
                    raise Unreadable(f"{name} and another argument belong in the same place")
            node[str(link.steps[-1])] = value
    return places


def build(endpoint: Endpoint, onto: Request, places: Mapping[str, Any]) -> Request:
    """A request that the sidecar makes. It goes below the path of `onto`, whose own headers and query win.

    Raises `Unreadable` rather than let a server take a value for anything but a value.
    """
    base, _, fixed = onto.target.partition("?")
    path, headers = _path(endpoint, _texts(places.get("path"))), Headers(_texts(places.get("headers")))
    if odd := [name for name, value in headers.items() if not value.isprintable()]:
        raise Unreadable(f"the value for the header {odd[0]} holds a line break or another control character")
    headers.update(onto.headers)
    taken, body = {name.lower() for name in forms.read_form(fixed)}, b""
    asked = {k: value for k, value in mapping(places.get("query")).items() if k.partition("[")[0].lower() not in taken}
    query = "&".join(filter(None, [_form(asked), fixed]))
    if "body" in places:
        kind = headers.setdefault("Content-Type", "application/json")
        is_form = "urlencoded" in kind and isinstance(places["body"], dict)
        body = _form(places["body"]).encode() if is_form else jsontext.dumps(places["body"])
    target = base.rstrip("/") + path + (f"?{query}" if query else "")
    request = replace(onto, method=endpoint.method, target=target, headers=headers, body=body)
    methods = set(methods_of(request)) - {endpoint.method, "GET" if endpoint.method == "HEAD" else ""}
    fields = [*asked.items(), *mapping(places.get("body")).items()]
    if methods or any(_OVERRIDING_FIELD.match(str(name)) and value is not None for name, value in fields):
        raise Unreadable("an argument would override its method")
    return request


def _texts(values: Any) -> dict[str, str]:
    return {name: jsontext.as_text(value) for name, value in mapping(values).items() if value is not None}


def _path(endpoint: Endpoint, values: dict[str, str]) -> str:
    path = endpoint.fill(values)
    if climbs(path):
        raise Unreadable("a value in its path holds a step such as ../, which a server might follow")
    read = endpoint.match(tuple(unquote(part) for part in path.split("/") if part)) or {}
    for name in endpoint.names:
        if read.get(name) != values[name] or (f"{{{name}}}" in endpoint.template and not is_one_segment(values[name])):
            raise Unreadable(f"a server might take {name} for more or less than its one part of the path")
    return path


def _form(values: dict[str, Any]) -> str:
    try:
        return forms.write_form(values)
    except UnicodeEncodeError:
        raise Unreadable("a value holds half of a character, which no query or form can carry") from None
