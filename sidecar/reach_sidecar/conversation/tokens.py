"""JWTs. One that does not verify names nobody."""

import asyncio
import hashlib
import logging
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from reach_sidecar.clock import Clock
from reach_sidecar.lru import Lru
from reach_sidecar.policy.spec import JwtSpec
from reach_sidecar.secrets import SecretError

log = logging.getLogger("reach")
KEYS_SECONDS = 300.0
REFETCH_SECONDS = 10.0
VERIFIED_SECONDS = 30.0
LEEWAY_SECONDS = 5
_SHARED = ["HS256", "HS384", "HS512"]
_PUBLIC = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)] + ["EdDSA"]


class Verifier:
    def __init__(self, fetch: Callable[[str], Awaitable[str | None]], clock: Clock) -> None:
        self._fetch, self._clock = fetch, clock
        self._key_sets: Lru[str, tuple[float, str]] = Lru(32)
        self._fetching = asyncio.Lock()
        self._verified: Lru[tuple[JwtSpec, bytes], tuple[float, dict[str, Any]]] = Lru(4096)
        self._warned_at = 0.0

    async def claims(self, spec: JwtSpec, headers: Mapping[str, str]) -> dict[str, Any]:
        token = re.sub(r"(?i)^bearer +", "", headers.get(spec.header, "").strip())
        if token.count(".") != 2 or not token.isascii():
            return {}
        key, now = (spec, hashlib.sha256(token.encode()).digest()), self._clock.now()
        if (known := self._verified.get(key)) and now < known[0]:
            return known[1]
        import jwt

        try:
            claims = await self._verify(spec, token)
        except (jwt.PyJWTError, SecretError, LookupError, ValueError, TypeError) as error:
            if now - self._warned_at > REFETCH_SECONDS:
                self._warned_at = now
                cause = error if isinstance(error, SecretError) else type(error).__name__
                log.warning("a token did not verify (%s), so its caller is unknown", cause)
            return {}
        self._verified.put(key, (min(now + VERIFIED_SECONDS, float(claims.get("exp", "inf"))), claims))
        return claims

    async def _verify(self, spec: JwtSpec, token: str) -> dict[str, Any]:
        import jwt

        key_id = jwt.get_unverified_header(token).get("kid")
        material = spec.key.reveal().text if spec.key else await self._key_set(str(spec.jwks_url), key_id)
        # The key decides the algorithm, never the token: a public key must not pass for a shared secret.
        key: Any = material
        algorithms = _PUBLIC if material.startswith("-----") else _SHARED
        if spec.jwks_url or material.startswith("{"):
            keys = jwt.PyJWKSet.from_json(material)
            key, algorithms = (keys[key_id] if key_id else keys.keys[0]).key, _PUBLIC
        return jwt.decode(token, key, algorithms, audience=spec.audience, issuer=spec.issuer, leeway=LEEWAY_SECONDS)

    async def _key_set(self, url: str, key_id: Any) -> str:
        def usable() -> str | None:
            fetched_at, text = self._key_sets.get(url) or (0, "")
            has_key = text and (not key_id or f'"{key_id}"' in text)
            return text if self._clock.now() - fetched_at < (KEYS_SECONDS if has_key else REFETCH_SECONDS) else None

        if (text := usable()) is None:
            async with self._fetching:
                if (text := usable()) is None:
                    text = await self._fetch(url) or (self._key_sets.get(url) or (0, ""))[1]
                    self._key_sets.put(url, (self._clock.now(), text))
        return text
