"""`reach drill` against a running sidecar and an agent with a scripted model."""

import json
import signal
import subprocess
import sys
from contextlib import suppress

import httpx
import pytest

from reach_sidecar.testing import Say, ScriptedModel, Use
from reach_sidecar.testing.process import eventually
from tests.support import wire
from tests.support.doors import Service

TOOLS = [{"type": "function", "function": {"name": name, "parameters": {"type": "object"}}} for name in ("get", "put")]


class Scene:
    def __init__(self, reach, running, **policy):
        self.service, self.model = running(Service()), running(ScriptedModel(self._script))
        routes = [wire.route("model", "llm", self.model.url), wire.route("shop", "http", self.service.url)]
        tools = {"get": {"route": "shop", "http": "GET /get/{id}"}, "put": {"route": "shop", "http": "POST /put/{id}"}}
        quick = {"retry": {"backoff": "10ms"}}
        self.sidecar = reach({"version": 1, "routes": routes, "tools": tools, "plugins": quick} | policy)

    @staticmethod
    def _script(seen):
        return (
            Say(f"Sorry \x1b[2J: {seen.last.text[:3]}")
            if seen.last.role == "tool"
            else Use(seen.last.text, {"id": "7"})
        )

    def command(self, *args):
        flags = ["--admin", self.sidecar.admin_url.removeprefix("http://"), "--state", str(self.sidecar.state)]
        command = [sys.executable, "-m", "reach_sidecar", "drill", *args, *flags]
        return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    def report(self):
        self.sidecar.stop()
        command = [sys.executable, "-m", "reach_sidecar", "report", "--json", str(self.sidecar.audit_file)]
        return json.loads(subprocess.check_output(command))["periods"][0]["total"]

    def drill(self, tool, *args):
        """The agent works once the drill has begun, which is then ended as by Ctrl-C."""
        process = self.command("shop", *args)
        while not self.sidecar.audit(event="drill", status="started"):
            assert process.poll() is None, process.stdout.read()
        self.converse(tool)
        process.send_signal(signal.SIGINT)
        return process.communicate()[0], process.returncode

    def converse(self, tool):
        """Its tool code tries twice, and is impatient."""
        url, history = f"{self.sidecar.url}/model/v1/chat/completions", [{"role": "user", "content": tool}]
        reply = httpx.post(url, json={"model": "m", "messages": history, "tools": TOOLS}).json()["choices"][0][
            "message"
        ]
        status = "cut"
        for _ in range(2):
            with suppress(httpx.TimeoutException):
                method = "GET" if tool == "get" else "POST"
                status = httpx.request(method, f"{self.sidecar.url}/shop/{tool}/7", timeout=0.5).status_code
                if status == 200:
                    break
        history += [reply, {"role": "tool", "tool_call_id": reply["tool_calls"][0]["id"], "content": str(status)}]
        httpx.post(url, json={"model": "m", "messages": history, "tools": TOOLS})
        return status


@pytest.fixture
def scene(reach, running):
    return lambda **policy: Scene(reach, running, **policy)


@pytest.mark.parametrize(("fault", "status", "outcome"), [("dead", 502, "upstream_failed"), ("failing", 503, "error")])
def test_a_read_meets_the_fault_and_the_report_tells_whose_retries_were_whose(scene, fault, status, outcome):
    scene = scene()
    output, code = scene.drill("get", fault, "--json")
    report = json.loads(output)
    counts = {"calls": 2, "struck": 4, "agent_retries": 1, "sidecar_retries": 2, "duplicates": 0}
    assert report["tools"] == {"get": counts | {"duplicates_stopped": 0, "outcomes": {outcome: 2}}}
    assert [(told["text"][-3:], told["inferred"]) for told in report["told"]] == [(str(status), False)]
    assert (code, scene.service.requests) == (0, [])
    assert scene.converse("get") == 200
    assert {"drilled": 2, "success_rate": 1}.items() <= scene.report().items()


@pytest.mark.parametrize(("mode", "sent", "code"), [("enforce", 1, 0), ("shadow", 2, 1)])
def test_a_slow_write_shows_the_duplicates_that_are_made_or_stopped(scene, mode, sent, code):
    scene = scene(mode=mode)
    output, exit_code = scene.drill("put", "slow", "--delay", "750ms", "--json")
    row = json.loads(output)["tools"]["put"]
    assert (row["agent_retries"], row["duplicates"], row["duplicates_stopped"]) == (1, sent - 1, 2 - sent)
    assert (len(scene.service.requests), exit_code) == (sent, code)


def test_slowness_meets_the_routes_own_timeout(scene):
    scene = scene(tools={"get": {"route": "shop", "http": "GET /get/{id}", "timeout": "50ms"}})
    assert json.loads(scene.drill("get", "slow", "--json")[0])["tools"]["get"]["outcomes"] == {"timeout": 2}


def test_a_write_that_never_left_does_not_stay_unknown(scene):
    scene = scene()
    output, _ = scene.drill("put", "failing")
    assert "settled as not done: 1" in output
    assert "Sorry \\x1b[2J: 504" in output
    assert (scene.sidecar.admin("/api/writes?state=unknown"), scene.service.requests) == ("[]", [])


def test_other_tools_are_spared_and_an_undeclared_request_is_told_of_as_inferred(scene):
    spared = scene()
    assert json.loads(spared.drill("get", "dead", "--tool", "put", "--json")[0])["tools"]["get"]["outcomes"] == {
        "ok": 1
    }
    report = json.loads(scene(tools={}).drill("put", "dead", "--json")[0])
    assert report["tools"]["(other requests)"]["agent_retries"] == 1
    assert [told["inferred"] for told in report["told"]] == [True]


def test_the_status_and_who_drills_are_as_given(scene):
    scene = scene()
    report = json.loads(scene.drill("get", "failing", "--status", "418", "--by", "olga", "--json")[0])
    assert report["told"][0]["text"].endswith("418")
    assert scene.sidecar.audit(event="drill", status="started")[0]["details"]["by"] == "olga"


def test_a_tiny_share_spares_nearly_every_send(scene):
    row = json.loads(scene().drill("get", "dead", "--share", "1e-12", "--json")[0])["tools"]["get"]
    assert (row["struck"], row["outcomes"]) == (0, {"ok": 1})


def test_the_agent_is_still_watched_after_the_fault(scene):
    scene = scene()
    process = scene.command("shop", "dead", "--for", "1ms", "--watch", "5m", "--json")
    assert eventually(lambda: scene.sidecar.audit(event="drill", status="started"), wire.PATIENCE)
    assert scene.converse("get") == 200
    process.send_signal(signal.SIGINT)
    report = json.loads(process.communicate()[0])
    assert (report["plan"]["watch"], report["tools"]["get"]["outcomes"]) == (300, {"ok": 1})


def test_it_ends_by_itself_when_nobody_is_there_to_end_it(scene):
    scene = scene()
    scene.sidecar.admin("/api/drills", {"route": "shop", "fault": "dead", "seconds": 0.2, "by": "a test"})
    [line] = scene.sidecar.audit(event="drill", status="ended")
    assert (line["details"]["by"], scene.converse("get")) == ("a test", 200)


@pytest.mark.parametrize(
    ("args", "policy", "says"),
    [
        (["shoop", "dead"], {}, "use one of: model, shop"),
        (["shop", "dead", "--tool", "got"], {}, "use one of: get, put"),
        (["shop", "dead", "--for", "2h"], {}, "at most 1h"),
        (["shop", "dead", "--for", "60"], {}, "write a number and a unit"),
        (["shop", "dead"], {"plugins": {"drill": False}}, "no route that allows drills"),
    ],
)
def test_a_drill_that_cannot_be_run_says_why(scene, args, policy, says):
    process = scene(**policy).command(*args)
    assert says in process.communicate()[0]
    assert process.returncode != 0


def test_identical_requests_that_all_go_well_are_no_duplicates(scene):
    scene = scene(tools={})
    drill = json.loads(scene.sidecar.admin("/api/drills", {"route": "shop", "fault": "slow", "delay": 0.01}))
    assert [httpx.post(f"{scene.sidecar.url}/shop/search/7").status_code for _ in range(2)] == [200, 200]
    assert json.loads(scene.sidecar.admin(f"/api/drills/{drill['id']}"))["tools"]["(other requests)"]["duplicates"] == 0


def test_the_audits_report_counts_a_write_that_was_sent_twice_for_one_model_call(scene):
    scene = scene(mode="shadow")
    scene.converse("put")
    httpx.post(f"{scene.sidecar.url}/shop/put/7")
    assert scene.report()["duplicates_sent"] == 1
