from copy import deepcopy

import pytest

from reach_sidecar.fields import MISSING, FieldPath

ORDER = {"id": 1, "note": None, "buyer": {"名": "Li"}, "items": [{"sku": "a", "n": 1}, {"n": 2}, {"sku": "c"}]}


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("id", 1),
        ("note", None),
        ("buyer.名", "Li"),
        ("items[1].n", 2),
        ("items[].sku", ["a", "c"]),
        ("items[].nothing", []),
        *((text, MISSING) for text in ("nothing", "id.deeper", "items[3]", "items.sku", "buyer[]", "buyer.名[0]")),
    ],
)
def test_a_path_finds_its_value_or_is_missing(text, found):
    assert FieldPath.parse(text).get(ORDER) == found


def test_a_path_may_begin_in_a_list_and_pass_through_several():
    assert FieldPath.parse("[].rows[][0]").get([{"rows": [[1, 2], [3]]}, {"rows": []}]) == [[1, 3], []]


@pytest.mark.parametrize("text", ["", ".id", "id.", "a..b", "a[", "a[x]", "a[-1]", "a[]b", "a[*]"])
def test_a_path_that_is_misspelled_is_shown_the_right_spelling(text):
    with pytest.raises(ValueError, match=r"items\[\]\.name"):
        FieldPath.parse(text)


@pytest.mark.parametrize(
    ("text", "new", "change"),
    [
        ("buyer.名", "Wu", {"buyer": {"名": "Wu"}}),
        ("items[].n", 0, {"items": [{"sku": "a", "n": 0}, {"n": 0}, {"sku": "c"}]}),
        ("items[].sku", MISSING, {"items": [{"n": 1}, {"n": 2}, {}]}),
        ("items[0]", MISSING, {"items": [{"n": 2}, {"sku": "c"}]}),
        ("items[]", MISSING, {"items": []}),
        ("nothing.here", 1, {}),
    ],
)
def test_putting_a_value_changes_only_a_copy_and_only_what_is_there(text, new, change):
    order = deepcopy(ORDER)
    assert FieldPath.parse(text).put(order, new) == ORDER | change
    assert order == ORDER
