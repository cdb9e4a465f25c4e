"""SASL mechanisms: who a client is."""

from broker.access import logins
from broker.access.logins import LoginFailed
from broker.access.principal import Principal
from broker.amqp import tables
from broker.amqp.errors import AmqpError, CommandInvalid
from broker.config.settings import GUEST, Settings
from broker.definitions.catalog import Catalog
from broker.protocols.transports import Transport


def offered_mechanisms(settings: Settings, transport: Transport) -> list[str]:
    return [name for name in settings.auth_mechanisms if name != "EXTERNAL" or transport.tls]


def authenticate(
    catalog: Catalog, settings: Settings, transport: Transport, mechanism: str, response: bytes
) -> Principal:
    if mechanism not in offered_mechanisms(settings, transport):
        raise CommandInvalid(f"invalid authentication mechanism '{mechanism}'")
    if mechanism == "EXTERNAL":
        who = logins.by_certificate(
            catalog, settings, transport.tls.ssl if transport.tls else None, transport.certificate
        )
    else:
        who = logins.by_password(catalog, *_credentials(settings, mechanism, response))
    logins.refuse_if_remote(settings, who, is_local=transport.peer.is_loopback)
    return who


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
