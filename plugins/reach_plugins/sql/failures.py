"""Each way that a call can fail. All but `in_doubt` leave the database as it was."""

from dataclasses import replace

from reach_sidecar.api import Refusal, Result


class Failure(Exception):
    def __init__(self, code: str, message: str, reason: str, *, retryable: bool = False) -> None:
        super().__init__(reason)
        self.code, self.message, self.reason, self.retryable = code, message, reason, retryable

    def result(self, write: bool) -> Result:
        if self.code == "outcome_unknown":
            return Result.refusing(Refusal(self.code, self.message, self.reason), None, "unknown", retryable=True)
        message = self.message + (" Nothing was changed." if write else "")
        refusal = Refusal(self.code, message, self.reason, retry_after=1 if self.retryable else None)
        if self.code in ("invalid_arguments", "unavailable"):
            return Result.refusing(refusal, retryable=self.retryable)
        return replace(Result.refusing(refusal, None, "answered", retryable=self.retryable), refused=True)


def bad_argument(name: str, fault: str) -> Failure:
    return Failure("invalid_arguments", f"Not run: {name} {fault}.", "an argument cannot be bound")


def not_set_up(cause: str) -> Failure:
    return Failure("unavailable", "Not run: the tool's database is not set up.", cause)


def unreachable(cause: str) -> Failure:
    reason = f"the database cannot be reached: {cause}"
    return Failure("unavailable", f"Not run, because {reason}.", reason, retryable=True)


def rejected(words: str, error_code: str, *, retryable: bool = False) -> Failure:
    """The database's own words may quote values, so the audit gets only its code."""
    message = f"The database reported an error: {words.rstrip('.')}."
    return Failure("tool_failed", message, f"the database reported {error_code}", retryable=retryable)


def lost() -> Failure:
    reason = "the connection to the database was lost"
    return Failure("upstream_failed", f"The query did not finish: {reason}.", reason, retryable=True)


def timed_out(seconds: float) -> Failure:
    reason = f"the query did not finish within {seconds:g} s"
    return Failure("timeout", f"Cancelled, because {reason}.", reason, retryable=True)


def too_large(limit: str) -> Failure:
    reason = f"the result has more than {limit}"
    return Failure("too_large", f"No rows are returned, because {reason}. Narrow the request down.", reason)


def in_doubt(cause: str) -> Failure:
    reason = f"the commit was not confirmed: {cause}"
    message = f"The write was sent, but {reason}. It may have taken effect; do not assume that it failed."
    return Failure("outcome_unknown", message, reason)
