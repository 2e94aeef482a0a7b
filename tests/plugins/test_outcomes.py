import json
import urllib.error

import pytest
from click.testing import CliRunner

from reach_sidecar.cli import main
from reach_sidecar.testing import Say
from tests.support import audited, wire
from tests.support.doors import Doors, doors_for

TASKS = {"refund": {"started_by": ["get"], "first_message": "refund|退款", "completed_by": ["put"]}}


def policy(service, model, tasks=TASKS):
    return audited.policy(service, model) | {"plugins": {"outcomes": {"tasks": tasks}}}


def test_rules_infer_outcomes_and_a_report_wins():
    with doors_for(policy) as doors:
        sidecar = doors.sidecar

        def tell(session, completed):
            sidecar.admin("/api/outcomes", {"session": session, "task_type": "refund", "completed": completed})

        tell("told first", False)
        audited.ask(doors, Say("Yes."), session="by words", text="A REFUND, please")
        audited.ask(doors, Say("Yes."), session="never began", text="Hello")
        for session in ("by tool", "failed", "overruled", "told first"):
            audited.called(doors, "get", session=session, id=session[:2])
        doors.service.plan("put", "0", 400)
        for n, session in enumerate(
            ("failed", "by words", "by tool", "by tool", "never began", "overruled", "told first")
        ):
            audited.called(doors, "put", session=session, id=str(n))
        tell("overruled", False)
        tell("overruled", False)
        assert len(sidecar.audit(at_least=9, event="outcome")) == 9
        printed = CliRunner().invoke(main, ["report", str(sidecar.audit_file), "--json"]).output
        rows = json.loads(printed)["periods"][0]["tasks"]
        assert [(row["source"], row["tasks"], row["completed"]) for row in rows] == [
            ("reported", 2, 0),
            ("inferred", 3, 2),
        ]
        assert 'reach_tasks_total{outcome="started",source="inferred",type="refund"} 4.0' in sidecar.admin("/metrics")


@pytest.fixture(scope="module")
def plain():
    with wire.shared_sidecar(wire.policy()) as sidecar:
        yield Doors(sidecar)


def test_the_door_needs_no_policy_and_takes_the_session_from_the_header(plain):
    for completed in (True, True, False):
        reply = plain.post("outcomes", {"task_type": "退款", "completed": completed}, {"Reach-Session": "s"})
        assert reply.json()["data"]["session"] == "s"
    lines = plain.sidecar.audit(at_least=2, session_id="s", details={"task_type": "退款", "source": "reported"})
    assert [line["status"] for line in lines] == ["completed", "failed"]
    assert plain.sidecar.admin("/metrics").count('type="退款"} 1.0') == 1


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"task_type": "a", "completed": True}, "`session`"),
        ({"session": "x", "task_type": "a\n", "completed": True}, "$.task_type"),
        ({"session": "x", "task_type": "a", "completed": "false"}, "$.completed"),
    ],
)
def test_a_bad_report_is_refused_with_its_cause(plain, body, named):
    reply = plain.post("outcomes", body)
    assert (reply.status, named in reply.json()["error"]["message"]) == (422, True)
    with pytest.raises(urllib.error.HTTPError, match="400") as raised:
        plain.sidecar.admin("/api/outcomes", body)
    raised.value.close()


def test_the_metrics_types_are_bounded(reach):
    sidecar = reach(wire.policy())
    for n in range(103):
        sidecar.admin("/api/outcomes", {"session": "s", "task_type": f"t{n}", "completed": True})
    assert 'reach_tasks_total{outcome="completed",source="reported",type="other"} 3.0' in sidecar.admin("/metrics")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"completed_by": ["local"]}, "local is not one"),
        ({"completed_by": ["put"], "first_message": "("}, "not a regular expression"),
    ],
)
def test_a_rule_that_cannot_work_is_a_fault(tmp_path, rule, message):
    (file := tmp_path / "p.yaml").write_text(
        json.dumps(policy("http://127.0.0.1:1", "http://127.0.0.1:2", {"a": rule}))
    )
    result = CliRunner().invoke(main, ["check", str(file)])
    assert (result.exit_code, message in result.output) == (1, True)
