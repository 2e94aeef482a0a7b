"""The bundle that an agent is given. A variable that names one replaces a client's roots, so it holds them too."""

import os
import ssl
from contextlib import suppress
from functools import cache
from pathlib import Path

import certifi

BUNDLE_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def usual_roots() -> list[Path]:
    roots = {certifi.where(), ssl.get_default_verify_paths().cafile, *map(os.environ.get, BUNDLE_VARIABLES)}
    return [Path(root) for root in sorted(filter(None, roots)) if os.path.isfile(root)]


def bundle(*more: Path) -> bytes:
    return b"\n".join(file.read_bytes() for file in [*usual_roots(), *more])


@cache
def system_trust() -> ssl.SSLContext:
    """What upstreams are verified against. We make the agent's connections for it, so we trust what it was told to."""
    context = ssl.create_default_context()
    for file in filter(None, map(os.environ.get, BUNDLE_VARIABLES)):
        with suppress(OSError):
            context.load_verify_locations(file)
    if not context.cert_store_stats()["x509_ca"]:
        context.load_verify_locations(certifi.where())
    return context
