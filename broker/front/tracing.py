"""The firehose: copies of what a traced vhost takes and delivers, sent to amq.rabbitmq.trace."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.accounts import TRACE_EXCHANGE
from broker.definitions.catalog import VhostCatalog
from broker.definitions.records import Queue
from broker.front.presenting import visible_properties
from broker.native.batch import REDELIVERED, Batch

if TYPE_CHECKING:
    from broker.front.channel import Channel
    from broker.front.context import FrontContext


class Client(NamedTuple):
    """Who published a message or received it."""

    context: "FrontContext"
    vhost: VhostCatalog
    user: str
    connection: str = "HTTP API"
    channel: int = 0

    @classmethod
    def on(cls, channel: "Channel") -> "Client":
        return cls(channel.context, channel.vhost, channel.user, channel.connection.name, channel.number)


def trace_publish(client: Client, messages: Batch, keys: Sequence[bytes], queues: list[Queue]) -> None:
    details = {"routing_keys": list(map(tables.to_text, keys)), "routed_queues": [q.name for q in queues]}
    _trace(client, messages, 0, b"publish." + messages.envelope().exchange, details)


def trace_deliveries(client: Client, messages: Batch, queue: str) -> None:
    for position in range(len(messages)):
        details = {"redelivered": int(bool(messages.entry(position).flags & REDELIVERED))}
        _trace(client, messages, position, b"deliver." + queue.encode(), details)


def _trace(client: Client, messages: Batch, position: int, key: bytes, details: dict[str, Any]) -> None:
    envelope, routes = messages.envelope(position), client.context.routes
    if envelope.exchange == TRACE_EXCHANGE.encode() or TRACE_EXCHANGE not in client.vhost.bindings_from:
        return
    original = Properties(visible_properties(envelope))
    shown = {name: tables.to_text(v) if isinstance(v, bytes) else v for name, v in original.values.items()}
    if "headers" in shown:
        shown["headers"] = original.headers()
    properties = Properties()
    properties.set_headers(
        {
            "exchange_name": tables.to_text(envelope.exchange),
            "routing_keys": [tables.to_text(envelope.key)],
            "properties": {
                name: value % 2**63 if type(value) is int else value for name, value in shown.items()
            },
            "node": client.context.node_name,
            "vhost": client.vhost.name,
            "connection": client.connection,
            "channel": client.channel,
            "user": client.user,
            **details,
        }
    )
    copy = Batch()
    try:
        copy.add(TRACE_EXCHANGE.encode(), key[:255], properties.encode(), messages.body(position))
    except ValueError:
        return  # Its headers were nested to the limit already.
    queues = routes.resolve(client.vhost.name, TRACE_EXCHANGE, copy.envelope()) or []
    # Later, because this may be called from the middle of a queue's dispatch.
    client.context.scheduler.soon(lambda: routes.send(copy, queues))
