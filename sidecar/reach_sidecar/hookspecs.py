"""Every hook: the map of the system.

A plugin is a plain class, named by its entry point in the group `reach`. It declares:

    kind       "guard" if a crash must stop the call, "optimiser" if the call goes on without it
    rank       its place in the chain, lowest first (outermost, for `wrap`); a number, or a number for each hook
    Settings   optional: a subclass of `Settings`, which types its part of the policy
    default    optional: True if it is on unless a policy turns it off
    grants     optional: True if it lends the agent access; a route with tools then denies undeclared writes
    key        optional: a key for tools, short for `plugins: {NAME: ...}`, or for its one setting of the same name
    in_replay  optional: False if it must not run in `reach replay`
    whole_route  optional: True if, being on for one tool, its `wrap` must see all of the route, with `settings` None
    lint_rules   with a `lint` hook: the names of the rules that it reports

A hook takes only the arguments that it wants. `settings` are those in force for this route and tool.
`edit_request`, `judge`, `serve` and `edit_result` may be plain functions or coroutines.
"""

from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from typing import Any

import pluggy

from reach_sidecar.calls import Call, Rewrite, Send, Verdict
from reach_sidecar.declared import Route, Served, Tool
from reach_sidecar.events import Event
from reach_sidecar.findings import Finding, Subject
from reach_sidecar.messages import Result
from reach_sidecar.services import Services
from reach_sidecar.turns import Edit, Message, Turn

hookspec = pluggy.HookspecMarker("reach")
hookimpl = pluggy.HookimplMarker("reach")


@hookspec
def lifespan(services: Services) -> AsyncIterator[None]:
    """An async generator. Before its `yield`, start tasks and add admin routes; after it, clean up."""
    raise NotImplementedError


@hookspec
def wanted(route: Route, tool: Tool | None) -> bool | None:
    """Return True to be on for this tool although the policy does not name the plugin."""


@hookspec
def declare(settings: Any) -> Served:
    """Have it to carry out each tool that names the plugin. Its calls go to `serve`, and it gets the doors."""
    raise NotImplementedError


@hookspec
def applies(route: Route, tool: Tool | None, settings: Any, hook: str) -> bool | None:
    """Return False to leave one hook out of this route's and tool's chain, where it then costs nothing."""


@hookspec
def check(route: Route | None, tool: Tool | None, tools: Mapping[str, Tool], settings: Any, named: bool) -> str | None:
    """When a policy loads, return what is wrong with these settings in this place, and how to mend it.

    Asked for each tool that the plugin is on for, and wherever else it is `named`. The top level has no route.
    """


@hookspec
def lint(subject: Subject, settings: Any, model_settings: Sequence[Any]) -> Iterable[Finding] | None:
    """For `reach lint`: what is valid but unwise. Asked for each route and tool, with `settings` None where it is off.

    `model_settings` has the same for each model route, where the tool's calls are proposed.
    """


@hookspec
def edit_request(turn: Turn, settings: Any, services: Services) -> Iterable[Edit] | None:
    """Return edits to a model request. The engine makes them again on every later turn of the conversation.

    It also runs when the plugin is on for some tools only: `settings` is then None, and `turn.settings_for` has theirs.
    An MCP server's tool list comes here too, as a turn with no messages.
    """


@hookspec
def explain(turn: Turn, settings: Any) -> list[str] | None:
    """For `reach route`: what the plugin would do with this turn, and why, as lines for a person to read."""


@hookspec
def judge(call: Call, settings: Any, services: Services) -> Verdict | None:
    """Pass a call (None), mend it, refuse it or hold it. Runs on proposed and on executing calls."""


@hookspec
async def wrap(call: Call, send: Send, settings: Any, services: Services) -> Result:
    """Stand around an executing call. `await send(call)` runs the rest of the chain, and never raises.

    The engine cannot shadow a wrapper: when `settings.mode` is "shadow", it must report and send the call as it is.
    """
    raise NotImplementedError


@hookspec
def serve(call: Call, settings: Any, services: Services) -> Result | None:
    """Carry out a call in place of an upstream, or return None if the tool is not this plugin's."""


@hookspec
def edit_result(result: Result, call: Call, settings: Any, services: Services) -> Rewrite | None:
    """Change a tool's answer before the agent's code gets it. The body is whole and decompressed."""


@hookspec
def replied(turn: Turn, rounds: Sequence[Message], reply: Message, settings: Any, services: Services) -> None:
    """Take note of the `reply` that the agent is about to get. It runs on the event loop, so it must not wait.

    `rounds` has each reply as the model wrote it and, between them, the results that the sidecar gave it.
    """


@hookspec
def observe(event: Event, settings: Any, services: Services) -> None:
    """Take note of an event. It runs on the event loop, so it must not wait."""
