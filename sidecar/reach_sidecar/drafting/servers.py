"""Where an OpenAPI document says that its API is, and how one signs in to it."""

import re
from typing import Any

from reach_sidecar import jsontext
from reach_sidecar.drafting import names
from reach_sidecar.protocols.values import Json, mapping, objects, string


def urls(holder: Json) -> list[str]:
    """Those of a document, a path or an operation, with each variable at its default. They may be relative."""
    if "swagger" in holder:
        base, schemes = "/" + string(holder.get("basePath")).lstrip("/"), holder.get("schemes")
        scheme = "http" if isinstance(schemes, list) and "http" in schemes and "https" not in schemes else "https"
        return [f"{scheme}://{holder['host']}{base}" if string(holder.get("host")) else base]
    return [_filled(server) for server in objects(holder.get("servers"))]


def _filled(server: Json) -> str:
    def default(variable: re.Match[str]) -> str:
        return jsontext.as_text(mapping(mapping(server.get("variables")).get(variable[1])).get("default", variable[0]))

    return re.sub(r"\{([^{}]+)\}", default, string(server.get("url"))).strip()


def is_whole(url: str) -> bool:
    return bool(re.fullmatch(r"(?i)https?://[^\s{}]+", url))


def key_places(schemes: list[Json]) -> set[tuple[str, str]]:
    return {(string(scheme.get("in")), string(scheme.get("name")).lower()) for scheme in schemes}


def credentials(route: str, schemes: list[Json]) -> Json:
    """Settings for the plugin, with every way in that the document names."""
    found: dict[str, Any] = {}

    def secret(name: str) -> str:
        return "${env:" + names.snake_case(f"{route} {name}").upper() + "}"

    for scheme in schemes:
        kind, name, place = scheme.get("type"), string(scheme.get("name"))[:100], scheme.get("in")
        flow = scheme if scheme.get("flow") == "application" else mapping(scheme.get("flows")).get("clientCredentials")
        if kind == "apiKey" and name and place == "cookie":
            found.setdefault("headers", {})["Cookie"] = f"{name}={secret(name)}"
        elif kind == "apiKey" and name:
            found.setdefault("query" if place == "query" else "headers", {})[name] = secret(name)
        elif kind == "mutualTLS":
            found["client_cert"] = {"cert": f"/run/secrets/{route}.crt", "key": f"/run/secrets/{route}.key"}
        elif is_whole(url := string(mapping(flow).get("tokenUrl"))):
            found["oauth"] = {"token_url": url, "client_id": secret("client_id"), "client_secret": secret("secret")}
        elif kind in ("basic", "http", "oauth2", "openIdConnect"):
            basic = "basic" in (kind, string(scheme.get("scheme")).lower())
            value = f"Basic {secret('basic')}" if basic else f"Bearer {secret('token')}"
            found.setdefault("headers", {}).setdefault("Authorization", value)
    return found
