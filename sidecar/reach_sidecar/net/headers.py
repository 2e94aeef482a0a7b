from multidict import CIMultiDictProxy

from reach_sidecar.messages import Headers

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
