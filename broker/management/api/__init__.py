"""The HTTP API. Each module of endpoints registers them as it is imported."""

from broker.management.api import (  # noqa: F401
    accounts,
    bindings,
    clients,
    definitions,
    exchanges,
    findings,
    health,
    messages,
    nodes,
    overview,
    policies,
    queues,
    replicas,
)
from broker.management.api.routes import dispatch

__all__ = ["dispatch"]
