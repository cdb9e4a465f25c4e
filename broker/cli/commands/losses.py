"""Accepting the loss of stored messages."""

from broker.cli.commands.membership import change_node
from broker.cli.framework import command
from broker.cli.session import Session


@command()
def accept_message_loss(session: Session) -> None:
    """Accept what missing or damaged store files have cost. It also works while the node is down."""
    session.banner(f"Accepting the loss of stored messages on node {session.node} ...")
    change_node(session, "accept_message_loss")
