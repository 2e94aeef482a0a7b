"""The two contestants. Each is a context manager that takes the upstreams' URLs and yields a running `Proxy`."""

import shutil
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from reach_sidecar.testing.process import Sidecar

from .processes import PROXY_CPU, free_ports, pinned, serving
from .workloads import ROUTES, TOOLS

# Pinned, because the targets are shares of what this version costs.
MITMPROXY_VERSION = "12.3.2"
INSTALLED = Path(__file__).parents[2] / ".tools"

# mitmproxy buffers whole replies unless told to stream.
_STREAM_EVENTS = """
def responseheaders(flow):
    flow.response.stream = "text/event-stream" in flow.response.headers.get("content-type", "")
"""


@dataclass(frozen=True)
class Proxy:
    pid: int
    urls: dict[str, str]
    ready_seconds: float


def _start(stack, process):
    began = time.monotonic()
    with pinned(PROXY_CPU):
        return stack.enter_context(process), time.monotonic() - began


@contextmanager
def reach(upstreams, folder):
    """The default chain, with its audit lines going to a file."""
    routes = [{"name": name, "upstream": upstreams[name], **settings} for name, settings in ROUTES.items()]
    policy = {"version": 1, "routes": routes, "tools": TOOLS}
    with ExitStack() as stack:
        sidecar, seconds = _start(stack, Sidecar(policy, folder=folder))
        yield Proxy(sidecar.process.pid, {name: f"{sidecar.url}/{name}" for name in ROUTES}, seconds)


@contextmanager
def mitmproxy(upstreams, folder):
    folder.mkdir()
    (script := folder / "stream_events.py").write_text(_STREAM_EVENTS)
    ports = free_ports(ROUTES)
    command = [_mitmdump(), "--quiet", "--scripts", script, "--set", f"confdir={folder}"]
    for name, port in ports.items():
        command += ["--mode", f"reverse:{upstreams[name]}@127.0.0.1:{port}"]
    with ExitStack() as stack:
        process, seconds = _start(stack, serving(command, ports.values()))
        yield Proxy(process.pid, {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}, seconds)


def _mitmdump():
    """Installed on first use, in an environment of its own: it needs a newer Python than the sidecar does."""
    home = INSTALLED / f"mitmproxy-{MITMPROXY_VERSION}"
    if not (home / "bin" / "mitmdump").exists():
        print(f"Installing mitmproxy into {home}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", _newer_python(), home], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", home, f"mitmproxy=={MITMPROXY_VERSION}"]
        subprocess.run([*uv, *install], check=True)
    return home / "bin" / "mitmdump"


def _newer_python():
    for name in ("python3.12", "python3.13", "python3.14", "python3"):
        # A version manager's shim can be on PATH with no interpreter behind it, so run each one.
        check = [name, "-c", "import sys; sys.exit(sys.version_info < (3, 12))"]
        if (found := shutil.which(name)) and subprocess.run(check, capture_output=True).returncode == 0:
            return found
    python = INSTALLED / "python3.12" / "bin" / "python"
    if not python.exists():
        if not shutil.which("micromamba"):
            raise RuntimeError("mitmproxy needs Python 3.12+ or micromamba on PATH; or pass --only reach")
        create = ["micromamba", "create", "--quiet", "--yes", "--prefix", python.parents[1]]
        subprocess.run([*create, "--override-channels", "--channel", "conda-forge", "python=3.12"], check=True)
    return python


PROXIES = {"reach": reach, "mitmproxy": mitmproxy}
