import json
import random

import pytest

from reach_sidecar import jsontext, limits
from reach_sidecar.limits import Unreadable

readers = pytest.mark.parametrize("read", [jsontext.loads, jsontext.load_arguments])
LEAVES = [None, True, False, 0, -1, 2**70, 0.1, -2.5e-9, "", 'a"\\\n', "确认", "😀", "\ud83d"]


def any_value(rng, depth=0):
    kind = rng.randrange(3) if depth < 4 else 0
    if kind == 0:
        return rng.choice(LEAVES)
    items = [any_value(rng, depth + 1) for _ in range(rng.randrange(4))]
    return items if kind == 1 else {rng.choice(["a", "b", "é", "\udc00"]): item for item in items}


@readers
@pytest.mark.parametrize(
    "text",
    [
        b"123456789012345678901234567890",
        b"0.1234567890123456789012345",
        b"1E+400",
        b"1.0",
        b"-0.0",
        b"[NaN,Infinity,-Infinity]",
        b'{"cut":"\\ud83d","n":0.1234567890123456789012345}',
        '{"z":"确认","a":null}'.encode(),
    ],
)
def test_values_that_other_libraries_bend_come_back_as_they_were(read, text):
    assert jsontext.dumps(read(text)) == text


@readers
def test_reading_and_writing_agree_with_the_standard_library(read):
    for seed in range(300):
        value = any_value(random.Random(seed))
        assert read(json.dumps(value).encode()) == value
        assert json.loads(jsontext.dumps(value)) == value
        assert jsontext.digest(value) == jsontext.digest(read(json.dumps(value, sort_keys=True)))


@readers
@pytest.mark.parametrize("text", [b"", b'{"hunter2": ', b'"hunter2\xff"', b"9" * 5000, b"[" * 100_000], ids=len)
def test_what_is_not_json_is_unreadable_and_is_not_quoted(read, text):
    with pytest.raises(Unreadable) as caught:
        read(text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("values", [("1", "1000"), ("1", "true"), ("[0]", "[false]"), ("null", "0")])
def test_a_key_with_two_values_is_refused_in_arguments(values):
    with pytest.raises(Unreadable, match="given twice"):
        jsontext.load_arguments('{{"outer": {{"n": {}, "\\u006e": {}}}}}'.format(*values))


def test_a_key_repeated_with_the_same_value_has_one_reading():
    assert jsontext.load_arguments('{"n": [1], "n": [1]}') == {"n": [1]}


def test_arguments_may_be_nested_up_to_the_stated_limit():
    assert jsontext.load_arguments("[" * limits.NESTING + "]" * limits.NESTING)
    with pytest.raises(Unreadable, match="nested"):
        jsontext.load_arguments("[" * (limits.NESTING + 1) + "]" * (limits.NESTING + 1))


def test_different_values_have_different_digests():
    values = [1, "1", True, None, [1], {"1": 1}, [1, 2], [2, 1], 2**70, 2**70 + 1]
    assert len({jsontext.digest(value) for value in values}) == len(values)


def test_a_tame_copy_has_neither_surrogates_nor_decimals():
    assert jsontext.tame(jsontext.loads('{"\\ud83d": [0.10000000000000000000001]}')) == {"\ufffd": [0.1]}
