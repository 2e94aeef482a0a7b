"""Tools that the sidecar adds to a model's list, and runs before the agent gets the reply."""

import json
import re
import threading

import pytest
from aiohttp import web

from reach_sidecar.testing import Say, ScriptedModel, Use
from tests.support import wire
from tests.support.callers import Conversation
from tests.support.doors import TAKES_ID, Service, doors_for, tool
from tests.support.writes import unique

ROWS = [{"sku": f"S{n:05}", "note": "words " * 20 + f"note {n}"} for n in range(200)]
OFFERED = ["look", "left", "right", "second", "costly", "asking", "clipped", "both"]
every_protocol = pytest.mark.parametrize("dialect", [*wire.PATHS, "chained"])


class Chat(Conversation):
    """A provider's own SDK. With `tools=False` its requests have no tool list at all."""

    def __init__(self, sidecar, dialect="chat", stream=False, tools=False, route="model", **options):
        url, chained = f"{sidecar.url}/{route}", dialect == "chained"
        super().__init__("responses" if chained else dialect, url, stream, chained=chained, **options)
        self._tools = tools

    def _fetch(self, api, request, final):
        return super()._fetch(api, {key: v for key, v in request.items() if self._tools or key != "tools"}, final)


def policy(service, model):
    look = {"tool": "look", "args": {"id": "args.id"}}
    tools = {
        "look": tool("look", offer=True),
        "left": tool("left", offer={"parallel": True}),
        "right": tool("right", offer={"parallel": True}),
        "second": tool("second", offer={"parallel": True, "after": ["left"]}),
        "costly": tool("costly", offer=True, effect="read", risk=["money"]),
        "asking": tool("asking", offer=True, plugins={"confirm": {"when": "true", "approvers": ["chat"]}}),
        "both": {"description": "Both.", "offer": True, "steps": {"one": look, "two": look | {"after": ["one"]}}},
        "clipped": tool("clipped", offer=True, plugins={"trim": True}),
        "unoffered": tool("unoffered"),
    }
    routes = [wire.route("model", "llm", model), wire.route("trimming", "llm", model, plugins={"trim": True})]
    routes += [wire.route("watched", "llm", model, mode="shadow")]
    routes += [wire.route("watched_trim", "llm", model, plugins={"trim": {"mode": "shadow"}})]
    return wire.policy(*routes, wire.route("api", "http", service), tools=tools)


@pytest.fixture(scope="module")
def started():
    with doors_for(policy) as doors:
        yield doors


@pytest.fixture
def doors(started):
    """The scripted model signs its reasoning, and refuses a prompt that does not extend the last."""
    started.model.strict = started.model.thinking = True
    return started


@pytest.fixture
def id():
    return unique()


def results(model):
    return [message for message in model.seen[-1].messages if message.role == "tool"]


def in_background(work):
    (thread := threading.Thread(target=work, daemon=True)).start()
    return thread


@every_protocol
@wire.streamed_or_not
@pytest.mark.parametrize("tools", [False, True], ids=["no tools", "own tools"])
def test_an_unchanged_agent_gains_live_data_and_later_turns_keep_it(doors, id, dialect, stream, tools):
    doors.service.plan("look", id, {"state": "shipped"})
    replies = [Use("look", {"id": id}), Say("It has shipped."), Use("left", {"id": id}), Say("Yes."), Say("Bye.")]
    doors.model.play(replies)
    chat = Chat(doors.sidecar, dialect, stream, tools)
    assert (chat.ask(), chat.text, chat.ended_cleanly) == ([], "It has shipped.", True)
    assert doors.model.seen[0].tools == [*(wire.SCHEMAS if tools else ()), *OFFERED, "reach_read_result"]
    chat.ask(), chat.ask()
    assert (chat.text, doors.model.rejected) == ("Bye.", [])
    assert [json.loads(each.text) for each in results(doors.model)] == [
        {"state": "shipped"},
        {"tool": "left", "id": id, "nth": 1},
    ]
    assert id not in json.dumps([chat.history, chat.reply])


def test_the_model_is_given_the_policys_description_and_schema(doors):
    doors.model.play([Say("Hello.")])
    Chat(doors.sidecar).ask()
    function = doors.model.seen[0].body["tools"][0]["function"]
    assert function == {"name": "look", "description": "About look.", "parameters": TAKES_ID}


@wire.every_dialect
@wire.streamed_or_not
def test_the_agent_gets_the_usage_of_all_rounds(doors, id, dialect, stream):
    doors.model.play([Use("look", {"id": id}), Say("Found.")])
    asks = {"stream_options": {"include_usage": True}} if stream and dialect == "chat" else {}
    (chat := Chat(doors.sidecar, dialect, stream, **asks)).ask()
    usage = chat.reply["usage"]
    assert usage.get("input_tokens", usage.get("prompt_tokens")) == sum(read for read, _ in doors.model.usage)


@every_protocol
@wire.streamed_or_not
def test_in_a_mixed_reply_ours_run_and_the_agents_are_asked_for_again(doors, id, dialect, stream):
    doors.model.play([[wire.VALID, Use("look", {"id": id})], wire.VALID, Say("Done.")])
    chat = Chat(doors.sidecar, dialect, stream, tools=True)
    assert chat.ask() == [("get", {"id": 7})]
    chat.answer("the agent's")
    not_run, ours, theirs = (each.text for each in results(doors.model))
    assert (not_run.startswith("Not run"), json.loads(ours)["id"], theirs) == (True, id, "the agent's")
    assert (chat.text, doors.service.called(id)) == ("Done.", ["look"])


def test_one_bad_call_stops_its_whole_reply(doors, id):
    doors.model.play([[Use("look", {"id": id}), Use("left", {})], Say("Sorry.")])
    Chat(doors.sidecar).ask()
    not_run, refused = (each.text for each in results(doors.model))
    assert (not_run.startswith("Not run"), "invalid_arguments" in refused, doors.service.got(id)) == (True, True, [])


def test_a_misspelt_call_is_told_of_the_offered_tools(doors, id):
    doors.model.play([Use("lookk", {"id": id}), Say("Sorry.")])
    assert Chat(doors.sidecar, tools=True).ask() == []
    assert re.search(r"closest that exist: look\b", doors.model.seen[-1].last.text)


def test_an_agent_with_no_tools_is_never_handed_a_misspelt_call(doors, id):
    doors.model.play([Use("lookk", {"id": id}), Use("look", {"id": id}), Say("Found.")])
    chat = Chat(doors.sidecar)
    assert (chat.ask(), chat.text) == ([], "Found.")


def test_a_tool_that_is_not_offered_is_not_run(doors, id):
    doors.model.play(lambda _: Use("unoffered", {"id": id}))
    assert (Chat(doors.sidecar, tools=True).ask(), doors.service.got(id)) == ([], [])


@wire.every_dialect
@wire.streamed_or_not
def test_there_are_at_most_six_rounds(doors, id, dialect, stream):
    doors.model.play([*[Use("look", {"id": id})] * 7, Say("Go on.")])
    chat = Chat(doors.sidecar, dialect, stream)
    assert (chat.ask(), chat.ended_cleanly, len(doors.service.got(id))) == ([], True, 6)
    assert ["last lookup" in each.text for each in results(doors.model)] == [False] * 5 + [True]
    assert "reached the limit" in chat.text
    chat.ask()
    assert (chat.text, doors.model.rejected) == ("Go on.", [])


def test_an_agents_tool_of_the_same_name_wins(reach, running, id):
    service, model = running(Service()), running(ScriptedModel([Use("get", {"id": 7})]))
    routes = wire.route("model", "llm", model.url), wire.route("api", "http", service.url)
    sidecar = reach(wire.policy(*routes, tools={"get": tool("get", offer=True, parameters={"type": "object"})}))
    assert Chat(sidecar, tools=True).ask() == [("get", {"id": 7})]
    assert (model.seen[0].tools, service.requests) == ([*wire.SCHEMAS], [])


def test_in_shadow_the_offer_is_only_reported(doors):
    doors.model.play([Say("Hello.")])
    Chat(doors.sidecar, route="watched").ask()
    assert "tools" not in doors.model.seen[0].body
    assert doors.sidecar.audit(status="OfferTool", plugin="offer", shadow=True)


@pytest.mark.parametrize("fields", [{"tool_choice": "none"}, {"n": 2}])
def test_nothing_is_offered_to_a_model_that_could_not_use_it(doors, fields):
    doors.model.play([Say("Hello.")])
    Chat(doors.sidecar, tools=True, **fields).ask()
    assert doors.model.seen[0].tools == [*wire.SCHEMAS]


def test_a_workflow_of_reads_can_be_offered(doors, id):
    doors.model.play([Use("both", {"id": id}), Say("Found.")])
    Chat(doors.sidecar).ask()
    assert {name: data["nth"] for name, data in json.loads(doors.model.seen[-1].last.text).items()} == {
        "one": 1,
        "two": 2,
    }


# Order


def begin_turn(doors, id, *names):
    """Begin a turn whose first reply calls these tools."""
    doors.model.play([[Use(name, {"id": id}, f"call_{at}") for at, name in enumerate(names)], Say("Done.")])
    return in_background(Chat(doors.sidecar).ask)


def assert_results_are_in_call_order(doors, *names):
    told = [(each.call_id, json.loads(each.text)["tool"]) for each in results(doors.model)]
    assert told == [(f"call_{at}", name) for at, name in enumerate(names)]


@pytest.mark.parametrize(
    ("names", "first"),
    [
        (["look", "look"], "look"),
        (["look", "left"], "look"),
        (["left", "look", "right"], "left"),
        (["second", "left"], "left"),
    ],
)
def test_a_call_waits_for_the_one_before_unless_both_may_run_together(doors, id, names, first):
    hold = doors.service.hold(first, id)
    turn = begin_turn(doors, id, *names)
    hold.reached()
    doors.http("unoffered", {"id": unique()})  # Whatever had been sent beside it has arrived by now.
    assert doors.service.called(id) == [first]
    hold.set()
    turn.join(wire.PATIENCE)
    assert_results_are_in_call_order(doors, *names)


def test_parallel_calls_run_together_and_return_in_call_order(doors, id):
    left, right = doors.service.hold("left", id), doors.service.hold("right", id)
    turn = begin_turn(doors, id, "left", "right")
    left.reached(), right.reached()
    ended = len(doors.sidecar.audit(at_least=0, event="result", tool_name="right"))
    right.set()
    assert len(doors.sidecar.audit(at_least=ended + 1, event="result", tool_name="right")) > ended
    left.set()
    turn.join(wire.PATIENCE)
    assert_results_are_in_call_order(doors, "left", "right")


@every_protocol
@wire.streamed_or_not
def test_each_result_has_its_calls_id_and_a_failure_spoils_no_other(doors, dialect, stream):
    ids = [unique() for _ in range(20)]
    doors.service.plan("left", ids[3], 404)
    doors.model.play([[Use("left", {"id": each}, f"call_{each}") for each in ids], Say("Done.")])
    Chat(doors.sidecar, dialect, stream).ask()
    told = [(each.call_id, json.loads(each.text).get("id")) for each in results(doors.model)]
    assert told == [(f"call_{each}", None if each == ids[3] else each) for each in ids]


# Trimming


def reads_the_rest(seen):
    if seen.last.role == "user":
        return Use(*seen.last.text.split()[:1], {"id": seen.last.text.split()[1]})
    if ref := re.search(r"ref (\w{12})", seen.last.text):
        return Use("reach_read_result", {"ref": ref[1], "find": "S00150"})
    return Say("Found.")


@wire.every_dialect
@pytest.mark.parametrize(("route", "name"), [("trimming", "look"), ("model", "clipped")])
def test_a_long_result_is_trimmed_and_the_model_can_fetch_the_rest(doors, id, dialect, route, name):
    doors.service.plan(name, id, ROWS)
    doors.model.play(reads_the_rest)
    Chat(doors.sidecar, dialect, route=route).ask(f"{name} {id}")
    cut, rest = (each.text for each in results(doors.model))
    assert (len(cut) <= 2000, "S00000" in cut, "note 150" in cut, "note 150" in rest) == (True, True, False, True)
    assert len(doors.service.got(id)) == 1


def test_the_rest_can_be_fetched_on_a_later_turn(doors, id):
    doors.service.plan("look", id, ROWS)
    script = iter([lambda _: Use("look", {"id": id}), lambda _: Say("Some."), None, lambda _: Say("All.")])

    def read(seen):
        return Use("reach_read_result", {"ref": re.search(r"ref (\w{12})", str(seen.messages))[1], "path": "[150].sku"})

    doors.model.play(lambda seen: (next(script) or read)(seen))
    chat = Chat(doors.sidecar, route="trimming")
    chat.ask(), chat.ask()
    assert (chat.text, "S00150" in doors.model.seen[-1].last.text) == ("All.", True)


@pytest.mark.parametrize(("name", "before"), [("look", []), ("both", [ROWS])])
def test_a_long_failure_is_trimmed_too(doors, id, name, before):
    doors.service.plan("look", id, *before, web.json_response(ROWS, status=400))
    doors.model.play(reads_the_rest)
    Chat(doors.sidecar, route="trimming").ask(f"{name} {id}")
    cut, rest = (each.text for each in results(doors.model))
    assert (json.loads(cut)["error"]["code"], len(cut) < 2500, "note 150" in rest) == ("tool_failed", True, True)


@pytest.mark.parametrize("route", ["model", "watched_trim"])
def test_nothing_is_trimmed_unless_the_policy_enforces_it(doors, id, route):
    doors.service.plan("look", id, ROWS)
    doors.model.play(reads_the_rest)
    Chat(doors.sidecar, route=route).ask(f"look {id}")
    assert json.loads(doors.model.seen[-1].last.text) == ROWS


def test_a_door_gives_the_whole_of_what_a_model_gets_trimmed(doors, id):
    doors.service.plan("clipped", id, ROWS)
    assert doors.http("clipped", {"id": id})["data"] == ROWS


# Confirmation


def calls_when_told(name, id):
    """Like a model that does as it is told: it makes the call again only on the sidecar's word."""

    def script(seen):
        if len(seen.messages) == 1 or "has been approved" in seen.last.text:
            return Use(name, {"id": id})
        return Say("Found." if seen.last.role == "tool" else "Waiting.")

    return script


@every_protocol
@wire.streamed_or_not
def test_an_offered_call_waits_for_the_operator(doors, id, dialect, stream):
    doors.model.play(calls_when_told("costly", id))
    chat = Chat(doors.sidecar, dialect, stream)
    assert (chat.ask(), "needs confirmation" in chat.text) == ([], True)
    chat.ask("confirm")
    assert (chat.text, doors.service.got(id)) == ("Waiting.", [])
    doors.decide(id)
    chat.ask()
    assert (chat.text, doors.service.called(id), doors.model.rejected) == ("Found.", ["costly"], [])


@every_protocol
@wire.streamed_or_not
@pytest.mark.parametrize(("words", "text", "calls"), [("confirm", "Found.", 1), ("cancel", "Waiting.", 0)])
def test_an_offered_call_waits_for_the_user(doors, id, dialect, stream, words, text, calls):
    doors.model.play(calls_when_told("asking", id))
    chat = Chat(doors.sidecar, dialect, stream)
    assert (chat.ask(), 'Reply "confirm"' in chat.text, doors.service.got(id)) == ([], True, [])
    assert (chat.ask(words), chat.text) == ([], text)
    chat.ask("confirm")
    assert (len(doors.service.got(id)), doors.model.rejected) == (calls, [])


# Restarts and reloads


@pytest.fixture
def own(reach, running):
    """A sidecar for one test, and four conversations that have each had a round of `look`."""
    service, models = running(Service()), [running(ScriptedModel([], thinking=True, strict=True)) for _ in range(4)]
    routes = [wire.route(f"m{at}", "llm", model.url) for at, model in enumerate(models)]

    def policy(**tools):
        return wire.policy(*routes, wire.route("api", "http", service.url), tools=tools)

    sidecar = reach(policy(look=tool("look", offer=True)))
    chats = [Chat(sidecar, dialect, route=f"m{at}") for at, dialect in enumerate([*wire.PATHS, "chained"])]
    for model, chat in zip(models, chats, strict=True):
        model.play(lambda seen: Use("look", {"id": "7"}) if seen.last.role == "user" else Say(seen.last.text))
        chat.ask()
    return sidecar, service, policy, list(zip(models, chats, strict=True))


def test_hidden_rounds_outlast_a_crash(own):
    sidecar, service, _, conversations = own
    sidecar.kill(), sidecar.start()
    for model, chat in conversations:
        chat.ask()
        assert (len(results(model)), model.rejected) == (2, [])
    assert len(service.requests) == 8


@pytest.mark.parametrize(
    "tools",
    [{}, {"look": tool("look")}, {"look": tool("look", "POST"), "other": tool("other", offer=True)}],
    ids=["removed", "withdrawn", "now a write"],
)
def test_a_conversation_keeps_its_list_but_a_withdrawn_tool_is_refused(own, tools):
    sidecar, service, policy, conversations = own
    assert sidecar.reload(policy(**tools))
    for model, chat in conversations:
        assert (chat.ask(), json.loads(chat.text)["error"]["code"]) == ([], "unavailable")
        assert ({tuple(seen.tools) for seen in model.seen}, model.rejected) == ({("look",)}, [])
    assert len(service.requests) == 4
    model.play([Say("Hello.")])
    Chat(sidecar, route="m3").ask()
    assert model.seen[0].tools == [name for name in tools if name == "other"]


def test_a_conversation_keeps_the_description_that_it_began_with(own):
    sidecar, _, policy, conversations = own
    assert sidecar.reload(policy(look=tool("moved", offer=True)))
    for model, chat in conversations:
        chat.ask()
        assert (json.loads(chat.text)["tool"], model.rejected) == ("moved", [])
