import logging
import re
from dataclasses import replace
from urllib.parse import quote, unquote_plus

from reach_plugins.credentials.certificates import Certificates, ClientCertificate
from reach_plugins.credentials.oauth import OAuth, Tokens
from reach_sidecar import api
from reach_sidecar.api import Call, Refusal, Request, Result, Route, Secret, SecretError, Send, Services, hookimpl

log = logging.getLogger("reach")
# A service may go on echoing a secret after it has been rotated.
REMEMBERED = 16
_KEY_LIKE = re.compile(r"(?i)auth|key|token|secret|pass|cookie|sig|cred|session|code")
_MODEL_KEYS = ("Authorization", "X-Api-Key", "Api-Key", "X-Goog-Api-Key")


class Keys(api.Settings, frozen=True):
    headers: dict[str, Secret] = {}
    query: dict[str, Secret] = {}
    oauth: OAuth | None = None
    client_cert: ClientCertificate | None = None

    def __post_init__(self) -> None:
        if not (self.headers or self.query or self.oauth or self.client_cert):
            raise ValueError("give headers, query, oauth or client_cert")
        for name in self.headers:
            if not re.fullmatch(r"(?i)(?!(host|content-length|transfer-encoding)$)[a-z0-9_.-]+", name):
                raise ValueError(f"{name!r} cannot be the name of a header that holds a secret")


class Credentials:
    """Adds a route's secrets on the way out, and blanks them on the way back. The agent never has them."""

    kind = "guard"
    rank = 80
    grants = True
    Settings = Keys

    def __init__(self) -> None:
        self._tokens, self._certificates = Tokens(), Certificates()
        self._secrets: dict[str, tuple[str, ...]] = {}
        self._faults: dict[str, str] = {}

    @hookimpl
    def check(self, route: Route | None, named: bool) -> str | None:
        return "secrets go to one service only; set them on its route" if named and route is None else None

    @hookimpl
    async def wrap(self, call: Call, send: Send, settings: Keys, services: Services) -> Result:
        bare, route = call.request, call.route.name
        if bare is None or not bare.within_route or settings.mode == "shadow":
            return await send(call)
        try:
            token = await self._tokens.get(settings.oauth, route, services) if settings.oauth else None
            call.request = self._signed(bare, call.route, settings, token.value if token else None)
        except SecretError as error:
            if self._faults.get(route) != str(error):
                self._faults[route] = str(error)
                log.error("route %s has no credentials: %s", route, error)
            refusal = Refusal("unavailable", "Not sent: the service's credentials are not available.", str(error))
            return Result.refusing(refusal, "credentials")
        self._faults.pop(route, None)
        try:
            result = await send(call)
        finally:
            call.request = bare  # The plugins further out never see a secret.
        if token and result.status == 401:
            # A token that has worked before was revoked early, and another attempt will get a new one.
            token.expires, result.retryable = 0, token.worked
        elif token:
            token.worked = True
        return result

    def _signed(self, request: Request, route: Route, settings: Keys, token: str | None) -> Request:
        secrets = [token] if token else []

        def reveal(name: str, secret: Secret) -> str:
            text, parts = secret.reveal(plain_is_secret=bool(_KEY_LIKE.search(name)))
            secrets.extend(parts)
            return text

        added = {name: reveal(name, secret) for name, secret in settings.headers.items()}
        added |= {"Authorization": f"Bearer {token}"} if token else {}
        if not all(value.isprintable() for value in added.values()):
            raise SecretError("a header's secret holds a line break or another control character")
        headers = request.headers.copy()
        if route.kind == "llm" and any(name.title() in _MODEL_KEYS for name in added):
            for name in _MODEL_KEYS:  # An SDK insists on some key, and the provider would try that placeholder.
                headers.popall(name, None)
        headers.update(added)
        target = request.target
        if settings.query:
            path, _, query = target.partition("?")
            # Some servers would merge `KEY` or `key[0]` with ours.
            ours = re.compile(rf"(?i)({'|'.join(map(re.escape, settings.query))})(\[|$)")
            pairs = [p for p in query.split("&") if p and not ours.match(unquote_plus(p.partition("=")[0]))]
            pairs += [
                f"{quote(name)}={quote(reveal(name, secret), safe='')}" for name, secret in settings.query.items()
            ]
            target = f"{path}?{'&'.join(pairs)}"
        known = self._secrets.get(route.name, ())
        if not all(secret in known for secret in secrets):
            older = [secret for secret in known if secret not in secrets]
            known = self._secrets[route.name] = (*older[-REMEMBERED:], *secrets)
        tls = self._certificates.context(settings.client_cert, route) if settings.client_cert else None
        return replace(request, headers=headers, target=target, secrets=known, tls=tls)
