"""Connections, channels and consumers."""

import trio

from broker.amqp.errors import NotFound
from broker.calls import protocol
from broker.definitions import plain
from broker.front.context import LOCAL_ID_BITS
from broker.node.application import Application
from broker.operations.across import ask_all_workers
from broker.operations.host_names import names_of
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation
from broker.reports import ChannelReport, ConnectionReport, ConsumerReport


def process_id(node: str, connection: int, channel: int = 0) -> str:
    """Scripts pass a `pid` column back, so ours has the shape of Erlang's."""
    return f"<{node}.{connection >> LOCAL_ID_BITS}.{connection % 2**LOCAL_ID_BITS}.{channel}>"


async def connection_reports(
    app: Application, vhost: str | None = None
) -> list[tuple[str, ConnectionReport]]:
    """Of the whole cluster, each with its node's name."""
    vhosts_named(app, vhost)
    answers = await ask_all_workers(app, protocol.ReportConnections())
    reports = [(node, one) for node, some in answers for one in some if vhost in (None, one.vhost)]
    if app.settings.reverse_dns_lookups:
        names = await names_of(address for _, one in reports for address in (one.host, one.peer_host))
        for _, one in reports:
            one.host, one.peer_host = names[one.host], names[one.peer_host]
    return reports


def connection_row(node: str, report: ConnectionReport, typed: bool = False) -> Row:
    properties, tls = plain.table(report.client_properties), report.tls
    return {
        "id": report.id,
        "pid": process_id(node, report.id),
        "name": report.name,
        "user_provided_name": properties.get("connection_name"),
        "node": node,
        "worker": report.worker,
        "type": "network",
        "protocol": "AMQP 0-9-1",
        "state": report.state,
        "vhost": report.vhost,
        "user": report.user,
        "user_who_performed_action": report.user,
        "auth_mechanism": report.mechanism,
        "host": report.host,
        "port": report.port,
        "peer_host": report.peer_host,
        "peer_port": report.peer_port,
        "ssl": tls is not None,
        "ssl_protocol": tls and tls.protocol,
        "ssl_cipher": tls and tls.cipher,
        "ssl_key_exchange": tls and tls.key_exchange,
        "ssl_hash": tls and tls.hash,
        "peer_cert_validity": tls and tls.peer_validity,
        "peer_cert_subject": tls and tls.peer_subject,
        "peer_cert_issuer": tls and tls.peer_issuer,
        "connected_at": report.connected_at_ms,
        "timeout": report.heartbeat,
        "frame_max": report.frame_max,
        "channel_max": report.channel_max,
        "channels": len(report.channels),
        "client_properties": plain.table(report.client_properties, typed=True) if typed else properties,
        "recv_oct": report.bytes_in,
        "recv_cnt": report.reads,
        "send_oct": report.bytes_out,
        "send_cnt": report.writes,
        "send_pend": report.send_pending,
    }


def connection_details(report: ConnectionReport) -> Row:
    return {"name": report.name, "peer_host": report.peer_host, "peer_port": report.peer_port}


def channel_row(node: str, connection: ConnectionReport, report: ChannelReport) -> Row:
    publishes, deliveries = report.publishes, report.deliveries
    return {
        "pid": process_id(node, connection.id, report.number),
        "connection": process_id(node, connection.id),
        "connection_details": connection_details(connection),
        "name": f"{connection.name} ({report.number})",
        "number": report.number,
        "node": node,
        "user": connection.user,
        "user_who_performed_action": connection.user,
        "vhost": connection.vhost,
        "state": "flow" if connection.state == "flow" else "running",
        "transactional": report.transactional,
        "confirm": report.confirm,
        "consumer_count": len(report.consumers),
        "messages_unacknowledged": report.unacknowledged,
        "messages_unconfirmed": report.unconfirmed,
        "messages_uncommitted": report.uncommitted,
        "acks_uncommitted": report.acks_uncommitted,
        "prefetch_count": report.prefetch,
        "global_prefetch_count": report.global_prefetch,
        "message_stats": {
            "publish": publishes.published,
            "confirm": publishes.confirmed,
            "return_unroutable": publishes.returned,
            "drop_unroutable": publishes.dropped,
            "deliver": deliveries.delivered,
            "deliver_no_ack": deliveries.delivered_no_ack,
            "get": deliveries.got,
            "get_no_ack": deliveries.got_no_ack,
            "deliver_get": deliveries.delivered
            + deliveries.delivered_no_ack
            + deliveries.got
            + deliveries.got_no_ack,
            "ack": deliveries.acknowledged,
            "get_empty": deliveries.got_nothing,
            "redeliver": deliveries.redelivered,
        },
    }


def consumer_row(
    node: str,
    connection: ConnectionReport,
    channel: ChannelReport,
    report: ConsumerReport,
    single_active: int | None,
    typed: bool = False,
) -> Row:
    """`single_active` is its queue's one active consumer, if the queue has such a thing."""
    active = single_active in (None, report.id)
    return {
        "vhost": connection.vhost,
        "queue_name": report.queue,
        "queue": {"name": report.queue, "vhost": connection.vhost},
        "channel_pid": process_id(node, connection.id, channel.number),
        "channel_details": {
            "name": f"{connection.name} ({channel.number})",
            "number": channel.number,
            "node": node,
            "user": connection.user,
            "connection_name": connection.name,
            "peer_host": connection.peer_host,
            "peer_port": connection.peer_port,
        },
        "consumer_tag": plain.text(report.tag),
        "ack_required": not report.no_ack,
        "exclusive": report.exclusive,
        "prefetch_count": report.prefetch,
        "consumer_timeout": report.timeout_ms,
        "active": active,
        "activity_status": "up" if single_active is None else "single_active" if active else "waiting",
        "arguments": plain.table(report.arguments, typed=typed),
        "messages_unacknowledged": report.unacknowledged,
    }


@operation
async def list_connections(app: Application, *, vhost: str | None = None, typed: bool = False) -> list[Row]:
    return [connection_row(node, one, typed) for node, one in await connection_reports(app, vhost)]


@operation
async def list_channels(app: Application, *, vhost: str | None = None) -> list[Row]:
    return [
        channel_row(node, one, channel)
        for node, one in await connection_reports(app, vhost)
        for channel in one.channels
    ]


@operation
async def list_consumers(app: Application, *, vhost: str | None = None, typed: bool = False) -> list[Row]:
    found = [
        (node, connection, channel, consumer)
        for node, connection in await connection_reports(app, vhost)
        for channel in connection.channels
        for consumer in channel.consumers
    ]
    answers = await ask_all_workers(
        app, protocol.ReportQueues(list({consumer.queue_id for *_, consumer in found}))
    )
    active = {queue.id: queue.active_consumer for _, some in answers for queue in some}
    return [
        consumer_row(node, connection, channel, one, active.get(one.queue_id), typed)
        for node, connection, channel, one in found
    ]


@operation
async def close_connection(app: Application, *, name: str, reason: str) -> None:
    """`name` is the connection's name or its pid."""
    ids = [
        one.id for node, one in await connection_reports(app) if name in (one.name, process_id(node, one.id))
    ]
    if not ids:
        raise NotFound(f"no connection '{name}'")
    await ask_all_workers(app, protocol.CloseConnections(reason, ids))


@operation
async def close_connections(
    app: Application,
    *,
    reason: str,
    vhost: str | None = None,
    user: str | None = None,
    limit: int | None = None,
    delay_ms: int = 0,
) -> int:
    """Returns how many. With neither a vhost nor a user, only this node's are closed."""
    ids = [
        one.id
        for node, one in await connection_reports(app, vhost)
        if user in (None, one.user) and (vhost or user or node == app.environment.node_name)
    ]
    batches, count = [[one] for one in ids[:limit]] if delay_ms else [ids[:limit]], 0
    for number, batch in enumerate(batches):
        await trio.sleep(delay_ms / 1000 if number else 0)
        answers = await ask_all_workers(app, protocol.CloseConnections(reason, batch))
        count += sum(closed for _, closed in answers)
    return count
