"""Health, the admin token, draining, hot reload and `reach exec`."""

import json
import re
import signal
import sys
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import certifi
import pytest

from reach_sidecar.testing.process import eventually
from reach_sidecar.testing.script import Say
from tests.support import wire
from tests.support.wire import INVALID, VALID


@pytest.fixture
def upstream(running):
    return running(wire.Upstream())


def policy(upstream, *, maximum=100, version="v1", **settings):
    """`maximum` shows in what is refused, and `version` in where requests go."""
    parameters = {"type": "object", "properties": {"id": {"type": "integer", "maximum": maximum}}}
    return wire.policy(
        wire.route("shop", "http", f"{upstream.url}/{version}"),
        wire.route("model", "llm", f"{upstream.url}/model-{version}"),
        tools={"order": {"route": "shop", "http": "GET /orders/{id}", "effect": "read", "parameters": parameters}},
        **settings,
    )


def order(sidecar, number):
    return wire.send(f"{sidecar.url}/shop/orders/{number}").status


def admin_status(sidecar, path, token=None):
    return wire.send(sidecar.admin_url + path, None, {"Authorization": f"Bearer {token}"} if token else {}).status


class TestAdminPort:
    def test_health_and_metrics_are_open_and_the_api_needs_the_token_made_at_start(self, reach, upstream):
        sidecar = reach(policy(upstream))
        token = (file := sidecar.state / "admin.token").read_text().strip()

        assert [admin_status(sidecar, path) for path in ("/healthz", "/readyz", "/metrics")] == [200] * 3
        for wrong in (None, "wrong", token[:-1], token + "x", "caf\xe9"):
            assert admin_status(sidecar, "/api/approvals", wrong) == 401
        assert admin_status(sidecar, "/api/approvals", token) in (200, 404)
        assert len(token) >= 32
        assert file.stat().st_mode & 0o077 == 0
        assert token not in sidecar.log()

    def test_the_token_can_be_given(self, reach, upstream):
        sidecar = reach(policy(upstream), env={"REACH_ADMIN_TOKEN": "given-by-the-operator"})
        assert admin_status(sidecar, "/api/approvals", "given-by-the-operator") in (200, 404)
        assert admin_status(sidecar, "/api/approvals", "wrong") == 401


def test_the_ca_is_made_per_sidecar_kept_over_a_restart_and_private(reach, upstream):
    one, other = reach(policy(upstream)), reach(policy(upstream))
    certificate = one.ca_file.read_bytes()
    one.stop()
    one.start()

    assert one.ca_file.read_bytes() == certificate != other.ca_file.read_bytes()
    keys = [file for file in one.state.rglob("*") if file.is_file() and b"PRIVATE KEY" in file.read_bytes()]
    assert keys
    assert one.ca_file not in keys
    assert all(key.stat().st_mode & 0o077 == 0 for key in keys)


def accepting(sidecar):
    with suppress(ConnectionError), wire.connect(sidecar.url):
        return True
    return False


class TestDrain:
    def test_readiness_fails_at_once_while_requests_are_still_taken(self, reach, upstream):
        sidecar = reach(policy(upstream), env={"REACH_GRACE": "60"})
        sidecar.process.terminate()

        assert eventually(lambda: admin_status(sidecar, "/readyz") == 503)
        assert admin_status(sidecar, "/healthz") == 200
        assert order(sidecar, 1) == 200
        sidecar.kill()

    def test_the_process_ends_by_itself_after_the_grace_period(self, reach, upstream):
        sidecar = reach(policy(upstream), env={"REACH_GRACE": "1"})
        began = time.monotonic()
        sidecar.process.terminate()
        assert sidecar.process.wait(wire.PATIENCE) == 0
        assert time.monotonic() - began >= 1

    def test_a_stream_is_finished_after_the_port_has_closed(self, reach, upstream):
        sidecar = reach(policy(upstream))
        role, text, *rest = wire.events("chat", Say("Hello"), INVALID)
        upstream.play(wire.chunked([role, text, closed := wire.Gate(), *rest]), wire.says("chat", True, VALID))

        with wire.opened(f"{sidecar.url}/model{wire.PATHS['chat']}", wire.question("chat", True)) as reply:
            received = wire.read_until(reply, text)
            sidecar.process.terminate()
            assert eventually(lambda: not accepting(sidecar))
            closed.set()
            assert wire.calls_in("chat", True, received + reply.read()) == [("get", {"id": 7})]

        assert sidecar.process.wait(wire.PATIENCE) == 0

    @pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT], ids=lambda stop: stop.name)
    def test_idle_connections_do_not_hold_up_the_exit_and_no_audit_line_is_lost(self, reach, upstream, stop):
        sidecar = reach(policy(upstream))
        with wire.connect(sidecar.url), wire.connect(sidecar.url) as used:
            wire.write_request(used, "GET", "/shop/orders/1", {"Host": sidecar.url.removeprefix("http://")})
            assert wire.read_reply(used).status == 200
            sidecar.process.send_signal(stop)
            assert sidecar.process.wait(wire.PATIENCE) == 0
        assert sidecar.audit(event="result", tool_name="order")


def reloads(sidecar, outcome):
    count = re.search(rf'^reach_policy_reloads_total{{outcome="{outcome}"}} (\S+)', sidecar.admin("/metrics"), re.M)
    return float(count[1]) if count else 0


class TestHotReload:
    def test_a_replaced_file_takes_effect(self, reach, upstream):
        sidecar = reach(policy(upstream))
        assert order(sidecar, 50) == 200
        assert sidecar.reload(policy(upstream, maximum=10))
        assert order(sidecar, 50) == 422
        assert reloads(sidecar, "accepted") == 1

    def test_an_edit_in_place_that_keeps_the_size_takes_effect(self, reach, upstream):
        sidecar = reach(policy(upstream, maximum=99))
        sidecar.policy_file.write_text(sidecar.policy_file.read_text().replace("maximum: 99", "maximum: 11"))
        assert eventually(lambda: order(sidecar, 50) == 422)

    def test_a_configmap_symlink_swap_takes_effect_every_time(self, reach, upstream, tmp_path):
        def publish(maximum):
            (folder := tmp_path / f"..{maximum}").mkdir()
            (folder / "policy.yaml").write_text(json.dumps(policy(upstream, maximum=maximum)))
            (tmp_path / "..data_tmp").symlink_to(folder.name)
            (tmp_path / "..data_tmp").replace(tmp_path / "..data")

        publish(100)
        (tmp_path / "policy.yaml").symlink_to("..data/policy.yaml")
        sidecar = reach(None, args=["--policy", str(tmp_path / "policy.yaml")])
        assert order(sidecar, 50) == 200

        publish(10)
        assert eventually(lambda: order(sidecar, 50) == 422)
        publish(60)
        assert eventually(lambda: order(sidecar, 50) == 200)

    def test_a_bad_edit_leaves_the_last_good_policy_running(self, reach, upstream):
        sidecar = reach(policy(upstream))
        bad_edits = ["routes: [", "", policy(upstream, maximum=10, unmached="deny")]
        for edit in bad_edits:
            assert not sidecar.reload(edit)
            assert (order(sidecar, 50), order(sidecar, 500)) == (200, 422)

        assert reloads(sidecar, "rejected") == len(bad_edits)
        assert re.search(r"policy\.yaml:\d+.*unmached", sidecar.log())
        assert admin_status(sidecar, "/readyz") == 200
        assert sidecar.reload(policy(upstream, maximum=10))
        assert order(sidecar, 50) == 422

    def test_a_file_that_goes_missing_for_a_while_is_picked_up_again(self, reach, upstream):
        sidecar = reach(policy(upstream))
        sidecar.policy_file.unlink()
        assert eventually(lambda: reloads(sidecar, "rejected"))
        assert order(sidecar, 500) == 422
        assert sidecar.reload(policy(upstream, maximum=1000))
        assert order(sidecar, 500) == 200

    def test_a_request_keeps_the_policy_it_began_with(self, reach, upstream):
        sidecar = reach(policy(upstream))
        url = f"{sidecar.url}/model{wire.PATHS['chat']}"
        first = wire.chunked([reloaded := wire.Gate(), *wire.events("chat", INVALID)])
        upstream.play(first, wire.says("chat", True, VALID), wire.says("chat", True, INVALID))

        with wire.opened(url, wire.question("chat", True)) as begun:
            assert sidecar.reload(policy(upstream, version="v2", plugins={"validate": False}))
            reloaded.set()
            assert wire.calls_in("chat", True, begun.read()) == [("get", {"id": 7})]
        later = wire.send(url, wire.question("chat", True))

        assert wire.calls_in("chat", True, later.body) == [("get", {"id": "oops"})]
        assert [request.target.split("/")[1] for request in upstream.requests] == ["model-v1", "model-v1", "model-v2"]

    def test_no_request_is_dropped(self, reach, upstream):
        sidecar = reach(policy(upstream))
        statuses = set()
        with ThreadPoolExecutor() as pool:
            edits = pool.submit(lambda: [sidecar.reload(policy(upstream, version=each)) for each in ("v2", "v3")])
            while not edits.done():
                statuses.add(order(sidecar, 1))
        assert (edits.result(), statuses) == ([True, True], {200})


def python(source):
    return [sys.executable, "-c", textwrap.dedent(source)]


class TestExec:
    @pytest.mark.parametrize(
        ("source", "code"),
        [("pass", 0), ("raise SystemExit(7)", 7), ("import os; os.kill(os.getpid(), 9)", 137)],
        ids=["success", "failure", "killed"],
    )
    def test_the_commands_exit_code_is_passed_on(self, upstream, tmp_path, source, code):
        with wire.reach_exec(policy(upstream), tmp_path, python(source)) as process:
            assert process.wait(wire.PATIENCE) == code

    def test_a_command_that_does_not_exist_is_reported_as_a_shell_would(self, upstream, tmp_path, capfd):
        with wire.reach_exec(policy(upstream), tmp_path, [str(tmp_path / "missing")]) as process:
            assert process.wait(wire.PATIENCE) == 127
        errors = capfd.readouterr().err
        assert "missing" in errors
        assert "Traceback" not in errors

    def test_the_command_gets_the_proxy_and_ca_variables_and_no_admin_token(self, upstream, tmp_path):
        command = python("import json, os; print(json.dumps(dict(os.environ)), flush=True); input()")
        given = {"OWN": "kept", "REACH_ADMIN_TOKEN": "only-for-operators"}
        with wire.reach_exec(policy(upstream), tmp_path, command, given) as process:
            env = json.loads(process.stdout.readline())

            [proxy] = {env[name] for name in ("HTTP_PROXY", "HTTPS_PROXY", "http_proxy", "https_proxy")}
            assert wire.send(f"{upstream.url}/v1/orders/500", proxy=proxy).refusal == (422, "invalid_arguments")
            ours = (tmp_path / "state" / "ca.crt").read_text().strip()
            assert ours in Path(env["NODE_EXTRA_CA_CERTS"]).read_text()
            # These replace the default roots, which tunnelled hosts still need.
            for name in ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
                bundle = Path(env[name]).read_text()
                assert ours in bundle
                assert bundle.count("BEGIN CERTIFICATE") > certifi.contents().count("BEGIN CERTIFICATE") / 2
            assert env["OWN"] == "kept"
            assert "only-for-operators" not in env.values()

            assert process.communicate("\n", wire.PATIENCE)[0] == ""
        with pytest.raises(ConnectionRefusedError):
            wire.connect(proxy)

    def test_an_unchanged_program_is_guarded_over_https(self, running, private_ca, tmp_path):
        secure = running(wire.Upstream(tls=private_ca.tls))
        guarded = policy(secure)
        guarded["routes"][0]["ca_file"] = private_ca.file
        command = python(f"""
            import httpx, requests
            for client in httpx, requests:
                print(*(client.get("{secure.url}/v1/orders/" + number).status_code for number in ("1", "500")))
        """)
        with wire.reach_exec(guarded, tmp_path, command) as process:
            assert process.communicate(timeout=wire.PATIENCE)[0] == "200 422\n" * 2

    @pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP], ids=lambda stop: stop.name)
    def test_a_signal_goes_to_the_command_whose_last_calls_still_get_through(self, upstream, tmp_path, stop):
        command = python(f"""
            import signal, time, urllib.request
            signal.pthread_sigmask(signal.SIG_BLOCK, [{stop:d}])
            print("waiting", flush=True)
            signal.sigwait([{stop:d}])
            time.sleep(0.3)
            urllib.request.urlopen("{upstream.url}/v1/orders/1")
            raise SystemExit(3)
        """)
        with wire.reach_exec(policy(upstream), tmp_path, command, {"REACH_GRACE": "0"}) as process:
            assert process.stdout.readline() == "waiting\n"
            process.send_signal(stop)
            assert process.wait(wire.PATIENCE) == 3
        assert len(upstream.requests) == 1

    def test_the_command_is_not_run_under_a_bad_policy(self, upstream, tmp_path):
        with wire.reach_exec(policy(upstream, unmached="deny"), tmp_path, python("print('ran')")) as process:
            assert process.communicate(timeout=wire.PATIENCE)[0] == ""
        assert process.returncode != 0
