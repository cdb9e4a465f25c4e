"""The firehose: copies of what a traced vhost takes and delivers, sent to amq.rabbitmq.trace."""

from collections.abc import Sequence
from typing import Any

from broker.amqp import tables
from broker.amqp.properties import Properties
from broker.definitions.accounts import TRACE_EXCHANGE
from broker.definitions.records import Queue
from broker.front.caller import Caller
from broker.front.presenting import visible_properties
from broker.front.routes import is_traced
from broker.native.batch import REDELIVERED, Batch


def trace_publish(
    client: Caller, channel: int, messages: Batch, keys: Sequence[bytes], queues: list[Queue]
) -> None:
    details = {"routing_keys": list(map(tables.to_text, keys)), "routed_queues": [q.name for q in queues]}
    _trace(client, channel, messages, 0, b"publish." + messages.envelope().exchange, details)


def trace_deliveries(client: Caller, channel: int, messages: Batch, queue: str) -> None:
    for position in range(len(messages) if is_traced(client.vhost) else 0):
        details = {"redelivered": int(bool(messages.entry(position).flags & REDELIVERED))}
        _trace(client, channel, messages, position, b"deliver." + queue.encode(), details)


def _trace(
    client: Caller, channel: int, messages: Batch, position: int, key: bytes, details: dict[str, Any]
) -> None:
    envelope, routes = messages.envelope(position), client.context.routes
    if envelope.exchange == TRACE_EXCHANGE.encode() or not is_traced(client.vhost):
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
            "connection": client.name,
            "channel": channel,
            "user": client.principal.name,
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
