"""Clients that leave early, bodies whose length changes, and an agent that starts or stops out of step."""

import gzip
import socket
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import httpx
import pytest

from reach_sidecar.testing.process import Sidecar, eventually
from reach_sidecar.testing.script import Say
from tests.support import wire
from tests.support.wire import INVALID, MENDABLE, VALID, every_dialect


@pytest.fixture(scope="module")
def policy(upstream):
    routes = wire.route("model", "llm", f"{upstream.url}/model"), wire.route("shop", "http", f"{upstream.url}/shop")
    pay = {"route": "shop", "http": "POST /pay", "effect": "write", "parameters": wire.SCHEMAS["get"]}
    return wire.policy(*routes, tools={"pay": pay, "charge": pay | {"http": "POST /charge"}})


@pytest.mark.field_report("BerriAI/litellm#25624")
@every_dialect
@pytest.mark.parametrize("call", [VALID, MENDABLE, INVALID], ids=["untouched", "mended", "asked again"])
def test_length_and_encoding_describe_the_body_that_is_sent(sidecar, upstream, dialect, call):
    text, headers = Say("words " * 850), wire.JSON | {"Content-Encoding": "gzip"}
    replies = [gzip.compress(wire.encode(wire.completion(dialect, text, each))) for each in (call, VALID)]
    upstream.play(*(wire.whole(reply, headers) for reply in replies))
    question = wire.question(dialect)

    reply = wire.send(f"{sidecar.url}/model{wire.PATHS[dialect]}", gzip.compress(wire.encode(question)), headers)

    assert wire.calls_in(dialect, False, wire.decoded(reply)) == [("get", {"id": 7})]
    for request in upstream.requests:
        assert wire.decoded(request).startswith(b'{"model"')
        assert wire.decoded(request).endswith(b"}")


def until_closed(closed):
    def wait(request):
        _ = request.body
        with suppress(ConnectionError):
            wire.read_to_end(request.connection)
        closed.append(request)
        raise ConnectionAbortedError

    return wait


@pytest.mark.field_report("BerriAI/litellm#30244")
@every_dialect
def test_model_streams_are_closed_when_their_clients_leave(sidecar, upstream, dialect):
    """150 at once is more than the 100 connections that a client pool allows by default."""
    url, closed = f"{sidecar.url}/model{wire.PATHS[dialect]}", []
    opening = wire.split_at(wire.events(dialect, Say("Hello, there")), b"Hello")[0]
    upstream.play(wire.chunked(opening, then=until_closed(closed)))

    with ExitStack() as clients:
        for _ in range(150):
            wire.read_until(clients.enter_context(wire.opened(url, wire.question(dialect, True))), b"Hello")

    assert eventually(lambda: len(closed) == 150), f"{150 - len(closed)} are still open"
    upstream.play(wire.says(dialect, True, VALID))
    assert wire.calls_in(dialect, True, wire.send(url, wire.question(dialect, True)).body) == [("get", {"id": 7})]


@pytest.mark.field_report("BerriAI/litellm#30244")
@wire.streamed_or_not
@pytest.mark.parametrize("rounds", [1, 2], ids=["first request", "asking again"])
def test_a_model_that_has_not_answered_yet_is_left_when_the_client_leaves(sidecar, upstream, stream, rounds):
    closed = []
    upstream.play(*[wire.says("chat", stream, INVALID), until_closed(closed)][-rounds:])
    with wire.connect(sidecar.url) as client:
        headers = wire.JSON | {"Host": sidecar.url.removeprefix("http://")}
        wire.write_request(client, "POST", f"/model{wire.PATHS['chat']}", headers, wire.question("chat", stream))
        assert eventually(lambda: len(upstream.requests) == rounds)
    assert eventually(lambda: closed)


@pytest.mark.field_report("BerriAI/litellm#30244")
def test_a_write_already_sent_is_finished_and_recorded_though_its_client_leaves(sidecar, upstream):
    still_open = []

    def pay_slowly(request):
        _ = request.body
        request.connection.settimeout(1)
        try:
            request.connection.recv(1)
        except TimeoutError:
            still_open.append(request)
        request.connection.settimeout(None)
        wire.whole({"paid": True})(request)

    upstream.play(pay_slowly)
    with wire.connect(sidecar.url) as client:
        headers = wire.JSON | {"Host": sidecar.url.removeprefix("http://")}
        wire.write_request(client, "POST", "/shop/pay", headers, {"id": 7})
        assert eventually(lambda: upstream.requests)

    assert eventually(lambda: still_open)
    assert len(sidecar.audit(event="result", tool_name="pay")) == len(upstream.requests) == 1


@pytest.mark.field_report("langchain-ai/langgraph#7417")
@pytest.mark.parametrize(
    ("headers", "status", "code"),
    [({}, 409, "possible_duplicate"), ({"Reach-Session": "impatient"}, 200, "replayed")],
    ids=["nothing known", "in a session"],
)
def test_a_slow_write_whose_client_gives_up_and_sends_it_again_is_made_once(sidecar, upstream, headers, status, code):
    def pay_slowly(request):
        wire.pause(2)()
        wire.whole({"paid": True})(request)

    upstream.play(pay_slowly)
    url, order = f"{sidecar.url}/shop/charge", {"id": 1000 + status}
    with pytest.raises(httpx.ReadTimeout):
        httpx.post(url, json=order, headers=headers, timeout=1)

    again = httpx.post(url, json=order, headers=headers, timeout=wire.PATIENCE)

    assert (again.status_code, again.headers["Reach-Code"], len(upstream.requests)) == (status, code, 1)


@pytest.fixture
def slow_plugin(tmp_path):
    """The environment in which a plugin that takes 2 s to load is installed."""
    site = tmp_path / "site"
    (record := site / "slow-1.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Metadata-Version: 2.1\nName: slow\nVersion: 1\n")
    (record / "entry_points.txt").write_text("[reach]\nslow = slow:Slow\n")
    source = """
        import asyncio
        from reach_sidecar.api import hookimpl

        class Slow:
            kind, rank, default = "guard", 1, True

            @hookimpl
            async def lifespan(self, services):
                await asyncio.sleep(2)
                open(__file__ + ".loaded", "w").close()
                yield
    """
    (site / "slow.py").write_text(textwrap.dedent(source))
    return {"PYTHONPATH": str(site)}, site / "slow.py.loaded"


@pytest.mark.field_report("istio/istio#11130")
def test_the_sidecar_is_ready_only_once_every_plugin_has_loaded(policy, upstream, slow_plugin, running):
    upstream.play()
    env, loaded = slow_plugin
    sidecar = Sidecar(policy, env=env)
    # The ports must be known before the sidecar says which it took.
    with socket.create_server(("127.0.0.1", 0)) as traffic, socket.create_server(("127.0.0.1", 0)) as admin:
        sidecar.url, sidecar.admin_url = (f"http://127.0.0.1:{each.getsockname()[1]}" for each in (traffic, admin))

    def ready():
        with suppress(ConnectionError):
            return wire.send(f"{sidecar.admin_url}/readyz").status == 200

    with ThreadPoolExecutor() as pool:
        pool.submit(running, sidecar)
        assert eventually(ready, wire.PATIENCE)
        assert loaded.exists()
        assert wire.send(f"{sidecar.url}/shop/pay", {"id": "oops"}).refusal == (422, "invalid_arguments")


@pytest.mark.field_report("istio/istio#11130")
def test_reach_exec_starts_the_agent_only_once_the_sidecar_is_ready(policy, upstream, slow_plugin, tmp_path):
    upstream.play()
    agent = f"import urllib.request as r; r.urlopen('{upstream.url}/shop/pay', b'id=7')"
    with wire.reach_exec(policy, tmp_path, [sys.executable, "-c", agent], env=slow_plugin[0]) as process:
        assert process.wait(wire.PATIENCE) == 0
    assert len(upstream.requests) == 1
    assert '"pay"' in (tmp_path / "audit.jsonl").read_text()


@pytest.mark.field_report("istio/istio#7136")
def test_an_agent_can_still_post_a_second_after_the_sidecar_got_sigterm(reach, policy, upstream):
    upstream.play()
    sidecar = reach(policy, env={"REACH_GRACE": "60"})
    sidecar.process.terminate()
    wire.pause(1)()

    assert wire.send(f"{sidecar.url}/shop/pay", {"id": 7}).status == 200
    assert len(upstream.requests) == 1
    sidecar.kill()
