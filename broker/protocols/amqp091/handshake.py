"""What the broker offers in a handshake, and the terms that come of a client's answers."""

import platform
from typing import Any, Final

from msgspec.structs import replace
from pamqp import commands

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.amqp import methods, tables
from broker.amqp.errors import NotAllowed
from broker.config.settings import FRAME_SIZE_MAX, Settings
from broker.front.context import FrontContext
from broker.protocols.amqp091.sasl import offered_mechanisms
from broker.protocols.connection import Terms
from broker.protocols.transports import Transport

FRAME_SIZE_MIN: Final = 4096
FRAME_SIZE_BEFORE_TUNING: Final = 131_072
CHANNEL_NUMBER_MAX: Final = 65_535
# 0-9-1 and 0-9, as RabbitMQ takes them.
PROTOCOL_HEADERS: Final = (methods.PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")
_CAPABILITIES: Final = (
    *("publisher_confirms", "exchange_exchange_bindings", "basic.nack", "consumer_cancel_notify"),
    *("connection.blocked", "consumer_priorities", "authentication_failure_close"),
    *("per_consumer_qos", "direct_reply_to"),
)
LIVE_PREFETCH: Final = "live_prefetch"  # A capability that no client names itself.
_PLATFORM: Final = f"Python {platform.python_version()}"


def greeting(context: FrontContext, transport: Transport) -> dict[str, Any]:
    """The fields of connection.start."""
    return {
        "version_minor": 9,
        "server_properties": {
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "cluster_name": context.cluster_name,
            "platform": _PLATFORM,
            "product": PRODUCT,
            # Clients, such as NServiceBus, refuse a version that they take for an old RabbitMQ.
            "version": RABBITMQ_VERSION,
            "product_version": VERSION,
            **context.settings.server_properties,
        },
        "mechanisms": " ".join(offered_mechanisms(context.settings, transport)),
        "locales": "en_US",
    }


def introduced(settings: Settings, start_ok: Any) -> Terms:
    client, capabilities = tables.plain(tables.decode(start_ok.client_properties)), []
    if isinstance(claimed := client.get("capabilities"), dict):
        capabilities = [name for name in _CAPABILITIES if claimed.get(name) is True]
    # kombu reads a broker's qos rules off its product name. Of any but RabbitMQ it expects that a
    # new prefetch count holds for running consumers, and Celery's countdowns stall if it does not.
    if client.get("product") == "py-amqp" and settings.server_properties.get("product") != "RabbitMQ":
        capabilities.append(LIVE_PREFETCH)
    return Terms(start_ok.mechanism, start_ok.client_properties, tuple(capabilities))


def offer(settings: Settings) -> dict[str, Any]:
    """The fields of connection.tune."""
    return {
        "channel_max": settings.channel_max,
        "frame_max": settings.frame_max,
        "heartbeat": settings.heartbeat,
    }


def _negotiate(name: str, asked: int, offered: int, lowest: int, highest: int) -> int:
    if offered and asked > offered:
        raise NotAllowed(f"negotiated {name} = {asked} is higher than the maximum allowed value ({offered})")
    if 0 < asked < lowest:
        raise NotAllowed(f"negotiated {name} = {asked} is lower than the minimum allowed value ({lowest})")
    return min(asked or offered or highest, highest)


def tuned(terms: Terms, settings: Settings, asked: commands.Connection.TuneOk) -> Terms:
    return replace(
        terms,
        frame_max=_negotiate(
            "frame_max", asked.frame_max, settings.frame_max, FRAME_SIZE_MIN, FRAME_SIZE_MAX
        ),
        channel_max=_negotiate("channel_max", asked.channel_max, settings.channel_max, 1, CHANNEL_NUMBER_MAX),
        heartbeat=asked.heartbeat,
    )
