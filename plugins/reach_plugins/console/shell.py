"""The page's own files. They hold no data, so they need no token."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path

from reach_sidecar.api import AdminError, Request, Result

TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
HEADERS = {
    # With trusted types required and none allowed, the browser itself refuses to turn a string into markup.
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "X-Frame-Options": "DENY",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, Path]:
    return {file.name: file for file in (Path(__file__).parent / "static").iterdir() if file.suffix in TYPES}


async def lead(request: Request, place: Mapping[str, str]) -> Result:
    result = Result(status=302)
    # Relative, so that it holds behind a proxy's path prefix.
    result.headers["Location"] = "console/"
    return result


async def serve(request: Request, place: Mapping[str, str]) -> Result:
    if not (file := _files().get(place["name"] or "index.html")):
        raise AdminError(404, "the console has no such file")
    result = Result(body=file.read_bytes())
    result.headers.update(HEADERS | {"Content-Type": f"{TYPES[file.suffix]}; charset=utf-8"})
    return result
