"""What a user may do in a vhost. The answer always comes from the catalog as it is now."""

from typing import Literal

from broker.amqp.errors import AccessRefused, resource
from broker.definitions import patterns
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import Exchange

Right = Literal["configure", "write", "read"]


def _allows(pattern: str, name: str) -> bool:
    return pattern == ".*" or (pattern != "" and patterns.matches(pattern, name))


def require(vhost: VhostCatalog, user: str, right: Right, kind: str, name: str) -> None:
    if kind == "exchange" and not name:
        name = "amq.default"
    permission = vhost.permissions.get(user)
    if not permission or not _allows(getattr(permission, right), name):
        raise AccessRefused(f"{right} access to {resource(kind, name, vhost.name)} refused for user '{user}'")


def require_any(vhost: VhostCatalog, user: str, kind: str, name: str) -> None:
    """For a passive declare, which tells that something exists and how full it is."""
    permission = vhost.permissions.get(user)
    if not permission or not (_allows(permission.read, name) or _allows(permission.write, name)):
        require(vhost, user, "configure", kind, name)


def require_topic(vhost: VhostCatalog, user: str, right: Right, exchange: Exchange, key: str) -> None:
    permission = vhost.topic_permissions.get((user, exchange.name))
    if not permission or exchange.type != "topic":
        return
    pattern: str = getattr(permission, right)
    pattern = pattern.replace("{username}", patterns.escape(user))
    if not _allows(pattern.replace("{vhost}", patterns.escape(vhost.name)), key):
        raise AccessRefused(f"{right} access to topic '{key}' in {exchange} refused for user '{user}'")
