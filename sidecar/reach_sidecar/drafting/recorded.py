"""A draft from a recording. Names and shapes go into it, and values do not."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

from reach_sidecar import jsontext, recordings
from reach_sidecar.drafting import names, paths, schemas
from reach_sidecar.drafting.draft import Draft, DraftError, RouteDraft, ToolDraft
from reach_sidecar.drafting.pairing import WORD, Pair, Pairing, segments_of, spelled
from reach_sidecar.lru import Lru
from reach_sidecar.protocols.values import mapping
from reach_sidecar.recordings import PLACEHOLDER, Gap, Request, Route, Tools, Turn
from reach_sidecar.turns import ToolSpec

MOST_PAIRS = 50
MOST_TOOLS = 10_000
_FIXED_SEGMENT = re.compile(rf"v\d{{1,2}}[a-z]*\d?|{WORD.pattern}(\.{WORD.pattern})*")


def from_recording(path: Path) -> Draft:
    drafter = _Drafter()
    try:
        for entry in recordings.read(path):
            drafter.add(entry)
    except recordings.RecordingError as error:
        raise DraftError(str(error)) from None
    if not (draft := drafter.finish()).routes:
        raise DraftError(f"{path} holds no traffic; run the agent with `plugins: {{record: {{file: ...}}}}` first")
    return draft


def _without_redacted(schema: Any) -> Any:
    """A placeholder among a schema's choices would refuse the value that it stands for."""
    if isinstance(schema, list):
        return [_without_redacted(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    values = (key for key in ("enum", "const", "default", "example", "examples") if key in schema)
    redacted = {key for key in values if PLACEHOLDER.search(jsontext.as_text(schema[key]))}
    return {key: _without_redacted(item) for key, item in schema.items() if key not in redacted}


class _Drafter:
    def __init__(self) -> None:
        self._draft, self._pairing = Draft("a recording"), Pairing()
        self._routes: dict[str, Route] = {}
        self._offered: dict[str, ToolSpec] = {}
        self._changing: set[str] = set()
        # What MCP servers listed, with the route of each.
        self._listed: dict[str, tuple[str, ToolSpec]] = {}
        self._pairs: dict[str, list[Pair]] = defaultdict(list)
        self._values: Lru[str, bool] = Lru(100_000)
        self._lost = 0

    def add(self, entry: recordings.Entry) -> None:
        if isinstance(entry, Route):
            self._routes |= {entry.name: entry} if entry.kind != "local" and entry.upstream else {}
        elif isinstance(entry, Gap):
            self._lost += entry.lost
        elif isinstance(entry, Tools):
            self._add_tools(entry)
        elif isinstance(entry, Turn) or not entry.door:
            given = [entry.query, entry.body] if isinstance(entry, Request) else [c.arguments for c in entry.calls]
            jsontext.map_leaves([given, isinstance(entry, Turn) and entry.actor], self._note_value, keys=False)
            for pair in self._pairing.add(entry):
                self._keep(pair)

    def _note_value(self, value: Any) -> None:
        if isinstance(value, str) and len(value) < 200:
            self._values.put(value, True)

    def _add_tools(self, entry: Tools) -> None:
        of_server = entry.route in self._routes and self._routes[entry.route].kind == "mcp"
        for spec in entry.tools:
            if len(self._offered) + len(self._listed) >= MOST_TOOLS:
                raise DraftError(f"the recording has more than {MOST_TOOLS} tools")
            if of_server:
                self._listed[spec.name] = entry.route, spec
            elif (spec.plain or spec.parameters) and self._offered.setdefault(spec.name, spec) != spec:
                self._changing.add(spec.name)

    def _keep(self, pair: Pair) -> None:
        if pair.call.name in self._offered and len(kept := self._pairs[pair.call.name]) < MOST_PAIRS:
            kept.append(pair)

    def finish(self) -> Draft:
        draft = self._draft
        for pair in self._pairing.finish():
            self._keep(pair)
        if self._lost:
            draft.warn(f"the recording lacks {self._lost} entries")
        for route in (route for route in self._routes.values() if route.name):
            draft.routes[route.name] = RouteDraft(route.name, route.kind, route.upstream)
            if PLACEHOLDER.search(route.upstream):
                draft.warn(f"the upstream of {route.name} was redacted in part; write it out")
        self._drop_twins({name: self._guess(name) for name in self._offered})
        served = {(tool.route, tool.mcp or tool.name) for tool in draft.tools.values()}
        for name, (home, spec) in self._listed.items():
            if (home, name) not in served and name not in draft.tools and (tool := self._declare(spec)):
                _over_mcp(tool, home, name)
        return draft

    def _declare(self, spec: ToolSpec) -> ToolDraft | None:
        if spec.name not in self._changing:
            description = "" if PLACEHOLDER.search(spec.description) else spec.description
            schema = None if jsontext.too_deep(spec.parameters) else _without_redacted(jsontext.tame(spec.parameters))
            return self._draft.offered(spec.name, jsontext.tame(description), schema)
        if tool := self._draft.offered(spec.name, None, None):
            self._draft.warn("its description or schema differs between requests, so neither is given", tool)
        return tool

    def _guess(self, name: str) -> str | None:
        """Declares the tool. Returns what requests it is known by, if any."""
        if not (tool := self._declare(self._offered[name])):
            return None
        shapes = [
            (p.request.route, p.request.mcp, p.request.method, len(segments_of(p.request))) for p in self._pairs[name]
        ]
        if shapes and (usual := Counter(shapes).most_common(1)[0][0])[0] in self._draft.routes:
            pairs = [pair for pair, shape in zip(self._pairs[name], shapes, strict=True) if shape == usual]
            tool.comments.append(f"A guess: the values of {len(pairs)} of its calls were found in such requests.")
            if usual[1]:
                return _over_mcp(tool, usual[0], usual[1])
            try:
                return self._over_http(tool, pairs)
            except ValueError as error:
                self._draft.warn(f"a policy cannot express its requests ({error})", tool)
        elif name in self._listed:
            return _over_mcp(tool, self._listed[name][0], name)
        else:
            tool.comments.append("No request was seen to carry this out. If one does, add its route and http.")
        tool.effect = "write" if names.effect(name) == "write" else None
        tool.comments.append("Its effect is a guess from its name." if tool.effect else "Give it an effect.")
        return None

    def _over_http(self, tool: ToolDraft, pairs: list[Pair]) -> str:
        request, places = pairs[0].request, _usual_places(pairs)
        path = paths.read(request.method, self._template(tool, pairs, places))
        tool.route, tool.http = request.route, f"{request.method} {path.endpoint.template}"
        tool.take_effect_from(request.method)
        variables = {given: name for name, given in path.variables.items()}
        for name, place in places.items():
            if isinstance(place, int):
                tool.link |= {} if variables.get(name) == name else {name: f"path.{variables[name]}"}
            elif place not in (f"query.{name}", f"body.{name}"):
                sound = place and all(self._is_word(step, tool) for step in place.split(".")[1:])
                tool.link[name] = place if sound else None
        if schema := tool.parameters:
            # The tool's code may add fields, and may leave out or rewrite what was not seen to arrive.
            schema.pop("additionalProperties", None)
            arrives = {name for name in places if tool.link.get(name, True)}
            if required := [name for name in schema.pop("required", ()) if name in arrives]:
                tool.parameters = schema = {"type": "object", "required": required} | schema
            for name in mapping(schema.get("properties")).keys() & places.keys() - arrives:
                schema["properties"][name] = schemas.notes_of(schema["properties"][name])
        if any(pair.request.encoding and not isinstance(pair.request.body, dict) for pair in pairs):
            tool.plugins = {"validate": {"mode": "shadow"}}
            self._draft.warn("its body does not read as arguments, so faults are only reported", tool)
        return f"{tool.route} {request.method} {path.endpoint.pattern.pattern.lower()}"

    def _is_word(self, text: str, tool: ToolDraft) -> bool:
        """Whether it is part of the API's own vocabulary, and not someone's data."""
        known = text in tool.name or not self._values.get(text)
        return known and bool(_FIXED_SEGMENT.fullmatch(text)) and not PLACEHOLDER.search(text)

    def _template(self, tool: ToolDraft, pairs: list[Pair], places: dict[str, str | int | None]) -> str:
        variables = {place: name for name, place in places.items() if isinstance(place, int)}
        vocabulary, parts = names.snake_case(f"{tool.name} {tool.description}").split("_"), [""]
        for at, seen in enumerate(zip(*(segments_of(pair.request) for pair in pairs), strict=True)):
            # What follows a plural is most often one of its members, though the model never named it.
            member = parts[-1].endswith("s") and not {*names.snake_case(seen[0]).split("_")} <= {*vocabulary}
            if name := variables.get(at):
                pair = next(pair for pair in pairs if pair.places.get(name) == at)
                ending = segments_of(pair.request)[at].removeprefix(spelled(pair.call.arguments[name]))
                parts.append(f"{{{name}}}{ending}")
            elif len(set(seen)) == 1 and self._is_word(seen[0], tool) and not member:
                parts.append(seen[0])
            else:
                parts.append(f"{{segment_{at + 1}}}")
                tool.comments.append("Each {segment_N} may be a value. If it is fixed, write it out.")
        return "/".join(parts)

    def _drop_twins(self, known_by: dict[str, str | None]) -> None:
        counts = Counter(known_by.values())
        for name in (name for name, key in known_by.items() if key and counts[key] > 1):
            tool = self._draft.tools[name]
            text = f"another tool also seems to use {tool.http or tool.mcp or name} on {tool.route}, so it has no route"
            self._draft.warn(text + "; tell them apart with match:" * bool(tool.http), tool)
            tool.route, tool.http, tool.mcp, tool.link = None, None, None, {}


def _usual_places(pairs: list[Pair]) -> dict[str, str | int | None]:
    """Only for arguments with plain names, since a model may put anything in a key."""
    seen: dict[str, Counter[str | int | None]] = defaultdict(Counter)
    for name, place in (each for pair in pairs for each in pair.places.items()):
        if re.fullmatch(r"[A-Za-z][\w-]{0,63}", name):
            seen[name][place] += 1
    places: dict[str, str | int | None] = {}
    for name, counts in seen.items():
        usual = counts.most_common(1)[0][0]
        places[name] = None if usual in places.values() else usual
    return places


def _over_mcp(tool: ToolDraft, route: str, name: str) -> str:
    tool.route, tool.mcp, tool.effect = route, None if name == tool.name else name, "write"
    tool.comments.append("Taken for a write, since a recording does not say whether it only reads.")
    return f"{route} {name}"
