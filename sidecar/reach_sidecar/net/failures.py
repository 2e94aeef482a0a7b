"""The two ways in which a request gets no answer: it never left, or it may have arrived."""

import socket
import ssl

from reach_sidecar.messages import Result
from reach_sidecar.refusals import Refusal


class ProxyError(OSError):
    """The egress proxy gave no connection."""


def not_connected(error: BaseException) -> Result:
    retryable = not isinstance(error, ssl.SSLError)
    if isinstance(error, ssl.SSLCertVerificationError):
        reason = f"its certificate was not accepted ({error.verify_message}); set the route's ca_file"
    elif isinstance(error, ProxyError):
        reason = "the egress proxy gave no connection"
    elif isinstance(error, socket.gaierror):
        reason = "its name was not found"
    else:
        reason = "no connection could be made" if retryable else "the TLS handshake failed"
    message = f"The service was not reached: {reason}."
    refusal = Refusal("upstream_failed", message, reason, retry_after=1 if retryable else None)
    return Result.refusing(refusal, retryable=retryable)


def cut_off() -> Result:
    reason = "the connection broke before the answer was whole"
    refusal = Refusal("upstream_failed", f"The request was sent, but {reason}.", reason, retry_after=1)
    return Result.refusing(refusal, delivery="unknown", retryable=True)
