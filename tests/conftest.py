import os
import ssl
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trustme

from reach_sidecar.testing.model import ScriptedModel
from reach_sidecar.testing.process import Sidecar
from reach_sidecar.testing.server import Server
from tests.support import wire
from tests.support.postgres import PostgresServer
from tests.support.valkey import ValkeyServer

# A test's clients and sidecars get their proxy and trust settings from the test alone.
for name in list(os.environ):
    if name.upper().endswith(("_PROXY", "_CA_BUNDLE")) or name.startswith(("SSL_CERT_", "REACH_")):
        del os.environ[name]


def pytest_configure(config):
    config.addinivalue_line("markers", "field_report(address): runs the fault of a bug report, as in owner/repo#123")


@pytest.fixture
def running():
    """Enter a context manager for the rest of the test."""
    with ExitStack() as stack:
        yield stack.enter_context


@pytest.fixture
def serve(running):
    return lambda handler, **options: running(Server(handler, **options))


@pytest.fixture
def reach(running, tmp_path_factory):
    """Start a sidecar. The test fails if the sidecar logged a crash, unless it was started with `crashes=True`."""
    watched = []

    def start(policy, crashes=False, **options):
        options.setdefault("folder", tmp_path_factory.mktemp("reach"))
        sidecar = running(Sidecar(policy, **options))
        if not crashes:
            watched.append(sidecar)
        return sidecar

    yield start
    for sidecar in watched:
        assert "Traceback" not in sidecar.log(), sidecar.log()


@pytest.fixture(scope="module")
def sidecar(policy):
    """One for a whole module, under the module's `policy` fixture."""
    with wire.shared_sidecar(policy) as sidecar:
        yield sidecar


@pytest.fixture(scope="module")
def model():
    """Answers 400 to an unanswered call, an unknown id, and reasoning behind a prompt that has changed."""
    with ScriptedModel([], thinking=True, strict=True) as model:
        yield model


@pytest.fixture(scope="module")
def upstream():
    """Answers with exactly the bytes that a test gives to `play`."""
    with wire.Upstream() as upstream:
        yield upstream


@pytest.fixture
def valkey():
    """An empty store for sidecars to share: `reach(policy, args=["--store", valkey.url])`."""
    with ValkeyServer() as server:
        yield server


@pytest.fixture(scope="module")
def postgres():
    """An empty database at `postgres.url`, which a module's tests share."""
    with PostgresServer() as server:
        yield server


@pytest.fixture(scope="session")
def private_ca(tmp_path_factory):
    """`tls` serves as localhost or 127.0.0.1, and `file` is the CA that vouches for it."""
    ca = trustme.CA()
    file = tmp_path_factory.mktemp("ca") / "ca.pem"
    ca.cert_pem.write_to_path(file)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    ca.issue_cert("localhost", "127.0.0.1").configure_cert(tls)
    return SimpleNamespace(ca=ca, file=str(file), tls=tls)
