"""What one pod asks for in its annotations."""

import ipaddress
import posixpath
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from reach_sidecar.kube.config import NAME, Config
from reach_sidecar.kube.manifest import InjectionError, Object
from reach_sidecar.policy.typed import suggest

PREFIX = "agent-reach.io/"
LABEL = f"{PREFIX}inject"
ANNOTATIONS = ("mode", "policy", "secrets", "store", "exclude-ports", "exclude-ranges", "ca-mounts")
T = TypeVar("T")


class Store(NamedTuple):
    kind: str
    name: str


class CaMount(NamedTuple):
    # Empty for every container.
    container: str
    path: str


@dataclass(frozen=True)
class Choices:
    mode: str
    policy: str
    secrets: list[str]
    store: Store
    exclude_ports: list[str]
    exclude_ranges: list[str]
    ca_mounts: list[CaMount]

    @property
    def transparent(self) -> bool:
        return self.mode == "transparent"


def choose(annotations: Object, config: Config) -> Choices:
    given = {str(key).removeprefix(PREFIX): value for key, value in annotations.items() if str(key).startswith(PREFIX)}
    for key, value in given.items():
        if PREFIX + key == LABEL:
            raise InjectionError(f"{LABEL} is a label, not an annotation; move it under labels")
        if key not in ANNOTATIONS:
            raise InjectionError(f"there is no annotation {PREFIX}{key}; {suggest(key, ANNOTATIONS)}")
        if not isinstance(value, str):
            raise InjectionError(f"{PREFIX}{key} must be text; quote it, with commas between several values")

    def one(key: str, parse: Callable[[str], T], default: str) -> T:
        try:
            return parse(given.get(key, default).strip())
        except ValueError as error:
            raise InjectionError(f"{PREFIX}{key}: {error}") from None

    def several(key: str, parse: Callable[[str], T]) -> list[T]:
        return one(key, lambda text: list(dict.fromkeys(map(parse, text.replace(",", " ").split()))), "")

    choices = Choices(
        one("mode", _mode, config.mode),
        one("policy", _name, config.policy),
        several("secrets", _name),
        one("store", _store, f"secret:{config.secret}"),
        several("exclude-ports", _port),
        several("exclude-ranges", _range),
        several("ca-mounts", _ca_mount),
    )
    if not choices.transparent and (choices.exclude_ports or choices.exclude_ranges):
        raise InjectionError(f"{PREFIX}exclude-ports and exclude-ranges do nothing in proxy mode; remove them")
    return choices


def _mode(text: str) -> str:
    if text not in ("transparent", "proxy"):
        raise ValueError(f"{text!r} is not a mode; use transparent or proxy")
    return text


def _name(text: str) -> str:
    if not re.fullmatch(NAME, text):
        raise ValueError(f"{text!r} is not a Kubernetes name; use lower-case letters, digits, - and .")
    return text


def _store(text: str) -> Store:
    kind, _, name = text.partition(":")
    if text == "ephemeral":
        return Store(kind, "")
    if kind not in ("secret", "pvc") or not name:
        # The text is not quoted: it may be a URL with its password.
        raise ValueError("use secret:NAME (a Secret with the key store-url), pvc:NAME or ephemeral")
    return Store(kind, _name(name.strip()))


def _port(text: str) -> str:
    if not text.isdecimal() or not 0 < int(text) < 65536:
        raise ValueError(f"{text!r} is not a port; list numbers from 1 to 65535, as in 5432,6379")
    return str(int(text))


def _range(text: str) -> str:
    try:
        return str(ipaddress.ip_network(text, strict=False))
    except ValueError:
        raise ValueError(f"{text!r} is not an address or a range, as in 10.0.0.0/8") from None


def _ca_mount(text: str) -> CaMount:
    container, _, path = text.rpartition(":")
    if not path.startswith("/") or path.endswith("/"):
        raise ValueError(f"{text!r} is not a file's absolute path; write /PATH or CONTAINER:/PATH")
    return CaMount(container, posixpath.normpath(path))
