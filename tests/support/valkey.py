"""A real Valkey or Redis server on a free loopback port, which a test can break and mend."""

import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

from reach_sidecar.testing.process import eventually
from tests.support import needs


class ValkeyServer:
    """Use as a context manager. After `stop`, `start` brings it back at the same `url` with all that it committed."""

    def __init__(self):
        self._program = needs.program("valkey-server", "redis-server")

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="valkey-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}/0"
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        # Each change is written to the log before it is answered, so it outlives the process without an fsync.
        settings = {"bind": "127.0.0.1", "port": self.port, "dir": self._folder, "logfile": "log", "save": ""}
        settings |= {"appendonly": "yes", "appendfsync": "no", "auto-aof-rewrite-percentage": 0}
        arguments = [word for name, value in settings.items() for word in (f"--{name}", str(value))]
        self.process = subprocess.Popen([self._program, *arguments], stdin=subprocess.DEVNULL)
        eventually(lambda: self.process.poll() is not None or self._answers(), 30)
        if self.process.poll() is not None or not self._answers():
            self.stop()
            raise RuntimeError(f"{self._program} did not start:\n{(self._folder / 'log').read_text()}")
        return self

    def stop(self):
        """As a crash does: connections break, and new ones are refused."""
        self.process.kill()
        self.process.wait()

    def pause(self):
        """As a partition does: connections stay open and nothing is answered. What was sent runs after `resume`."""
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)

    @contextmanager
    def paused(self):
        self.pause()
        try:
            yield
        finally:
            self.resume()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def _answers(self):
        """It accepts connections while it is still loading its data, but then answers with an error."""
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port), 5) as connection:
            connection.sendall(b"DBSIZE\r\n")
            return connection.recv(64).startswith(b":")
        return False
