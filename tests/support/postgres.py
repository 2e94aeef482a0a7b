"""A real PostgreSQL server on a free loopback port, and a relay in front of it, which a test can break and mend."""

import os
import select
import shutil
import signal
import socket
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from glob import glob
from pathlib import Path

from reach_sidecar.testing.process import eventually
from tests.support import needs, wire

PASSWORD = "correct-horse-battery"


class PostgresServer:
    """Use as a context manager. After `stop`, `start` brings it back at the same `url` with all that it committed."""

    def __init__(self):
        # Debian keeps the server's programs off the PATH.
        initdb = needs.program("initdb", *glob("/usr/lib/postgresql/*/bin/initdb"))
        self._programs = Path(initdb).resolve().parent
        # It refuses to run as root.
        self._user = {"user": 65534, "group": 65534, "extra_groups": []} if os.geteuid() == 0 else {}

    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="postgres-"))
        (self._folder / "password").write_text(PASSWORD)
        for path in (self._folder, self._folder / "password") if self._user else ():
            os.chown(path, self._user["user"], self._user["group"])
        options = ["--username=keeper", "--pwfile=password", "--auth=scram-sha-256", "--encoding=UTF8", "--no-locale"]
        assert self._launch("initdb", "--no-sync", *options).wait() == 0, self._log()
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = self.url_at(self.port)
        return self.start()

    def __exit__(self, *_):
        self.stop()
        shutil.rmtree(self._folder)

    def url_at(self, port, user="keeper", password=PASSWORD):
        return f"postgresql://{user}:{password}@127.0.0.1:{port}/postgres"

    def start(self):
        settings = {"listen_addresses": "127.0.0.1", "port": self.port, "unix_socket_directories": ""}
        settings |= {"fsync": "off", "timezone": "UTC"}
        self.process = self._launch("postgres", *(f"--{name}={value}" for name, value in settings.items()))
        eventually(lambda: self.process.poll() is not None or self._answers(), 30)
        if not self._answers():
            self.stop()
            raise RuntimeError(f"postgres did not start:\n{self._log()}")
        return self

    def stop(self):
        """Connections are ended, and new ones are refused."""
        self.process.send_signal(signal.SIGINT)
        self.process.wait()

    @contextmanager
    def stopped(self):
        self.stop()
        try:
            yield
        finally:
            self.start()

    def connect(self):
        import psycopg

        return psycopg.connect(self.url, autocommit=True)

    def run(self, statements):
        """The rows of the first statement, if it has any."""
        with self.connect() as connection:
            cursor = connection.execute(statements)
            return cursor.fetchall() if cursor.description else None

    def _launch(self, program, *arguments):
        with (self._folder / "log").open("ab") as log:
            command = [self._programs / program, "-D", "data", *arguments]
            return subprocess.Popen(
                command, cwd=self._folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log, **self._user
            )

    def _log(self):
        return (self._folder / "log").read_text()

    def _answers(self):
        import psycopg

        with suppress(psycopg.OperationalError):
            return self.run("select true")
        return False


class Relay(wire.Upstream):
    """Stands for the network. Use as a context manager, and connect to `url`."""

    def __init__(self, postgres):
        super().__init__()
        self._port, self.url = postgres.port, postgres.url_at(self.port)
        self._era, self._marker = 0, None

    def cut_after(self, marker):
        """The next message that holds these bytes reaches the server, but its answer is lost with the connection."""
        self._marker = marker

    def forget(self):
        """As a firewall does: the connections made so far stay open, and carry nothing more."""
        self._era += 1

    def converse(self, client):
        era = self._era
        with socket.create_connection(("127.0.0.1", self._port)) as server:
            while data := (source := select.select([client, server], [], [])[0][0]).recv(1 << 16):
                if era == self._era:
                    (server if source is client else client).sendall(data)
                if source is client and self._marker and self._marker in data:
                    self._marker = None
                    server.recv(1 << 16)
                    break
