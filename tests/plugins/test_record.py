import json

import pytest
from aiohttp import web

from reach_sidecar import recordings
from reach_sidecar.testing import Say, ScriptedModel
from reach_sidecar.testing.process import eventually
from tests.support import wire


async def fine(request):
    return web.json_response({"ok": True}, status=201)


def of_type(path, kind):
    return [entry for entry in recordings.read(path) if isinstance(entry, kind)]


@pytest.fixture
def recorder(reach, tmp_path):
    def start(*routes, record=None, env=None, **more):
        settings = {"file": str(tmp_path / "r.jsonl")} | (record or {})
        return reach(wire.policy(*routes, plugins={"record": settings}, **more), env=env), tmp_path / "r.jsonl"

    return start


def test_each_message_and_tool_list_is_written_once_in_every_dialect(recorder, running):
    model = running(ScriptedModel([]))
    sidecar, path = recorder(wire.route("model", "llm", model.url))
    ways = [(dialect, stream, False) for dialect in wire.PATHS for stream in (False, True)] + [
        ("responses", False, True)
    ]
    for dialect, stream, chained in ways:
        model.play([wire.INVALID, wire.MENDABLE, Say("Found."), Say("Bye.")])
        agent = wire.Agent(dialect, f"{sidecar.url}/model", stream, chained=chained)
        assert agent.ask(f"Find {dialect} {stream} {chained}.") == [("get", {"id": 7})]
        agent.answer("the result")
        agent.ask("Thanks.")
    sidecar.stop()
    turns = of_type(path, recordings.Turn)
    assert len(turns) == 3 * len(ways)
    for at in range(0, len(turns), 3):
        history = []
        for turn in turns[at : at + 3]:
            history = [*turn.history(history), turn.reply]
        assert [message.text for message in history[-4:]] == ["the result", "Found.", "Thanks.", "Bye."]
        assert [call.arguments for call in turns[at].calls] == [{"id": "oops"}, {"id": "7"}]
        assert history[-5].calls[0].arguments == {"id": 7}
    assert path.read_text().count("the result") == len(ways)
    assert len(of_type(path, recordings.Tools)) == 1
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_shadow_run_records_undeclared_requests_without_secrets_and_sends_them_unchanged(recorder, serve):
    shop = serve(fine)
    keys = {"credentials": {"headers": {"X-Key": "${env:SHOP_KEY}"}}}
    route = wire.route("shop", "http", f"{shop.url}/api", plugins=keys)
    sidecar, path = recorder(route, mode="shadow", env={"SHOP_KEY": "plain looking"})
    body = wire.encode({"note": "it is plain looking", "password": "hunter22", "amount": 5})
    target = "/users/mia%40example.com/refunds?api_key=abc987&tag=a&tag=b"
    wire.send(f"{sidecar.url}/shop{target}", body, wire.JSON | {"X-Other": "in a header"})
    sidecar.stop()
    assert [(r.target, r.body) for r in shop.requests] == [(f"/api{target}", body)]
    [request] = of_type(path, recordings.Request)
    assert (request.method, request.status, request.tool, request.body["amount"]) == ("POST", 201, None, 5)
    assert request.query["tag"] == ["a", "b"] and request.path.endswith("@redacted.invalid/refunds")
    assert not [s for s in ("plain looking", "hunter22", "abc987", "mia", "in a header") if s in path.read_text()]


def test_recording_stops_at_its_cap_and_goes_on_in_a_new_file(recorder, serve):
    sidecar, path = recorder(wire.route("shop", "http", serve(fine).url), record={"max_mb": 0.001})
    for _ in range(30):
        assert json.loads(wire.send(f"{sidecar.url}/shop/orders").body) == {"ok": True}
    assert eventually(lambda: "reached max_mb" in sidecar.log())
    assert path.rename(path.with_suffix(".old")).stat().st_size < 1500
    wire.send(f"{sidecar.url}/shop/orders")
    sidecar.stop()
    assert [type(entry) for entry in recordings.read(path)][:3] == [
        recordings.Route,
        recordings.Gap,
        recordings.Request,
    ]


def test_traffic_goes_on_when_the_file_cannot_be_written(recorder, serve, tmp_path):
    sidecar, _ = recorder(wire.route("shop", "http", serve(fine).url), record={"file": str(tmp_path / "no" / "r")})
    assert wire.send(f"{sidecar.url}/shop/orders").status == 201
    assert eventually(lambda: "cannot record to" in sidecar.log())
