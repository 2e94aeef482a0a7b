"""Each row of "When things go wrong" in docs/operations.md."""

import fcntl
import json
import os
import resource
import socket
import struct
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from reach_sidecar.testing.process import eventually
from reach_sidecar.testing.script import Say
from tests.benchmarks.endurance.gauges import memory_mib, sockets
from tests.benchmarks.processes import free_ports, serving
from tests.support import namespaces, wire
from tests.support.wire import PATIENCE, Gate, Upstream, chunked, send, whole

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the figures come from /proc")

CHAT = "/model/v1/chat/completions"
TEXT = wire.chunk({"content": "x" * 65_000})
ENDING = wire.chunk({}, "stop") + b"data: [DONE]\n\n"
FLOOD = 1000
HALF_BODY = "HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: 9999999\r\n\r\n{"
UNFINISHED = {
    "nothing": "",
    "half a head": "GET /shop/orders HTTP/1.1\r\nHo",
    "half a question": f"POST {CHAT} {HALF_BODY}",
    "half a write": f"POST /shop/refunds {HALF_BODY}",
    "half an upload": f"POST /shop/files {HALF_BODY}",
    "a tunnel to a route": "CONNECT {server} HTTP/1.1\r\n\r\n",
}


def policy(upstream):
    routes = wire.route("model", "llm", f"{upstream.url}/model"), wire.route("shop", "http", f"{upstream.url}/shop")
    return wire.policy(*routes, tools={"refund": {"route": "shop", "http": "POST /refunds", "effect": "write"}})


@pytest.fixture(scope="module")
def shared_upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def patient(shared_upstream):
    with wire.shared_sidecar(policy(shared_upstream)) as sidecar:
        sidecar.base = sockets(sidecar.process.pid)
        yield sidecar


@pytest.fixture(scope="module")
def impatient(shared_upstream, tmp_path_factory):
    """Its hour lasts a second."""
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("from reach_sidecar.net import wire\nwire.STALL_SECONDS = 1\n")
    with wire.shared_sidecar(policy(shared_upstream), env={"PYTHONPATH": str(folder)}) as sidecar:
        sidecar.base = sockets(sidecar.process.pid)
        yield sidecar


def lets_go(sidecar):
    return eventually(lambda: sockets(sidecar.process.pid) <= sidecar.base, PATIENCE)


def begin(sidecar, upstream, stage):
    connection = wire.connect(sidecar.url)
    connection.sendall(UNFINISHED[stage].replace("{server}", f"127.0.0.1:{upstream.port}").encode())
    return connection


def vanish(connection):
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    connection.close()


def flood(held_back):
    """Answers with 65 MB, and sets `held_back` once the sidecar takes no more."""

    def answer(request):
        def watched():
            timer = threading.Timer(0.3, held_back.set)
            timer.start()
            request.write(b"%x\r\n%s\r\n" % (len(TEXT), TEXT))
            timer.cancel()

        chunked([*[watched] * FLOOD, ENDING], wire.SSE if "model" in request.target else {})(request)

    return answer


large_replies = pytest.mark.parametrize(
    ("path", "body"), [(CHAT, wire.question("chat", True)), ("/shop/export", None)], ids=["stream", "download"]
)


@large_replies
def test_a_slow_reader_slows_the_server_and_still_gets_everything(patient, shared_upstream, path, body):
    shared_upstream.play(flood(held_back := threading.Event()))
    before = memory_mib(patient.process.pid)
    with wire.opened(patient.url + path, body) as reply:
        assert held_back.wait(PATIENCE)
        assert memory_mib(patient.process.pid) - before < 30
        assert reply.read() == TEXT * FLOOD + ENDING


@large_replies
def test_a_reader_that_has_stopped_is_dropped_and_sees_a_broken_reply(impatient, shared_upstream, path, body):
    shared_upstream.play(flood(threading.Event()))
    with wire.opened(impatient.url + path, body) as reply:
        assert lets_go(impatient)
        assert len(wire.read_broken(reply)) < len(TEXT) * FLOOD


def test_requests_that_are_never_finished_are_dropped_and_no_write_is_sent(impatient, shared_upstream, running):
    shared_upstream.play()
    connections = {stage: running(begin(impatient, shared_upstream, stage)) for stage in UNFINISHED}
    for connection in connections.values():
        with suppress(ConnectionResetError):
            assert wire.read_to_end(connection) in (b"", b"HTTP/1.1 200 Connection established\r\n\r\n")
    assert lets_go(impatient)
    assert [request.target for request in shared_upstream.requests] == ["/shop/files"]


def test_a_slow_upload_and_a_slow_server_are_not_taken_for_stalls(impatient, shared_upstream):
    shared_upstream.play(chunked([b"one", wire.pause(1.5), b"two"], {}))
    assert send(f"{impatient.url}/shop/files", iter(wire.paced([b"x"] * 8, 0.2)), {}).body == b"onetwo"
    assert shared_upstream.requests[0].body == b"x" * 8


def test_clients_that_vanish_at_every_stage_leave_nothing_behind(patient, shared_upstream, running):
    def answer(request):
        if "X-Start" in request.headers:
            chunked([wire.chunk({"content": "Hi"})], then=lambda _: None)(request)
        else:
            list(request.pieces())  # Not `body`: on Python 3.11, one thread waiting for it holds up all the others.

    shared_upstream.play(answer)
    unfinished = [running(begin(patient, shared_upstream, stage)) for stage in UNFINISHED for _ in range(20)]
    waiting, reading = ([running(wire.connect(patient.url)) for _ in range(40)] for _ in range(2))
    for connections, headers in ((waiting, {}), (reading, {"X-Start": "yes"})):
        for number, connection in enumerate(connections):
            request = ("POST", CHAT) if number % 2 else ("GET", "/shop/export")
            body = wire.question("chat", True) if number % 2 else None
            wire.write_request(connection, *request, {"Host": "localhost", **wire.JSON, **headers}, body)
    eventually(lambda: len(shared_upstream.requests) == 100, PATIENCE)
    assert len(shared_upstream.requests) == 100
    for connection in reading:
        assert wire.read_head(connection).startswith(b"HTTP/1.1 200")
    for connection in (*unfinished, *waiting, *reading):
        vanish(connection)
    assert lets_go(patient)
    assert len(shared_upstream.requests) == 100


def test_a_write_whose_client_vanishes_is_finished_and_its_retry_gets_the_result(patient, shared_upstream):
    gate, headers = Gate(), {**wire.JSON, "Idempotency-Key": "vanished"}
    shared_upstream.play(lambda request: (gate(), whole(b"{}")(request)))
    connection = wire.connect(patient.url)
    wire.write_request(connection, "POST", "/shop/refunds", {"Host": "localhost", **headers}, {"order": 1})
    assert eventually(lambda: shared_upstream.requests)
    vanish(connection)
    gate.set()
    assert send(f"{patient.url}/shop/refunds", {"order": 1}, headers).refusal == (200, "replayed")
    assert len(shared_upstream.requests) == 1


class Process:
    """A sidecar whose output goes wherever the test says, in front of a shop and a model."""

    def __init__(self, running, folder, *flags, prefix=(), **streams):
        self.upstream = running(Upstream(self._answer))
        self._policy = folder / "policy.yaml"
        self._policy.write_text(json.dumps(policy(self.upstream)))
        ports = free_ports(["listen", "admin"])
        self.url, self.admin_url = (f"http://127.0.0.1:{port}" for port in ports.values())
        command = [*prefix, *namespaces.REACH, "run", "--policy", self._policy, "--state", folder / "state"]
        command += ["--grace", "0", *(f"--{name}=127.0.0.1:{port}" for name, port in ports.items()), *flags]
        self.process = running(serving(command, ports.values(), **streams))

    @staticmethod
    def _answer(request):
        (wire.says("chat", False, Say("Hello.")) if "model" in request.target else whole(b"{}"))(request)

    def write(self):
        return send(f"{self.url}/shop/refunds", {"order": os.urandom(6).hex()})

    def refuses_writes_alone(self):
        self.upstream.play(self._answer)
        assert self.write().refusal == (503, "unavailable")
        assert not self.upstream.requests
        assert send(f"{self.url}/shop/orders").status == send(self.url + CHAT, wire.question("chat")).status == 200
        assert send(f"{self.admin_url}/readyz").status == 200

    def recovers(self):
        return eventually(lambda: self.write().status == 200, PATIENCE)

    def metric(self, name):
        lines = send(f"{self.admin_url}/metrics").body.decode().splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def logs_a_long_line(self):
        """A rejected policy is logged with its faults."""
        before = self.metric(RELOADS)
        draft = self._policy.with_suffix(".new")
        draft.write_text(json.dumps({"version": 1} | {f"key_{os.urandom(99).hex()}": 1 for _ in range(40)}))
        draft.replace(self._policy)
        assert eventually(lambda: self.metric(RELOADS) > before)


RELOADS = 'reach_policy_reloads_total{outcome="rejected"}'


@pytest.fixture
def small_disk(running, tmp_path):
    """Starts a sidecar that has a disk of 2 MiB at `disk/`, in a mount namespace of its own."""
    namespaces.require()
    (disk := tmp_path / "disk").mkdir()

    def start(*flags, log=tmp_path / "log"):
        script = 'mount -t tmpfs -o size=2m small "$1" && exec 2>>"$2" && shift 2 && exec "$@"'
        prefix = ["unshare", "--mount", "sh", "-c", script, "sh", disk, log]
        sidecar = Process(running, tmp_path, *flags, prefix=prefix, stdout=subprocess.DEVNULL)
        assert sidecar.write().status == 200
        return sidecar, Path(f"/proc/{sidecar.process.pid}/root{disk}")

    return start


def fill(disk):
    with pytest.raises(OSError, match="No space"):
        (disk / "filler").write_bytes(bytes(4 << 20))
    return disk / "filler"


def test_with_the_stores_disk_full_only_writes_are_refused_until_there_is_room(small_disk, tmp_path):
    sidecar, disk = small_disk("--state", tmp_path / "disk" / "state")
    earlier = f"{sidecar.url}/shop/refunds", {"order": 1}, {**wire.JSON, "Idempotency-Key": "before"}
    assert send(*earlier).status == 200
    filler = fill(disk)
    sidecar.refuses_writes_alone()
    assert "disk is full" in (tmp_path / "log").read_text()
    filler.unlink()
    assert sidecar.recovers()
    assert send(*earlier).refusal == (200, "replayed")


def test_with_the_audits_disk_full_only_writes_are_refused_until_there_is_room(small_disk, tmp_path):
    sidecar, disk = small_disk("--audit", tmp_path / "disk" / "audit")
    filler = fill(disk)
    assert eventually(lambda: sidecar.write().status != 200)
    sidecar.refuses_writes_alone()
    assert sidecar.metric("reach_audit_lines_dropped") > 0
    filler.unlink()
    assert sidecar.recovers()
    assert json.loads((disk / "audit").read_bytes().split(b"\n")[-2])
    log = (tmp_path / "log").read_text()
    assert (log.count("cannot write the audit"), log.count("being written again")) == (1, 1)


def test_with_the_logs_disk_full_everything_goes_on_and_the_loss_is_told_later(small_disk, tmp_path):
    sidecar, disk = small_disk(log=tmp_path / "disk" / "log")
    filler = fill(disk)
    sidecar.logs_a_long_line()
    assert sidecar.write().status == 200
    filler.unlink()
    with (disk / "log").open() as log:
        sidecar.process.terminate()
        assert sidecar.process.wait(PATIENCE) == 0
        assert "\n1 log lines were lost\n" in log.read()


@pytest.fixture
def blocked(running, tmp_path):
    """Starts a sidecar whose audit and log share a pipe, and fills it."""

    def start(blocking=True):
        reader, writer = os.pipe()
        fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
        os.set_blocking(writer, blocking)
        with open(writer, "wb") as output:
            sidecar = Process(running, tmp_path, stdout=output, stderr=output)
        pipe = running(open(reader, "rb"))  # noqa: SIM115
        assert all(send(f"{sidecar.url}/shop/orders").status == 200 for _ in range(50))
        sidecar.logs_a_long_line()
        sidecar.refuses_writes_alone()
        return sidecar, pipe

    return start


@pytest.mark.parametrize("blocking", [True, False], ids=["blocking", "non-blocking"])
def test_a_pipe_that_nobody_reads_holds_up_only_writes_and_later_gets_every_line_whole(blocked, blocking):
    sidecar, pipe = blocked(blocking)
    with ThreadPoolExecutor() as pool:
        output = pool.submit(pipe.read)
        try:
            assert sidecar.recovers()
            assert sidecar.metric("reach_audit_lines_dropped") == 0
        finally:
            sidecar.process.terminate()
    assert len([json.loads(line) for line in output.result().splitlines() if line.startswith(b"{")]) > 50
    assert b"cannot write the audit (it is blocked)" in output.result()


def test_a_sidecar_stops_though_nobody_reads_its_output(blocked):
    sidecar, _ = blocked()
    sidecar.process.terminate()
    assert sidecar.process.wait(PATIENCE) == 0


def test_the_sidecar_raises_its_own_limit_on_open_files(running, tmp_path):
    sidecar = Process(running, tmp_path, prefix=["prlimit", "--nofile=256:2048"], stdout=subprocess.DEVNULL)
    assert resource.prlimit(sidecar.process.pid, resource.RLIMIT_NOFILE) == (2048, 2048)


def test_reach_exec_raises_its_own_limit_and_leaves_the_commands_alone(tmp_path):
    script = 'ulimit -Sn; until grep -q "open files *2048 " /proc/$PPID/limits; do sleep 0.01; done'
    command = ["prlimit", "--nofile=256:2048", *namespaces.REACH, "exec", "--state", tmp_path, "--", "sh", "-c", script]
    assert subprocess.run(command, capture_output=True, timeout=PATIENCE, check=True).stdout == b"256\n"
