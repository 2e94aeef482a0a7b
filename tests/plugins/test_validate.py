import json

import pytest
from aiohttp import web

from reach_plugins.audit import Audit
from reach_plugins.validate import Validate
from reach_sidecar.api import Mend, Refuse, Tool, limits
from reach_sidecar.refusals import CODES
from reach_sidecar.testing import ScriptedModel, a_call, a_rig, a_turn
from tests.support import wire

INTEGER, STRING, BOOLEAN = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}
NUMBERS = {"type": "array", "items": INTEGER}


def holding(**properties):
    return {"type": "object", "properties": properties}


def judged(schema, arguments, settings=None, **fields):
    call = a_call("tool", schema=schema, **{"stage": "proposed"} | fields)
    call.arguments = arguments
    return Validate().judge(call, Validate.Settings(**settings or {}))


def of_value(schema, value, **fields):
    return judged(holding(x=schema), {"x": value}, **fields)


def unreadable(text, **fields):
    return judged(holding(x=INTEGER), None, text=text, flaw="the arguments cannot be read", **fields)


@pytest.mark.parametrize(
    ("schema", "given", "meant", "reason"),
    [
        (INTEGER, "5", 5, "a value in quotes"),
        (INTEGER, " -5.0 ", -5, "a value in quotes"),
        (INTEGER, "123456789012345678901", 123456789012345678901, "a value in quotes"),
        ({"type": "number"}, "2.5", 2.5, "a value in quotes"),
        (BOOLEAN, "False", False, "a value in quotes"),
        (STRING, 123456789012345678, "123456789012345678", "a number for a string"),
        ({"enum": ["Paid", "open"]}, "PAID", "Paid", "an enum's spelling"),
        ({"enum": [1, 2]}, "2", 2, "an enum's spelling"),
        ({"const": "EUR"}, "eur", "EUR", "an enum's spelling"),
        (NUMBERS, "[1, 2]", [1, 2], "encoded JSON"),
        (NUMBERS, json.dumps('["1"]'), [1], "encoded JSON, a value in quotes"),
        (holding(**{"0": INTEGER}), {"0": "1"}, {"0": 1}, "a value in quotes"),
        (holding(**{"007": INTEGER}), {"007": "1"}, {"007": 1}, "a value in quotes"),
        ({"anyOf": [INTEGER, {"type": "null"}]}, "5", 5, "a value in quotes"),
    ],
)
def test_what_has_one_reading_is_mended(schema, given, meant, reason):
    verdict = of_value(schema, given)
    assert (verdict, type(verdict.arguments["x"])) == (Mend({"x": meant}, reason), type(meant))


def test_arguments_that_are_fenced_or_encoded_twice_are_unwrapped():
    assert unreadable('```json\n{"x": 1}\n```') == Mend({"x": 1}, "a code fence")
    assert judged(holding(x=INTEGER), '{"x": 1}') == Mend({"x": 1}, "encoded JSON")


def test_a_mend_touches_neither_valid_values_nor_the_original():
    arguments = {"n": "5", "zip": "5", "other": "5"}
    assert judged(holding(n=INTEGER, zip=STRING), arguments).arguments == {"n": 5, "zip": "5", "other": "5"}
    assert arguments["n"] == "5"


@pytest.mark.parametrize(
    ("schema", "given"),
    [
        *((INTEGER, given) for given in ("five", "5.5", 5.5, "1,000", "007", "5 kg", "", True, "true", None, [5])),
        (INTEGER, "1e30"),
        ({"type": "number"}, "NaN"),
        *((BOOLEAN, given) for given in ("yes", "1", 1)),
        *((STRING, given) for given in (1.10, True, None)),
        *((NUMBERS, given) for given in (1, "1,2", "[1, 2")),
        ({"enum": ["mb", "MB"]}, "Mb"),
        ({"enum": ["paid"]}, "payed"),
        ({"type": "integer", "maximum": 10}, "11"),
        ({"anyOf": [INTEGER, {"type": "string", "enum": ["1E1"]}]}, "1e1"),
    ],
)
def test_nothing_is_guessed(schema, given):
    assert isinstance(of_value(schema, given), Refuse)


@pytest.mark.parametrize("text", ['{"x": 1', '```json\n{"x": 1\n```', "{'x': 1}", '{"x": 1}{"x": 2}', 'Use {"x": 1}'])
def test_json_that_is_cut_off_or_loose_is_never_completed(text):
    assert "Send one whole JSON object" in unreadable(text).refusal.message


def test_a_missing_value_is_not_filled_from_its_default():
    assert isinstance(judged(holding(x={"default": 1}) | {"required": ["x"]}, {}), Refuse)


def test_mending_can_be_turned_off():
    assert isinstance(of_value(INTEGER, "5", settings={"mend": False}), Refuse)
    assert isinstance(unreadable('```{"x": 1}```', settings={"mend": False}), Refuse)


@pytest.mark.parametrize(
    ("schema", "text", "value"), [(INTEGER, "007", 7), (BOOLEAN, "1", True), (NUMBERS, "1,2", [1, 2])]
)
def test_text_from_a_url_is_read_as_its_type_which_is_no_mend(schema, text, value):
    verdict = of_value(schema, text, stage="executing", textual=frozenset("x"), settings={"mend": False})
    assert verdict == Mend({"x": value}, None)


@pytest.mark.parametrize("schema", [STRING, {"enum": ["a"]}, {"allOf": [STRING]}, {"$ref": "#/$defs/text"}])
def test_nullable_admits_null_and_nothing_else(schema):
    def whole(**more):
        return holding(x=schema | more) | {"$defs": {"text": STRING}}

    assert judged(whole(nullable=True), {"x": None}) is None
    assert isinstance(judged(whole(nullable=True), {"x": []}), Refuse)
    assert isinstance(judged(whole(nullable=False), {"x": None}), Refuse)


@pytest.mark.parametrize("schema", [{"type": "text"}, {"pattern": "("}, {"$ref": "#/absent"}, {"required": True}, 7])
def test_a_schema_that_does_not_compile_is_not_the_models_fault(schema):
    assert of_value(schema, "anything") is None


def test_the_policys_schema_holds_even_if_the_agents_does_not_compile():
    tool = Tool("tool", parameters=holding(x={"maximum": 1}))
    assert isinstance(of_value({"type": "text"}, 2, tool=tool), Refuse)


def test_no_reference_is_fetched(serve, tmp_path):
    async def refuse_all(request):
        return web.json_response(False)

    server = serve(refuse_all)
    (file := tmp_path / "schema.json").write_text("false")
    for address in (f"{server.url}/schema.json", file.as_uri()):
        assert of_value({"$ref": address}, 1) is None
        assert judged({"$schema": address}, {}) is None
    assert server.requests == []


def test_a_schema_over_the_limit_is_refused_without_asking_again():
    verdict = judged({"description": "x" * limits.SCHEMA_BYTES}, {})
    assert (verdict.refusal.code, verdict.reasks) == ("too_large", 0)


def test_only_a_declared_tools_call_is_kept_from_the_agent():
    verdicts = [of_value(INTEGER, "x", tool=tool) for tool in (None, Tool("tool"))]
    assert [(verdict.reasks, verdict.then) for verdict in verdicts] == [(2, "pass"), (2, "replace")]


@pytest.mark.parametrize(
    ("schema", "given", "message"),
    [
        ({"pattern": "^[0-9]{18}$"}, "abc123", 'x must match ^[0-9]{18}$; got "abc123".'),
        ({"enum": ["a", "b"]}, "确", 'x must be one of ["a","b"]; got "确".'),
        (NUMBERS, [1, None], "x[1] must be of type integer; got null."),
        ({"maximum": 10}, 11, "x must be at most 10; got 11."),
        ({"not": {"const": 1}}, 1, 'x must fit {"not":{"const":1}}; got 1.'),
        (
            holding(n=INTEGER) | {"required": ["n"]},
            {},
            'x.n is required and is missing; it must fit {"type":"integer"}.',
        ),
        (
            holding(n=INTEGER) | {"additionalProperties": False},
            {"m": 1},
            'x must not have ["m"]; the accepted keys are: n.',
        ),
    ],
)
def test_a_refusal_says_what_was_wrong_what_was_given_and_what_is_accepted(schema, given, message):
    assert of_value(schema, given).refusal.message == message


def test_a_refusal_stays_short_however_much_is_wrong():
    message = of_value(NUMBERS, ["x" * 5000] * 500).refusal.message
    assert len(message) < 2500
    assert message.endswith("There are more errors.")


def test_an_invented_tool_is_told_the_closest_that_the_model_can_see():
    turn = a_turn(tools={"weather": {}, "get_order": {}, "get_secret": {}}, dropped=frozenset(["get_secret"]))
    verdict = Validate().judge(a_call("get_ordr", stage="proposed", offered=False, turn=turn), Validate.Settings())
    assert verdict.refusal.message.endswith('"get_ordr". The closest that exist: get_order, weather.')


@pytest.mark.parametrize(
    "arguments", [{"n": "hunter2"}, {"hunter2": 1}, {"map": {"hunter2": "x"}}, {"kind": "HUNTER2"}, "hunter2"]
)
async def test_the_audits_reason_holds_no_values(arguments):
    schema = holding(n=INTEGER, map={"additionalProperties": INTEGER}, kind={"enum": ["hunter2"]})
    async with a_rig({"validate": Validate(), "audit": Audit()}, {"validate": Validate.Settings(mode="shadow")}) as rig:
        await rig.chain.judge(rig.call(arguments, schema=schema | {"additionalProperties": False}))
    [line] = rig.journal.lines
    assert line["reason"]
    assert "hunter2" not in json.dumps(line).lower()


@pytest.mark.parametrize(
    ("wording", "sentence"),
    [
        ({}, CODES["invalid_arguments"].en),
        ({"language": "zh"}, "部分信息缺失或无效，操作未执行。"),
        ({"language": "zh", "say": {"invalid_arguments": "请检查订单号。"}}, "请检查订单号。"),
    ],
    ids=["english", "chinese", "replaced"],
)
def test_the_user_hears_the_policys_sentence_on_both_sides(reach, running, wording, sentence):
    model = running(ScriptedModel(lambda seen: wire.INVALID))
    routes = wire.route("model", "llm", model.url), wire.route("shop", "http", f"{model.url}/shop")
    tools = {"get": {"route": "shop", "http": "GET /{id}", "parameters": wire.SCHEMAS["get"]}}
    sidecar = reach(wire.policy(*routes, tools=tools, **wording))

    reply = wire.send(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat"))
    refusal = wire.send(f"{sidecar.url}/shop/%E7%A1%AE")

    assert reply.json()["choices"][0]["message"]["content"] == sentence
    assert (refusal.status, refusal.json()["error"]["say"], refusal.reason.isascii()) == (422, sentence, True)
