"""The HTTP API. Each module of endpoints registers them as it is imported."""

from broker.management.api import accounts, clients, cluster, health, messages, policies, topology  # noqa: F401
from broker.management.api.routes import dispatch

__all__ = ["dispatch"]
