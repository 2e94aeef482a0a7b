"""One result in, one out: examples, then properties of seeded random results."""

import json
import random
import re
import string

import pytest

from reach_plugins.trim import marks, reading
from reach_plugins.trim.reading import Query, read
from reach_plugins.trim.shaping import Shape, trim
from reach_sidecar.api import FieldPath
from tests.benchmarks import trimming
from tests.support.trajectories import conversations

MARK = re.compile(r"\[cut: (\d+) of (\d+) (characters|items|keys)(?:, among them [^\]]*)?\]")
NOTE = re.compile(r"\[cut: reach_read_result has all \d+ characters, ref [0-9a-f]{12}\]")
ORDERS = [{"user_id": "u1", "order_id": f"W{at:05}", "total": at, "note": "on its way " * 6} for at in range(60)]


def fields(*paths, **settings):
    return Shape(fields=tuple(map(FieldPath.parse, paths)), **settings)


def trimmed(value, shape=None):
    return json.loads(trim(json.dumps(value), shape or Shape()))


def is_only_marks(item):
    return isinstance(item, str) and bool(NOTE.fullmatch(item) or re.match(r"\[cut: \d+ of \d+ items", item))


def assert_text_is_faithful(shown, original):
    if shown != original:
        mark = MARK.search(shown)
        head, tail = shown[: mark.start()], shown[mark.end() :]
        assert original.startswith(head) and original.endswith(tail)
        assert (int(mark[1]), int(mark[2])) == (len(original) - len(head) - len(tail), len(original))


def assert_is_faithful(shown, original):
    """Everything shown is the original's own, in its place, and a mark counts exactly what is not shown."""
    assert type(shown) is type(original)
    if isinstance(shown, str):
        return assert_text_is_faithful(NOTE.sub("", shown), original)
    if not isinstance(shown, dict | list):
        assert shown == original
        return None
    if isinstance(shown, dict):
        ending, pairs = NOTE.sub("", shown.pop(marks.KEY, "")), [(shown[key], original[key]) for key in shown]
        assert list(shown) == list(original)[: len(shown)]
    else:
        ending = NOTE.sub("", "".join(filter(is_only_marks, shown)))
        pairs = list(zip([item for item in shown if not is_only_marks(item)], original, strict=False))
    counts = tuple(map(int, MARK.match(ending).groups()[:2])) if ending else (0, len(original))
    assert counts == (len(original) - len(pairs), len(original))
    for pair in pairs:
        assert_is_faithful(*pair)
    return None


def all_pages(text, length):
    pages = [read(text, Query("ref", offset=at, length=length)) for at in range(0, len(text), length)]
    return "".join(re.sub(r"\n\[characters \d+ to [^\]]*\]\Z", "", page) for page in pages)


def test_a_result_that_fits_is_left_as_it_came_unless_compact_is_set():
    text = '{\n  "a": [1, 2],  "b": "x  y"\n}'
    assert trim(text, Shape()) == text
    assert trim(text, Shape(compact=True)) == '{"a":[1,2],"b":"x  y"}'


def test_a_result_that_fits_without_its_whitespace_loses_nothing_else():
    assert trim(json.dumps(ORDERS[:14], indent=8), Shape()) == json.dumps(ORDERS[:14], separators=(",", ":"))


def test_numbers_repeated_keys_and_lone_surrogates_are_written_as_they_came():
    text = '{"a":1.10,"a":1E400,"b":%s,"c":NaN,"d":"\\ud800杭州","e":-0}' % ("9" * 5000)
    assert trim(text.replace(",", ", "), Shape(compact=True, max_chars=6000)) == text


def test_a_cut_list_says_how_long_it_was_and_names_the_items_that_went():
    shown = trimmed({"orders": ORDERS, "count": 60, "next": "page-2"})
    *kept, mark = shown["orders"]
    assert kept and kept == ORDERS[: len(kept)]
    names = " ".join(order["order_id"] for order in ORDERS[len(kept) :])
    assert mark == f"[cut: {60 - len(kept)} of 60 items, among them {names}]"
    assert (shown["count"], shown["next"]) == (60, "page-2")


def test_a_table_by_id_names_the_keys_that_went():
    text = trim(json.dumps({order["order_id"]: order | {"order_id": None} for order in ORDERS}), Shape())
    assert all(order["order_id"] in text for order in ORDERS)


def test_a_list_too_long_to_name_has_both_whole_items_and_names():
    *kept, mark, _ = trimmed([{"id": f"n{at}", "size": at} for at in range(5000)])
    assert len(kept) > 10 and len(mark.split()) > 50


def test_long_strings_are_cut_before_any_item_and_urls_stay_whole():
    url = "https://example.com/" + "a" * 170
    shown = trimmed([{"url": url, "body": "word " * 2000}] * 3)
    assert [item["url"] for item in shown[:3]] == [url] * 3


def test_text_keeps_its_start_its_end_and_the_identifiers_between():
    filler = "Nothing to see here. " * 200
    text = f"Start. {filler} name: blue_widget, ticket ABC-1234 on 2024-05-01 at https://example.com/x. {filler} End."
    shown = trim(text, Shape())
    assert shown.startswith("Start.") and "End.\n[cut: reach_read_result" in shown
    assert "among them blue_widget ABC-1234 https://example.com/x]" in shown


def test_no_cut_leaves_half_an_identifier():
    codes = [f"X{at:011}" for at in range(2000)]
    for limit in range(300, 330):
        assert set(re.findall(r"X\d*|\b0\d{3,10}\b", trim(" ".join(codes), Shape(max_chars=limit)))) <= set(codes)


def test_a_key_like_the_marks_own_is_not_overwritten():
    assert trimmed({marks.KEY: "mine", "orders": ORDERS})[marks.KEY] == "mine"


def test_max_tokens_counts_a_chinese_character_as_three_latin_ones():
    latin, chinese = (trim(word * 5000, Shape(max_tokens=1000)) for word in ("ab ", "杭州。"))
    assert 2900 < len(latin) <= 3000 and 950 < len(chinese) < 1100
    assert len(trim("ab " * 5000, Shape(max_tokens=1000, max_chars=500))) <= 500


def test_fields_keeps_what_is_listed_and_says_where_the_rest_is():
    order = {"id": 1, "secret": 2, "items": [{"name": "a", "sku": 1}, {"sku": 2}, None], "to": {"city": "x", "zip": 1}}
    shown = trimmed(order, fields("id", "items[].name", "to.city", "absent"))
    assert marks.ref_of(json.dumps(order)) in shown.pop(marks.KEY)
    assert shown == {"id": 1, "items": [{"name": "a"}, {}, None], "to": {"city": "x"}}


@pytest.mark.parametrize(
    ("path", "kept"), [("a", [{"a": 1}, {"a": 3}]), ("[].a", [{"a": 1}, {"a": 3}]), ("[1].b", [{"b": 4}])]
)
def test_fields_reaches_into_a_list(path, kept):
    assert trimmed([{"a": 1, "b": 2}, {"a": 3, "b": 4}], fields(path))[:-1] == kept


@pytest.mark.parametrize("text", ['{"status": 404, "error": "no such order"}', '{"other": 1}', "Error: down", "[]"])
def test_fields_leaves_failures_and_other_kinds_of_answer_alone(text):
    assert trim(text, fields("id", "status")) == text


@pytest.mark.parametrize(
    ("text", "status", "inner"),
    [
        ('{"id": 1}', "success", {"id": 1}),
        ("42", "success", 42),
        ("", "success", ""),
        ("Error rates fell", "success", "Error rates fell"),
        ("Error: no such order", "error", "Error: no such order"),
        ('{"ok": false}', "error", {"ok": False}),
    ],
)
def test_an_envelope_holds_the_result_as_data_or_as_error(text, status, inner):
    shown = trim(text, Shape(envelope=True))
    assert json.loads(shown) == {"status": status, "data": None, "error": None} | {
        "data" if status == "success" else "error": inner
    }
    assert trim(shown, Shape(envelope=True)) == shown


def test_fields_applies_inside_an_envelope_that_the_result_came_in():
    shown = trimmed({"status": "success", "data": {"status": "sent", "x": 1}, "error": None}, fields("status"))
    assert shown["data"] == {"status": "sent"}


@pytest.mark.parametrize(
    "text",
    [
        "[" * 500 + "]" * 500 + " " * 2000,
        '{"a":' * 500 + "1" + "}" * 500,
        json.dumps({"k" * 5000: 1}),
        json.dumps(dict.fromkeys(map(str, range(9000)), 1)),
        json.dumps(["\0" * 3000]),
        json.dumps("x" * 5000),
        "[" + "9" * 5000 + "]",
    ],
    ids=range(7),
)
@pytest.mark.parametrize("shape", [Shape(), Shape(max_chars=120, envelope=True), fields("a.a")], ids=range(3))
def test_json_of_an_awkward_shape_fits_and_stays_json(text, shape):
    shown = trim(text, shape)
    assert shape.limit.allows(shown) and marks.ref_of(text) in shown
    json.loads(shown)


def test_json_too_deep_to_read_is_cut_as_text():
    assert len(trim("[" * 200_000 + "]" * 200_000, Shape())) <= 2000


def random_text(rng, most):
    letters = string.ascii_letters + string.digits + ' \n  "\\:/-杭州🌧\ud800'
    return "".join(rng.choices(letters, k=int(most ** rng.random())))


def random_value(rng, depth):
    kind, count = rng.randrange(7 if depth else 3), int(30 ** rng.random())
    if kind < 3:
        return random_text(rng, 3000) if kind else rng.choice([None, True, rng.random(), rng.getrandbits(80)])
    if kind == 3:
        return {rng.choice(["id", "name", random_text(rng, 30)]): random_value(rng, depth - 1) for _ in range(count)}
    if kind == 4:
        return {f"k{at}": {"id": at, "value": random_value(rng, depth - 1)} for at in range(count)}
    return [random_value(rng, depth - 1) for _ in range(count - 1)]


@pytest.mark.parametrize("seed", range(8))
def test_any_json_fits_stays_valid_and_keeps_nothing_altered(seed):
    rng = random.Random(seed)
    for _ in range(30):
        value = random_value(rng, rng.randint(1, 3))
        text = json.dumps(value, indent=rng.choice([None, 2]))
        limit = rng.choice([{"max_chars": rng.randint(120, 4000)}, {"max_tokens": rng.randint(40, 1000)}])
        shape = Shape(envelope=rng.random() < 0.3, **limit)
        shown = trim(text, shape)
        assert shape.limit.allows(shown) and shown == trim(text, shape)
        kept = json.loads(shown.encode())
        kept = kept["data"] if shape.envelope else kept
        assert kept == value or marks.ref_of(text) in shown
        if kept != marks.note(text):
            assert_is_faithful(kept, value)


@pytest.mark.parametrize("seed", range(4))
def test_any_text_fits_and_can_be_read_back_whole(seed):
    rng = random.Random(seed)
    for _ in range(50):
        text, shape = "x" + random_text(rng, 30_000), Shape(max_chars=rng.randint(120, 4000))
        shown = trim(text, shape)
        assert shape.limit.allows(shown)
        assert_text_is_faithful(shown.removesuffix("\n" + marks.note(text)), text)
        assert all_pages(text, rng.randint(100, 9000)) == text


def test_a_path_reads_one_value_also_through_an_envelope():
    text = json.dumps({"orders": ORDERS})
    assert json.loads(read(text, Query("r", path="orders[59]"))) == ORDERS[59]
    assert json.loads(read(text, Query("r", path="data.orders[].total"))) == list(range(60))


def test_find_opens_the_page_at_the_next_match():
    text = json.dumps(ORDERS)
    assert json.dumps(ORDERS[50]) in read(text, Query("r", find="w00050"))
    assert "is not in" in read(text, Query("r", find="W00001", offset=1000))


def test_a_page_is_bounded_and_says_how_to_go_on():
    page = read("x" * 200_000, Query("r", length=10**9))
    assert page.startswith("x" * reading.LONGEST_PAGE + "\n") and f"offset {reading.LONGEST_PAGE}" in page


@pytest.mark.parametrize(
    ("text", "query", "told"),
    [
        ("{}", {"path": "a"}, "nothing at"),
        ("{}", {"path": "a..b"}, "not a field"),
        ("words", {"path": "a"}, "plain text"),
        ("words", {"offset": 5}, "under 5"),
    ],
)
def test_a_query_that_cannot_be_answered_is_told_why(text, query, told):
    with pytest.raises(ValueError, match=told):
        read(text, Query("r", **query))


@pytest.fixture(scope="module")
def recorded():
    return conversations()


def test_every_recorded_result_fits_is_faithful_and_can_be_read_back(recorded):
    results = {m["content"] or "" for each in recorded for m in each["messages"] if m["role"] == "tool"}
    for text in (text for text in results if len(text) > 2000):
        shown = trim(text, Shape())
        assert len(shown) <= 2000 and all_pages(text, reading.PAGE) == text
        try:
            value = json.loads(text)
        except ValueError:
            assert_text_is_faithful(shown.removesuffix("\n" + marks.note(text)), text)
        else:
            assert_is_faithful(json.loads(shown), value)


def test_two_thirds_of_the_needed_values_that_a_plain_cut_loses_stay_in_view(recorded):
    counts = trimming.total(recorded, Shape())
    assert 3 * counts["of those, in view"] >= 2 * counts["lost by a plain cut"] > 0
