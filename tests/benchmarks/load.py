"""Sending one workload through one proxy."""

import json
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from .processes import cpu_seconds

CONNECTIONS = 32
HEADERS = {"Content-Type": "application/json", "Authorization": "Bearer sk-bench-local-0123456789abcdef"}


def check(proxy, workload):
    """wrk looks only at the status, so see once that the upstream's own answer comes through."""
    request = urllib.request.Request(_url(proxy, workload), workload.body, HEADERS | workload.headers)
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=20) as reply:
        if (body := reply.read()) != workload.reply:
            raise RuntimeError(f"{request.full_url} did not give the upstream's answer: {body[:200]!r}")


def cpu_per_request(wrk, proxy, workload, seconds):
    """Microseconds of user and system time that the proxy spent on each request."""
    limit = f"{int(seconds) + 30}s"
    command = [wrk, "-t1", f"-c{CONNECTIONS}", f"-d{limit}", "--timeout", limit]
    for name, value in (HEADERS | workload.headers).items():
        command += ["-H", f"{name}: {value}"]
    command += ["-s", Path(__file__).with_name("load.lua"), _url(proxy, workload), "--", str(seconds)]
    with tempfile.NamedTemporaryFile(buffering=0) as body:
        if workload.body is not None:
            body.write(workload.body)
            command.append(body.name)
        before = cpu_seconds(proxy.pid)
        output = subprocess.run(command, capture_output=True, text=True).stdout
        spent = cpu_seconds(proxy.pid) - before
    counts = next((json.loads(line) for line in output.splitlines() if line.startswith("{")), None)
    if not counts or counts["bad"]:
        raise RuntimeError(f"requests to {_url(proxy, workload)} were lost or refused:\n{output}")
    return spent * 1e6 / counts["ok"]


def _url(proxy, workload):
    return proxy.urls[workload.route] + workload.path
