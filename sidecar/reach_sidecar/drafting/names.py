"""Names for tools and routes, and what a name gives away."""

import ipaddress
import re
import unicodedata
from collections.abc import Container
from itertools import count
from urllib.parse import urlsplit

LONGEST = 64
_MONEY = {"pay", "payment", "payout", "charge", "refund", "transfer", "purchase", "checkout", "withdraw", "order"}
_DESTROYS = {"delete", "destroy", "purge", "remove", "drop", "erase", "revoke", "terminate"}
_READS = {"get", "list", "search", "find", "query", "lookup", "retrieve", "fetch", "read", "count", "describe"}
_WRITES = _DESTROYS | {"create", "update", "set", "send", "add", "cancel", "logout"}


def snake_case(text: str) -> str:
    letters = "".join(char for char in unicodedata.normalize("NFKD", text) if not unicodedata.combining(char))
    return "_".join(re.findall(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])\d*|[A-Z]?[a-z]+\d*|\d+", letters)).lower()


def unique(name: str, taken: Container[str]) -> str:
    endings = (f"_{number}" if number > 1 else "" for number in count(1))
    return next(new for end in endings if (new := name[: LONGEST - len(end)].rstrip("_") + end) not in taken)


def for_request(method: str, template: str) -> str:
    return snake_case(f"{method.lower()} {template.replace('{', ' by ')}")


def for_host(url: str, otherwise: str) -> str:
    """`https://api.shop.example` is `shop`."""
    host = urlsplit(url).hostname or ""
    try:
        ipaddress.ip_address(host)
    except ValueError:
        labels = (snake_case(label) for label in host.split(".")[:-1] or [host])
        return next((label for label in labels if label not in ("", "api", "www", "mcp", "localhost")), otherwise)
    return otherwise


def risks(name: str, destroys: bool) -> list[str]:
    words = {word.removesuffix("s") for word in snake_case(name).split("_")}
    return ["money"] * bool(words & _MONEY) + ["irreversible"] * bool(destroys or words & _DESTROYS)


def effect(name: str) -> str | None:
    """What its first verb suggests."""
    verbs = (word for word in snake_case(name).split("_") if word in _READS | _WRITES)
    return next(("read" if verb in _READS else "write" for verb in verbs), None)
