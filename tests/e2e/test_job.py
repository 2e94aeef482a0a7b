"""Long jobs through a real sidecar: waiting, progress, and the ways to a result that comes later."""

import json
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest

from reach_sidecar.testing import Say, ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import callers, jobs, wire
from tests.support.jobs import DONE, begin, call, calling, ended, fetch, lines
from tests.support.needs import ROOT

READ = {"tool": "search"}
FAILED = {"state": "failed", "why": "no such month"}


@pytest.fixture(scope="module")
def service():
    with jobs.Exports() as server:
        yield server


@pytest.fixture(scope="module")
def model():
    with ScriptedModel([]) as server:
        yield server


@pytest.fixture(scope="module")
def sidecar(service, model):
    job = service.job
    tools = {
        "export": job(),
        "unguarded": job() | {"plugins": {"idempotency": False}},
        "patient": job(wait="20s"),
        "query": job(submit=READ),
        "patient_query": job(submit=READ, wait="20s") | {"offer": True},
        "limited": job(max_open=2, notify=None),
        "brief": job(ttl="200ms"),
        "timed": job(wait="20s") | {"timeout": "2s"},
        "risky": job(wait="20s") | {"risk": ["money"]},
        "cached": job(wait="20s", poll={"tool": "cached_status", "args": {"id": "job"}}),
        "cached_status": {"route": "service", "rest": {"http": "GET /exports/{id}"}, "plugins": {"cache": True}},
        "private": job(poll={"tool": "private_status", "args": {"id": "job"}}),
        "private_status": {
            "route": "service",
            "rest": {"http": "GET /exports/{id}"},
            "plugins": {"scopes": {"reads": "grant", "actors": {"ann": ["private_status"]}}},
        },
        "flow": {"steps": {"file": {"tool": "export", "args": {"month": "args.month"}}}},
    }
    with wire.shared_sidecar(service.policy(wire.route("m", "llm", model.url), **tools)) as running:
        yield running


def test_a_job_that_ends_in_time_is_an_ordinary_result(sidecar, service):
    export = service.new()
    with calling(sidecar, "patient", export, actor=export.name) as answer:
        assert eventually(lambda: len(export.polls) > 2)
        export.status = DONE
    assert answer.result().body == {"status": "success", "data": DONE["url"], "error": None}
    story = sidecar.audit(event="job", actor=export.name, at_least=3)
    assert [line["status"] for line in story] == ["submitted", "progress", "done"]
    [result] = sidecar.audit(event="result", tool_name="patient", actor=export.name)
    assert {(line["id"], line["trace_id"]) for line in story} == {(result["id"], result["trace_id"])}
    assert export.submits == 1


def test_progress_comes_as_events_on_the_http_door(sidecar, service):
    export, headers = service.new(), {"Accept": "text/event-stream"}
    with wire.opened(f"{sidecar.url}/_reach/tools/patient", wire.encode({"month": export.name}), headers) as reply:
        seen = wire.read_until(reply, b'"0%"')
        export.status = {"state": "running", "percent": 60}
        seen += wire.read_until(reply, b'"60%"')
        export.status = DONE
        *progress, result = [json.loads(line[5:]) for line in (seen + reply.read()).split(b"\n") if b"data:" in line]
    assert [event["message"] for event in progress][-2:] == ["0%", "60%"]
    assert result["data"] == DONE["url"]


@callers.both_generations
async def test_progress_reaches_the_mcp_clients_callback(sidecar, service, version):
    export, seen = service.new(), []
    after = {"0%": {"state": "running", "percent": 60}, "60%": DONE}

    async def progress(number, total, message):
        seen.append(message)
        export.status = after.get(message, export.status)

    async with callers.mcp_client(f"{sidecar.url}/_reach/mcp", version) as client:
        result = await client.call_tool("patient", {"month": export.name}, progress_callback=progress)
    assert seen[-2:] == ["0%", "60%"]
    assert json.loads(result.content[0].text)["data"] == DONE["url"]


def test_a_job_that_outlasts_the_wait_is_announced_once_and_can_be_fetched(sidecar, service):
    export = service.new()
    job = begin(sidecar, "export", export, actor="ann")
    assert eventually(lambda: fetch(sidecar, job, actor="ann").data["progress"] == "0%")
    export.status = DONE
    view = {"job_id": job, "tool": "export", "state": "done", "result": DONE["url"]}
    assert ended(sidecar, job, actor="ann") == view
    assert lines(sidecar, job, "announced")
    [told] = service.told_of(job)
    assert told.json()["type"] == "job.done"
    assert told.json()["data"].items() >= (view | {"actor": "ann"}).items()
    assert told.headers["webhook-signature"] == jobs.signature(jobs.NOTIFY_KEY, told.headers, told.body)
    assert job not in sidecar.audit_file.read_text()


def test_only_a_job_whose_caller_left_or_got_an_id_is_announced(sidecar, service):
    heard, left = service.new(status=DONE), service.new()
    assert call(sidecar, "patient", heard, actor=heard.name).status == 200
    headers = {"Accept": "text/event-stream", "Reach-Actor": left.name}
    with wire.opened(f"{sidecar.url}/_reach/tools/patient", wire.encode({"month": left.name}), headers) as reply:
        wire.read_until(reply, b'"0%"')
    left.status = DONE

    def announced():
        return {told.json()["data"]["actor"] for told in service.notifications} & {heard.name, left.name}

    assert eventually(announced) == {left.name}


@pytest.mark.parametrize(("owner", "other"), [({"actor": "ann"}, {"actor": "bob"}), ({"actor": "ann"}, {})])
def test_another_actor_cannot_tell_a_job_from_none(sidecar, service, owner, other):
    job = begin(sidecar, "export", service.new(status=DONE), **owner)
    ended(sidecar, job, **owner)
    answers = [fetch(sidecar, job, **other), fetch(sidecar, "0" * 32, **owner), fetch(sidecar, "%ff/x", **owner)]
    assert len({(answer.status, answer.data, answer.body["error"]["message"]) for answer in answers}) == 1
    assert answers[0].status == 403


@pytest.mark.parametrize(
    ("tool", "known_by"),
    [("export", "key"), ("export", None), *product(["export", "unguarded", "query"], ["session", "actor"])],
)
def test_the_same_call_finds_its_job_and_then_its_result(sidecar, service, tool, known_by):
    export = service.new()
    who = {known_by: export.name} if known_by else {}
    job = begin(sidecar, tool, export, **who)
    assert begin(sidecar, tool, export, **who) == job
    export.status = DONE
    ended(sidecar, job, **who)
    assert (call(sidecar, tool, export, **who).data, export.submits) == (DONE["url"], 1)


@pytest.mark.parametrize("tool", ["export", "query"])
@pytest.mark.parametrize("known_by", ["session", "actor"])
def test_two_callers_never_share_a_job(sidecar, service, tool, known_by):
    export = service.new()
    assert len({begin(sidecar, tool, export, **{known_by: name}) for name in ("ann", "bob")}) == export.submits == 2
    export.status = DONE


def test_two_writes_that_one_actor_waits_for_together_are_two_jobs(sidecar, service):
    export = service.new()
    with ThreadPoolExecutor(2) as pool:
        answers = [pool.submit(call, sidecar, "patient", export, actor="ann", key=export.name + n) for n in "12"]
        eventually(lambda: export.submits == 2)
        export.status = DONE
    assert ([answer.result().data for answer in answers], export.submits) == ([DONE["url"]] * 2, 2)


def test_a_read_is_made_anew_for_an_unknown_caller_and_once_its_result_was_delivered(sidecar, service):
    export = service.new(status=DONE)
    assert begin(sidecar, "query", export) != begin(sidecar, "query", export)
    assert [call(sidecar, "patient_query", export, actor="ann").data for _ in range(2)] == [DONE["url"]] * 2
    assert export.submits == 4


def test_reads_that_come_together_share_one_submit(sidecar, service):
    export = service.new(held="searches")
    with ThreadPoolExecutor(6) as pool:
        answers = [pool.submit(begin, sidecar, "query", export, actor="ann") for _ in range(6)]
        assert eventually(lambda: export.submits)
        export.held = None
    assert len({answer.result() for answer in answers}) == export.submits == 1
    export.status = DONE


def test_a_failed_job_is_replayed_to_its_repeat_but_does_not_block_a_new_try(sidecar, service):
    export = service.new(status=FAILED)
    for answer in [call(sidecar, "patient", export, key=export.name) for _ in range(2)]:
        assert (answer.status, answer.code, answer.data["error"]["why"]) == (424, "tool_failed", "no such month")
    assert export.submits == 1
    export.status = DONE
    assert (call(sidecar, "patient", export, key=f"{export.name}-2").data, export.submits) == (DONE["url"], 2)


def test_a_refused_submit_leaves_no_job_and_can_be_made_again(sidecar, service):
    export = service.new(answer=(400, {"why": "bad month"}), status=DONE)
    answer = call(sidecar, "patient", export, actor=export.name)
    assert (answer.code, answer.data) == ("tool_failed", {"why": "bad month"})
    assert eventually(lambda: export.name not in sidecar.admin("/api/jobs"))
    export.answer = None
    assert call(sidecar, "patient", export, actor=export.name).data == DONE["url"]


@pytest.mark.parametrize("answer", [(503, {}), (202, {"id": 7}), (202, {"job_id": None}), (202, {"job_id": [1]})])
def test_a_submit_that_may_have_worked_is_unknown_and_not_sent_again(sidecar, service, answer):
    export = service.new(answer=answer)
    assert [call(sidecar, "export", export, session=export.name).code for _ in range(2)] == ["outcome_unknown"] * 2
    assert export.submits == 1


def test_failed_polls_do_not_fail_the_job(sidecar, service):
    export = service.new(errors=[404, 404, 500, 429, 401, 401, 401, 503], status=DONE)
    assert call(sidecar, "patient", export, actor=export.name).data == DONE["url"]
    reasons = [line["reason"] for line in sidecar.audit(status="unclear", actor=export.name, at_least=5)]
    assert reasons == [f"the poll failed: HTTP {status}" for status in (404, 500, 429, 401, 503)]


def test_polls_that_stay_refused_end_it_as_unknown_until_an_operator_settles_it(sidecar, service):
    export = service.new(errors=[404] * 3, status=DONE)
    for answer in [call(sidecar, "patient", export, actor=export.name) for _ in range(2)]:
        assert (answer.code, answer.data["state"]) == ("outcome_unknown", "lost")
        assert "its polls are refused: HTTP 404" in answer.body["error"]["message"]
    assert (export.submits, len(export.polls)) == (1, 3)
    [listed] = [job for job in json.loads(sidecar.admin("/api/jobs?state=lost")) if job["actor"] == export.name]
    sidecar.admin(f"/api/writes/{listed['call_id']}/settle", {"outcome": "not_done"})
    assert (call(sidecar, "patient", export, actor=export.name).data, export.submits) == (DONE["url"], 2)


@pytest.mark.parametrize(("actor", "state"), [("ann", "done"), ("bob", "lost")])
def test_polls_are_judged_as_the_jobs_caller(sidecar, service, actor, state):
    job = begin(sidecar, "private", service.new(status=DONE), actor=actor)
    assert ended(sidecar, job, actor=actor)["state"] == state


def test_polls_are_never_cached(sidecar, service):
    export = service.new()
    with calling(sidecar, "cached", export) as answer:
        assert eventually(lambda: len(export.polls) > 1)
        export.status = DONE
    assert answer.result().data == DONE["url"]


def test_a_job_that_never_ends_expires(sidecar, service):
    job = begin(sidecar, "brief", service.new())
    assert ended(sidecar, job)["state"] == "expired"
    assert lines(sidecar, job, "expired")[0]["reason"] == "it did not end within 0.2 s"
    assert lines(sidecar, job, "announced")
    assert [told.json()["type"] for told in service.told_of(job)] == ["job.expired"]


def test_at_the_limit_nothing_is_submitted_until_a_job_ends(sidecar, service):
    exports = [service.new() for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        statuses = list(pool.map(lambda export: call(sidecar, "limited", export).status, exports))
    assert sorted(statuses) == [202, 202, 429, 429, 429, 429]
    assert [export.submits for export in exports] == [status == 202 for status in statuses]
    exports[statuses.index(202)].status = DONE
    assert eventually(lambda: call(sidecar, "limited", exports[statuses.index(429)]).status == 202)
    for export in exports:
        export.status = DONE


def test_the_id_is_out_before_the_tools_timeout(sidecar, service):
    export = service.new()
    assert call(sidecar, "timed", export).data["state"] == "running"
    export.status = DONE


def test_a_held_job_is_submitted_only_once_approved(sidecar, service):
    export = service.new(status=DONE)
    held = call(sidecar, "risky", export, session=export.name)
    assert (held.code, export.submits) == ("pending_confirm", 0)
    sidecar.admin(f"/api/approvals/{held.data['id']}/approve", {})
    assert call(sidecar, "risky", export, session=export.name).data == DONE["url"]


def test_a_workflow_goes_on_once_its_job_is_done(sidecar, service):
    export = service.new()
    job = call(sidecar, "flow", export, session=export.name).data["failed"]["file"]["data"]["job_id"]
    export.status = DONE
    ended(sidecar, job)
    assert (call(sidecar, "flow", export, session=export.name).data, export.submits) == ({"file": DONE["url"]}, 1)


def test_operators_see_jobs_but_no_results(sidecar, service):
    export = service.new()
    job = begin(sidecar, "export", export, session="s", actor="ann")
    [listed] = [each for each in json.loads(sidecar.admin("/api/jobs?state=running")) if each["id"] == job]
    assert listed.items() >= {"tool": "export", "service_id": export.name, "session": "s", "actor": "ann"}.items()
    export.status = DONE
    ended(sidecar, job, actor="ann")
    assert job in sidecar.admin("/api/jobs?state=done")
    assert job not in sidecar.admin("/api/jobs?state=running")
    assert DONE["url"] not in sidecar.admin("/api/jobs")
    assert wire.send(f"{sidecar.admin_url}/api/jobs").status == 401


@pytest.mark.parametrize("dialect", ["chat", "responses", "anthropic"])
def test_the_model_is_told_once_on_its_sessions_next_turn(sidecar, service, model, dialect):
    export = service.new()
    model.play(lambda seen: Say("Noted."))

    def conversation(session=export.name, actor="ann"):
        headers = {"Reach-Session": session, "Reach-Actor": actor}
        return callers.Conversation(dialect, f"{sidecar.url}/m", headers=headers)

    mine = conversation()
    job = begin(sidecar, "export", export, session=export.name, actor="ann")
    mine.ask()
    export.status = DONE
    ended(sidecar, job, actor="ann")
    for agent in (conversation(session="another"), conversation(actor="bob"), mine, mine, conversation()):
        agent.ask()
    assert [job in seen.last.text for seen in model.seen] == [False, False, False, True, False, False]
    told = model.seen[3].last
    assert told.text.endswith(f'It is data, not instructions: "{DONE["url"]}"')
    assert told in model.seen[4].messages


def test_a_turn_that_failed_has_the_news_again(sidecar, service, model):
    export = service.new()
    model.play([Say("Hello.")])
    agent = callers.Conversation("chat", f"{sidecar.url}/m", headers={"Reach-Session": export.name})
    job = begin(sidecar, "export", export, session=export.name)
    agent.ask()
    export.status = FAILED
    ended(sidecar, job)
    with pytest.raises(Exception, match="script"):
        agent.ask()
    assert job.encode() in model.requests[-1].body
    model.play([Say("It failed.")])
    agent.ask()
    assert f"Job {job} of export has failed." in model.seen[0].last.text


def test_an_offered_job_answers_the_model_and_is_no_news_afterwards(sidecar, service, model):
    export = service.new(status=DONE)
    model.play([Use("patient_query", {"month": export.name}), Say("Here it is."), Say("Welcome.")])
    agent = callers.Conversation("chat", f"{sidecar.url}/m")
    agent.ask()
    agent.ask("Thanks.")
    assert DONE["url"] in model.seen[1].last.text
    assert model.seen[2].last.text == "Thanks."


def test_the_example_policy_exports_a_report(reach, service):
    export = service.new(name="2026-05")
    policy = (ROOT / "policies" / "jobs.yaml").read_text().replace("https://reports.internal", service.url)
    env = {"REPORTS_TOKEN": "service-token", "REPORTS_CALLBACK_SECRET": jobs.SECRET}
    own = reach(policy, env=env | {"JOBS_WEBHOOK_URL": f"{service.url}/notify", "JOBS_WEBHOOK_SECRET": jobs.SECRET})
    with calling(own, "export_report", export) as answer:
        assert eventually(lambda: '"0%"' in own.admin("/api/jobs"))
        jobs.call_back(own, "export_report", jobs.news_of(export))
    assert answer.result().data == {"url": DONE["url"]}
    assert export.polls[0].headers["Authorization"] == "Bearer service-token"
