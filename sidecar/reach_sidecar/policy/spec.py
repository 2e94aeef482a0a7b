"""The keys of a policy file."""

from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from msgspec import Meta

from reach_sidecar.cel import Expression
from reach_sidecar.declared import Effect, Risk
from reach_sidecar.endpoints import Endpoint
from reach_sidecar.fields import FieldPath
from reach_sidecar.policy.source import Node
from reach_sidecar.protocols.http_tools import Location
from reach_sidecar.protocols.urls import Origin, readings
from reach_sidecar.refusals import Language
from reach_sidecar.secrets import Secret
from reach_sidecar.settings import Duration, Mode, Parsed, Section

Passage = Literal["pass", "deny"]


class Upstream(Parsed):
    def __init__(self, origin: Origin, path: str) -> None:
        self.origin, self.base = origin, str(origin)
        # `path` as it was written; `prefix` without its last slash, to put in front of other paths.
        self.path, self.prefix = path or "/", path.rstrip("/")
        self.segments = tuple(part.lower() for part in readings(path)[0])

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            parts = urlsplit(text.strip())
            origin = Origin.of(parts.scheme, parts.netloc)
        except ValueError:
            raise ValueError("write a whole http or https URL, as in https://shop.internal/api") from None
        if parts.username or parts.query or parts.fragment:
            raise ValueError("leave out the user, the query and the fragment; keys belong under `credentials`")
        return cls(origin, parts.path)


class Match(Expression):
    variables = ("path", "query", "body", "headers")


class OutcomeRule(Expression):
    variables = ("status", "headers", "body", "args")


class OutcomeSpec(Section, frozen=True):
    """How to read an answer where its HTTP status does not say."""

    refused: OutcomeRule | None = None
    retryable: OutcomeRule | None = None
    unknown: OutcomeRule | None = None


class SourceSpec(Section, frozen=True):
    """Where one fact about the caller is found."""

    header: str | None = None
    baggage: str | None = None
    body: FieldPath | None = None
    claim: str | None = None

    def __post_init__(self) -> None:
        if sum(place is not None for place in (self.header, self.baggage, self.body, self.claim)) != 1:
            raise ValueError("give exactly one of header, baggage, body and claim")


class JwtSpec(Section, frozen=True):
    """How a token is verified before its claims are believed."""

    key: Secret | None = None
    jwks_url: str | None = None
    header: str = "Authorization"
    issuer: str | None = None
    audience: str | None = None

    def __post_init__(self) -> None:
        if (self.key is None) == (self.jwks_url is None):
            raise ValueError("give either key (a shared secret, a PEM public key or a JWKS) or jwks_url")
        if self.jwks_url and not self.jwks_url.startswith(("https://", "http://")):
            raise ValueError("jwks_url must be an https or http URL")


class IdentitySpec(Section, frozen=True):
    session: SourceSpec | None = None
    actor: SourceSpec | None = None
    roles: SourceSpec | None = None
    jwt: JwtSpec | None = None

    def __post_init__(self) -> None:
        if not self.jwt and any(source and source.claim for source in (self.session, self.actor, self.roles)):
            raise ValueError("a claim is read only from a verified token; add jwt: with its key or jwks_url")


class Level(Section, frozen=True, kw_only=True):
    """What the policy, a route and a tool can each set."""

    mode: Mode | None = None
    plugins: dict[str, Node] = {}


class Channel(Level, frozen=True, kw_only=True):
    """What a route sets for its tools, and a tool for itself."""

    sla: Duration | None = None
    timeout: Duration | None = None
    outcome: OutcomeSpec | None = None
    refusal_status: Annotated[int, Meta(ge=200, le=599)] | None = None

    @property
    def time_limit(self) -> float | None:
        return self.timeout or (self.sla and 5 * self.sla)


class RouteSpec(Channel, frozen=True, kw_only=True):
    name: Annotated[str, Meta(pattern="^[A-Za-z0-9][A-Za-z0-9_.-]*$")]
    kind: Literal["llm", "http", "mcp"] = "http"
    upstream: Upstream
    ca_file: str | None = None
    proxy: Secret | None = None
    honours_idempotency_key: bool = False
    undeclared: Passage | None = None
    identity: IdentitySpec | None = None


class ToolSpec(Channel, frozen=True, kw_only=True):
    route: str | None = None
    http: Endpoint | None = None
    mcp: str | None = None
    match: Match | None = None
    link: dict[str, Location | None] = {}
    effect: Effect | None = None
    risk: tuple[Risk, ...] = ()
    description: str | None = None
    parameters: Any = None


class PolicySpec(Level, frozen=True, kw_only=True):
    version: Literal[1]
    unmatched: Passage = "pass"
    language: Language = "en"
    say: dict[str, str] = {}
    proxy: Secret | None = None
    identity: IdentitySpec | None = None
    routes: list[Node] = []
    tools: dict[str, Node] = {}
