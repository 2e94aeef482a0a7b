"""Jobs across crashes, stops, reloads, replicas and outages of the store."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from valkey import Valkey

from reach_sidecar.testing.process import eventually
from tests.support import jobs, wire
from tests.support.jobs import DONE, SECRET, begin, call, call_back, calling, ended, fetch, lines, news_of, signed

SOON = {"idempotency": {"lease": "300ms"}}


@pytest.fixture
def service(running):
    return running(jobs.Exports())


@pytest.fixture
def replica(reach, service, valkey):
    """Its requests to the service say which replica sent them."""

    def start(name, **tools):
        policy = service.policy(**tools)
        policy["routes"][0]["plugins"]["credentials"] = {"headers": {"Replica": name}}
        return reach(policy, args=["--store", valkey.url])

    return start


def pollers(export):
    return [poll.headers["Replica"] for poll in export.polls]


def test_jobs_survive_a_kill(reach, service):
    by_callback = service.job(poll=None, callback={"secret": SECRET})
    tools = {"export": service.job(), "patient": service.job(wait="20s"), "called": by_callback}
    sidecar = reach(service.policy(**tools) | {"plugins": SOON})
    polled, called, awaited = service.new(), service.new(), service.new()
    ids = [begin(sidecar, "export", polled), begin(sidecar, "called", called)]
    with calling(sidecar, "patient", awaited, session="s"):
        assert eventually(lambda: awaited.polls)
        sidecar.kill()
    polled.status = awaited.status = DONE
    sidecar.start()
    call_back(sidecar, "called", news_of(called))
    assert [ended(sidecar, job)["result"] for job in ids] == [DONE["url"]] * 2
    assert call(sidecar, "patient", awaited, session="s").data == DONE["url"]
    assert [export.submits for export in (polled, called, awaited)] == [1, 1, 1]
    assert all(lines(sidecar, job, "announced") for job in ids)
    assert [len(service.told_of(job)) for job in ids] == [1, 1]


def test_a_kill_between_the_submit_and_saving_the_job_loses_neither_the_job_nor_its_callback(reach, service):
    # The read after the write holds the gap open.
    steps = {
        "made": {"tool": "start", "args": {"month": "args.month"}},
        "gap": {"tool": "look", "args": {"id": "args.month"}, "after": ["made"]},
    }
    job = service.job(submit={"tool": "slowly"}, id="data.made.job_id", poll=None, max_open=1)
    job["job"]["callback"] = {"secret": SECRET, "id": "data.job_id"}
    tools = {"look": {"route": "service", "http": "GET /gap/{id}"}, "slowly": {"steps": steps}, "export": job}
    sidecar, export = reach(service.policy(**tools) | {"plugins": SOON}), service.new(held="gap")
    with calling(sidecar, "export", export, session="s"):
        assert eventually(lambda: service.requests[-1].method == "GET")
        sidecar.kill()
    export.held = None
    sidecar.start()
    assert call_back(sidecar, "export", news_of(export)).body == {"status": "early"}
    assert (call(sidecar, "export", export, session="s").data, export.submits) == (DONE["url"], 1)
    assert sidecar.audit(event="job", status="interrupted")


@pytest.mark.parametrize(("honoured", "status", "submits"), [(False, 504, 1), (True, 202, 2)])
def test_a_submit_in_flight_at_a_kill_is_sent_again_only_under_its_key(reach, service, honoured, status, submits):
    policy = service.policy(export=service.job()) | {"plugins": SOON}
    policy["routes"][0]["honours_idempotency_key"] = honoured
    sidecar, export = reach(policy), service.new(held="exports")
    with calling(sidecar, "export", export, session="s"):
        sidecar.kill()
    export.held = None
    assert (call(sidecar.start(), "export", export, session="s").status, export.submits) == (status, submits)
    assert len({sent.headers["Idempotency-Key"] for sent in service.requests if sent.method == "POST"}) == 1


def test_a_submits_late_answer_is_followed_by_the_repeat(reach, service):
    policy = service.policy(export=service.job(wait="20s"))
    policy["tools"]["start"]["timeout"] = "100ms"
    sidecar, export = reach(policy), service.new(held="exports", status=DONE)
    assert call(sidecar, "export", export, session="s").code == "outcome_unknown"
    export.held = None
    assert sidecar.audit(event="late", tool_name="start")
    assert (call(sidecar, "export", export, session="s").data, export.submits) == (DONE["url"], 1)


def test_a_notification_that_had_not_got_through_is_sent_after_a_kill(reach, service):
    sidecar, service.receiver_status = reach(service.policy(export=service.job())), 503
    job = begin(sidecar, "export", service.new(status=DONE))
    assert eventually(lambda: service.told_of(job))
    sidecar.kill()
    service.receiver_status, refused = 204, len(service.told_of(job))
    assert lines(sidecar.start(), job, "announced")
    assert len(service.told_of(job)) == refused + 1


def test_a_stopping_sidecar_gives_waiting_callers_their_job_id(reach, service):
    sidecar = reach(service.policy(export=service.job(wait="5m")), args=["--drain", "3"])
    export = service.new()
    with calling(sidecar, "export", export) as answer:
        assert eventually(lambda: export.polls)
        assert sidecar.stop() == 0
    export.status = DONE
    assert ended(sidecar.start(), answer.result().data["job_id"])["state"] == "done"


def test_a_reload_that_removes_the_tool_ends_its_jobs(reach, service):
    sidecar = reach(service.policy())
    assert sidecar.reload(service.policy(export=service.job(every="1h"), patient=service.job(wait="20s")))
    job, export = begin(sidecar, "export", service.new()), service.new()
    with calling(sidecar, "patient", export) as answer:
        assert sidecar.reload(service.policy())
    assert (answer.result().code, answer.result().data["state"]) == ("outcome_unknown", "lost")
    assert lines(sidecar, job, "announced")
    assert [told.json()["data"]["reason"] for told in service.told_of(job)] == ["the policy no longer has its tool"]
    assert sidecar.admin("/api/jobs?state=running") == "[]"


def test_a_reload_mends_an_expression_for_open_jobs(reach, service):
    sidecar = reach(service.policy(export=service.job(done="data.stat == 'done'")))
    job = begin(sidecar, "export", service.new(status=DONE))
    assert lines(sidecar, job, "unclear")[0]["reason"] == "`data.stat == 'done'` met a missing field"
    assert sidecar.reload(service.policy(export=service.job()))
    assert ended(sidecar, job)["result"] == DONE["url"]


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_one_replica_polls_a_job_and_another_takes_over(replica, service, end):
    first, second = (replica(name, export=service.job()) for name in "ab")
    export = service.new()
    job = begin(first, "export", export, session="s")
    assert begin(second, "export", export, session="s") == job
    assert eventually(lambda: len(export.polls) > 30)
    assert set(pollers(export)) == {"a"}
    getattr(first, end)()
    assert eventually(lambda: "b" in pollers(export), wire.PATIENCE)
    export.status = DONE
    assert lines(second, job, "announced")
    assert (fetch(second, job).data["result"], len(service.told_of(job)), export.submits) == (DONE["url"], 1, 1)


def test_a_callback_delivered_to_two_replicas_completes_once(replica, service):
    job = service.job(poll=None, callback={"secret": SECRET}, wait="20s")
    first, second = (replica(name, export=job) for name in "ab")
    stranger, export = replica("c", other=job), service.new()
    headers = signed(body := news_of(export))
    with calling(first, "export", export) as answer, ThreadPoolExecutor(4) as pool:
        assert first.audit(event="job", status="submitted")
        answers = list(pool.map(lambda to: call_back(to, "export", body, headers), [second, first] * 2))
    assert sorted(each.body["status"] for each in answers) == ["accepted", "repeat", "repeat", "repeat"]
    assert answer.result().data == DONE["url"]
    for sidecar in (first, second, stranger):
        sidecar.stop()
    story = [line["status"] for each in (first, second, stranger) for line in each.audit(event="job", at_least=0)]
    assert story == ["submitted", "done"]


def test_an_outage_of_the_store_refuses_new_jobs_and_loses_no_old_one(replica, service, valkey):
    sidecar = replica("a", query=service.job(submit={"tool": "search"}, callback={"secret": SECRET}))
    old, new = service.new(), service.new()
    job = begin(sidecar, "query", old)
    assert eventually(lambda: old.polls)
    with valkey.stopped():
        answers = [call(sidecar, "query", new), fetch(sidecar, job), call_back(sidecar, "query", news_of(old))]
        assert ([answer.status for answer in answers], new.submits) == ([503] * 3, 0)
        old.status = DONE
    assert ended(sidecar, job)["result"] == DONE["url"]


def test_a_store_that_forgets_a_job_causes_no_second_submit(replica, service, valkey):
    sidecar, export = replica("a", export=service.job(wait="20s")), service.new()
    with calling(sidecar, "export", export) as answer, Valkey.from_url(valkey.url) as client:
        assert eventually(lambda: export.polls)
        client.flushall()
    assert (answer.result().code, export.submits) == ("outcome_unknown", 1)
