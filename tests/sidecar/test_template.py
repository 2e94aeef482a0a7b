import random
from decimal import Decimal

import pytest

from reach_sidecar import jsontext
from reach_sidecar.api import MISSING, ExpressionError, Template


class Values(Template):
    variables = ("args", "steps")


def template(tree):
    if isinstance(tree, dict):
        return Values({key: template(part) for key, part in tree.items()})
    return Values([template(part) for part in tree]) if isinstance(tree, list) else Values.parse(tree)


def value(tree, steps=None, **args):
    return template(tree).value({"args": args, "steps": steps or {}})


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("'args.n'", "args.n"),
        ("(args.n - 1) * 10", 20),
        ("true", True),
        ("null", None),
        ("1.5", 1.5),
        ("args", {"n": 3}),
        ("args.size()", 1),
        ("[args.n, {'a': args['n']}]", [3, {"a": 3}]),
        ("int(timestamp('2024-03-01T08:00:00+08:00'))", 1709251200),
        ("timestamp(1709251200)", "2024-03-01T00:00:00Z"),
        ("duration('90s')", 90),
        ("b'abc'", "abc"),
        ("{true: 1, 2: [b'x']}", {"true": 1, "2": ["x"]}),
    ],
)
def test_a_leaf_is_json(text, expected):
    assert jsontext.loads(jsontext.dumps(value(text, n=3))) == expected


def test_a_mapping_that_cel_makes_has_its_keys_in_one_order():
    assert list(value("{'title': 1, 'url': 2, 'id': 3, 'a': 4, 'z': 5}")) == ["a", "id", "title", "url", "z"]


def any_json(rng, depth=3):
    leaves = [
        None,
        True,
        0,
        -(10**30),
        2**63,
        Decimal("0.10000000000000000001"),
        1.5,
        "",
        "args.x",
        "'",
        "\ud83d",
        "茶\0",
    ]
    if not depth or rng.random() < 0.4:
        return rng.choice(leaves)
    items = [any_json(rng, depth - 1) for _ in range(rng.randrange(4))]
    return items if rng.random() < 0.5 else {f"k.{at}": item for at, item in enumerate(items)}


@pytest.mark.parametrize("text", ["args.x", "args['x']", 'args["odd name"].x', "steps.a.x", "steps['a'].x"])
def test_any_value_is_passed_along_exactly(text):
    rng, member = random.Random(7), template({"v": text})
    for given in (any_json(rng) for _ in range(300)):
        values = {"args": {"x": given, "odd name": {"x": given}}, "steps": {"a": {"x": given}}}
        assert jsontext.dumps(member.value(values)) == jsontext.dumps({"v": given})


def test_an_expression_does_not_depend_on_what_it_does_not_read():
    rng, leaf = random.Random(7), template("args.n + steps.a.n")
    for other in (any_json(rng) for _ in range(300)):
        assert leaf.value({"args": {"n": 1, "x": other}, "steps": {"a": {"n": 2}, "b": other}}) == 3


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ("args.gone", MISSING),
        ({"a": "args.n", "b": "args.gone", "c": "args.gone + 1", "d": "args.nothing + 1"}, {"a": 3}),
        (["args.gone", "args.n"], [3]),
        ({"a": "args.nothing"}, {"a": None}),
        ({"a": "has(args.gone) ? args.gone : 5"}, {"a": 5}),
        ({"range": {"from": "args.gone"}, "tags": ["args.gone"], "deep": [{"a": ["args.gone"]}]}, {}),
        ({"filter": {}, "tags": [], "zero": ["0"]}, {"filter": {}, "tags": [], "zero": [0]}),
    ],
)
def test_what_needs_an_argument_that_was_left_out_is_left_out(tree, expected):
    assert value(tree, n=3, nothing=None) == expected


@pytest.mark.parametrize(
    "text",
    [
        "args.word + 1",
        "args.word.inner",
        "timestamp(args.word)",
        "steps.a.gone",
        "has(args.gone) ? args.gone : int(args.word)",
        "'gone' in args ? args['gone'] : steps.a.gone",
    ],
)
def test_any_other_failure_is_an_error_that_quotes_no_value(text):
    with pytest.raises(ExpressionError) as caught:
        value({"member": text}, {"a": {}}, word="private")
    assert "private" not in str(caught.value)


def test_too_long_a_list_is_an_error_that_says_so():
    with pytest.raises(ExpressionError, match="too many items"):
        value("args.all.filter(n, n < 0)", all=[*range(10_001)])


@pytest.mark.parametrize(
    ("tree", "fields"),
    [
        ("steps.a.b + steps['c'] + steps[\"d\"]", {"a", "c", "d"}),
        ({"x": ["steps.a", {"y": "has(steps.b)"}]}, {"a", "b"}),
        ("steps.a.size() + steps.size()", {"a"}),
        ("'steps.a' + \"it's steps.b\" + args.steps.c", set()),
    ],
)
def test_it_knows_the_fields_that_it_reads(tree, fields):
    assert template(tree).fields_of("steps") == fields


@pytest.mark.parametrize(
    ("text", "says"), [("newest", "undeclared"), ("args.", "valid CEL"), ("2022-06-28", "subtraction")]
)
def test_a_slip_is_caught_when_it_is_read(text, says):
    with pytest.raises(ValueError, match=says):
        Values.parse(text)
