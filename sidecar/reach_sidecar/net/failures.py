"""The two ways in which a request gets no answer: it never left, or it may have arrived."""

import ssl

import aiohttp

from reach_sidecar.messages import Result
from reach_sidecar.refusals import Refusal


def not_connected(error: BaseException) -> Result:
    """aiohttp's messages hold the URL, which may hold a key, so the cause is put in our own words."""
    cause = getattr(error, "certificate_error", None) or getattr(error, "os_error", error)
    retryable = not isinstance(cause, ssl.SSLError)
    if isinstance(cause, ssl.SSLCertVerificationError):
        reason = f"its certificate was not accepted ({cause.verify_message}); set the route's ca_file"
    elif isinstance(error, aiohttp.ClientHttpProxyError | aiohttp.ClientProxyConnectionError):
        reason = "the egress proxy gave no connection"
    elif isinstance(error, aiohttp.ClientConnectorDNSError):
        reason = "its name was not found"
    else:
        reason = "no connection could be made" if retryable else "the TLS handshake failed"
    refusal = Refusal(
        "upstream_failed", f"The service was not reached: {reason}.", reason, None, 1 if retryable else None
    )
    return Result.refusing(refusal, retryable=retryable)


def cut_off() -> Result:
    reason = "the connection broke before the answer was whole"
    refusal = Refusal("upstream_failed", f"The request was sent, but {reason}.", reason, retry_after=1)
    return Result.refusing(refusal, delivery="unknown", retryable=True)
