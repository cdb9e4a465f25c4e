"""What `message_interceptors.incoming.*` adds to each message that is published."""

from broker.amqp.properties import Properties
from broker.config.settings import Settings
from broker.front.context import FrontContext
from broker.native.batch import IMMEDIATE, Batch


def are_configured(settings: Settings) -> bool:
    return settings.timestamp_overwrites is not None or settings.routing_node_overwrites is not None


def intercept(context: FrontContext, messages: Batch, count: int) -> None:
    """The first `count`, before they are routed."""
    settings, now_ms = context.settings, context.scheduler.unix_ms
    stamps = {
        "timestamp_in_ms": (settings.timestamp_overwrites, now_ms),
        "x-routed-by": (settings.routing_node_overwrites, context.node_name),
    }
    defaults = {name: value for name, (overwrites, value) in stamps.items() if overwrites is not None}
    forced = {name: value for name, (overwrites, value) in stamps.items() if overwrites}
    before = after = b""
    for position in range(count):
        envelope = messages.envelope(position)
        if envelope.properties != before:
            before, properties = envelope.properties, Properties(envelope.properties)
            properties.set_headers({**defaults, **properties.headers(), **forced})
            if settings.timestamp_overwrites:
                properties.values["timestamp"] = now_ms // 1000
            elif settings.timestamp_overwrites is not None:
                properties.values.setdefault("timestamp", now_ms // 1000)
            after = properties.encode()
        messages.rewrite(position, envelope.exchange, envelope.key, after, envelope.flags & IMMEDIATE)
