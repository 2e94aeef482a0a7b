import re
from contextlib import suppress
from typing import Self
from urllib.parse import quote

from reach_plugins.sql.statement import Dialect
from reach_sidecar.api import Secret, SecretError

SQLITE = "sqlite:///"
_PASSWORD = re.compile(r"(?<=:)\$\{[^}]+\}(?=@)|(?<=password=)\$\{[^}]+\}")


def dialect_of(url: str) -> Dialect:
    if url.startswith(("postgresql://", "postgres://")):
        return "postgresql"
    if url.startswith(SQLITE) and url != SQLITE:
        return "sqlite"
    raise ValueError("write the url as sqlite:///relative.db, sqlite:////absolute.db or postgresql://user@host/name")


class Url(Secret):
    """Where a database is. No error quotes it."""

    # None if it is all in a secret that cannot be read yet, as where a policy is only checked.
    dialect: Dialect | None = None
    _around_password: tuple[Secret, Secret, Secret] | None = None

    @classmethod
    def parse(cls, text: str) -> Self:
        url = super().parse(text)
        if found := _PASSWORD.search(text):
            url._around_password = Secret(text[: found.start()]), Secret(found[0]), Secret(text[found.end() :])
        with suppress(SecretError):
            url.dialect = dialect_of(url.text() if text.startswith("${") else text)
        return url

    def text(self) -> str:
        """As it is now. A password that is a secret of its own may hold any character. Raises `SecretError`."""
        if not self._around_password:
            return self.reveal().text
        before, password, after = (part.reveal(plain_is_secret=False).text for part in self._around_password)
        return before + quote(password, safe="") + after
