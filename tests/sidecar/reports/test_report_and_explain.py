import gzip
import json
from datetime import UTC, datetime, timedelta

import pytest
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.reports import period, sessions
from reach_sidecar.testing import Use
from tests.support import audited
from tests.support.doors import doors_for, tool, with_steps


@pytest.fixture(scope="module")
def sidecar():
    with doors_for(audited.policy) as doors:
        audited.afternoon(doors)
        yield doors.sidecar


def run(*args, input=None, code=0):
    result = CliRunner().invoke(main, list(map(str, args)), input, catch_exceptions=False)
    assert result.exit_code == code, result.output
    return result.output


def report(*args, input=None):
    return json.loads(run("report", "--json", *args, input=input))


def line(event, status, id="1", second=0, **more):
    time = datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=second)
    fields = {"time": time.isoformat(), "event": event, "status": status, "id": id, "tool_name": "t", "format": 1}
    return json.dumps(fields | more) + "\n"


def summed(lines):
    return report("-", input="".join(lines))["periods"][0]


@pytest.mark.parametrize(
    ("name", "figures"),
    [
        ("get", {"calls": 5, "sent": 4, "success_rate": 0.75, "first_attempt_rate": 0.5, "failures": {"HTTP 404": 1}}),
        ("get", {"invalid_rate": 0.2, "verdict": "rewrite", "refused": {"invalid_arguments": 1}}),
        ("local", {"calls": 1, "sent": 0, "success_rate": None, "latency_ms": None, "invalid": 1}),
        ("kept", {"calls": 2, "sent": 1, "cached": 1, "verdict": "healthy"}),
        ("tried", {"calls": 1, "invalid": 1, "refused": {}, "shadow": {"validate: refused invalid_arguments": 1}}),
        ("put", {"calls": 1, "sent": 1, "replayed": 1, "duplicates_prevented": 1}),
        ("slow", {"calls": 1, "success_rate": 1, "first_attempt_rate": 0, "failures": {}}),
        ("lost", {"sent": 1, "failures": {"HTTP 500 (outcome unknown)": 1}, "duplicates_prevented": 1}),
        ("pay", {"held": 1, "sent": 1, "success_rate": 1}),
    ],
)
def test_each_tools_figures(sidecar, name, figures):
    found = report(sidecar.audit_file)["periods"][0]["tools"][name]
    assert {key: found[key] for key in figures} == figures


def test_tokens_and_cost_are_those_of_the_turns(sidecar):
    turns = [each["details"] for each in sidecar.audit(event="turn")]
    found = report(sidecar.audit_file)["periods"][0]["sessions"]
    assert found["tokens"]["total"] == sum(each["input_tokens"] + each["output_tokens"] for each in turns)
    assert found["cost"]["total"] == pytest.approx(sum(each["cost"] for each in turns))
    assert found["dearest"][0]["cost"] == found["cost"]["p99"] > found["cost"]["mean"]


def test_a_split_shows_two_periods_side_by_side(sidecar):
    at = sidecar.audit(event="result", tool_name="get")[2]["time"]
    before, after = report(sidecar.audit_file, "--split", at)["periods"]
    assert (before["tools"]["get"]["calls"], after["tools"]["get"]["calls"]) == (3, 2)
    assert "66.7% → 100.0%" in run("report", sidecar.audit_file, "--split", at)
    assert report(sidecar.audit_file, "--until", at)["periods"][0]["total"]["calls"] == 3
    assert report(sidecar.audit_file, "--since", "1h") == report(sidecar.audit_file)


@pytest.mark.parametrize(
    ("change", "skipped"),
    [
        (gzip.compress, 0),
        (lambda data: gzip.compress(data)[:-8], 1),
        (lambda data: data + data[:100], 1),
        (lambda data: data[:100] + data, 1),
        (lambda data: b'INFO ready\n{"format": 7}\n[1]\n\xff\n\n' + data, 4),
        (lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"), 0),
        (lambda data: b"".join(b"[pod/a/reach] 2026-01-01T00:00:00Z " + each for each in data.splitlines(True)), 0),
    ],
)
def test_other_forms_of_the_file_give_the_same(sidecar, tmp_path, change, skipped):
    (file := tmp_path / "audit").write_bytes(change(sidecar.audit_file.read_bytes()))
    assert report(file) == report(sidecar.audit_file) | {"skipped": skipped}


def test_rotated_files_count_once_in_any_order(sidecar, tmp_path):
    lines, old, new = sidecar.audit_file.read_bytes().splitlines(True), tmp_path / "1.gz", tmp_path / "audit.jsonl"
    old.write_bytes(gzip.compress(b"".join(lines[:1])))
    new.write_bytes(b"".join(lines[1:]))
    assert report(new, old, new) == report(sidecar.audit_file)
    assert report("--state", tmp_path)["lines"] == len(lines) - 1


@pytest.mark.parametrize(
    ("args", "text", "message"),
    [
        (["report", "-"], line("call", "passed", format=2), "audit format 2"),
        (["explain", "1", "-"], line("call", {}, format=2), "audit format 2"),
        (["report", "-"], "hello\n", "no audit lines"),
        (["report", "absent.jsonl"], "", "cannot read absent.jsonl"),
        (["report", "-", "--since", "1h", "--until", "2h"], "", "must be in the order"),
        (["explain", "f", "-"], line("call", "passed"), "has an id that starts with f"),
        (["explain", "a", "-"], line("call", "passed", "a1") + line("call", "passed", "a2"), "a1 (t), a2 (t)"),
    ],
)
def test_a_fault_is_one_clear_line(args, text, message):
    [told] = run(*args, input=text, code=1).splitlines()
    assert message in told


@pytest.mark.parametrize(("invalid", "verdict"), [(4, "healthy"), (5, "watch"), (15, "watch"), (16, "rewrite")])
def test_the_verdict_on_invalid_calls(invalid, verdict):
    lines = [line("call", "mended", str(n), plugin="validate" if n < invalid else "router") for n in range(100)]
    assert summed(lines)["total"]["verdict"] == verdict


def test_an_undeclared_tool_that_is_seen_twice_counts_once():
    shadow = {"shadow": True, "plugin": "validate", "code": "invalid_arguments"}
    lines = [line("verdict", "refused", "a", **shadow), line("call", "passed", "a", params_hash="h")]
    lines += [line("verdict", "refused", "b", **shadow), line("result", "ok", "b", params_hash="h")]
    found = summed([*lines, line("result", "ok", "c", params_hash="other")])["total"]
    assert (found["calls"], found["invalid"], list(found["shadow"].values())) == (2, 1, [1])


def test_latency_percentiles_are_within_a_few_percent():
    found = summed(line("result", "ok", str(n), duration_ms=n) for n in range(1, 1001))["total"]["latency_ms"]
    assert found == pytest.approx({"p50": 500, "p95": 950, "p99": 990}, rel=0.025)


def test_invented_names_do_not_crowd_out_a_real_tool():
    names = ["real" if n > 1500 and n % 10 == 0 else f"made_up_{n}" for n in range(3000)]
    found = summed(line("call", "passed", str(n), tool_name=name) for n, name in enumerate(names))
    assert (found["total"]["calls"], found["tools"]["real"]["calls"]) == (3000, names.count("real"))
    assert len(found["tools"]) <= period.MAX_TOOLS + 1
    assert "tool names" in found["approximate"][0]


def test_past_the_limit_sessions_are_sampled_and_the_report_says_so(monkeypatch):
    monkeypatch.setattr(sessions, "MAX_SESSIONS", 1000)
    tokens = [10**6, *range(1, 10_000)]
    found = summed(line("turn", "ok", session_id=f"s{n}", details={"input_tokens": n}) for n in tokens)
    spent = found["sessions"]
    assert (spent["count"], spent["tokens"]["p50"]) == pytest.approx((10_000, 5000), rel=0.1)
    assert (spent["tokens"]["total"], spent["dearest"][0]["session"]) == (sum(tokens), "s1000000")
    assert "estimated" in found["approximate"][0]


@pytest.mark.parametrize("command", [["report"], ["explain", "1"]])
def test_a_models_text_cannot_steer_the_terminal(command):
    assert "\\x1b[2J[red]\ufffd" in run(*command, "-", input=line("call", "passed", tool_name="\x1b[2J[red]\ud800"))


def story(sidecar, id):
    return json.loads(run("explain", id, sidecar.audit_file, "--json"))["steps"]


@pytest.mark.parametrize(
    ("session", "words"),
    [
        ("reasked", ["2 rounds", "asked again", "In round 2", "succeeded"]),
        ("repeated", ["passed every check", "Attempt 1", "linked to", "sent twice", "got the first result"]),
        ("late", ["The agent asked m", "unknown outcome", "After its timeout, slow succeeded"]),
        ("lost", ["unknown outcome, with HTTP 500", "sent twice", "settled as done by ops"]),
        ("paid", ["was requested", "held for a person", "was approved", "used up", "succeeded"]),
    ],
)
def test_every_id_of_a_call_tells_its_whole_story_in_order(sidecar, session, words):
    for id in {each["id"] for each in sidecar.audit(session_id=session) if each["event"] != "outcome"}:
        steps = story(sidecar, f"#{id[:10]}")
        rest = " ".join(step["text"] for step in steps)
        for word in words:
            assert word in rest
            rest = rest.partition(word)[2]
        assert {step["line"]["session_id"] for step in steps} == {session}


def test_the_policy_line_is_quoted(sidecar):
    [cached] = sidecar.audit(status="cached")
    told = run("explain", cached["id"], "-", "--policy", sidecar.policy_file, input=sidecar.audit_file.read_bytes())
    assert f"By cache, policy line {cached['policy_line']}: cache: true" in told


def test_with_no_file_the_running_sidecar_is_asked(sidecar):
    id, admin = sidecar.audit(event="late")[0]["id"], sidecar.admin_url.removeprefix("http://")
    assert run("explain", id, "--state", sidecar.state, "--admin", admin) == run("explain", id, sidecar.audit_file)


def test_a_workflows_story_has_its_steps():
    with doors_for(lambda *urls: audited.policy(*urls) | {"tools": with_steps({"put": tool("put", "POST")})}) as doors:
        audited.ask(doors, Use("via_put", {"id": "1"}))
        doors.http("via_put", {"id": "1"})
        step, whole = doors.sidecar.audit(at_least=2, event="result")
        assert story(doors.sidecar, step["id"]) == story(doors.sidecar, whole["details"]["link_id"])
        assert f"Step put of #{whole['id']} succeeded" in run("explain", whole["id"], doors.sidecar.audit_file)
