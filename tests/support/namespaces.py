"""A pod and a server: two network namespaces joined by a veth, with no route to anywhere else.

with Network({"shop.test": SERVER}) as network:
    with network.server.entered():
        shop = socket.create_server((SERVER.v4, 80))
    network.pod.run([*REACH, "capture"])
    network.pod.start([*REACH, "run", "--state", network.folder_for(SIDECAR_UID)], uid=SIDECAR_UID)
    network.pod.run(["curl", "http://shop.test/"], uid=AGENT_UID)
"""

import ctypes
import os
import shlex
import shutil
import signal
import stat
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support import needs

SIDECAR_UID, AGENT_UID = 17400, 1000
REACH = [sys.executable, "-m", "reach_sidecar"]
_CLONE_NEWNET = 0x40000000


class Addresses(NamedTuple):
    v4: str
    v6: str


def addresses(number):
    """From the ranges that are reserved for documentation."""
    return Addresses(f"192.0.2.{number}", f"2001:db8::{number}")


POD, SERVER = addresses(1), addresses(2)


def require():
    """Without the right to make namespaces the test skips, or fails under CI."""
    give_up = pytest.fail if os.environ.get("CI") else pytest.skip
    if sys.platform != "linux" or os.geteuid() != 0:
        give_up("namespaces need root on Linux")
    tried = subprocess.run([needs.program("unshare"), "--net", "--mount", "true"], capture_output=True, text=True)
    if tried.returncode:
        give_up(f"namespaces cannot be made here: {tried.stderr.strip()}")


def _ip(*arguments, script=None):
    done = subprocess.run([needs.program("ip"), *arguments], input=script, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def _join(namespace):
    # os.setns is new in Python 3.12.
    if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _closed_ancestor(path):
    return next((each for each in reversed(path.parents) if not each.stat().st_mode & stat.S_IXOTH), None)


class Namespace:
    def __init__(self, network, role):
        self._network, self.name = network, f"{network.folder.name}-{role}"

    @contextmanager
    def entered(self):
        """Move this thread in. Sockets and threads that it makes meanwhile stay there. Names do not resolve."""
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.name}") as there:
            _join(there)
            try:
                yield
            finally:
                _join(home)

    def command(self, command, *, uid=0, mounts=()):
        """`command`, wrapped to run here. Each step replaces the last, so a signal reaches the command itself.

        `mounts` are (source, target) pairs, which only this command sees. A third item of "ro" makes one read-only.
        """
        steps = [["mount", "--bind", self._network.hosts_file, "/etc/hosts"]]
        steps += self._network.way_in if uid else []
        steps += [["mount", "-o", ",".join(["bind", *options]), source, target] for source, target, *options in mounts]
        user = [needs.program("setpriv"), "--reuid", uid, "--regid", uid, "--clear-groups"] if uid else []
        script = " && ".join([*(shlex.join(map(str, step)) for step in steps), 'exec "$@"'])
        # `ip netns exec` gives each command a mount namespace of its own.
        wrapped = [needs.program("ip"), "netns", "exec", self.name, "sh", "-c", script, "sh", *user, *command]
        return [str(word) for word in wrapped]

    def start(self, command, *, uid=0, env=None, mounts=(), **options):
        """A `Popen` that ends with the network at the latest. Of our environment, only PATH is passed on."""
        folder = self._network.folder
        env = {"PATH": os.environ["PATH"], "HOME": folder, "LANG": "C.UTF-8", **(env or {})}
        options = {"stdin": subprocess.DEVNULL, "cwd": folder, **options}
        process = subprocess.Popen(
            self.command(command, uid=uid, mounts=mounts),
            env={name: str(value) for name, value in env.items()},
            start_new_session=True,
            **options,
        )
        self._network.cleanup.callback(_end, process)
        return process

    def run(self, command, *, check=True, timeout=90, **options):
        """Like `start`, but waits, and gives a `CompletedProcess` with text output."""
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, **options)
        out, err = process.communicate(timeout=timeout)
        assert not check or process.returncode == 0, f"{command} exited with {process.returncode}:\n{out}{err}"
        return subprocess.CompletedProcess(command, process.returncode, out, err)


def _end(process):
    with process:
        if process.poll() is None:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Network:
    """Use as a context manager. `hosts` maps names to an address or `Addresses`, and the server gets each of them.

    Every user can enter `folder`, which pytest's own folders do not allow.
    """

    def __init__(self, hosts=None):
        self._hosts = {name: [at] if isinstance(at, str) else list(at) for name, at in (hosts or {}).items()}

    def __enter__(self):
        require()
        with ExitStack() as cleanup:
            self.folder = Path(tempfile.mkdtemp(prefix="reach-", dir="/tmp"))
            cleanup.callback(shutil.rmtree, self.folder)
            self.folder.chmod(0o755)
            self.pod, self.server = Namespace(self, "pod"), Namespace(self, "server")
            for namespace in self.pod, self.server:
                _ip("netns", "add", namespace.name)
                cleanup.callback(_ip, "netns", "delete", namespace.name)
            self._wire()
            lines = ["127.0.0.1 localhost", "::1 localhost"]
            lines += [f"{address} {name}" for name, at in self._hosts.items() for address in at]
            self.hosts_file = self.write("hosts", "\n".join(lines) + "\n")
            self.way_in = self._way_in()
            self.cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *_):
        self.cleanup.close()

    def write(self, name, text):
        """A file that every user can read."""
        (file := self.folder / name).write_text(text)
        file.chmod(0o644)
        return file

    def folder_for(self, uid):
        """A new folder that `uid` owns and every user can enter."""
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        folder.chmod(0o755)
        os.chown(folder, uid, uid)
        return folder

    def _wire(self):
        _ip("-n", self.pod.name, "link", "add", "eth0", "type", "veth", "peer", "eth0", "netns", self.server.name)
        served = dict.fromkeys([*SERVER, *(address for at in self._hosts.values() for address in at)])
        # Duplicate address detection would keep IPv6 from working for the first seconds.
        for namespace, own in (self.pod, POD), (self.server, served):
            lines = ["link set lo up", "link set eth0 addrgenmode none", "link set eth0 up"]
            lines += [f"address add {at}/{'64 nodad' if ':' in at else '24'} dev eth0" for at in own]
            _ip("-n", namespace.name, "-batch", "-", script="\n".join(lines) + "\n")

    def _way_in(self):
        """Mounts that let any user run this Python and this checkout, which may be under a private home folder.

        For the one command, such a folder is covered by a stand-in that holds nothing else. No permission is changed.
        """
        link = Path(sys.executable)
        wanted = {Path(sys.base_prefix), Path(sys.prefix), needs.ROOT, (link.parent / _target(link)).parents[1]}
        wanted |= {path.resolve() for path in wanted}
        if node := shutil.which("node"):
            wanted |= {Path(node).parents[1], Path(node).resolve().parents[1]}
        steps, covers = [], {}
        for path in sorted(wanted):
            if (closed := _closed_ancestor(path)) and not any(each in wanted for each in path.parents if each > closed):
                if closed not in covers:
                    covers[closed] = self.folder_for(0)
                (inside := covers[closed] / path.relative_to(closed)).mkdir(0o755, parents=True)
                steps.append(["mount", "-o", "bind,ro", path, inside])
        return steps + [["mount", "--rbind", cover, closed] for closed, cover in covers.items()]


def _target(link):
    return link.readlink() if link.is_symlink() else link.name
