"""Finds the nodes that an operator names."""

from typing import TYPE_CHECKING

from broker.amqp.errors import PreconditionFailed
from broker.node.application import Application

if TYPE_CHECKING:
    from broker.cluster.calls import Caller


def node_id(app: Application, name: str) -> str:
    """Of a node that can hold queues. The host may be left out if it is this node's. "" on a single node."""
    own = app.environment.node_name
    wanted = name if "@" in name else f"{name}@{own.partition('@')[2]}"
    for node, known in app.mode.node_names().items():
        if known == wanted:
            return node
    raise PreconditionFailed(f"{wanted} is not a member of the cluster that can hold queues")


def other_node(app: Application, name: str) -> "Caller | None":
    """None if it is this one."""
    node = node_id(app, name)
    if not app.member or node == app.member.node_id:
        return None
    if caller := app.member.links.callers().get(node):
        return caller
    raise PreconditionFailed(f"Node {name} could not be contacted")
