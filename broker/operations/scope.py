"""Which vhosts a listing covers."""

from broker.definitions.catalog import VhostCatalog
from broker.node.application import Application


def vhosts_named(app: Application, name: str | None) -> list[VhostCatalog]:
    catalog = app.registry.catalog
    return list(catalog.vhosts.values()) if name is None else [catalog.vhost(name)]
