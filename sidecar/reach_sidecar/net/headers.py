import re

from multidict import CIMultiDictProxy

from reach_sidecar.messages import Headers

_STRAY_BYTE = re.compile("[\udc80-\udcff]")
_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization", "te"}
_HOP_BY_HOP |= {"trailer", "transfer-encoding", "upgrade", "host", "expect"}


def end_to_end(received: CIMultiDictProxy[str] | Headers, *, keep_ours: bool = False) -> Headers:
    """A copy without the headers that were meant for this hop."""
    headers = received.copy()
    for name in received:
        lower = name.lower()
        if lower in _HOP_BY_HOP or (lower.startswith("reach-") and not keep_ours):
            for value in headers.popall(name, ()):
                if lower == "connection" and value != "keep-alive":
                    for listed in value.replace(",", " ").split():
                        headers.popall(listed, None)
    return headers


def is_utf8(first_line: str, headers: Headers) -> bool:
    """aiohttp reads any bytes in a head, but silently drops those that are not UTF-8 when it writes one."""
    text = first_line + "".join(headers.values())
    return text.isascii() or _STRAY_BYTE.search(text) is None


def head_bytes(first_line: str, headers: Headers) -> bytes:
    lines = [first_line, *(f"{name}: {value}" for name, value in headers.items())]
    if any("\r" in line or "\n" in line for line in lines):
        raise ValueError("a header holds a line break")
    return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape")
