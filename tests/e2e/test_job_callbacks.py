"""A service's callbacks, on a real sidecar's admin port."""

import hmac
import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from reach_sidecar.testing.process import eventually
from tests.support import jobs, wire
from tests.support.jobs import DONE, SECRET, begin, call_back, calling, ended, fetch, lines, news_of, signed

RUNNING = {"state": "running", "percent": 30}


@pytest.fixture(scope="module")
def service():
    with jobs.Exports() as server:
        yield server


@pytest.fixture(scope="module")
def sidecar(service):
    def job(wait="1ms", **callback):
        return service.job(poll=None, every="1h", wait=wait, callback={"secret": SECRET} | callback)

    tools = {
        "export": job(),
        "patient": job("20s"),
        "polled": service.job(),
        "both": service.job(callback={"secret": SECRET}),
        "unset": job(secret="${env:NO_SUCH_SECRET}"),
        "own": job(max_age="1m", failed="has(data.why)", progress="data.step"),
        "plain": job(header="Service-Signature", id="data.of", done="data.type == 'ready'", result="data.link"),
    }
    with wire.shared_sidecar(service.policy(**tools)) as running:
        yield running


def stored(sidecar):
    with closing(sqlite3.connect(next(sidecar.state.glob("*.db")))) as db:
        return {key for [key] in db.execute("SELECT key FROM rows WHERE key LIKE 'job%'")}


def test_a_callback_delivered_four_times_completes_once(sidecar, service):
    export = service.new()
    job, body = begin(sidecar, "export", export), news_of(export)
    with ThreadPoolExecutor(4) as pool:
        answers = list(
            pool.map(lambda age: call_back(sidecar, "export", body, signed(body, age=age, message="m")), range(4))
        )
    assert (
        sorted((answer.status, answer.body["status"]) for answer in answers)
        == [(200, "accepted")] + [(200, "repeat")] * 3
    )
    assert lines(sidecar, job, "announced")
    assert (len(lines(sidecar, job, "done")), len(service.told_of(job)), export.polls) == (1, 1, [])
    assert fetch(sidecar, job).data["result"] == DONE["url"]


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        (lambda body: {}, "not signed"),
        (lambda body: signed(body, key=b"another key"), "signature is wrong"),
        (lambda body: signed(body + b" "), "signature is wrong"),
        (lambda body: signed(body) | {"webhook-id": "another"}, "signature is wrong"),
        (lambda body: signed(body) | {"webhook-signature": "v1,"}, "signature is wrong"),
        (lambda body: signed(body) | {"webhook-signature": "v1,é", "webhook-id": "é"}, "signature is wrong"),
        (lambda body: signed(body, age=400) | {"webhook-timestamp": str(int(time.time()))}, "signature is wrong"),
        (lambda body: signed(body) | {"webhook-timestamp": "nan"}, "not signed and dated"),
        (lambda body: signed(body, age=400), "more than 300 s from now"),
        (lambda body: signed(body, age=-400), "more than 300 s from now"),
    ],
)
def test_a_forged_or_stale_callback_is_refused_audited_and_not_stored(sidecar, service, headers, reason):
    export = service.new()
    job = begin(sidecar, "export", export)
    rows, earlier = stored(sidecar), len(sidecar.audit(event="callback", status="refused", at_least=0))
    for body in (news_of(export), news_of(service.new())):
        answer = call_back(sidecar, "export", body, headers(body))
        assert (answer.status, reason in answer.body["error"]) == (401, True)
    assert reason in sidecar.audit(event="callback", status="refused", at_least=earlier + 2)[-1]["reason"]
    assert fetch(sidecar, job).data["state"] == "running"
    assert stored(sidecar) <= rows


def test_one_good_signature_among_several_is_enough(sidecar, service):
    export = service.new()
    job, headers = begin(sidecar, "export", export), signed(body := news_of(export))
    old = jobs.signature(b"the key before", headers, body)
    headers["webhook-signature"] = f"{old} v1a,AAAA {headers['webhook-signature']}"
    assert call_back(sidecar, "export", body, headers).body == {"status": "accepted"}
    assert fetch(sidecar, job).data["state"] == "done"


def test_a_callback_before_the_submits_answer_is_not_lost(sidecar, service):
    export = service.new(held="exports")
    with calling(sidecar, "patient", export) as answer:
        for status in (DONE, RUNNING):
            assert call_back(sidecar, "patient", news_of(export, status)).body == {"status": "early"}
        export.held = None
    assert answer.result().data == DONE["url"]


def test_callbacks_give_progress_and_nothing_changes_an_ending(sidecar, service):
    export = service.new()
    job = begin(sidecar, "export", export)
    call_back(sidecar, "export", news_of(export, RUNNING))
    assert fetch(sidecar, job).data["progress"] == "30%"
    call_back(sidecar, "export", news_of(export, {"state": "failed"}))
    assert call_back(sidecar, "export", news_of(export)).body == {"status": "late"}
    assert fetch(sidecar, job).data["state"] == "failed"


def test_a_callback_may_have_its_own_age_limit_progress_and_failure(sidecar, service):
    export = service.new()
    job, body = begin(sidecar, "own", export), news_of(export, RUNNING | {"step": "zipping"})
    assert [call_back(sidecar, "own", body, signed(body, age=age)).status for age in (120, 0)] == [401, 200]
    assert fetch(sidecar, job).data["progress"] == "zipping"
    call_back(sidecar, "own", news_of(export, RUNNING | {"why": "no room"}))
    assert fetch(sidecar, job).data["state"] == "failed"


def test_an_id_that_the_service_uses_again_does_not_get_the_old_result(sidecar, service):
    export = service.new(status=DONE)
    ended(sidecar, begin(sidecar, "both", export, session="first"))
    call_back(sidecar, "both", news_of(export))
    export.status = RUNNING
    job = begin(sidecar, "both", export, session="second")
    call_back(sidecar, "both", news_of(export, DONE | {"url": "new"}))
    assert fetch(sidecar, job).data["result"] == "new"


def test_jobs_that_the_service_gave_one_id_all_end(sidecar, service):
    export = service.new(answer=(202, {"job_id": 42}))
    both = [begin(sidecar, "export", export, session=name) for name in ("ann", "bob")]
    call_back(sidecar, "export", wire.encode({"job_id": "42", **DONE}))
    assert [fetch(sidecar, job).data["state"] for job in both] == ["done", "done"]
    assert eventually(lambda: all(map(service.told_of, both)))


def test_a_timestamp_and_an_hmac_in_one_header_will_do(sidecar, service):
    export = service.new()
    job, body = begin(sidecar, "plain", export), wire.encode({"of": export.name, "type": "ready", "link": "here"})

    def deliver(age=0, secret=SECRET):
        at = int(time.time() - age)
        mac = hmac.digest(secret.encode(), b"%d.%b" % (at, body), "sha256").hex()
        return call_back(sidecar, "plain", body, {"Service-Signature": f"t={at},v1=00,v1={mac}"})

    assert [deliver(age=400).status, deliver(secret="another").status, call_back(sidecar, "plain", body).status] == [
        401
    ] * 3
    assert [deliver(age).body["status"] for age in (5, 0)] == ["accepted", "repeat"]
    assert fetch(sidecar, job).data["result"] == "here"


@pytest.mark.parametrize(
    ("tool", "body", "status", "cause"),
    [
        ("export", b"<xml/>", 422, "not valid JSON"),
        ("export", b'{"type": "ping"}', 422, "`data.job_id` met a missing field"),
        ("export", b'{"job_id": {}}', 422, "the id is neither"),
        ("polled", b"{}", 404, "no job tool"),
        ("status", b"{}", 404, "no job tool"),
        ("unset", b"{}", 503, "its secret cannot be read"),
    ],
)
def test_a_callback_that_cannot_be_used_is_told_why(sidecar, tool, body, status, cause):
    answer = call_back(sidecar, tool, body)
    assert (answer.status, cause in answer.body["error"]) == (status, True)


def test_the_traffic_port_takes_no_callbacks(sidecar, service):
    export = service.new()
    job, body = begin(sidecar, "export", export), news_of(export)
    assert wire.send(f"{sidecar.url}/hooks/jobs/export", body, signed(body)).status >= 400
    assert fetch(sidecar, job).data["state"] == "running"
