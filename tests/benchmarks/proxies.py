"""The two contestants. Each is a context manager that takes the upstreams' URLs and yields a running `Proxy`."""

import shutil
import ssl
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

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
    ready_seconds: float = 0
    audit: Path | None = None
    dial: tuple[str, int] | None = None
    """Where to connect, if not to the URL's own host."""
    tunnels: bool = False
    tls: ssl.SSLContext | None = None
    entered: Callable = nullcontext
    """Puts the caller in the network namespace that its clients are in."""


def _start(stack, process):
    began = time.monotonic()
    with pinned(PROXY_CPU):
        return stack.enter_context(process), time.monotonic() - began


@contextmanager
def sidecar(policy, folder, **options):
    """By base URL, with its audit lines going to a file."""
    with ExitStack() as stack:
        running, seconds = _start(stack, Sidecar(policy, folder=folder, **options))
        urls = {route["name"]: f"{running.url}/{route['name']}" for route in policy["routes"]}
        yield Proxy(running.process.pid, urls | {"door": f"{running.url}/_reach"}, seconds, running.audit_file)


def reach(upstreams, folder):
    """The default chain."""
    routes = [{"name": name, "upstream": upstreams[name], **settings} for name, settings in ROUTES.items()]
    return sidecar({"version": 1, "routes": routes, "tools": TOOLS}, folder)


def mitmdump(folder, *arguments):
    """The command, with no plugins."""
    folder.mkdir(exist_ok=True)
    (script := folder / "stream_events.py").write_text(_STREAM_EVENTS)
    program = installed("mitmproxy", MITMPROXY_VERSION, "mitmdump", _newer_python)
    return [program, "--quiet", "--scripts", script, "--set", f"confdir={folder}", *arguments]


@contextmanager
def mitmproxy(upstreams, folder):
    """As a reverse proxy, with a port for each upstream's host."""
    parts = {name: urlsplit(url) for name, url in upstreams.items()}
    ports = free_ports({url.netloc for url in parts.values()})
    command = mitmdump(folder, *(f"--mode=reverse:http://{host}@127.0.0.1:{port}" for host, port in ports.items()))
    with ExitStack() as stack:
        process, seconds = _start(stack, serving(command, ports.values()))
        urls = {name: f"http://127.0.0.1:{ports[url.netloc]}{url.path}" for name, url in parts.items()}
        yield Proxy(process.pid, urls, seconds)


def installed(package, version, program, python=lambda: sys.executable):
    """A peer's program. It is installed on first use, in an environment of its own."""
    home = INSTALLED / f"{package.partition('[')[0]}-{version}"
    if not (home / "bin" / program).exists():
        print(f"Installing {package} into {home}", file=sys.stderr)
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--clear", "--no-project", "--python", python(), home], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", home, f"{package}=={version}"]
        subprocess.run([*uv, *install], check=True)
    return home / "bin" / program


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
