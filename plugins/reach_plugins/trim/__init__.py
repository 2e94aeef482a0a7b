from collections.abc import AsyncIterator, Callable
from typing import TypeVar

import msgspec
from prometheus_client import Gauge

from reach_plugins.trim import bodies, marks, reading
from reach_plugins.trim.account import Account, size
from reach_plugins.trim.shaping import Shape, trim
from reach_plugins.trim.values import encode
from reach_sidecar import api
from reach_sidecar.api import Call, Edit, OfferTool, Refusal, Result, Rewrite, Services, SetText, Tool, Turn, hookimpl

T = TypeVar("T")
ON_THE_LOOP_BYTES = 16_000
GONE = (
    "No result has the ref {!r}: it is misspelled, or no longer kept. Copy it from the result, or call its tool again."
)


async def _run(work: Callable[[], T], size: int) -> T:
    return await api.aside(size, work, ON_THE_LOOP_BYTES)


def _key(turn: Turn, ref: str) -> str:
    return "trim:" + api.jsontext.digest(turn.caller.session, turn.caller.actor, ref)


def _offer(turn: Turn, settings: Shape | None) -> list[Edit]:
    """Opens the conversation's account if the model will really get the tool, and closes it if not."""
    account = Account.of(turn)
    turn.kept.pop("trim", None)
    if not (turn.tools or turn.offered) or marks.TOOL in turn.tools:
        return []
    if settings and settings.mode == "shadow":
        return [OfferTool(reading.SPEC)]
    shapes = (turn.settings_for(name, Shape) for name in (*turn.tools, *turn.offered))
    if not (account or any(shape and shape.mode == "enforce" for shape in shapes)):
        return []
    (account or Account()).keep(turn)
    return [OfferTool(reading.SPEC)]


def _due(turn: Turn, settings: Shape | None, can_read: bool) -> tuple[dict[int, Shape], list[int]]:
    """How each result that the model has not seen is to be trimmed, and the size of each new message."""
    due = {
        at: shape
        for at in range(turn.fresh, len(turn.messages))
        if turn.messages[at].role == "tool"
        and (shape := turn.settings_for(name, Shape) if (name := turn.tool_of(at)) else settings)
        and (can_read or shape.mode == "shadow")
    }
    return due, [size(message) for message in turn.messages[turn.fresh :]]


class Trim:
    """Shortens the tool results that a model is shown, and serves it the rest when it asks."""

    kind = "optimiser"
    rank = {"edit_request": 40, "serve": 40, "edit_result": 50}
    Settings = Shape

    @hookimpl
    async def lifespan(self, services: Services) -> AsyncIterator[None]:
        about = "Bytes that trimming kept out of prompts, less its tool, the pages read and the rounds that they took."
        self._saved = Gauge("reach_trim_saved_bytes", about, ["route"], registry=services.metrics)
        services.store.expendable.add("trim:")
        yield

    @hookimpl
    def check(self, tool: Tool | None, settings: Shape) -> str | None:
        if settings.for_agent and not tool:
            return "`for_agent` can break the code that reads a result, so set it on each tool whose code can take it"
        return None

    @hookimpl
    def applies(self, route: api.Route, tool: Tool | None, settings: Shape, hook: str) -> bool:
        # A result that has an editor is read whole, and no longer streams.
        may_be_offered = route.kind == "llm" and tool is not None and tool.has_door
        return hook != "edit_result" or getattr(settings, "for_agent", False) or may_be_offered

    @hookimpl
    async def edit_request(self, turn: Turn, settings: Shape | None, services: Services) -> list[Edit]:
        if turn.route.kind != "llm":
            return []
        edits = [] if turn.tools_fixed else _offer(turn, settings)
        account = Account.of(turn)
        # A model that is made to call some other tool, or none, cannot ask for the rest.
        can_read = account is not None and turn.can_serve
        due, sizes = await api.aside(turn.unseen, lambda: _due(turn, settings, can_read))
        results = {at: turn.messages[at] for at in due}
        texts = await _run(
            lambda: {at: trim(each.text, due[at], failed=each.failed) for at, each in results.items()},
            sum(sizes) if due else 0,
        )
        texts = {at: text for at, text in texts.items() if text != turn.messages[at].text}
        real = {at: due[at] for at in texts if due[at].mode == "enforce"}
        whole = [(turn.messages[at].text, shape.keep_for) for at, shape in real.items()]
        if real and turn.chained and not await self._store(turn, whole, services):
            texts, real = {at: text for at, text in texts.items() if at not in real}, {}
        if account:
            # A history that is not the one we know is edited afresh, so its count starts again.
            account = account if turn.continues or turn.fresh else Account()
            cut = sum(len(encode(turn.messages[at].text)) - len(encode(texts[at])) for at in real)
            account = Account(account.cut + cut, account.read, account.history + sum(sizes))
            account.keep(turn)
            self._saved.labels(turn.route.name).inc(account.saving)
        return [*edits, *(SetText(at, text) for at, text in texts.items())]

    async def _store(self, turn: Turn, texts: list[tuple[str, api.Duration]], services: Services) -> bool:
        """The next request may not hold these results, so none is cut unless it is safely stored."""

        def put(rows: api.Rows) -> None:
            for text, seconds in texts:
                rows.put(_key(turn, marks.ref_of(text)), text.encode(errors="surrogatepass"), float(seconds))

        try:
            if services.store.up:
                await services.store.update(put)
                return True
        except api.StoreError:
            pass
        turn.report("plugin", "failed", plugin="trim", reason="the store is unavailable, so results were left whole")
        return False

    @hookimpl
    async def serve(self, call: Call, services: Services) -> Result | None:
        if not (call.is_lookup and call.name == marks.TOOL and (turn := call.turn)):
            return None
        try:
            query = msgspec.convert(call.arguments, reading.Query, strict=False)
            text = await self._original(turn, query.ref, services)
            result = Result(body=encode(await _run(lambda: reading.read(text, query), len(text))))
        except ValueError as error:
            result = Result.refusing(Refusal("invalid_arguments", f"Not read: {error}", "nothing to read there"))
        except api.StoreError:
            result = Result.refusing(Refusal("unavailable", "Not read: try again later.", "the store is unavailable"))
        if account := Account.of(turn):
            account = account._replace(read=account.read + len(call.text or "") + len(result.body))
            account.keep(turn)
            self._saved.labels(turn.route.name).dec(account.prompt(turn))
        return result

    async def _original(self, turn: Turn, ref: str, services: Services) -> str:
        results = [message for message in reversed(turn.messages) if message.role == "tool"]
        found = (message.text for message in results if marks.ref_of(message.text) == ref)
        if (text := await _run(lambda: next(found, None), sum(map(size, results)))) is not None:
            return text
        if (stored := await services.store.get(_key(turn, ref), bytes)) is None:
            raise ValueError(GONE.format(ref))
        return stored.decode(errors="surrogatepass")

    @hookimpl
    async def edit_result(self, result: Result, call: Call, settings: Shape, services: Services) -> Rewrite | None:
        if call.served and call.turn and not call.is_lookup:
            body = await self._for_model(result, call.turn, settings, services)
        elif call.own or call.served or call.parent or not settings.for_agent:
            return None
        else:
            edit = bodies.of_mcp if call.route.kind == "mcp" else bodies.of_http
            body = await _run(lambda: edit(result, settings), len(result.body))
        return None if body == result.body else Rewrite(body, f"trimmed from {len(result.body)} to {len(body)} bytes")

    async def _for_model(self, result: Result, turn: Turn, shape: Shape, services: Services) -> bytes:
        """The result of a tool that the sidecar offered is in no later request, so the rest of it is stored."""
        if shape.mode == "enforce" and Account.of(turn) is None:
            return result.body
        if result.failed:
            shape = msgspec.structs.replace(shape, envelope=False)  # It is put in one of the sidecar's own.
        whole = result.body.decode(errors="replace")
        text = await _run(lambda: trim(whole, shape, failed=result.failed), len(whole))
        if text == whole or (
            shape.mode == "enforce" and not await self._store(turn, [(whole, shape.keep_for)], services)
        ):
            return result.body
        return encode(text)
