"""The ways in besides the base URL. Each yields its upstream, and the two contestants in front of it.

Both sides speak TLS, so a proxy opens each request and seals it again.
"""

import ssl
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from urllib.parse import urlsplit

import trustme
import yaml

from tests.support.namespaces import REACH, SERVER, SIDECAR_UID, Network

from . import policies
from .processes import PROXY_CPU, free_ports, pinned, serving
from .proxies import Proxy, mitmdump, sidecar
from .upstreams import scripted

_HOST, _CAPTURED_PORT = "upstream.test", 17400


def _certify(folder, host):
    """The files of a CA, and of the key and certificate that it gives to `host`."""
    authority, ca, pem = trustme.CA(), folder / "upstream-ca.pem", folder / "upstream.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(host).private_key_and_cert_chain_pem.write_to_path(pem)
    return ca, pem


def _trusting(ca):
    return ssl.create_default_context(cafile=ca)


def _mitmdump(folder, mode, port, ca):
    return mitmdump(folder, f"--mode={mode}@127.0.0.1:{port}", "--set", f"ssl_verify_upstream_trusted_ca={ca}")


@contextmanager
def by_proxy(folder):
    ca, pem = _certify(folder, "localhost")
    with ExitStack() as stack:
        upstream = stack.enter_context(scripted(folder / "tls", host="localhost", pem=pem))
        ours = stack.enter_context(sidecar(policies.default(upstream.urls, ca_file=str(ca)), folder / "tls-reach"))
        [port], home = free_ports(["mitmproxy"]).values(), folder / "tls-mitmproxy"
        with pinned(PROXY_CPU):
            theirs = stack.enter_context(serving(_mitmdump(home, "regular", port, ca), [port]))
        found = {
            "reach": (ours, urlsplit(ours.urls["door"]).port, folder / "tls-reach" / "state" / "ca.crt"),
            "mitmproxy": (Proxy(theirs.pid, {}), port, home / "mitmproxy-ca-cert.pem"),
        }
        proxies = {
            name: replace(proxy, urls=upstream.urls, dial=("127.0.0.1", at), tunnels=True, tls=_trusting(own_ca))
            for name, (proxy, at, own_ca) in found.items()
        }
        yield upstream, proxies


@contextmanager
def transparent(folder):
    """A pod's traffic can be sent to one proxy only, so each has a network, and a server with the same replies."""
    with ExitStack() as stack:
        proxies = {}
        for name in "reach", "mitmproxy":
            network = stack.enter_context(Network({_HOST: SERVER.v4}))
            ca, pem = _certify(network.folder, _HOST)
            with network.server.entered():
                upstream = stack.enter_context(scripted(folder / "captured", SERVER.v4, _HOST, pem))
            network.pod.run([*REACH, "capture"])
            home, audit = network.folder_for(SIDECAR_UID), None
            if name == "reach":
                policy = network.write("policy.yaml", yaml.safe_dump(policies.default(upstream.urls, ca_file=str(ca))))
                audit, own_ca = home / "audit.jsonl", home / "ca.crt"
                command = [*REACH, "run", "--policy", policy, "--state", home, "--audit", audit, "--grace", "0"]
            else:
                command, own_ca = _mitmdump(home, "transparent", _CAPTURED_PORT, ca), home / "mitmproxy-ca-cert.pem"
            log = stack.enter_context((folder / f"captured-{name}.log").open("wb"))
            with pinned(PROXY_CPU), network.pod.entered():
                started = serving(network.pod.command(command, uid=SIDECAR_UID), [_CAPTURED_PORT], cwd=home, stderr=log)
                process = stack.enter_context(started)
            dial, tls = (SERVER.v4, urlsplit(upstream.origin).port), _trusting(own_ca)
            proxies[name] = Proxy(process.pid, upstream.urls, 0, audit, dial, tls=tls, entered=network.pod.entered)
        yield upstream, proxies
