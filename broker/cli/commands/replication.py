"""Replicated queues, and rolling upgrades."""

from typing import Final

import click

from broker.amqp.errors import NotFound
from broker.cli.commands.lifecycle import wait_until
from broker.cli.framework import BOTH, command
from broker.cli.output import show_message, show_rows, show_value
from broker.cli.session import Exit, Failure, Session

AWAIT_NODES_S: Final = 300.0
AWAIT_QUORUM_S: Final = 120.0
NAMED_MAX: Final = 20


@command(*BOTH, also=["quorum_status"], exits={NotFound: Exit.DATA})
@click.argument("queue")
def list_replicas(session: Session, queue: str) -> None:
    """Show where a queue's replicas are, and which are behind."""
    session.banner(f"Listing replicas of queue '{queue}' in vhost '{session.vhost}' ...")
    rows = session.call("list_replicas", vhost=session.vhost, name=queue)
    show_rows(session, rows, ["node", "role", "status", "messages_behind"])


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
def sync_queue(session: Session, queue: str) -> None:
    """Let a queue's replicas catch up, and wait until those that run are in sync."""
    session.banner(f"Synchronising queue '{queue}' in vhost '{session.vhost}' ...")
    session.call("sync_queue", vhost=session.vhost, name=queue)


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
def cancel_sync_queue(session: Session, queue: str) -> None:
    """Keep a queue's replicas from catching up, until sync_queue."""
    session.banner(f"Stopping synchronising queue '{queue}' in vhost '{session.vhost}' ...")
    session.call("cancel_sync_queue", vhost=session.vhost, name=queue)


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
def force_promote_queue(session: Session, queue: str) -> None:
    """Let a stalled queue go on from this node's replica. What that replica lacks is lost for good."""
    session.banner(
        f"Promoting the replica of queue '{queue}' in vhost '{session.vhost}' on {session.node} ..."
    )
    if not session.call("force_promote_queue", vhost=session.vhost, name=queue):
        session.warn("the replica was not in sync: confirmed messages may be lost, and others may come again")


@command()
@click.argument("kind", type=click.Choice(["all", "classic", "quorum", "stream"]), default="all")
@click.option("--vhost-pattern", default=".*", help="Only in the vhosts that match.")
@click.option("--queue-pattern", default=".*", help="Only the queues that match.")
def rebalance(session: Session, kind: str, **chosen: str) -> None:
    """Spread the leaders of replicated queues evenly over the running nodes."""
    session.banner(f"Re-balancing leaders of {kind} replicated queues ...")
    show_rows(session, session.call("rebalance", type=kind, **chosen), ["node", "leaders"])


@command()
def post_upgrade(session: Session) -> None:
    """Rebalance every replicated queue, after the last node of a rolling upgrade."""
    session.banner("Executing post upgrade tasks: re-balancing leaders ...")
    show_rows(session, session.call("rebalance"), ["node", "leaders"])


@command()
def drain(session: Session) -> None:
    """Close the node's AMQP ports and clients, and hand its queues' leaderships to other nodes."""
    session.banner(f"Will put node {session.node} into maintenance mode. It will no longer serve clients!")
    counts = session.call("drain")
    lines = [f"Queues handed over: {counts['moved']}. With no other replica in sync: {counts['kept']}."]
    show_value(session, {"result": "ok", **counts}, *(lines if any(counts.values()) else []))


@command()
def revive(session: Session) -> None:
    """Serve clients again, after drain."""
    session.banner(f"Will put node {session.node} back into regular operating mode.")
    session.call("revive")


@command()
@click.argument("count", type=click.IntRange(1))
def await_online_nodes(session: Session, count: int) -> None:
    """Wait until at least this many nodes of the cluster run."""
    session.banner(f"Will wait for at least {count} nodes to join the cluster of {session.node}.")
    try:
        wait_until(
            session, "await_online_nodes", lambda: session.call("count_online_nodes") >= count, AWAIT_NODES_S
        )
    except Failure as failure:
        if failure.code != Exit.TIMEOUT:
            raise
        raise Failure(
            Exit.SOFTWARE, f"timed out while waiting: fewer than {count} nodes are running"
        ) from None


def _critical(session: Session) -> str:
    names = [row["readable_name"] for row in session.call("list_quorum_critical")]
    more = [f"{len(names) - NAMED_MAX} more"] if len(names) > NAMED_MAX else []
    return ", ".join(names[:NAMED_MAX] + more)


@command(also=["await_online_synchronized_mirror"])
def await_online_quorum_plus_one(session: Session) -> None:
    """Wait until this node can stop without stalling a replicated queue or the cluster."""
    session.banner(f"Will wait until node {session.node} can be stopped safely ...")
    try:
        wait_until(session, "await_online_quorum_plus_one", lambda: not _critical(session), AWAIT_QUORUM_S)
    except Failure as failure:
        if failure.code != Exit.TIMEOUT:
            raise
        session.timeout_s = None
        raise Failure(Exit.TIMEOUT, f"{failure}; these still need the node: {_critical(session)}") from None


@command(*BOTH, also=["check_if_node_is_mirror_sync_critical"])
def check_if_node_is_quorum_critical(session: Session) -> None:
    """Fail if stopping this node would stall a replicated queue or the cluster."""
    session.banner(f"Checking if node {session.node} is critical for any replicated queue ...")
    if critical := _critical(session):
        raise Failure(Exit.UNAVAILABLE, f"these would stall if {session.node} stopped: {critical}")
    show_message(session, f"Nothing replicated would stall if {session.node} stopped")
