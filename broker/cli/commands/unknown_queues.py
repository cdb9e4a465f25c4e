"""The stored messages of queues that are not defined."""

from broker.cli.commands.membership import change_node
from broker.cli.framework import BOTH, command
from broker.cli.output import show_rows
from broker.cli.session import Session


@command(*BOTH)
def list_unknown_queues(session: Session) -> None:
    """List the queues whose messages this node keeps, though its definitions lack them."""
    session.banner(f"Listing unknown queues on node {session.node} ...")
    show_rows(session, session.call("list_unknown_queues"), ["id", "vhost", "name", "type", "messages"])


@command()
def restore_unknown_queues(session: Session) -> None:
    """Declare this node's unknown queues again, with their messages. It needs stop_app first."""
    session.banner(f"Restoring unknown queues on node {session.node} ...")
    change_node(session, "restore_unknown_queues")


@command()
def delete_unknown_queues(session: Session) -> None:
    """Delete the messages of this node's unknown queues, for good."""
    session.banner(f"Deleting the messages of unknown queues on node {session.node} ...")
    change_node(session, "delete_unknown_queues", also_when_down=False)
