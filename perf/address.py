"""AMQP URIs."""

import ssl
from dataclasses import dataclass, field
from typing import Self
from urllib.parse import parse_qsl, unquote, urlsplit

from perf.errors import PerfError

DEFAULT_PORTS = {"amqp": 5672, "amqps": 5671}
VHOST_MAX = 127


@dataclass(frozen=True)
class Address:
    host: str
    port: int
    user: str = "guest"
    password: str = field(default="guest", repr=False)
    vhost: str = "/"
    tls: ssl.SSLContext | None = None

    @classmethod
    def parse(cls, uri: str) -> Self:
        try:
            parts = urlsplit(uri)
            port = parts.port
        except ValueError as error:
            raise PerfError(f"the URI is not valid: {error}") from error
        if parts.scheme not in DEFAULT_PORTS:
            raise PerfError("the URI must start with amqp:// or amqps://")
        if len(unquote(parts.path[1:])) > VHOST_MAX:
            raise PerfError(f"the URI's virtual host is longer than {VHOST_MAX} characters")
        return cls(
            host=parts.hostname or "localhost",
            port=DEFAULT_PORTS[parts.scheme] if port is None else port,
            user="guest" if parts.username is None else unquote(parts.username),
            password="guest" if parts.password is None else unquote(parts.password),
            vhost=unquote(parts.path[1:]) or "/",
            tls=tls_context(dict(parse_qsl(parts.query))) if parts.scheme == "amqps" else None,
        )

    def __str__(self) -> str:
        return f"{self.host}:{self.port}"


def tls_context(options: dict[str, str]) -> ssl.SSLContext:
    """The options have the names of RabbitMQ's URI query parameters."""
    try:
        context = ssl.create_default_context(cafile=options.get("cacertfile"))
        if "certfile" in options:
            context.load_cert_chain(options["certfile"], options.get("keyfile"))
    except OSError as error:
        raise PerfError(f"cannot load the URI's cacertfile, certfile or keyfile: {error}") from error
    if options.get("verify") == "verify_none":
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
