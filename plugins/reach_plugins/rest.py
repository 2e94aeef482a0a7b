import re
from functools import cached_property

from reach_sidecar import api
from reach_sidecar.api import (
    MISSING,
    Call,
    Endpoint,
    ExpressionError,
    Refusal,
    Result,
    Served,
    Template,
    Tool,
    hookimpl,
)


class Reading(Template):
    variables = ("args", "status", "headers", "body")


class Mapping(api.Settings, frozen=True, kw_only=True, dict=True):
    http: Endpoint
    path: dict[str, Template] = {}
    query: dict[str, Template] = {}
    headers: dict[str, Template] = {}
    body: Template | None = None
    data: Reading | None = None

    def __post_init__(self) -> None:
        if unknown := self.path.keys() - set(self.http.names):
            raise ValueError(f"path.{min(unknown)}: {self.http.template} has no such parameter; remove it")
        for name in self.headers:
            if not re.fullmatch(r"(?i)(?!(host|content-length|transfer-encoding)$)[a-z0-9_.-]+", name):
                raise ValueError(f"headers.{name}: a tool cannot set a header of this name; remove it")

    @cached_property
    def places(self) -> dict[str, Template]:
        """A parameter of the path that is not mapped is the argument of the same name."""
        path = {name: self.path.get(name) or Template.parse(f"args[{name!r}]") for name in self.http.names}
        parts = {"path": Template(path), "query": Template(self.query), "headers": Template(self.headers)}
        return parts | ({"body": self.body} if self.body else {})


class Rest:
    """Carries out a tool as one HTTP request, with its arguments and its result mapped to and from the API's shape."""

    kind = "guard"
    rank = 50
    key = "rest"
    Settings = Mapping

    @hookimpl
    def declare(self, settings: Mapping) -> Served:
        return Served("read" if settings.http.method in ("GET", "HEAD") else "write", over=("http", "llm"))

    @hookimpl
    def check(self, tool: Tool, settings: Mapping) -> str | None:
        return Template([*settings.places.values(), *filter(None, [settings.data])]).fault(tool.parameters)

    @hookimpl
    async def serve(self, call: Call, settings: Mapping) -> Result:
        assert call.errand
        try:
            places = {place: template.value({"args": call.arguments}) for place, template in settings.places.items()}
        except ExpressionError as error:
            return Result.refusing(Refusal("invalid_arguments", f"Not sent, because {error}.", str(error)))
        given = {place: value for place, value in places.items() if value is not MISSING}
        result = await call.errand.forward(call, settings.http, given)
        if settings.data is None or result.failed or result.status >= 300:
            return result
        headers = {name.lower(): value for name, value in result.headers.items()}
        values = {"args": call.arguments, "status": result.status, "headers": headers, "body": result.value()}
        try:
            data = settings.data.value(values)
        except ExpressionError as error:
            if not call.is_write:
                refusal = Refusal("tool_failed", f"The service's answer cannot be read: {error}.", str(error))
                return Result.refusing(refusal, delivery="answered")
            # The work is done, so the caller must not be told that it failed.
            call.report("plugin", "failed", plugin="rest", reason=f"the answer is passed on unmapped: {error}")
            return result
        return Result.of(None if data is MISSING else data)
