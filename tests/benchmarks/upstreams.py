"""Upstreams: nginx for canned replies, which then cost next to nothing, and small servers for streams and scripts."""

import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .processes import LOAD_CPU, free_ports, pinned, serving
from .workloads import ROUTES, WORKLOADS

STREAMED_ROUTE = "stream"
_ROOT = Path(__file__).parents[2]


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
http {{ access_log off; log_not_found off; keepalive_requests 100000000; default_type application/json; {paths}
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
        with serving(streamer, [port], cwd=_ROOT):
            yield urls | {STREAMED_ROUTE: f"http://127.0.0.1:{port}"}


@dataclass(frozen=True)
class Scripted:
    folder: Path
    origin: str

    @property
    def urls(self):
        return {route: f"{self.origin}/{route}" for route in ("model", "api", "mcp")}

    def teach(self, script):
        """Give it the script's replies, and have it keep the next request for each."""
        for step in script.steps:
            (self.folder / step.name).write_bytes(step.reply)
            (self.folder / f"{step.name}.seen").unlink(missing_ok=True)
        return script

    def seen(self, step):
        file = self.folder / f"{step.name}.seen"
        return file.read_bytes() if file.exists() else b""


@contextmanager
def scripted(folder, address="127.0.0.1", host=None, pem=None):
    """With `pem`, a key and certificate for `host`, it speaks TLS."""
    folder.mkdir(exist_ok=True)
    [port] = free_ports([address]).values()
    command = [sys.executable, "-m", f"{__package__}.scripted", folder, address, str(port), *([pem] if pem else [])]
    with pinned(LOAD_CPU), serving(command, [port], address, cwd=_ROOT):
        yield Scripted(folder, f"{'https' if pem else 'http'}://{host or address}:{port}")
