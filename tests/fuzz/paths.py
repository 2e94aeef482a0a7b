"""URL matching: a path that some server reads as a guarded one is taken for its tool."""

import posixpath
import re
from pathlib import Path
from urllib.parse import unquote

from yarl import URL

from reach_sidecar.catalogue import Catalogue
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.gateway.http_flow import tools_of
from reach_sidecar.limits import Unreadable
from reach_sidecar.messages import Request
from reach_sidecar.policy.load import load
from reach_sidecar.protocols import http_tools

POLICY = b"""
version: 1
routes: [{name: shop, upstream: "http://shop.test"}]
tools:
  pay: {route: shop, http: POST /pay, effect: write}
  cancel: {route: shop, http: "POST /o/{id}/x", effect: write}
"""
ROUTE = load(POLICY, Path("policy.yaml"), Catalogue.of({})).upstreams["shop"]
GUARDED = {"pay": r"/pay/?", "cancel": r"/o/[^/]+/x/?"}
WORDS = [
    "/",
    "//",
    "/.",
    "/..",
    "/../",
    "%2e",
    "%2E%2e",
    "%2f",
    "%5c",
    "\\",
    ";",
    ";a",
    "%3b",
    "%25",
    "%00",
    "%20",
    "/pay",
]
SEEDS = [b"pay", b"PAY/", b"a/../pay", b"/p%61y;v=1", b"o/7/x", b"o/a%2fb/x", b"a/..;/o/./7//x", b"a\\..\\pay", b"7"]


def _merged(path):
    return posixpath.normpath(re.sub("/+", "/", path))


def _without_parameters(path):
    return re.sub(";[^/]*", "", path)


def _resolved(path):
    return URL("http://shop.test" + path).raw_path


# What servers, and a proxy in front of one, make of a path before they route it.
SERVERS = {
    "as it came": lambda path: path,
    "WSGI": unquote,
    "nginx": lambda path: _merged(unquote(path)),
    "Tomcat": lambda path: _merged(unquote(_without_parameters(path))),
    "IIS": lambda path: _merged(unquote(path).replace("\\", "/")),
    "RFC 3986": _resolved,
    "WHATWG": lambda path: _resolved(path.replace("\\", "/")),
    "nginx, then Tomcat": lambda path: _merged(_without_parameters(_merged(unquote(path)))),
}


def check(data):
    text = data.decode(errors="replace")
    _a_value_stays_in_its_place(text)
    if not re.fullmatch(r"[!-~]*", text) or "?" in text or "#" in text:
        return
    request = Request.to("POST", "http://shop.test/")
    request.target = path = "/" + text
    found = {entry.tool.name for entry in tools_of(ROUTE, request)}
    for server, read in SERVERS.items():
        for tool, pattern in GUARDED.items():
            assert tool in found or not re.fullmatch(pattern, read(path), re.I), f"{server} reads {path} as {tool}"


def _a_value_stays_in_its_place(text):
    try:
        onto = Request.to("POST", "http://shop.test/")
        path = http_tools.build(Endpoint("POST", "/o/{id}/x"), onto, {"path": {"id": text}}).target
    except Unreadable:
        return
    for server, read in SERVERS.items():
        assert re.fullmatch(GUARDED["cancel"], read(path)), f"{server} reads {path} as another path"
