"""What the fuzzers and the benchmark of limits have found."""

import gzip
import json
from urllib.parse import parse_qsl

import pytest

from reach_plugins.sql.statement import parse
from reach_plugins.validate.schemas import Schema
from reach_sidecar import jsontext, limits
from reach_sidecar.cel import MAX_MAPPED, ExpressionError
from reach_sidecar.limits import BODY_BYTES, TooLarge, Unreadable
from reach_sidecar.messages import Headers, Request
from reach_sidecar.protocols import encodings, forms, models, sse
from reach_sidecar.protocols.http_tools import Parts
from reach_sidecar.templates import Template
from tests.benchmarks.limits import BACKTRACKS, MULTIPART, TRAP, doubling, parts
from tests.fuzz import paths, streams

PAY, GET = ("pay", '{"n": 1}'), ("get", '{"m": 2}')


def piece(index, call_id, name, arguments):
    call = {"index": index, "id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"object": "chat.completion.chunk", "choices": [{"index": 0, "delta": {"tool_calls": [call]}}]}


def block(index, name=None, arguments=""):
    content = {"type": "tool_use", "id": name, "name": name, "input": {}} if name else {"type": "text", "text": ""}
    delta = {"type": "content_block_delta", "index": index, "delta": {"type": "input_json_delta"}}
    delta["delta"]["partial_json"] = arguments
    return [{"type": "content_block_start", "index": index, "content_block": content}, *([delta] if name else [])]


def item(stage, arguments):
    call = {"type": "function_call", "id": "f", "call_id": "c", "name": "pay", "arguments": arguments}
    return {"type": f"response.output_item.{stage}", "output_index": 0, "item": call}


START = {"type": "message_start", "message": {"id": "m", "content": [], "usage": {"output_tokens": 0}}}
CREATED = {"type": "response.created", "response": {"id": "r", "output": []}}
COMPLETED = {"type": "response.completed", "response": {"id": "r", "output": [item("done", PAY[1])["item"]]}}
SDKS = {dialect: sdk for dialect, _, sdk in streams.DIALECTS}


def relayed(stream, values):
    early = b"".join(stream.take(sse.event(value, value.get("type"))) for value in values)
    reply = stream.reply()
    reply.changed |= reply.ambiguous
    return early + stream.release(reply)


@pytest.mark.parametrize(
    ("dialect", "values", "calls"),
    [
        (models.CHAT, [piece(0, "a", "pay", '{"n"'), piece(0, "a", "pay", ": 1}")], {PAY}),
        (models.CHAT, [piece(0, "a", "pa", "{}"), piece(0, "b", "y", "")], {("pa", "{}"), ("y", "{}")}),
        (models.ANTHROPIC, [START, *block(0), *block(0), *block(1, *PAY), *block(2, *GET)], {PAY, GET}),
        (models.ANTHROPIC, [START, *block(1, *PAY), *block(0, *GET)], {PAY, GET}),
        (models.RESPONSES, [CREATED, item("added", ""), item("done", "{}"), COMPLETED], {PAY}),
    ],
)
def test_a_stream_that_an_sdk_would_read_as_other_calls_is_written_anew(dialect, values, calls):
    assert streams.assembled(SDKS[dialect], relayed(dialect.stream(), values)) == calls


def test_a_late_call_at_a_used_index_does_not_repeat_the_calls_that_are_out():
    stream = models.CHAT.stream()
    sent = relayed(stream, [piece(0, "a", *PAY)]) + relayed(stream, [piece(0, "b", *GET)])
    assert streams.assembled(streams.chat_calls, sent) == {PAY, GET}


@pytest.mark.parametrize("last", [START, {"index": 1, "content_block": block(1, *PAY)[0]["content_block"]}])
def test_an_anthropic_stream_that_begins_again_or_leaves_out_a_type_is_not_relayed(last):
    with pytest.raises(Unreadable):
        relayed(models.ANTHROPIC.stream(), [START, *block(0, *GET), last])


def test_an_index_that_is_a_list_is_survived():
    stream = models.ANTHROPIC.stream()
    sent = relayed(stream, [START, *block(0, *PAY), block([], *GET)[1] | {"delta": {}}, block(7, *GET)[1]])
    assert streams.assembled(streams.anthropic_calls, sent) == {PAY}


@pytest.mark.parametrize("path", [b"a\\\0b", b"%00\\..\\pay", b"o\\a%2fb\\x", b"%00%2f..%2fpay;a", b"..;/../pay;%00"])
def test_no_server_reads_a_path_in_a_way_that_we_do_not(path):
    paths.check(path)


@pytest.mark.parametrize("query", ["select $::i", "select #a", "select :a::int", "select :a(1)", "select :$a"])
def test_every_parameter_of_sqlites_own_is_a_fault(query):
    with pytest.raises(ValueError, match="write it as :name"):
        parse(query, "sqlite")


@pytest.mark.parametrize("read", [jsontext.loads, jsontext.load_arguments])
@pytest.mark.parametrize("spell", [str, str.encode, lambda text: text.encode("utf-16")])
def test_values_are_counted_and_commas_in_text_are_not(read, spell):
    text = '\\",' * limits.JSON_VALUES
    assert read(spell(json.dumps([text]))) == [text]
    with pytest.raises(TooLarge, match="1,000,000 values"):
        read(spell("[" + "1," * limits.JSON_VALUES + "1]"))


@pytest.mark.parametrize(("member", "count"), [(b"", 50_001), (bytes(BODY_BYTES // 2), 3)], ids=["empty", "large"])
def test_compressed_members_are_bounded(member, count):
    with pytest.raises(TooLarge):
        encodings.decoded(Headers({"Content-Encoding": "gzip, gzip"}), gzip.compress(gzip.compress(member, 1) * count))


def test_a_flood_of_blank_events_is_refused():
    with pytest.raises(TooLarge, match="events"):
        sse.Framer().feed(b"\n\n" * (sse.MAX_EVENTS + 1))


def test_brackets_are_counted_over_a_whole_form():
    with pytest.raises(Unreadable, match="brackets"):
        forms.read_form("&".join(f"f{at}{'[a]' * 100}=1" for at in range(1001)))


@pytest.mark.parametrize("value", ["%41\\x41\\", "%", "%4%41%zz", "%C3%A9é%C3", "a+%2B%25", "%ff\n%00"])
def test_escapes_are_read_as_the_standard_library_reads_them(value):
    assert forms.read_form(f"a={value}") == dict(parse_qsl(f"a={value}", errors="surrogateescape"))


@pytest.mark.parametrize(
    ("text", "taken"),
    [
        *((text, True) for text in ("[INFO] x", "[2024-01-01] x", "[2024-01-01 09:00:00] x", "[section]\na=1")),
        *((text, False) for text in ('{"n": 9} x', '{"n": 1}\n{"n": 9}', "[1] x", "[1, 2,] x", '[{"n": 9}] x')),
    ],
)
def test_a_body_is_taken_as_text_only_if_no_parser_finds_json_at_its_start(text, taken):
    read = Parts(Request.to("POST", "http://shop.test/log", {"Content-Type": "text/plain"}, text.encode()))
    read.take_body_as_text()
    assert (read.body, read.flaw is None) == (text if taken else None, taken)


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        *((doubling(keyword, 14), {}) for keyword in ("anyOf", "allOf", "oneOf")),
        ({"items": {"type": "integer"}}, ["x"] * 30_000),
        ({"patternProperties": {BACKTRACKS: False}}, {TRAP: 1, TRAP + "!": 1}),
        ({"pattern": "(?=.*b)a"}, "a" * 10_000 + "b"),
    ],
    ids=["anyOf", "allOf", "oneOf", "items", "keys", "text"],
)
def test_a_value_that_is_costly_to_check_gets_one_error(schema, value):
    [error] = Schema(schema).errors(value)
    assert not error.kind.as_dict().get("context")


def test_a_pattern_that_looks_ahead_still_sorts_ordinary_keys():
    schema = Schema({"patternProperties": {"^(?!x-)": {"type": "integer"}}})
    assert schema.accepts({"a": 1, "x-a": "text"}) and not schema.accepts({"a": "text"})


def test_map_takes_any_values_up_to_its_limit():
    template, items = Template.parse("args.all.map(n, [n, '.map('])"), [None, True, 1, 1.5, "é", {"a": [1]}]
    assert template.value({"args": {"all": items}}) == [[item, ".map("] for item in items]
    with pytest.raises(ExpressionError, match="too many items"):
        template.value({"args": {"all": [1] * (MAX_MAPPED + 1)}})


def test_times_can_be_mapped_and_then_filtered():
    template = Template.parse("args.all.map(t, timestamp(t)).filter(t, t.getFullYear() > 2020).size()")
    assert template.value({"args": {"all": ["2020-01-01T00:00:00Z", "2024-01-01T00:00:00Z"]}}) == 1


def test_a_nul_hides_no_text_from_a_condition():
    assert Template.parse("args.text.contains('drop')").value({"args": {"text": "a\0 drop"}}) is True


def test_a_multipart_body_may_have_as_many_fields_as_a_form():
    assert len(forms.read_multipart(MULTIPART["Content-Type"], parts(forms.MAX_FIELDS))) == forms.MAX_FIELDS
    with pytest.raises(Unreadable, match="fields"):
        forms.read_multipart(MULTIPART["Content-Type"], parts(forms.MAX_FIELDS + 1))


def test_a_byte_order_mark_after_the_start_is_refused_since_clients_pass_over_its_line():
    framer = sse.Framer()
    assert [sse.data_of(event) for event in framer.feed(b"\xef\xbb\xbfdata: x\n\n")] == [b"x"]
    with pytest.raises(Unreadable):
        framer.feed(b"\xef\xbb\xbfdata: y\n\n")
