"""The sidecar's own certificate authority."""

import datetime
import ipaddress
import ssl
import tempfile
import time
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat, load_pem_private_key
from cryptography.x509.oid import ExtendedKeyUsageOID

from reach_sidecar.events import new_id
from reach_sidecar.lru import Lru
from reach_sidecar.state import StateFolder, publish

CA_DAYS = 3650
LEAF_DAYS = 30


def _pem(key: ec.EllipticCurvePrivateKey, certificate: x509.Certificate) -> bytes:
    return key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()) + certificate.public_bytes(Encoding.PEM)


def _certificate(name: str, key: ec.EllipticCurvePrivateKey, days: int) -> tuple[x509.Name, x509.CertificateBuilder]:
    subject = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, name)])
    now = datetime.datetime.now(datetime.UTC)
    builder = x509.CertificateBuilder(
        subject_name=subject,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - datetime.timedelta(days=1),
        not_valid_after=now + datetime.timedelta(days=days),
    )
    return subject, builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), False)


def _new_authority() -> bytes:
    key = ec.generate_private_key(ec.SECP256R1())
    subject, builder = _certificate(f"Agent-Reach sidecar {new_id(32)}", key, CA_DAYS)
    signs_certificates_only = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
    builder = builder.issuer_name(subject).add_extension(x509.BasicConstraints(ca=True, path_length=0), True)
    return _pem(key, builder.add_extension(signs_certificates_only, True).sign(key, hashes.SHA256()))


class Authority:
    def __init__(self, state: StateFolder) -> None:
        self._folder = state.path
        pem = state.secret("ca.key", _new_authority)
        key = load_pem_private_key(pem, None)
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._key, self._certificate = key, x509.load_pem_x509_certificate(pem)
        self.file: Path = publish(state.path / "ca.crt", self._certificate.public_bytes(Encoding.PEM))
        self._contexts: Lru[tuple[str, int], ssl.SSLContext] = Lru(256)

    def context_for(self, host: str) -> ssl.SSLContext:
        key = (host, int(time.time() // 86400))
        return self._contexts.get(key) or self._contexts.put(key, self._mint(host))

    def _mint(self, host: str) -> ssl.SSLContext:
        try:
            name: x509.GeneralName = x509.IPAddress(ipaddress.ip_address(host))
        except ValueError:
            name = x509.DNSName(host)
        key = ec.generate_private_key(ec.SECP256R1())
        leaf = (
            _certificate(host[:64], key, LEAF_DAYS)[1]
            .issuer_name(self._certificate.subject)
            .add_extension(x509.SubjectAlternativeName([name]), False)
            .add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), False)
            .add_extension(x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key()), False)
            .sign(self._key, hashes.SHA256())
        )
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        with tempfile.NamedTemporaryFile(dir=self._folder) as file:  # The ssl module loads keys only from files.
            file.write(_pem(key, leaf))
            file.flush()
            context.load_cert_chain(file.name)
        return context
