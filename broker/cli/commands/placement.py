"""Choosing the nodes that hold a quorum queue's replicas."""

import click

from broker.amqp.errors import NotFound
from broker.cli.commands.replication import chosen_queue, exchange_option
from broker.cli.framework import QUEUES, command
from broker.cli.output import Row, show_rows
from broker.cli.session import Exit, Failure, Session

_errors_only_option = click.option("--errors-only", is_flag=True, help="List only the queues that failed.")
_membership_option = click.option(
    "--membership",
    type=click.Choice(["promotable", "voter"]),
    default="promotable",
    help="With voter, wait until the new replica is in sync.",
)


def _require_member(session: Session, node: str, code: Exit) -> None:
    """RabbitMQ lets a removal from a stranger pass, so that it can follow forget_cluster_node."""
    name = node if "@" in node else f"{node}@{session.node.partition('@')[2]}"
    status = session.call("cluster_status")
    if name not in (*status["disk_nodes"], *status["ram_nodes"]):
        raise Failure(code, f"node {name} is not a member of the cluster")


def _show_outcomes(session: Session, rows: list[Row], errors_only: bool) -> None:
    failed = [row | {"result": f"error: {row['result']}"} for row in rows if row["result"] != "ok"]
    done = [row for row in rows if row["result"] == "ok" and not errors_only]
    show_rows(session, done + failed, ("vhost", "name", "size", "result"))


@command(QUEUES, exits={NotFound: Exit.DATA})
@click.argument("queue")
@click.argument("node")
@exchange_option
@_membership_option
def add_member(session: Session, queue: str, node: str, exchange: bool, membership: str) -> None:
    """Give a quorum queue a replica on a node."""
    session.banner(f"Adding a replica for queue {queue} on node {node}...")
    _require_member(session, node, Exit.USAGE)
    session.call("add_replica", node=node, **chosen_queue(session, queue, exchange))
    if membership == "voter":
        session.call("sync_queue", **chosen_queue(session, queue, exchange))


@command(QUEUES, exits={NotFound: Exit.DATA})
@click.argument("queue")
@click.argument("node")
@exchange_option
def delete_member(session: Session, queue: str, node: str, exchange: bool) -> None:
    """Take a quorum queue's replica off a node. It goes once the others are in sync."""
    session.banner(f"Removing a replica of queue {queue} on node {node}...")
    _require_member(session, node, Exit.OK)
    session.call("delete_replica", node=node, **chosen_queue(session, queue, exchange))


@command(QUEUES)
@click.argument("node")
@click.argument("strategy", type=click.Choice(["all", "even"]))
@click.option("--vhost-pattern", default=".*", help="Only in the vhosts that match.")
@click.option("--queue-pattern", default=".*", help="Only the queues that match.")
@_membership_option
@_errors_only_option
def grow(
    session: Session, node: str, strategy: str, membership: str, errors_only: bool, **chosen: str
) -> None:
    """Give a node a replica of all quorum queues, or of those with an even number of replicas."""
    session.banner(f"Growing {strategy} quorum queues on {node}...")
    _require_member(session, node, Exit.USAGE)
    rows = session.call("grow", node=node, strategy=strategy, **chosen)
    for row in rows if membership == "voter" else ():
        session.call("sync_queue", **{key: row[key] for key in ("vhost", "name", "exchange") if key in row})
    _show_outcomes(session, rows, errors_only)


@command(QUEUES)
@click.argument("node")
@_errors_only_option
def shrink(session: Session, node: str, errors_only: bool) -> None:
    """Take the replicas of all quorum queues off a node. A queue's last one stays, and is listed."""
    session.banner(f"Shrinking quorum queues on {node}...")
    _require_member(session, node, Exit.OK)
    _show_outcomes(session, session.call("shrink", node=node), errors_only)
