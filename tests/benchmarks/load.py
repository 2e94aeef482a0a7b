"""Sending one workload through one proxy."""

import json
import subprocess
import tempfile
import urllib.request
from dataclasses import replace
from pathlib import Path

from . import proof
from .processes import cpu_seconds

CONNECTIONS = 32
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer sk-bench-local-0123456789abcdef"}


def fetch(proxy, workload):
    request = urllib.request.Request(_url(proxy, workload), workload.body, HEADERS | workload.headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as reply:
        return reply.read()


def check(proxy, workload):
    """wrk looks only at the status, so see once that the upstream's own answer comes through, and was inspected."""
    with proof.audited(proxy, workload.proof) as traced:
        body = fetch(proxy, replace(workload, headers=workload.headers | traced))
    proof.require(body == workload.reply, f"{_url(proxy, workload)} did not give the upstream's answer: {body[:200]!r}")


def cpu_per_request(wrk, proxy, workload, seconds):
    """Microseconds of user and system time that the proxy spent on each request."""
    before = cpu_seconds(proxy.pid)
    answered = _send(wrk, proxy, workload, seconds)["ok"]
    return (cpu_seconds(proxy.pid) - before) * 1e6 / answered


def per_second(wrk, proxy, workload, seconds):
    counts = _send(wrk, proxy, workload, seconds)
    return counts["ok"] / counts["seconds"]


def _send(wrk, proxy, workload, seconds):
    limit = f"{int(seconds) + 30}s"
    command = [wrk, "-t1", f"-c{CONNECTIONS}", f"-d{limit}", "--timeout", limit]
    for name, value in (HEADERS | workload.headers).items():
        command += ["-H", f"{name}: {value}"]
    command += ["-s", Path(__file__).with_name("load.lua"), _url(proxy, workload), "--", str(seconds)]
    with tempfile.NamedTemporaryFile(buffering=0) as body:
        if workload.body is not None:
            body.write(workload.body)
            command.append(body.name)
        output = subprocess.run(command, capture_output=True, text=True).stdout
    counts = next((json.loads(line) for line in output.splitlines() if line.startswith("{")), None)
    if not counts or counts["bad"]:
        raise RuntimeError(f"requests to {_url(proxy, workload)} were lost or refused:\n{output}")
    return counts


def _url(proxy, workload):
    return proxy.urls[workload.route] + workload.path
