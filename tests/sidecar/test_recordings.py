import pytest

from reach_sidecar.recordings import Gap, RecordingError, Route, numbered, read

ROUTE = '{"format":1,"type":"route","name":"a","kind":"http","upstream":"http://a.invalid","later":1}\n'
GAP, TORN = '{"format":1,"type":"gap","lost":2}\n', '{"format":1,"type":"tu'


def entries(tmp_path, text):
    (path := tmp_path / "r.jsonl").write_text(text)
    return list(read(path))


def test_a_torn_line_is_passed_over_at_the_end_and_before_a_restart(tmp_path):
    found = entries(tmp_path, f'{ROUTE}{TORN}\n{ROUTE}{{"format":1,"type":"new"}}\n{GAP}{TORN}')
    assert found == [Route("a", "http", "http://a.invalid")] * 2 + [Gap(2)]
    assert [number for number, _ in numbered(tmp_path / "r.jsonl")] == [1, 3, 5]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (f"{ROUTE}{TORN}\n{GAP}", "r.jsonl:2: not a line of a recording"),
        ('{"format":2,"type":"route"}\n', "r.jsonl:1: the recording has format 2, and this version reads format 1"),
        ('{"event":"call"}\n', "it has no `format`"),
        ("version: 1\n", "not a line of a recording"),
        ('{"format":1,"type":"gap"}\n', "missing required field `lost`"),
    ],
)
def test_anything_else_is_refused_with_its_line(tmp_path, text, cause):
    with pytest.raises(RecordingError, match=cause):
        entries(tmp_path, text)
