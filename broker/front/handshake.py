"""From the protocol header to connection.open-ok."""

import logging
import platform
from typing import TYPE_CHECKING, Any, Final

from pamqp import commands
from pamqp.base import Frame as Method

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.amqp import methods, tables
from broker.amqp.errors import AccessRefused, CommandInvalid, NotAllowed
from broker.config.settings import FRAME_SIZE_MAX
from broker.front.authentication import LoginFailed, authenticate, offered_mechanisms

if TYPE_CHECKING:
    from broker.front.connection import Connection

log = logging.getLogger("leveret.connection")

FRAME_SIZE_MIN: Final = 4096
FRAME_SIZE_BEFORE_TUNING: Final = 131_072
CHANNEL_NUMBER_MAX: Final = 65_535
# 0-9-1 and 0-9, as RabbitMQ takes them.
_PROTOCOL_HEADERS: Final = (methods.PROTOCOL_HEADER, b"AMQP\x01\x01\x00\x09")
_CAPABILITIES: Final = (
    *("publisher_confirms", "exchange_exchange_bindings", "basic.nack", "consumer_cancel_notify"),
    *("connection.blocked", "consumer_priorities", "authentication_failure_close"),
    *("per_consumer_qos", "direct_reply_to"),
)
_PLATFORM: Final = f"Python {platform.python_version()}"


def on_protocol_header(connection: "Connection", header: bytes) -> None:
    if header not in _PROTOCOL_HEADERS:
        log.warning("%s does not speak AMQP 0-9-1: it began with %r", connection, header)
        connection.socket.write(methods.PROTOCOL_HEADER)
        connection.hang_up()
        return
    context = connection.context
    connection.socket.set_limits(context.settings.initial_frame_max, 0)
    connection.expected = commands.Connection.StartOk
    connection.send(
        commands.Connection.Start,
        version_minor=9,
        server_properties={
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
            "cluster_name": context.cluster_name,
            "platform": _PLATFORM,
            "product": PRODUCT,
            # Clients, such as NServiceBus, refuse a version that they take for an old RabbitMQ.
            "version": RABBITMQ_VERSION,
            "product_version": VERSION,
            **context.settings.server_properties,
        },
        mechanisms=" ".join(offered_mechanisms(context.settings, connection.transport)),
        locales="en_US",
    )


async def on_method(connection: "Connection", method: Method) -> None:
    expected, connection.expected = connection.expected, None
    if type(method) is not expected:
        wanted = f"'{methods.label(expected)}'" if expected else "nothing yet"
        raise CommandInvalid(f"expected {wanted}, got '{methods.label(method)}'")
    if isinstance(method, commands.Connection.StartOk):
        _log_in(connection, method)
    elif isinstance(method, commands.Connection.TuneOk):
        _tune(connection, method)
    elif isinstance(method, commands.Connection.Open):
        await _open(connection, method.virtual_host)


def _log_in(connection: "Connection", method: Any) -> None:
    context, settings = connection.context, connection.context.settings
    connection.client_properties = method.client_properties
    client = tables.plain(tables.decode(method.client_properties))
    if isinstance(capabilities := client.get("capabilities"), dict):
        connection.capabilities = tuple(name for name in _CAPABILITIES if capabilities.get(name) is True)
    # kombu reads a broker's qos rules off its product name. Of any but RabbitMQ it expects that a
    # new prefetch count holds for running consumers, and Celery's countdowns stall if it does not.
    connection.expects_live_prefetch = (
        client.get("product") == "py-amqp" and settings.server_properties.get("product") != "RabbitMQ"
    )
    connection.mechanism = method.mechanism
    try:
        catalog = context.routes.catalog
        connection.user = authenticate(
            catalog, settings, connection.transport, method.mechanism, method.response
        )
    except LoginFailed as reason:
        context.counters.logins_failed += 1
        log.warning("%s login refused on %s: %s", method.mechanism, connection, reason)
        if not connection.can("authentication_failure_close"):
            return connection.hang_up()
        raise AccessRefused(
            f"Login was refused using authentication mechanism {method.mechanism}. "
            "For details see the broker logfile."
        ) from None
    context.counters.logins_succeeded += 1
    connection.expected = commands.Connection.TuneOk
    return connection.send(
        commands.Connection.Tune,
        channel_max=settings.channel_max,
        frame_max=settings.frame_max,
        heartbeat=settings.heartbeat,
    )


def _negotiate(name: str, asked: int, offered: int, lowest: int, highest: int) -> int:
    if offered and asked > offered:
        raise NotAllowed(f"negotiated {name} = {asked} is higher than the maximum allowed value ({offered})")
    if 0 < asked < lowest:
        raise NotAllowed(f"negotiated {name} = {asked} is lower than the minimum allowed value ({lowest})")
    return min(asked or offered or highest, highest)


def _tune(connection: "Connection", method: commands.Connection.TuneOk) -> None:
    settings = connection.context.settings
    connection.frame_max = _negotiate(
        "frame_max", method.frame_max, settings.frame_max, FRAME_SIZE_MIN, FRAME_SIZE_MAX
    )
    connection.channel_max = _negotiate(
        "channel_max", method.channel_max, settings.channel_max, 1, CHANNEL_NUMBER_MAX
    )
    connection.socket.set_limits(connection.frame_max, settings.max_message_size)
    connection.heartbeat = method.heartbeat
    connection.expected = commands.Connection.Open


async def _open(connection: "Connection", name: str) -> None:
    catalog, user = connection.context.routes.catalog, connection.user
    if not (vhost := catalog.vhosts.get(name)):
        raise NotAllowed(f"vhost {name} not found")
    if user not in vhost.permissions:
        raise NotAllowed(f"access to vhost '{name}' refused for user '{user}'")
    account = catalog.users[user]
    connection.vhost = vhost  # From here on it is counted.
    context = connection.context
    # Sockets are counted at no cost, and include every connection.
    if (limit := context.settings.connection_max) is not None and context.count_sockets() > limit:
        of_node, _ = await context.count_open()
        if of_node > limit:
            raise NotAllowed(f"connection refused: node connection limit ({limit}) is reached")
    limits = [owner.limits.get("max-connections", -1) for owner in (vhost.record, account)]
    if max(limits) >= 0:
        of_vhost, of_user, _ = await context.count_usage(name, user)
        if 0 <= limits[0] < of_vhost:
            raise NotAllowed(
                f"access to vhost '{name}' refused for user '{user}': "
                f"connection limit ({limits[0]}) is reached"
            )
        if 0 <= limits[1] < of_user:
            raise NotAllowed(
                f"connection refused for user '{user}': user connection limit ({limits[1]}) is reached"
            )
    connection.opened()
