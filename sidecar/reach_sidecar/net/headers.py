from multidict import CIMultiDictProxy

from reach_sidecar.messages import Headers

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization", "te"}
_HOP_BY_HOP |= {"trailer", "transfer-encoding", "upgrade", "host", "expect"}


def end_to_end(received: CIMultiDictProxy[str] | Headers, *, keep_ours: bool = False) -> Headers:
    """A copy without the headers that were meant for this hop."""
    headers = received.copy()
    for name in map(str.lower, received):
        if name in _HOP_BY_HOP or (name[:6] == "reach-" and not keep_ours):
            for value in headers.popall(name, ()):
                if name == "connection" and value != "keep-alive":
                    for listed in value.replace(",", " ").split():
                        headers.popall(listed, None)
    return headers


def head_bytes(first_line: str, headers: Headers) -> bytes:
    """Bytes that were not UTF-8 go out as they came in. Raises ValueError if a value would start a line of its own."""
    text = "\r\n".join([first_line, *map(": ".join, headers.items()), "", ""])
    if not text.count("\n") == text.count("\r") == len(headers) + 2:
        raise ValueError("a header holds a line break")
    return text.encode(errors="surrogateescape")
