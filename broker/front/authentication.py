"""SASL mechanisms: who a client is."""

from typing import Any, Final

from broker.amqp import tables
from broker.amqp.errors import AmqpError, CommandInvalid
from broker.config.settings import GUEST, Settings
from broker.definitions.catalog import Catalog
from broker.definitions.passwords import is_password_of
from broker.front.transport import Transport

_ALTERNATIVE_NAME_KINDS: Final = {"dns": "DNS", "ip": "IP Address", "email": "email", "uri": "URI"}


class LoginFailed(Exception):
    """Its text is for the log. The client is told no reason."""


def offered_mechanisms(settings: Settings, transport: Transport) -> list[str]:
    return [name for name in settings.auth_mechanisms if name != "EXTERNAL" or transport.tls]


def authenticate(
    catalog: Catalog, settings: Settings, transport: Transport, mechanism: str, response: bytes
) -> str:
    """Returns the user's name."""
    if mechanism not in offered_mechanisms(settings, transport):
        raise CommandInvalid(f"invalid authentication mechanism '{mechanism}'")
    if mechanism == "EXTERNAL":
        name = _certified_name(settings, transport)
        if name not in catalog.users:
            raise LoginFailed(f"there is no user '{name}'")
    else:
        name, password = _credentials(settings, mechanism, response)
        if not is_password_of(catalog.users.get(name), password):
            raise LoginFailed(f"user '{name}' - invalid credentials")
    if name in settings.loopback_users and not transport.peer.is_loopback:
        raise LoginFailed(f"user '{name}' can only connect via localhost")
    return name


def _credentials(settings: Settings, mechanism: str, response: bytes) -> tuple[str, bytes]:
    if mechanism == "ANONYMOUS":
        return settings.anonymous_login_user, (settings.anonymous_login_pass or GUEST).encode()
    try:
        if mechanism == "PLAIN":
            _, name, password = response.split(b"\0", 2)
            return tables.to_text(name), password
        if mechanism == "AMQPLAIN":
            fields = tables.decode_arguments(response)
            name, password = (_string(fields[key]) for key in ("LOGIN", "PASSWORD"))
            return tables.to_text(name), password
    except (ValueError, KeyError, AmqpError):
        raise LoginFailed("its response is malformed") from None
    raise LoginFailed("the mechanism is not supported")


def _string(field: tables.Field) -> bytes:
    if field.type not in "Sx":
        raise ValueError
    return bytes(field.encoded[5:])


def _certified_name(settings: Settings, transport: Transport) -> str:
    if not (transport.tls and (certificate := transport.certificate)):
        raise LoginFailed("it has no verified client certificate")
    try:
        if settings.ssl_cert_login_from == "distinguished_name":
            return certificate.subject
        if settings.ssl_cert_login_from == "common_name":
            return ",".join(certificate.common_names)
        if kind := _ALTERNATIVE_NAME_KINDS.get(settings.ssl_cert_login_san_type):
            listed: Any = (transport.tls.getpeercert() or {}).get("subjectAltName", ())
            names: list[str | None] = [value for name, value in listed if name == kind]
        else:
            names = certificate.other_names
    except ValueError:
        raise LoginFailed("the names in its certificate are malformed") from None
    if not (name := next(iter(names[settings.ssl_cert_login_san_index :]), None)):
        raise LoginFailed("its certificate has no such subject alternative name")
    return name
