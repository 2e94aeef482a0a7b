"""Plugins that use the parts of the API that the built-in ones may not. They run in the sidecar under test."""

from reach_sidecar import api
from reach_sidecar.api import hookimpl

LOOKUP = api.ToolSpec("lookup", "Finds a word.", {"type": "object", "properties": {"word": {"type": "string"}}})
ANSWERS = {
    "!text": api.Answer("From the sidecar."),
    "!call": api.Answer(call=("get", {"id": 1})),
    "!invalid": api.Answer(call=("get", {"id": "oops"})),
    "!refuse": api.Answer(refusal=api.Refusal("forbidden", "No.", "a test")),
}


class Editor:
    """Words its edits differently on every turn, so only the engine can keep what the model has seen the same."""

    kind, rank = "optimiser", 50

    class Settings(api.Settings, frozen=True):
        drop: tuple[str, ...] = ("now",)

    @hookimpl
    def edit_request(self, turn, settings):
        turn.kept["editor"] = count = turn.kept.get("editor", 0) + 1
        yield from (api.DropTools(settings.drop), api.DescribeTool("get", f"Turn {count}."), api.OfferTool(LOOKUP))
        yield api.Pin(0.25)
        for at, message in enumerate(turn.messages):
            if message.role == "tool":
                yield api.SetText(at, f"{message.text.upper()} {count}")
        last = turn.messages[-1].text if turn.messages else ""
        if last.endswith("!notice"):
            yield api.Notice(f"Notice {count}.")
        if answer := ANSWERS.get(last.rpartition(" ")[2]):
            yield answer

    @hookimpl
    async def serve(self, call):
        return api.Result(body=f"{call.arguments['word']} is a word".encode()) if call.name == LOOKUP.name else None


class Masker:
    kind, rank = "guard", 50

    @hookimpl
    def edit_result(self, result):
        return api.Rewrite(result.body.replace(b"4242", b"*"), "a card number") if b"4242" in result.body else None


class Notes:
    kind, rank = "optimiser", 50

    @hookimpl
    async def lifespan(self, services):
        async def write(given):
            await services.store.update(lambda rows: rows.put(f"note:{given['name']}", given["text"], 600))

        async def read(given):
            if (text := await services.store.get(f"note:{given['name']}", str)) is None:
                raise api.AdminError(404, "no such note")
            return {"text": text}

        services.admin["POST", "/api/notes/{name}"], services.admin["GET", "/api/notes/{name}"] = write, read
        yield
        await write({"name": "last", "text": "stopped"})
