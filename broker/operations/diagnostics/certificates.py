"""The certificates that this node serves, which may not be those on its disk."""

from typing import TYPE_CHECKING

import msgspec

from broker.calls.operations import Failed
from broker.config.settings import Settings, SslOptions
from broker.node.application import Application
from broker.operations.node import list_listeners
from broker.operations.table import Row, node_operation, operation
from broker.process.served_tls import AMQP, HTTP

if TYPE_CHECKING:
    from broker.node.supervisor import Supervisor


@node_operation
async def list_certificates(node: "Supervisor") -> list[Row]:
    """A row for each TLS listener."""
    with node.while_running() as app:
        rows = []
        for listener in await list_listeners(app):
            if (key := _served_by(node.loaded.settings, listener)) and (watched := app.tls.watched.get(key)):
                row = {name: listener[name] for name in ("node", "protocol", "interface", "port")}
                row |= {
                    name: getattr(watched.options, name) for name in ("certfile", "keyfile", "cacertfile")
                }
                rows.append(
                    row
                    | {"problem": watched.problem, "certificates": msgspec.to_builtins(watched.certificates)}
                )
        return rows


def _served_by(settings: Settings, listener: Row) -> tuple[str, SslOptions] | None:
    if listener["protocol"] == "amqp/ssl":
        return AMQP, settings.ssl_options
    configured = {"https": settings.management.listeners, "https/prometheus": settings.prometheus.listeners}
    for one in configured.get(listener["protocol"], ()):
        if one.ssl_options and one.port in (0, listener["port"]):
            return HTTP, one.ssl_options
    return None


@operation
async def reload_certificates(app: Application) -> None:
    """At once, and not at the next check."""
    await app.tls.check(tell_anyway=True)
    if problems := [one.problem for one in app.tls.watched.values() if one.problem]:
        raise Failed(f"the earlier TLS files stay in use: {'; '.join(problems)}")
