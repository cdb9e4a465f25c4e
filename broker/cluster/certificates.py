"""Mutual TLS from the cookie: every node derives the same authority, and signs its own certificate."""

import datetime
import hashlib
import ipaddress
import ssl
from collections.abc import Iterable
from pathlib import Path
from typing import Final

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from broker.cluster import files

# Changing any of these parts a node from every other.
_SALT: Final = b"leveret cluster authority 1"
_SCRYPT: Final = {"n": 2**15, "r": 8, "p": 1, "maxmem": 64 * 2**20, "dklen": 32}
_AUTHORITY: Final = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Leveret cluster")])
_NODE: Final = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, "Leveret node")])
# A wrong clock must not split a cluster, and expiry protects nothing while the cookie stays the same.
_VALID_FROM: Final = datetime.datetime(1970, 1, 2)
_VALID_UNTIL: Final = datetime.datetime(9999, 12, 31)


class Credentials:
    def __init__(self, cookie: bytes, hosts: Iterable[str], directory: Path) -> None:
        """Writes a new key and its certificate. It is slow on purpose, so call it on a thread."""
        authority = Ed25519PrivateKey.from_private_bytes(hashlib.scrypt(cookie, salt=_SALT, **_SCRYPT))
        key = Ed25519PrivateKey.generate()
        private = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        directory.mkdir(mode=0o700, exist_ok=True)
        self.ca_file = str(directory / "ca.pem")
        # etcd reads its pair for each connection. In one file, the two always match.
        self.certificate_file = self.key_file = str(directory / "node.pem")
        files.replace(Path(self.ca_file), _authority_certificate(authority))
        files.replace(Path(self.key_file), _node_certificate(authority, key, hosts) + private)
        self.client_context = self._context(ssl.PROTOCOL_TLS_CLIENT)
        self.server_context = self._context(ssl.PROTOCOL_TLS_SERVER)
        self.server_context.num_tickets = 0

    def _context(self, protocol: int) -> ssl.SSLContext:
        context = ssl.SSLContext(protocol)
        context.minimum_version = ssl.TLSVersion.TLSv1_2  # The most that etcd 3.4 speaks.
        context.check_hostname = False  # Whoever has the cookie can sign for any name.
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(self.ca_file)
        context.load_cert_chain(self.certificate_file, self.key_file)
        return context


def _certificate(subject: x509.Name, key: Ed25519PrivateKey, serial: int) -> x509.CertificateBuilder:
    return x509.CertificateBuilder(
        _AUTHORITY, subject, key.public_key(), serial, _VALID_FROM, _VALID_UNTIL
    ).add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)


def _authority_certificate(authority: Ed25519PrivateKey) -> bytes:
    usage = x509.KeyUsage(
        digital_signature=False,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        key_cert_sign=True,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )
    return (
        _certificate(_AUTHORITY, authority, 1)
        .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
        .add_extension(usage, critical=True)
        .sign(authority, None)
        .public_bytes(Encoding.PEM)
    )


def _node_certificate(authority: Ed25519PrivateKey, key: Ed25519PrivateKey, hosts: Iterable[str]) -> bytes:
    # etcd's gateway presents the server's certificate as a client.
    usages = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
    signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(authority.public_key())
    return (
        _certificate(_NODE, key, x509.random_serial_number())
        .add_extension(x509.SubjectAlternativeName(map(_general_name, hosts)), critical=False)
        .add_extension(x509.ExtendedKeyUsage(usages), critical=False)
        .add_extension(signer, critical=False)
        .sign(authority, None)
        .public_bytes(Encoding.PEM)
    )


def _general_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)
