"""Client certificates, loaded again when their files change."""

import os
import ssl

from reach_sidecar import api
from reach_sidecar.api import Lru, Route, SecretError


class ClientCertificate(api.Section, frozen=True):
    cert: str
    key: str | None = None


class Certificates:
    def __init__(self) -> None:
        self._loaded: Lru[object, tuple[list[int], ssl.SSLContext]] = Lru(256)

    def context(self, files: ClientCertificate, route: Route) -> ssl.SSLContext:
        """Raises `SecretError`."""
        key = (files, route.ca_file)
        known = self._loaded.get(key)
        try:
            stamp = [os.stat(file).st_ctime_ns for file in (files.cert, files.key, route.ca_file) if file]
            if known and known[0] == stamp:
                return known[1]
            context = ssl.create_default_context(cafile=route.ca_file)
            context.load_cert_chain(files.cert, files.key, password="")
        except OSError as error:
            if known:
                return known[1]  # In mid-rotation, one file is new and the other is not.
            cause = (
                "it is not a PEM certificate with its unencrypted key"
                if isinstance(error, ssl.SSLError)
                else error.strerror
            )
            raise SecretError(f"cannot load the client certificate {files.cert}: {cause}") from None
        return self._loaded.put(key, (stamp, context))[1]
