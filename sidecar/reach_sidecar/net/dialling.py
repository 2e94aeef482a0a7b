"""Opens a connection to a server, directly or through an egress proxy."""

import asyncio
import base64
import ssl
from urllib.parse import unquote, urlsplit

from reach_sidecar.messages import Headers
from reach_sidecar.net.connection import Connection
from reach_sidecar.net.failures import ProxyError
from reach_sidecar.net.headers import head_bytes
from reach_sidecar.net.trust import system_trust

CONNECT_SECONDS = 30.0


def proxy_login(proxy: str) -> dict[str, str]:
    via = urlsplit(proxy)
    login = base64.b64encode(unquote(f"{via.username}:{via.password or ''}").encode()).decode()
    return {"Proxy-Authorization": f"Basic {login}"} if via.username else {}


async def _direct(host: str, port: int, tls: ssl.SSLContext | None) -> Connection:
    return (await asyncio.get_running_loop().create_connection(Connection, host, port, ssl=tls))[1]


async def dial(
    host: str, port: int, tls: ssl.SSLContext | None, proxy: str | None, *, tunnel: bool = True
) -> Connection:
    """Raises OSError. With `tunnel` off, the connection ends at the proxy, which takes whole URLs."""
    async with asyncio.timeout(CONNECT_SECONDS):
        if proxy is None:
            return await _direct(host, port, tls)
        try:
            via = urlsplit(proxy)
            secure = via.scheme == "https"
            connection = await _direct(
                via.hostname or "?", via.port or (443 if secure else 80), system_trust() if secure else None
            )
        except (OSError, ValueError):
            raise ProxyError from None
        try:
            if tunnel:
                await _tunnel(connection, f"[{host}]:{port}" if ":" in host else f"{host}:{port}", proxy)
            if tls:
                secured = await asyncio.get_running_loop().start_tls(
                    connection.transport, connection, tls, server_hostname=host
                )
                assert secured
                connection.connection_made(secured)
        except BaseException:
            connection.close()
            raise
        return connection


async def _tunnel(connection: Connection, authority: str, proxy: str) -> None:
    connection.expect("CONNECT")
    connection.transport.write(
        head_bytes(f"CONNECT {authority} HTTP/1.1", Headers(Host=authority, **proxy_login(proxy)))
    )
    if await connection.head() != 200:
        raise ProxyError
