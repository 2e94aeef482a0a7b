"""The session, actor and trace that a request itself gives."""

import re
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import unquote

from reach_sidecar import jsontext
from reach_sidecar.conversation.tokens import Verifier
from reach_sidecar.events import NOBODY, Caller, read_numbers
from reach_sidecar.fields import MISSING
from reach_sidecar.policy.spec import IdentitySpec, SourceSpec

MAX_CHARS = 256
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-(?!0{32})([0-9a-f]{32})-(?:(?!0{16})([0-9a-f]{16})-[0-9a-f]([0-9a-f]))?")


def _name(value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | int) or not (text := str(value).strip()):
        return None
    # Cutting a long name short could make two callers one.
    return text if len(text) <= MAX_CHARS and text.isprintable() else jsontext.digest(text)


def from_headers(headers: Mapping[str, str]) -> Caller:
    session, actor, trace = headers.get("Reach-Session"), headers.get("Reach-Actor"), headers.get("traceparent")
    numbers = headers.get("Reach-Carry")
    if not (session or actor or trace or numbers):
        return NOBODY
    parent = _TRACEPARENT.match(trace or "")
    trace, span, flags = parent.groups() if parent else (None, None, None)
    carried = tuple(read_numbers(numbers).items()) if numbers else ()
    return Caller(_name(session), _name(actor), trace, (), carried, span, not flags or flags in "13579bdf")


async def identify(
    spec: IdentitySpec, headers: Mapping[str, str], body: Callable[[], Any], verifier: Verifier
) -> Caller:
    """Where the policy names a source, the Reach- header no longer counts: it would get round a verified token."""
    given = from_headers(headers)
    claims = await verifier.claims(spec.jwt, headers) if spec.jwt else {}

    def read(source: SourceSpec) -> Any:
        if source.header:
            return headers.get(source.header)
        if source.baggage:
            found = re.search(rf"(?:^|,)\s*{re.escape(source.baggage)}\s*=([^,;]*)", headers.get("baggage", ""))
            return found and unquote(found[1])
        if source.body:
            return None if (value := source.body.get(body())) is MISSING else value
        # A claim's name may itself hold dots, as Auth0's do. Otherwise they lead inward, as for Keycloak.
        value = claims
        for step in [source.claim] if source.claim in claims else str(source.claim).split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return value

    roles = read(spec.roles) if spec.roles else None
    roles = roles.replace(",", " ").split() if isinstance(roles, str) else roles if isinstance(roles, list) else ()
    return Caller(
        _name(read(spec.session)) if spec.session else given.session,
        _name(read(spec.actor)) if spec.actor else given.actor,
        given.trace,
        tuple(filter(None, map(_name, roles[:MAX_CHARS]))),
        given.carried,
        given.span,
        given.sampled,
    )
