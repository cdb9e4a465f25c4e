"""What `message_interceptors.incoming.*` adds to each message that is published."""

from broker.amqp import tables
from broker.config.settings import Settings
from broker.front.context import FrontContext
from broker.native.batch import Batch
from broker.native.intercepting import add_properties


def are_configured(settings: Settings) -> bool:
    return settings.timestamp_overwrites is not None or settings.routing_node_overwrites is not None


def intercept(context: FrontContext, messages: Batch, count: int) -> None:
    """The first `count`, before they are routed."""
    settings, now_ms = context.settings, context.scheduler.unix_ms
    stamps = {
        "timestamp_in_ms": (settings.timestamp_overwrites, now_ms),
        "x-routed-by": (settings.routing_node_overwrites, context.node_name),
    }
    defaults = {name: value for name, (overwrites, value) in stamps.items() if overwrites is False}
    forced = {name: value for name, (overwrites, value) in stamps.items() if overwrites}
    timestamp = None if settings.timestamp_overwrites is None else now_ms // 1000
    add_properties(
        messages,
        count,
        tables.encode(defaults),
        tables.encode(forced),
        timestamp,
        bool(settings.timestamp_overwrites),
    )
