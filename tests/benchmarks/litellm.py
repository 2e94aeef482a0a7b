"""Throughput on S beside LiteLLM's proxy, one worker each.

LiteLLM fetches files as it starts, so the whole contest runs in a network namespace that has only loopback.
"""

import json
import os
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median

from tests.support import namespaces, needs

from . import load, proof, table
from .processes import LOAD_CPU, PROXY_CPU, free_ports, pinned, program, serving
from .proxies import Proxy, installed, reach
from .upstreams import upstreams
from .workloads import WORKLOADS

VERSION = "1.108.22"
MIN_RATIO = 25
SECONDS = 3
SMALL = WORKLOADS["S"]


def start(stack, command, upstream, folder):
    key = load.HEADERS["Authorization"].removeprefix("Bearer ")
    model = {"model": "openai/bench", "api_base": f"{upstream}/v1", "api_key": key}
    config = {"model_list": [{"model_name": "bench", "litellm_params": model}], "general_settings": {"master_key": key}}
    (file := folder / "litellm.yaml").write_text(json.dumps(config))
    [port] = free_ports(["litellm"]).values()
    command = [command, "--config", file, "--host", "127.0.0.1", "--port", str(port), "--num_workers", "1"]
    env = {"PATH": os.environ["PATH"], "HOME": str(folder), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    log = stack.enter_context((folder / "litellm.log").open("wb"))
    with pinned(PROXY_CPU):
        process = stack.enter_context(
            serving(command, [port], seconds=120, env=env, cwd=folder, stdout=log, stderr=log)
        )
    return Proxy(process.pid, {"model": f"http://127.0.0.1:{port}"})


def calls_in(reply):
    """LiteLLM writes each reply anew, so its bytes cannot be compared."""
    calls = json.loads(reply)["choices"][0]["message"]["tool_calls"]
    return [(call["function"]["name"], call["function"]["arguments"]) for call in calls]


def contest(command, folder, rounds, seconds):
    links = [name for _, name in socket.if_nameindex()]
    proof.require(links == ["lo"], f"LiteLLM is run only where there is nothing but loopback, not beside {links}")
    subprocess.run([needs.program("ip"), "link", "set", "lo", "up"], check=True)
    wrk = program("wrk")
    with ExitStack() as stack:
        urls = stack.enter_context(upstreams(program("nginx"), folder))
        proxies = {"reach": stack.enter_context(reach(urls, folder / "reach"))}
        proxies["litellm"] = start(stack, command, urls["model"], folder)
        load.check(proxies["reach"], SMALL)
        proof.require(calls_in(load.fetch(proxies["litellm"], SMALL)) == calls_in(SMALL.reply), "LiteLLM lost the call")
        stack.enter_context(pinned(LOAD_CPU))
        for proxy in proxies.values():
            load.per_second(wrk, proxy, SMALL, 1)
        runs = table.in_turns(lambda name: load.per_second(wrk, proxies[name], SMALL, seconds), proxies, rounds)
    times = table.ratio(runs["reach"], runs["litellm"])
    table.heading(f"Requests a second at {load.CONNECTIONS} connections", "reach", "LiteLLM", "times")
    return table.row(f"S     {SMALL.about}", [*map(median, runs.values()), times], times, MIN_RATIO, at_least=True)


def run(folder, options):
    namespaces.require()
    command = installed("litellm[proxy]", VERSION, "litellm")
    inside = [sys.executable, "-m", __name__, command, folder, str(options.rounds), str(options.seconds or SECONDS)]
    with serving([needs.program("unshare"), "--net", *inside], [], cwd=needs.ROOT) as process:
        yield process.wait() == 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    sys.exit(not contest(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), float(sys.argv[4])))
