"""The plugins of one route and tool, in order. Shadow mode and failure modes are applied here, once for all."""

import logging
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from types import CoroutineType
from typing import Any, NamedTuple

import msgspec

from reach_sidecar import jsontext
from reach_sidecar.calls import Call, Hold, Mend, Refuse, Rewrite, Send
from reach_sidecar.catalogue import Plugin
from reach_sidecar.declared import Route, Tool
from reach_sidecar.events import Event
from reach_sidecar.messages import Result
from reach_sidecar.refusals import Refusal
from reach_sidecar.services import Services
from reach_sidecar.settings import Settings
from reach_sidecar.store import StoreError
from reach_sidecar.turns import Answer, DescribeTool, DropTools, Edit, Message, OfferTool, SetText, Turn

log = logging.getLogger("reach")


@dataclass(frozen=True, eq=False)
class Binding:
    """A plugin that is on, with its settings and the policy line that they come from."""

    plugin: Plugin
    settings: Settings
    line: int | None = None


class Step(NamedTuple):
    plugin: str
    guard: bool
    shadow: bool
    run: Callable[..., Any]
    settings: type[Settings]


class Judgement(NamedTuple):
    """`stop` is the verdict that stopped the call, if any. `plugin` stopped it or, failing that, mended it."""

    stop: Refuse | Hold | None = None
    plugin: str | None = None
    mended: str | None = None
    redirect: str | None = None


PASSED = Judgement()


class Chain:
    def __init__(
        self,
        bindings: Sequence[Binding],
        route: Route,
        tool: Tool | None,
        services: Services,
        for_tools: Sequence[Binding] = (),
        owner: Binding | None = None,
    ) -> None:
        """`for_tools` are plugins that are off here, but on elsewhere on the route.

        `owner` offered this chain's tool to the model. It judges and serves its calls even if it is now off.
        """
        absent = [owner] if owner and owner not in bindings else []

        def steps(hook: str, *passed: str, more: Sequence[Binding] = ()) -> list[Step]:
            having = [b for b in (*bindings, *more) if hook in b.plugin.hooks]
            return [
                Step(
                    b.plugin.name,
                    b.plugin.guard,
                    b.settings.mode == "shadow" and b is not owner,
                    b.plugin.bind(hook, passed, settings=None if b in more else b.settings, services=services),
                    b.plugin.settings,
                )
                for b in sorted(having, key=lambda b: b.plugin.ranks[hook])
                if b is owner
                or b.plugin.ask("applies", route=route, tool=tool, settings=b.settings, hook=hook) is not False
            ]

        self.request_editors = steps("edit_request", "turn", more=for_tools)
        self.judges = steps("judge", "call", more=absent)
        self.result_editors = steps("edit_result", "result", "call")
        servers = steps("serve", "call", more=absent)
        # A declared tool's server stands where an upstream would: inside the time limit, and not speaking for us.
        self.server = next((step.run for step in servers if tool and step.plugin == tool.server), None)
        self._servers = [step for step in servers if step.run is not self.server]
        self.listeners = steps("replied", "turn", "rounds", "reply")
        self._observers = steps("observe", "event")
        self._lines = {b.plugin.name: b.line for b in (*for_tools, *bindings)}
        # Whether a guard that the policy asked for by name would be skipped by traffic that we cannot read.
        asked_for = {b.plugin.name for b in bindings if not b.plugin.default}
        self.strict = any(s.guard and not s.shadow and s.plugin in asked_for for s in self.judges)
        self.send: Send = self._carry_out
        for step in reversed(steps("wrap", "call", "send", more=[b for b in for_tools if b.plugin.whole_route])):
            self.send = _wrapped(step, self.send)

    def observe(self, event: Event) -> None:
        if event.plugin:
            event.policy_line = self._lines.get(event.plugin)
        for step in self._observers:
            try:
                step.run(event)
            except Exception:
                log.exception("plugin %s failed on an event", step.plugin)

    def replied(self, turn: Turn, rounds: Sequence[Message], reply: Message) -> None:
        for step in self.listeners:
            try:
                step.run(turn, rounds, reply)
            except Exception:
                log.exception("plugin %s failed on a reply", step.plugin)

    async def edit_request(self, turn: Turn) -> list[tuple[str, Edit]]:
        """The edits to make, each with its plugin. An `Answer` in words ends the list."""
        edits: list[tuple[str, Edit]] = []
        for step in self.request_editors:
            try:
                found = step.run(turn)
                if not (found := list((await found if type(found) is CoroutineType else found) or ())):
                    continue
                if not all(isinstance(edit, Edit) for edit in found):
                    raise TypeError("edit_request must return edits")
            except Exception as error:
                refusal = _crashed(step, turn, error)
                found = [Answer(refusal=refusal)] if refusal else []
            for edit, shadow in _by_mode(found, step, turn):
                if shadow:
                    code = edit.refusal.code if isinstance(edit, Answer) and edit.refusal else None
                    turn.report("edit", type(edit).__name__, plugin=step.plugin, code=code, shadow=True)
                    continue
                if isinstance(edit, OfferTool):
                    edit = msgspec.structs.replace(edit, owner=step.plugin)
                    if (tool := turn.declared(edit.tool.name)) and tool.has_door:
                        turn.offered = {**turn.offered, tool.name: edit.tool}
                edits.append((step.plugin, edit))
                if isinstance(edit, DropTools) and not turn.tools_fixed:
                    turn.dropped |= set(edit.names)
                if isinstance(edit, Answer) and not edit.call:
                    return edits
        return edits

    async def judge(self, call: Call) -> Judgement:
        """Mends are made to `call` as they come, so each plugin judges what would really be sent."""
        judgement = PASSED
        for step in self.judges:
            try:
                verdict = step.run(call)
                if type(verdict) is CoroutineType:
                    verdict = await verdict
                if verdict is None:
                    continue
                if not isinstance(verdict, Mend | Refuse | Hold):
                    raise TypeError("judge must return Mend, Refuse, Hold or None")
            except Exception as error:
                if not (refusal := _crashed(step, call, error)):
                    continue
                verdict = Refuse(refusal, reasks=0)
            if isinstance(verdict, Mend):
                if step.shadow and verdict.reason:
                    call.report("verdict", "mended", plugin=step.plugin, reason=verdict.reason, shadow=True)
                    continue
                if verdict.name and call.stage == "proposed":
                    call.arguments = verdict.arguments
                    return Judgement(None, step.plugin, verdict.reason or "redirected", verdict.name)
                if verdict.reason:
                    call.changed |= _differing(verdict.as_read or call.arguments, verdict.arguments)
                call.arguments, call.flaw = verdict.arguments, None
                if verdict.reason and not judgement.stop:
                    judgement = Judgement(None, step.plugin, verdict.reason)
            elif step.shadow:
                status, refusal = "held" if isinstance(verdict, Hold) else "refused", verdict.refusal
                call.report(
                    "verdict", status, plugin=step.plugin, code=refusal.code, reason=refusal.reason, shadow=True
                )
            elif isinstance(verdict, Refuse) and verdict.then == "pass":
                # The call may yet be passed on, so the guards that follow must have their say.
                judgement = judgement if judgement.stop else Judgement(verdict, step.plugin)
            else:
                if judgement.mended:
                    call.report("verdict", "mended", plugin=judgement.plugin, reason=judgement.mended)
                return Judgement(verdict, step.plugin)
        return judgement

    async def _carry_out(self, call: Call) -> Result:
        call.attempts += 1
        call.last = None
        try:
            for step in self._servers:
                result = step.run(call)
                if isinstance(result := await result if type(result) is CoroutineType else result, Result):
                    result.plugin = step.plugin
                    break
                if result is not None:
                    raise TypeError("serve must return a Result or None")
            else:
                result = await call.transport(call) if call.transport else _not_served()
        except Exception:
            log.exception("carrying out a call failed")
            result = _lost()
        call.last = result
        return result

    async def edit_result(self, call: Call, result: Result, but: Container[str] = ()) -> Result:
        """`but` are the plugins that have had their say in another chain."""
        for step in (step for step in self.result_editors if step.plugin not in but):
            try:
                edit = step.run(result, call)
                if (edit := await edit if type(edit) is CoroutineType else edit) is not None and not isinstance(
                    edit, Rewrite
                ):
                    raise TypeError("edit_result must return Rewrite or None")
            except Exception as error:
                if refusal := _crashed(step, call, error):
                    message = f"The call was carried out, but its result is withheld: {refusal.reason}."
                    return Result.refusing(Refusal("upstream_failed", message, refusal.reason), step.plugin, "answered")
                continue
            if edit:
                call.report("edit", "Rewrite", plugin=step.plugin, reason=edit.reason, shadow=step.shadow)
                result = result if step.shadow else replace(result, body=edit.body)
        return result


def _differing(old: Any, new: Any) -> set[str]:
    old, new = (
        {k: jsontext.dumps(v) for k, v in side.items()} if isinstance(side, dict) else {} for side in (old, new)
    )
    return {name for name in old | new if old.get(name) != new.get(name)}


def _by_mode(edits: list[Edit], step: Step, turn: Turn) -> Iterator[tuple[Edit, bool]]:
    """Each edit, and whether it is in shadow. For one about a tool, that tool's own mode decides."""

    def in_shadow(name: str) -> bool:
        own = turn.settings_for(name, step.settings)
        return own.mode == "shadow" if own else step.shadow

    for edit in edits:
        if isinstance(edit, DropTools):
            for shadow in (False, True):
                if names := tuple(name for name in edit.names if in_shadow(name) == shadow):
                    yield DropTools(names, edit.unless_forced), shadow
        elif isinstance(edit, SetText):
            yield edit, in_shadow(turn.tool_of(edit.index) or "")
        elif isinstance(edit, OfferTool) and (tool := turn.declared(edit.tool.name)) and tool.has_door:
            yield edit, in_shadow(tool.name)
        else:
            yield edit, in_shadow(edit.name) if isinstance(edit, DescribeTool) else step.shadow


def _not_served() -> Result:
    return Result.refusing(Refusal("unavailable", "This tool is no longer available.", "no plugin serves the tool"))


def _lost() -> Result:
    refusal = Refusal("outcome_unknown", "The sidecar failed while sending; the call may have run.", "internal error")
    return Result.refusing(refusal, delivery="unknown")


def _wrapped(step: Step, inner: Send) -> Send:
    run = step.run

    async def send(call: Call) -> Result:
        attempts = call.attempts
        try:
            result = await run(call, inner)
            if not isinstance(result, Result):
                raise TypeError("wrap must return a Result")
            return result
        except Exception as error:
            refusal = _crashed(step, call, error)
        if call.attempts > attempts:
            # It has gone out already. A crash never sends it again, nor hides how it ended.
            return call.last or _lost()
        return Result.refusing(refusal, step.plugin) if refusal else await inner(call)

    return send


def _crashed(step: Step, subject: Call | Turn, error: Exception) -> Refusal | None:
    """Record a plugin's failure, and return a refusal if the plugin fails closed."""
    store_down = isinstance(error, StoreError)
    reason = "the sidecar's store is unavailable" if store_down else f"the {step.plugin} check failed"
    if not store_down:
        log.error("plugin %s failed", step.plugin, exc_info=error)
    subject.report("plugin", "failed", plugin=step.plugin, reason=reason, shadow=step.shadow)
    if step.guard and not step.shadow:
        return Refusal("unavailable", f"Not carried out: {reason}.", reason, retry_after=1 if store_down else None)
    return None
