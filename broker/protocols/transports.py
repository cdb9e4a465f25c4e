"""What may lie between a socket and its protocol: a PROXY protocol header, and then TLS."""

import functools
import ipaddress
import socket
import ssl
import struct
from typing import Any, Final, NamedTuple

from broker.config.certificates import Certificate
from broker.native.client import ScannedSocket
from broker.process.tls_session import TlsSession
from broker.reports import TlsReport

_V2_SIGNATURE: Final = b"\r\n\r\n\0\r\nQUIT\n"
_V2_ADDRESSES: Final = {1: struct.Struct(">4s4sHH"), 2: struct.Struct(">16s16sHH")}
_V1_SIZE_MAX: Final = 107


class Address(NamedTuple):
    host: str
    port: int

    @classmethod
    def of(cls, host: str | bytes, port: int, *_: object) -> "Address":
        ip = ipaddress.ip_address(host)
        if not 0 <= port < 2**16:
            raise ValueError
        return cls(str(getattr(ip, "ipv4_mapped", None) or ip), port)

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_loopback(self) -> bool:
        return ipaddress.ip_address(self.host).is_loopback


class TransportError(Exception):
    pass


class Transport:
    def __init__(self, peer: Address, local: Address, tls: ssl.SSLContext | None, proxied: bool) -> None:
        self.peer, self.local = peer, local
        self.is_filtered = proxied or tls is not None
        self.tls = TlsSession(tls, server=True) if tls else None
        self._proxy_header = b"" if proxied else None

    @classmethod
    def of(cls, accepted: socket.socket, tls: ssl.SSLContext | None, proxied: bool) -> "Transport":
        return cls(Address.of(*accepted.getpeername()), Address.of(*accepted.getsockname()), tls, proxied)

    def receive(self, client: ScannedSocket, data: bytes) -> None:
        """Raises TransportError."""
        if self._proxy_header is not None:
            self._proxy_header += data
            try:
                size = self._read_proxy_header(self._proxy_header)
            except (ValueError, struct.error) as error:
                raise TransportError("proxy_protocol is on, and this is no PROXY header") from error
            if not size:
                return None
            data, self._proxy_header = self._proxy_header[size:], None
            client.set_filtered(self.tls is not None)
        try:
            return client.feed(self.tls.receive(client, data) if self.tls else data)
        except ssl.SSLError as error:
            raise TransportError(f"TLS failed: {error}") from error

    def send(self, client: ScannedSocket, data: bytes) -> None:
        if self.tls:
            self.tls.send(client, data)

    def say_goodbye(self, client: ScannedSocket) -> None:
        if self.tls:
            self.tls.say_goodbye(client)

    @property
    def is_secured(self) -> bool:
        return self.tls is not None and self.tls.is_secured

    def _read_proxy_header(self, data: bytes) -> int:
        """Returns its size, or 0 if more must come."""
        if _V2_SIGNATURE.startswith(data[:12]):
            size = 16 + int.from_bytes(data[14:16])
            if len(data) < size:
                return 0
            if data[12] not in (0x20, 0x21):
                raise ValueError
            # The other command is for the proxy's own connections, such as health checks.
            if data[12] == 0x21:
                if not (layout := _V2_ADDRESSES.get(data[13] >> 4)):
                    raise ValueError
                source, destination, source_port, port = layout.unpack_from(data[16:size])
                self.peer, self.local = Address.of(source, source_port), Address.of(destination, port)
            return size
        line, ended, _ = data.partition(b"\r\n")
        if not b"PROXY ".startswith(line[:6]) or len(line) > _V1_SIZE_MAX:
            raise ValueError
        if ended and not line.startswith(b"PROXY UNKNOWN"):
            _, _, source, destination, source_port, port = line.decode().split(" ")
            self.peer, self.local = Address.of(source, int(source_port)), Address.of(destination, int(port))
        return len(line) + 2 if ended else 0

    @property
    def certificate(self) -> Certificate | None:
        """The client's. One is asked for only where it is verified."""
        der = self.tls.ssl.getpeercert(binary_form=True) if self.tls and self.is_secured else None
        try:
            return Certificate(der) if der else None
        except ValueError:
            return None

    def tls_report(self) -> TlsReport | None:
        if not (self.tls and self.is_secured):
            return None
        protocol, suite = (self.tls.ssl.version() or "").lower(), (self.tls.ssl.cipher() or [""])[0]
        key_exchange, mac = _suites(self.tls.ssl.context).get(suite, ("", ""))
        return TlsReport(protocol, suite, key_exchange, mac, *_description(self.certificate))


@functools.lru_cache(maxsize=8)
def _suites(context: ssl.SSLContext) -> dict[str, tuple[str, str]]:
    """Each one's key exchange and hash, in RabbitMQ's words: "ecdhe_rsa" or "any", "sha256" or "aead"."""

    def key_exchange(suite: Any) -> str:
        exchange, signature = suite["kea"].removeprefix("kx-"), suite["auth"].removeprefix("auth-")
        return str(exchange if exchange == signature else f"{exchange}_{signature}")

    return {one["name"]: (key_exchange(one), one["digest"] or "aead") for one in context.get_ciphers()}


def _description(certificate: Certificate | None) -> tuple[str, str, str]:
    if not certificate:
        return "", "", ""
    try:
        validity = " - ".join(f"{end:%Y-%m-%dT%H:%M:%SZ}" for end in certificate.validity)
        return certificate.subject, certificate.issuer, validity
    except ValueError:
        return "", "", ""
