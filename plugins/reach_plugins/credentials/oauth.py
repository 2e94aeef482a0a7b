"""OAuth 2 client credentials (RFC 6749, section 4.4)."""

import asyncio
import base64
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import quote_plus, urlencode

from reach_sidecar import api
from reach_sidecar.api import Lru, Request, Secret, SecretError, Services, jsontext

ASSUMED_SECONDS = 300.0
RENEW_AT = 0.8
RETRY_SECONDS = 1.0


class OAuth(api.Section, frozen=True):
    token_url: str
    client_id: Secret
    client_secret: Secret
    scope: str | None = None
    audience: str | None = None
    auth: Literal["basic", "body"] = "basic"

    def __post_init__(self) -> None:
        if not self.token_url.startswith(("https://", "http://")):
            raise ValueError("token_url must be an https or http URL")


@dataclass(repr=False)
class Token:
    value: str
    renew: float
    expires: float
    worked: bool = False


@dataclass(repr=False)
class _Client:
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)
    token: Token | None = None
    fault: str = ""
    next_try: float = 0


class Tokens:
    """Tokens stay in memory. They are never stored."""

    def __init__(self) -> None:
        self._clients: Lru[str, _Client] = Lru(1024)

    async def get(self, oauth: OAuth, route: str, services: Services) -> Token:
        """Raises `SecretError`."""
        request, now = _request(oauth), services.clock.monotonic
        key = jsontext.digest(oauth.token_url, request.body, request.headers.get("Authorization"))
        client = self._clients.get(key) or self._clients.put(key, _Client())
        # While one caller renews a token that is still good, the others go on with it.
        if (token := client.token) and now() < token.expires and (now() < token.renew or client.lock.locked()):
            return token
        async with client.lock:
            if now() >= client.next_try and not (
                client.token and now() < min(client.token.renew, client.token.expires)
            ):
                try:
                    client.token = await _fetch(request, route, services)
                except SecretError as error:
                    client.fault, client.next_try = str(error), now() + RETRY_SECONDS
        if client.token and now() < client.token.expires:
            return client.token
        raise SecretError(client.fault)


def _request(oauth: OAuth) -> Request:
    client_id, secret = oauth.client_id.reveal(plain_is_secret=False).text, oauth.client_secret.reveal().text
    form = {"grant_type": "client_credentials", "scope": oauth.scope, "audience": oauth.audience}
    headers = {"Content-Type": "application/x-www-form-urlencoded", "Accept": "application/json"}
    if oauth.auth == "body":
        form |= {"client_id": client_id, "client_secret": secret}
    else:
        login = f"{quote_plus(client_id)}:{quote_plus(secret)}"
        headers["Authorization"] = "Basic " + base64.b64encode(login.encode()).decode()
    return Request.to("POST", oauth.token_url, headers, urlencode({k: v for k, v in form.items() if v}).encode())


async def _fetch(request: Request, route: str, services: Services) -> Token:
    asked = services.clock.monotonic()
    result = await services.engine.fetch(request, route)
    with suppress(ValueError, LookupError, TypeError):
        body = jsontext.loads(result.body)
        if result.status == 200 and isinstance(value := body["access_token"], str) and value:
            seconds = max(1.0, float(body.get("expires_in") or ASSUMED_SECONDS))
            return Token(value, asked + RENEW_AT * seconds, services.clock.monotonic() + seconds)
    # The endpoint's own words may quote the client's secret.
    cause = result.refusal.reason if result.refusal else f"it answered HTTP {result.status}"
    raise SecretError(f"the token endpoint gave no token: {cause}")
