"""Someone who has logged in, with their rights."""

import abc
from collections.abc import Sequence
from typing import Literal

from broker.amqp.errors import AccessRefused, resource
from broker.definitions import patterns
from broker.definitions.catalog import Catalog, VhostCatalog
from broker.definitions.records import Exchange

Right = Literal["configure", "write", "read"]


class Principal(abc.ABC):
    """A source of logins gives the answers. The refusals are the same for all."""

    __slots__ = ("name",)

    def __init__(self, name: str) -> None:
        self.name = name

    @property
    @abc.abstractmethod
    def rights_id(self) -> str:
        """Those with the same one get the same answers, and so share remembered routes."""

    @property
    @abc.abstractmethod
    def tags(self) -> Sequence[str]: ...

    @abc.abstractmethod
    def may_enter(self, vhost: VhostCatalog) -> bool: ...

    @abc.abstractmethod
    def may(self, vhost: VhostCatalog, right: Right, name: str) -> bool: ...

    @abc.abstractmethod
    def may_use_topic(self, vhost: VhostCatalog, right: Right, exchange: str, key: str) -> bool: ...

    @abc.abstractmethod
    def limits_topics(self, vhost: VhostCatalog, exchange: str) -> bool:
        """If not, every key may be written, and one remembered route serves many keys."""

    def require(self, vhost: VhostCatalog, right: Right, kind: str, name: str) -> None:
        if kind == "exchange" and not name:
            name = "amq.default"
        if not self.may(vhost, right, name):
            raise AccessRefused(
                f"{right} access to {resource(kind, name, vhost.name)} refused for user '{self.name}'"
            )

    def require_topic(self, vhost: VhostCatalog, right: Right, exchange: Exchange, key: str) -> None:
        if exchange.type == "topic" and not self.may_use_topic(vhost, right, exchange.name, key):
            raise AccessRefused(
                f"{right} access to topic '{key}' in {exchange} refused for user '{self.name}'"
            )


class StoredUser(Principal):
    """A user of the definitions. Each answer comes from the catalog as it is now."""

    __slots__ = ("_catalog",)

    def __init__(self, catalog: Catalog, name: str) -> None:
        super().__init__(name)
        self._catalog = catalog

    @property
    def rights_id(self) -> str:
        return self.name

    @property
    def tags(self) -> Sequence[str]:
        user = self._catalog.users.get(self.name)
        return user.tags if user else ()

    def may_enter(self, vhost: VhostCatalog) -> bool:
        return self.name in vhost.permissions

    def may(self, vhost: VhostCatalog, right: Right, name: str) -> bool:
        permission = vhost.permissions.get(self.name)
        return permission is not None and _allows(getattr(permission, right), name)

    def may_use_topic(self, vhost: VhostCatalog, right: Right, exchange: str, key: str) -> bool:
        if not (permission := vhost.topic_permissions.get((self.name, exchange))):
            return True
        pattern: str = getattr(permission, right).replace("{username}", patterns.escape(self.name))
        return _allows(pattern.replace("{vhost}", patterns.escape(vhost.name)), key)

    def limits_topics(self, vhost: VhostCatalog, exchange: str) -> bool:
        permission = vhost.topic_permissions.get((self.name, exchange))
        return permission is not None and permission.write != ".*"


def _allows(pattern: str, name: str) -> bool:
    return pattern == ".*" or (pattern != "" and patterns.matches(pattern, name))
