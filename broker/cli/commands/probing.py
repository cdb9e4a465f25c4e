"""Looking into queues without changing them."""

from typing import Final

import click

from broker.amqp.errors import NotFound
from broker.cli.commands.listings import with_columns
from broker.cli.framework import QUEUES, chosen_columns, command
from broker.cli.output import show_boxed, show_rows, show_value
from broker.cli.session import Exit, Session

UNRESPONSIVE_COLUMNS: Final = ("name", "durable auto_delete arguments pid type node")


@command(QUEUES)
@click.argument("queue")
@click.argument("position", type=click.IntRange(1, 2**62))
def peek(session: Session, queue: str, position: int) -> None:
    """Show a ready message, and leave it as it is. The first is at position 1."""
    session.banner(f"Peeking at queue {queue} at position {position} on node {session.node} ...")
    message = session.call("peek_message", vhost=session.vhost, name=queue, position=position)
    if session.formatter == "json":
        show_value(session, {"result": "ok", "message": message})
    else:
        show_boxed(
            session, [{"keys": key, "values": value} for key, value in message.items()], ("keys", "values")
        )


@command(exits={NotFound: Exit.OK})
@with_columns(UNRESPONSIVE_COLUMNS)
@click.option("--local", is_flag=True, help="Only queues on this node.")
@click.option(
    "--queue-timeout", type=click.IntRange(1, 10**9), default=15, metavar="SECONDS", help="Default: 15."
)
def list_unresponsive_queues(
    session: Session, columns: tuple[str, ...], local: bool, queue_timeout: int
) -> None:
    """List a vhost's queues whose worker does not answer in time."""
    chosen = chosen_columns(columns, *UNRESPONSIVE_COLUMNS)
    session.banner(f"Listing unresponsive queues for vhost {session.vhost} ...")
    rows = session.call("list_unresponsive_queues", vhost=session.vhost, patience_s=queue_timeout)
    show_rows(session, [row for row in rows if not local or row["node"] == session.node], chosen)
