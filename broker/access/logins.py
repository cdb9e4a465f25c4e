"""Turns what a client proves into a Principal."""

import ssl
from typing import Any, Final

from broker.access.principal import Principal, StoredUser
from broker.config.certificates import Certificate
from broker.config.settings import Settings
from broker.definitions.catalog import Catalog
from broker.definitions.passwords import is_password_of

_ALTERNATIVE_NAME_KINDS: Final = {"dns": "DNS", "ip": "IP Address", "email": "email", "uri": "URI"}


class LoginFailed(Exception):
    """Its text is for the log. The client is told no reason."""


def by_password(catalog: Catalog, name: str, password: bytes) -> Principal:
    if not is_password_of(catalog.users.get(name), password):
        raise LoginFailed(f"user '{name}' - invalid credentials")
    return StoredUser(catalog, name)


def by_certificate(
    catalog: Catalog, settings: Settings, tls: ssl.SSLObject | None, certificate: Certificate | None
) -> Principal:
    if (name := _certified_name(settings, tls, certificate)) not in catalog.users:
        raise LoginFailed(f"there is no user '{name}'")
    return StoredUser(catalog, name)


def refuse_if_remote(settings: Settings, who: Principal, *, is_local: bool) -> None:
    if who.name in settings.loopback_users and not is_local:
        raise LoginFailed(f"user '{who.name}' can only connect via localhost")


def _certified_name(settings: Settings, tls: ssl.SSLObject | None, certificate: Certificate | None) -> str:
    if not (tls and certificate):
        raise LoginFailed("it has no verified client certificate")
    try:
        if settings.ssl_cert_login_from == "distinguished_name":
            return certificate.subject
        if settings.ssl_cert_login_from == "common_name":
            return ",".join(certificate.common_names)
        if kind := _ALTERNATIVE_NAME_KINDS.get(settings.ssl_cert_login_san_type):
            listed: Any = (tls.getpeercert() or {}).get("subjectAltName", ())
            names: list[str | None] = [value for name, value in listed if name == kind]
        else:
            names = certificate.other_names
    except ValueError:
        raise LoginFailed("the names in its certificate are malformed") from None
    if not (name := next(iter(names[settings.ssl_cert_login_san_index :]), None)):
        raise LoginFailed("its certificate has no such subject alternative name")
    return name
