"""SASL mechanisms: who a client is."""

from typing import Final

from broker.amqp import tables
from broker.amqp.errors import AmqpError, CommandInvalid
from broker.config.settings import Settings
from broker.definitions.catalog import Catalog
from broker.definitions.passwords import is_password_of
from broker.front.transport import Transport, distinguished_name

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
        name, password = _credentials(mechanism, response)
        if not is_password_of(catalog.users.get(name), password):
            raise LoginFailed(f"user '{name}' - invalid credentials")
    if name in settings.loopback_users and not transport.peer.is_loopback:
        raise LoginFailed(f"user '{name}' can only connect via localhost")
    return name


def _credentials(mechanism: str, response: bytes) -> tuple[str, bytes]:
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
    if not (certificate := transport.certificate):
        raise LoginFailed("it has no verified client certificate")
    subject = certificate.get("subject", ())
    if settings.ssl_cert_login_from == "distinguished_name":
        return distinguished_name(subject)
    if settings.ssl_cert_login_from == "common_name":
        return ",".join(value for part in subject for name, value in part if name == "commonName")
    kind = _ALTERNATIVE_NAME_KINDS.get(settings.ssl_cert_login_san_type)
    names: list[str] = [value for name, value in certificate.get("subjectAltName", ()) if name == kind]
    if settings.ssl_cert_login_san_index >= len(names):
        raise LoginFailed("its certificate has no such subject alternative name")
    return names[settings.ssl_cert_login_san_index]
