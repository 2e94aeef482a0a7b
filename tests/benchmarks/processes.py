"""Starting, placing and weighing the processes of a run. Linux only: the figures come from /proc."""

import os
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from reach_sidecar.testing.process import eventually

_CPUS = sorted(os.sched_getaffinity(0))
LOAD_CPU, PROXY_CPU = _CPUS[0], _CPUS[-1]


def program(name):
    # Debian keeps nginx in /usr/sbin, which is not on an ordinary user's PATH.
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    return found or sys.exit(f"{name} is not installed (on Debian: apt install nginx-light wrk)")


@contextmanager
def pinned(cpu):
    """Processes started in this block stay on one core, so the load never competes with the proxy."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {cpu})
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


def free_ports(names):
    with ExitStack() as held:
        return {name: held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for name in names}


@contextmanager
def serving(command, ports, host="127.0.0.1", seconds=30, **options):
    """Run a server for the length of the block, which begins once all its ports accept."""

    def accepts(port):
        with socket.socket() as probe:
            return probe.connect_ex((host, port)) == 0

    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    try:
        eventually(lambda: process.poll() is not None or all(map(accepts, ports)), seconds)
        if not all(map(accepts, ports)):
            raise RuntimeError(f"did not start: {' '.join(map(str, command))}")
        yield process
    finally:
        process.terminate()
        process.wait()


def _tree(root):
    """The fields of /proc/PID/stat, from the third on, of a process and all its descendants, by their ids."""
    stats = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError):
            stats[int(path.parent.name)] = path.read_text().rpartition(")")[2].split()
    pids = [root]
    for pid in pids:
        pids += [child for child, fields in stats.items() if int(fields[1]) == pid]
    return {pid: stats[pid] for pid in pids}


def cpu_seconds(pid):
    """/proc counts in steps of 10 ms, too coarse for a short round, so it is asked only about children that ended."""
    tree = _tree(pid)
    ended = sum(int(ticks) for fields in tree.values() for ticks in fields[13:15]) / os.sysconf("SC_CLK_TCK")
    return ended + sum(time.clock_gettime(_cpu_clock(each)) for each in tree)


def _cpu_clock(pid):
    """What clock_getcpuclockid gives, which Python does not wrap."""
    return ~pid << 3 | 2


def rss_mib(pid):
    return sum(int(fields[21]) for fields in _tree(pid).values()) * os.sysconf("SC_PAGE_SIZE") / 2**20
