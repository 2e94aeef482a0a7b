"""Calls that the sidecar carries out itself. They take the same way through the chain as the agent's requests."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from inspect import isawaitable
from typing import Any

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.calls import Call, Link
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.events import Caller
from reach_sidecar.gateway import http_flow, own_requests
from reach_sidecar.gateway.context import Machinery
from reach_sidecar.gateway.execution import Execution, decompressed, new_call, refusal_for
from reach_sidecar.gateway.mcp_reading import ResponseReader
from reach_sidecar.gateway.sending import Sender, Timed
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import KEY_HEADER, Broken, Headers, Request, Result
from reach_sidecar.net.failures import cut_off
from reach_sidecar.policy.compiled import Place, Policy, RouteEntry
from reach_sidecar.protocols import http_tools, mcp
from reach_sidecar.protocols.values import mapping
from reach_sidecar.refusals import Refusal

FETCH_SECONDS = 10.0
NO_SUCH_TOOL = Refusal("unavailable", "This tool is no longer available.", "the policy has no such tool")
# What an agent's request says of its own body or its own delivery, and not of who is asking.
_NOT_BORROWED = ("content-", "idempotency-", "x-idempotency-", "if-", "range", "x-http-method", "x-method-")


class OwnCall(Timed):
    """One call of a declared tool, from a door, a model, a step or a plugin. It is also that call's `Errand`."""

    def __init__(
        self, parts: Machinery, policy: Policy, place: Place, name: str, arguments: Any, caller: Caller
    ) -> None:
        assert place.entry
        self._parts, self._policy, self._place, self._entry = parts, policy, place, place.entry
        self.call = call = new_call(parts, place, name, caller)
        call.arguments, call.errand = arguments, self
        call.transport = self if place.entry.tool.server else self._sender()
        # Headers for its request, a request of the agent's whose own to borrow, and who hears of its progress.
        self.headers = Headers()
        self.like: Request | None = None
        self.progress: Callable[[str], None] = lambda message: None
        # Who the caller is on those routes of its steps whose `identity:` makes it someone else.
        self.known_as: Mapping[str, Caller] = {}

    def _sender(self) -> Sender:
        reader = ResponseReader(self.call.id, None) if self._place.route.route.kind == "mcp" else None
        return Sender(self._parts, self._place.route, self._place.outcome, reader)

    async def run(self, deliver: Callable[[Result], Awaitable[None]]) -> None:
        """`deliver` gets a result that is whole and decompressed."""

        async def whole(result: Result) -> None:
            await deliver(await _whole(result))

        await Execution(self._parts, self._place, self.call, self._policy.wording, self._request).run(whole)

    async def result(self) -> Result:
        results = []

        async def keep(result: Result) -> None:
            results.append(result)

        await self.run(keep)
        return results[0]

    def _request(self) -> Request:
        call, spec, route = self.call, self._entry.spec, self._place.route
        if not isinstance(call.arguments, dict):
            raise Unreadable("the arguments must be a JSON object")
        listed = mapping(mapping(self._entry.tool.parameters).get("properties"))
        defaults = {name: part["default"] for name, part in listed.items() if "default" in mapping(part)}
        # To JSON Schema 2.0 is an integer, but not to CEL, a database or most services.
        floats = {name: value for name, value in call.arguments.items() if type(value) is float and value.is_integer()}
        whole = {
            name: int(value) for name, value in floats.items() if mapping(listed.get(name)).get("type") == "integer"
        }
        arguments = defaults | call.arguments | whole
        call.whole, upstream = {"body": arguments}, route.spec.upstream
        if self.known_as and self._entry.tool.uses:
            call.whole["callers"] = self.known_as
        if route.route.kind == "mcp":
            return self._mcp_request(arguments)
        headers = self.headers.copy()
        for key, value in self.like.headers.items() if self.like else ():
            if not key.lower().startswith(_NOT_BORROWED):
                headers.setdefault(key, value)
        # For a tool that a plugin serves, this stands for the request until the plugin says what that is.
        blank = Request("POST", upstream.base, upstream.path, headers, jsontext.dumps(arguments, sort=True))
        if not spec.http:
            return blank
        places = http_tools.placed(spec.http, spec.link, arguments)
        request = own_requests.build(self._policy, route, spec.http, blank, places)
        if http_flow.tools_of(route, request) != {self._entry}:
            raise Unreadable("with these arguments the request would not be one of this tool")
        return request

    def _mcp_request(self, arguments: dict[str, Any]) -> Request:
        route, like, name = self._place.route, self.like, self._entry.spec.mcp or str(self.call.name)
        headers, message = mcp.own_call(name, {}, self.call.id, like)
        headers.update(self.headers)
        blank = Request("POST", route.spec.upstream.base, like.target if like else route.spec.upstream.path, headers)
        return mcp.with_arguments(blank, message, arguments, self._parts.mcp_schemas.get((route.route.upstream, name)))

    async def attempt(self, call: Call, request: Request) -> Result:
        serve = self._place.chain(self._parts.services).server
        assert serve
        # A copy, since a write goes on after its timeout, when the chain has taken the credentials off the call.
        result = serve(msgspec.structs.replace(call, arguments=call.whole["body"], request=request))
        if not isinstance(result := await result if isawaitable(result) else result, Result):
            raise TypeError("serve must return a Result for a tool that its plugin declares")
        return result

    async def forward(self, call: Call, endpoint: Endpoint, places: Mapping[str, Any]) -> Result:
        assert call.request
        try:
            request = own_requests.build(self._policy, self._place.route, endpoint, call.request, places)
        except Unreadable as error:
            reason = "no request can be made of the arguments"
            return Result.refusing(Refusal("invalid_arguments", f"Not sent, because {error}.", reason))
        return await _whole(await self._sender().attempt(call, request))

    async def step(self, call: Call, name: str, arguments: Any, label: str, nth: int = 0) -> Result:
        if name not in self._entry.tool.uses or not (place := self._policy.home_of(name)):
            raise ValueError(f"{call.name} was not declared to use {name}")
        caller = call.caller
        if there := self.known_as.get(place.route.route.name):
            session = there.session or caller.session
            caller = msgspec.structs.replace(caller, session=session, actor=there.actor, roles=there.roles)
        own = OwnCall(self._parts, self._policy, place, name, arguments, caller)
        own.call.own = call.own
        own.call.parent, own.progress, own.known_as = call.id, self.progress, self.known_as
        if own.call.is_write:
            # A step stands as a model's call would: repeated when the run is, and apart from every other step.
            own.headers[KEY_HEADER] = key = "reach-" + jsontext.digest(call.run, label)
            own.call.link = Link(key, key, caller.session or call.run, key, key, nth, prompt=key)
        return explained(own.call, await own.result())


def explained(call: Call, result: Result) -> Result:
    """The same whole result, with a refusal that says what went wrong if anything did."""
    if result.refusal or not (result.failed or result.refused or result.status >= 300):
        return result
    reason = f"the service answered HTTP {result.status}" if result.status >= 300 else "the service reported an error"
    if result.in_doubt and call.is_write:
        message = f"The write was sent, but {reason}. It may have taken effect; do not assume that it failed."
        refusal = Refusal("outcome_unknown", message, reason, result.value())
    else:
        refusal = Refusal("tool_failed", f"The call failed: {reason}.", reason, result.value())
    status = Result.refusing(refusal).status
    return replace(result, status=status, refusal=refusal, code=refusal.code, failed=True)


async def call_tool(
    parts: Machinery, policy: Policy, name: str, arguments: Any, caller: Caller, behalf: Call | None
) -> Result:
    if not (place := policy.home_of(name)):
        return Result.refusing(NO_SUCH_TOOL)
    own = OwnCall(parts, policy, place, name, arguments, caller)
    own.call.own = True
    # The agent's own headers go only back to the route that it sent them to.
    own.like = behalf.request if behalf and behalf.route.name == own.call.route.name else None
    return await own.result()


async def fetch(parts: Machinery, route: RouteEntry, request: Request) -> Result:
    call = Call(None, route.route, request=request)
    try:
        async with asyncio.timeout(FETCH_SECONDS):
            return await _whole(await Sender(parts, route)(call))
    except TimeoutError:
        return cut_off()


async def _whole(result: Result) -> Result:
    try:
        return await decompressed(result)
    except Broken:
        return cut_off()
    except Unreadable as error:
        result.close()
        return Result.refusing(refusal_for(error, "The result", "upstream_failed"), None, "answered")
