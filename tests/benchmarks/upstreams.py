"""Canned upstreams: nginx for whole replies, so that they cost next to nothing, and a small server for streams."""

import sys
from contextlib import contextmanager
from pathlib import Path

from .processes import LOAD_CPU, free_ports, pinned, serving
from .workloads import ROUTES, WORKLOADS

STREAMED_ROUTE = "stream"


def _nginx_server(replies, port):
    escaped = {path: reply.decode().replace("\\", "\\\\") for path, reply in replies.items()}
    locations = "\n".join(f"location = {path} {{ return 200 '{reply}'; }}" for path, reply in escaped.items())
    return f"server {{ listen 127.0.0.1:{port};\n{locations} }}"


def _nginx_conf(folder, replies, ports):
    # The built-in temporary paths are writable by root only.
    paths = " ".join(f"{use}_temp_path {folder}/{use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi"))
    servers = "\n".join(_nginx_server(replies[route], port) for route, port in ports.items())
    return f"""daemon off; worker_processes 1; pid {folder}/nginx.pid; error_log stderr;
events {{ worker_connections 4096; }}
http {{ access_log off; keepalive_requests 100000000; default_type application/json; {paths}
{servers} }}"""


@contextmanager
def canned(nginx, folder, replies):
    """`replies` gives each route's reply by path. Yields the URL of each route's upstream."""
    ports = free_ports(replies)
    conf = folder / "nginx.conf"
    conf.write_text(_nginx_conf(folder, replies, ports), "utf-8")
    with pinned(LOAD_CPU), serving([nginx, "-e", "stderr", "-c", conf], ports.values()):
        yield {route: f"http://127.0.0.1:{port}" for route, port in ports.items()}


@contextmanager
def upstreams(nginx, folder):
    """The same for every workload."""
    replies = {
        route: {load.path.partition("?")[0]: load.reply for load in WORKLOADS.values() if load.route == route}
        for route in ROUTES
        if route != STREAMED_ROUTE
    }
    with canned(nginx, folder, replies) as urls:
        [port] = free_ports([STREAMED_ROUTE]).values()
        streamer = [sys.executable, "-m", f"{__package__}.streamer", str(port)]
        with serving(streamer, [port], cwd=Path(__file__).parents[2]):
            yield urls | {STREAMED_ROUTE: f"http://127.0.0.1:{port}"}
