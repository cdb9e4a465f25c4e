"""Queues, exchanges, bindings and clients."""

import ipaddress
import struct
from collections.abc import Callable
from typing import Any, Final

import click

from broker.amqp.errors import NotFound
from broker.cli.framework import BOTH, chosen_columns, command
from broker.cli.output import Row, show_message, show_rows
from broker.cli.session import Exit, Failure, Session
from broker.config.errors import quoted

LISTING_TIMEOUT_S: Final = 60.0
# The default columns, and the others.
QUEUE_COLUMNS: Final = (
    "name messages",
    "durable auto_delete arguments policy operator_policy effective_policy_definition pid owner_pid "
    "exclusive messages_ready messages_unacknowledged messages_ready_ram messages_unacknowledged_ram "
    "messages_ram message_bytes message_bytes_ready message_bytes_unacknowledged consumers "
    "consumer_utilisation consumer_capacity memory state type node worker "
    "exclusive_consumer_pid exclusive_consumer_tag leader members online "
    "slave_pids synchronised_slave_pids in_sync minimum_in_sync failures_survivable "
    "head_message_timestamp message_bytes_persistent message_bytes_ram messages_persistent "
    "disk_reads disk_writes",
)
EXCHANGE_COLUMNS: Final = ("name type", "durable auto_delete internal arguments policy")
BINDING_COLUMNS: Final = (
    "source_name source_kind destination_name destination_kind routing_key arguments",
    "",
)
CONNECTION_COLUMNS: Final = (
    "user peer_host peer_port state",
    "pid name port host ssl ssl_protocol ssl_cipher peer_cert_subject peer_cert_issuer channels "
    "protocol auth_mechanism vhost timeout frame_max channel_max client_properties recv_oct recv_cnt "
    "send_oct send_cnt send_pend connected_at node worker user_provided_name "
    "peer_cert_validity ssl_hash ssl_key_exchange container_id",  # The last is AMQP 1.0's, and stays blank.
)
CHANNEL_COLUMNS: Final = (
    "pid user consumer_count messages_unacknowledged",
    "connection name number vhost transactional confirm messages_uncommitted acks_uncommitted "
    "messages_unconfirmed prefetch_count global_prefetch_count state",
)
CONSUMER_COLUMNS: Final = (
    "queue_name channel_pid consumer_tag ack_required prefetch_count active arguments",
    "activity_status exclusive",
)


def with_columns(known: tuple[str, str]) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Takes the columns as arguments, and names them in the command's help."""

    def decorate(function: Callable[..., None]) -> Callable[..., None]:
        default, others = (", ".join(names.split()) for names in known)
        function.__doc__ = f"{function.__doc__}\n\nColumns: {default}." + f" On request: {others}." * bool(
            others
        )
        return click.argument("columns", nargs=-1)(function)

    return decorate


def _rows_in_vhost(session: Session, listing: str) -> list[Row]:
    try:
        return list(session.call(listing, vhost=session.vhost, typed=True))
    except NotFound as error:  # RabbitMQ lists nothing, and succeeds.
        session.warn(error.reason)
        return []


@command(*BOTH)
@with_columns(QUEUE_COLUMNS)
@click.option("--online", is_flag=True, help="Only queues that are running.")
@click.option("--offline", is_flag=True, help="Only queues that are not.")
@click.option("--local", is_flag=True, help="Only queues on this node.")
def list_queues(session: Session, columns: tuple[str, ...], online: bool, offline: bool, local: bool) -> None:
    """List a vhost's queues."""
    chosen = chosen_columns(columns, *QUEUE_COLUMNS)
    session.timeout_s = session.timeout_s or LISTING_TIMEOUT_S
    # Scripts skip the banner by counting its lines.
    session.banner(
        f"Timeout: {session.timeout_s} seconds ...", f"Listing queues for vhost {session.vhost} ..."
    )
    rows = [
        row
        for row in _rows_in_vhost(session, "list_queues")
        if (online == offline or online == (row["state"] != "down"))
        and (not local or row["node"] == session.node)
    ]
    if any(column.startswith("exclusive_consumer") for column in chosen):
        consumers = {
            one["queue_name"]: one for one in _rows_in_vhost(session, "list_consumers") if one["exclusive"]
        }
        for row in rows:
            if one := consumers.get(row["name"]):
                row.update(
                    exclusive_consumer_pid=one["channel_pid"], exclusive_consumer_tag=one["consumer_tag"]
                )
    show_rows(session, rows, chosen)


@command(*BOTH)
@with_columns(EXCHANGE_COLUMNS)
def list_exchanges(session: Session, columns: tuple[str, ...]) -> None:
    """List a vhost's exchanges."""
    chosen = chosen_columns(columns, *EXCHANGE_COLUMNS)
    session.banner(f"Listing exchanges for vhost {session.vhost} ...")
    show_rows(session, _rows_in_vhost(session, "list_exchanges"), chosen)


@command(*BOTH)
@with_columns(BINDING_COLUMNS)
def list_bindings(session: Session, columns: tuple[str, ...]) -> None:
    """List a vhost's bindings."""
    chosen = chosen_columns(columns, *BINDING_COLUMNS)
    session.banner(f"Listing bindings for vhost {session.vhost}...")
    rows = _rows_in_vhost(session, "list_bindings")
    for row in rows:
        row.update(source_name=row["source"], source_kind="exchange")
        row.update(destination_name=row["destination"], destination_kind=row["destination_type"])
    show_rows(session, rows, chosen)


@command(*BOTH)
@with_columns(CONNECTION_COLUMNS)
def list_connections(session: Session, columns: tuple[str, ...]) -> None:
    """List the connections of all vhosts."""
    chosen = chosen_columns(columns, *CONNECTION_COLUMNS)
    session.banner("Listing connections ...")
    rows = [row | {"protocol": [0, 9, 1]} for row in session.call("list_connections", typed=True)]
    if session.formatter == "json":
        rows = [row | {end: _address_parts(row[end]) for end in ("host", "peer_host")} for row in rows]
    show_rows(session, rows, chosen)


def _address_parts(host: str) -> list[int] | str:
    """RabbitMQ's JSON has an address as its numbers, and a host name as text."""
    try:
        packed = ipaddress.ip_address(host).packed
    except ValueError:
        return host
    return list(packed if len(packed) == 4 else struct.unpack(">8H", packed))


@command(*BOTH)
@with_columns(CHANNEL_COLUMNS)
def list_channels(session: Session, columns: tuple[str, ...]) -> None:
    """List the channels of all vhosts."""
    chosen = chosen_columns(columns, *CHANNEL_COLUMNS)
    session.banner("Listing channels ...")
    show_rows(session, session.call("list_channels"), chosen)


@command(*BOTH)
@with_columns(CONSUMER_COLUMNS)
def list_consumers(session: Session, columns: tuple[str, ...]) -> None:
    """List a vhost's consumers."""
    chosen = chosen_columns(columns, *CONSUMER_COLUMNS)
    session.banner(f"Listing consumers in vhost {session.vhost} ...")
    show_rows(session, _rows_in_vhost(session, "list_consumers"), chosen)


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
def purge_queue(session: Session, queue: str) -> None:
    """Remove a queue's messages, except those that await an acknowledgement."""
    session.banner(f"Purging queue '{queue}' in vhost '{session.vhost}' ...")
    session.call("purge_queue", vhost=session.vhost, name=queue)


@command(exits={NotFound: Exit.USAGE})
@click.argument("queue")
@click.option("-e", "--if-empty", is_flag=True, help="Refuse if it has ready messages.")
@click.option("-u", "--if-unused", is_flag=True, help="Refuse if it has consumers.")
@click.option("--force", is_flag=True, hidden=True, expose_value=False)
def delete_queue(session: Session, queue: str, **conditions: bool) -> None:
    """Delete a queue and its messages."""
    session.banner(f"Deleting queue '{queue}' on vhost '{session.vhost}' ...")
    count = session.call("delete_queue", vhost=session.vhost, name=queue, **conditions)
    text = f"Queue was successfully deleted with {count} ready messages"
    show_message(session, text, value=text)


@command(exits={NotFound: Exit.OK})
@click.argument("pid")
@click.argument("explanation")
def close_connection(session: Session, pid: str, explanation: str) -> None:
    """Close the connection that list_connections shows with this pid or name."""
    session.banner(f"Closing connection {pid}, reason: {explanation}...")
    if not (pid.startswith("<") or " -> " in pid):
        raise Failure(Exit.UNAVAILABLE, f"{quoted(pid)} is not a pid or a name that list_connections shows")
    session.call("close_connection", name=pid, reason=explanation)


def _close(session: Session, **chosen: Any) -> None:
    count = session.call("close_connections", **chosen)
    text = f"Closed {count} connections"
    show_message(session, text, value=text)


@command(exits={NotFound: Exit.OK})
@click.argument("explanation")
@click.option("--global", "everywhere", is_flag=True, help="In every vhost.")
@click.option("--limit", type=click.IntRange(0), help="Close at most this many.")
@click.option("--per-connection-delay", "delay_ms", type=click.IntRange(0), help="Milliseconds between two.")
def close_all_connections(
    session: Session, explanation: str, everywhere: bool, limit: int | None, delay_ms: int | None
) -> None:
    """Close a vhost's connections."""
    where = "on node " + session.node if everywhere else "in vhost " + session.vhost
    session.banner(f"Closing all connections {where}, reason: {explanation}...")
    pace = {"delay_ms": delay_ms} if delay_ms else {}
    _close(
        session, reason=explanation, vhost=None if everywhere else session.vhost, limit=limit or None, **pace
    )


@command()
@click.argument("user")
@click.argument("explanation")
def close_all_user_connections(session: Session, user: str, explanation: str) -> None:
    """Close a user's connections."""
    session.banner(f"Closing connections of user {user}, reason: {explanation}...")
    _close(session, reason=explanation, user=user)
