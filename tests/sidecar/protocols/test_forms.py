import hashlib
import random

import pytest

from reach_sidecar.limits import Unreadable
from reach_sidecar.protocols import forms

MULTIPART = "multipart/form-data; boundary=cut"


def part(disposition, data):
    return b"--cut\r\nContent-Disposition: form-data; %b\r\n\r\n%b\r\n" % (disposition.encode(), data)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("a=1+2&b=%E7%A1%AE&c=&d", {"a": "1 2", "b": "确", "c": "", "d": ""}),
        ("a=1&a=2&a=3", {"a": ["1", "2", "3"]}),
        ("a[]=1&a[]=2", {"a": ["1", "2"]}),
        ("a[1]=y&a[0]=x", {"a": ["x", "y"]}),
        ("a[999999999]=x", {"a": {"999999999": "x"}}),
        ("items%5B0%5D%5Bsku%5D=x&meta[k]=v", {"items": [{"sku": "x"}], "meta": {"k": "v"}}),
        ("a]=1&[b]=2", {"a]": "1", "[b]": "2"}),
    ],
)
def test_a_form_is_read_as_nested_values(text, values):
    assert forms.read_form(text) == values


def test_a_written_form_reads_back_the_same():
    def any_value(rng, depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 0:
            return rng.choice(["", "a b", "&=+%", "确认", "\udcff"])
        items = [any_value(rng, depth - 1) for _ in range(rng.randrange(2, 4))]
        return items if kind == 1 else dict(zip(["k", "a&b", "名"], items, strict=False))

    for seed in range(300):
        values = {"field": any_value(random.Random(seed), 3)}
        assert forms.read_form(forms.write_form(values)) == values, seed


@pytest.mark.parametrize(
    "text",
    ["a=1&a[b]=2", "a[b]=2&a=1", "a" + "[b]" * 200 + "=1", "a=1&" * 10_001],
    ids=["value then object", "object then value", "deep", "many"],
)
def test_a_form_with_no_sure_reading_is_unreadable(text):
    with pytest.raises(Unreadable):
        forms.read_form(text)


def test_a_file_stands_as_its_name_size_and_hash():
    data = bytes(range(256)) + b"\r\n\n\r"
    body = part('name="note"', "确认".encode()) + part('name="scan"; filename="a.png"', data) + b"--cut--\r\n"
    scan = {"filename": "a.png", "size": len(data), "sha256": hashlib.sha256(data).hexdigest()}
    assert forms.read_multipart(MULTIPART, body) == {"note": "确认", "scan": scan}


@pytest.mark.parametrize("body", [b"text", part('name="a"', b"cut short"), part("x=1", b"nameless") + b"--cut--\r\n"])
def test_broken_multipart_is_unreadable(body):
    with pytest.raises(Unreadable):
        forms.read_multipart(MULTIPART, body)
