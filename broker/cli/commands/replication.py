"""Replicated queues, and rolling upgrades."""

from typing import Final

import click

from broker.amqp.errors import NotFound
from broker.cli.commands.lifecycle import wait_until
from broker.cli.framework import BOTH, DIAGNOSTICS, QUEUES, UPGRADE, command
from broker.cli.output import Row, show_boxed, show_message, show_rows, show_value
from broker.cli.session import Exit, Failure, Session

AWAIT_NODES_S: Final = 300.0
AWAIT_QUORUM_S: Final = 120.0
NAMED_MAX: Final = 20

exchange_option = click.option("--exchange", is_flag=True, help="The name is that of a delayed exchange.")


def chosen_queue(session: Session, name: str, exchange: bool) -> Row:
    """As operations take it. An older node knows no `exchange`."""
    return {"vhost": session.vhost, "name": name} | ({"exchange": True} if exchange else {})


def _words(session: Session, name: str, exchange: bool) -> str:
    return f"{'delayed exchange' if exchange else 'queue'} '{name}' in vhost '{session.vhost}'"


@command(*BOTH, QUEUES, exits={NotFound: Exit.DATA})
@click.argument("queue")
@exchange_option
def list_replicas(session: Session, queue: str, exchange: bool) -> None:
    """Show where a queue's replicas are, and which are behind."""
    session.banner(f"Listing replicas of {_words(session, queue, exchange)} ...")
    rows = session.call("list_replicas", **chosen_queue(session, queue, exchange))
    show_rows(session, rows, ["node", "role", "status", "messages_behind"])


@command(*BOTH, QUEUES, exits={NotFound: Exit.DATA})
def list_delayed_exchanges(session: Session) -> None:
    """Show how many messages wait in each delayed exchange, where they are, and what holds them up."""
    session.banner(f"Listing delayed exchanges for vhost {session.vhost} ...")
    counts = ["messages_delayed", "messages_held_up", "messages_dropped"]
    columns = ["name", "state", *counts, "leader", "in_sync", "problem"]
    show_rows(session, session.call("list_delayed_exchanges", vhost=session.vhost), columns)


@command(DIAGNOSTICS, QUEUES, exits={NotFound: Exit.DATA})
@click.argument("queue")
@exchange_option
def quorum_status(session: Session, queue: str, exchange: bool) -> None:
    """Show a queue's replicas in the terms of Raft. One that is not in sync is promotable."""
    session.banner(f"Status of quorum queue {queue} on node {session.node} ...")
    rows = [
        {
            "Node Name": row["node"],
            "Raft State": "noproc" if row["status"].startswith("down") else row["role"],
            "Membership": "voter" if row["status"].endswith("in sync") else "promotable",
            "Messages Behind": row["messages_behind"],
        }
        for row in session.call("list_replicas", **chosen_queue(session, queue, exchange))
    ]
    show_boxed(session, rows, list(rows[0]))


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
@exchange_option
def sync_queue(session: Session, queue: str, exchange: bool) -> None:
    """Let a queue's replicas catch up, and wait until those that run are in sync."""
    session.banner(f"Synchronising {_words(session, queue, exchange)} ...")
    session.call("sync_queue", **chosen_queue(session, queue, exchange))


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
@exchange_option
def cancel_sync_queue(session: Session, queue: str, exchange: bool) -> None:
    """Keep a queue's replicas from catching up, until sync_queue."""
    session.banner(f"Stopping synchronising {_words(session, queue, exchange)} ...")
    session.call("cancel_sync_queue", **chosen_queue(session, queue, exchange))


@command(exits={NotFound: Exit.DATA})
@click.argument("queue")
@exchange_option
def force_promote_queue(session: Session, queue: str, exchange: bool) -> None:
    """Let a stalled queue go on from this node's replica. What that replica lacks is lost for good."""
    session.banner(f"Promoting the replica of {_words(session, queue, exchange)} on {session.node} ...")
    if loss := session.call("force_promote_queue", **chosen_queue(session, queue, exchange)):
        session.warn(loss)


def _show_leaders(session: Session, rows: list[Row]) -> None:
    kinds = sorted({"quorum", *(kind for row in rows for kind in row.get("by_type", ()))}, reverse=True)
    rows = [
        {"Node name": row["node"]}
        | {
            f"Number of {kind} queues": row.get("by_type", {"quorum": row["leaders"]}).get(kind, 0)
            for kind in kinds
        }
        for row in rows
    ]
    if session.formatter == "json":
        show_value(
            session, {"result": "ok", "node": session.node, "value": [list(row.items()) for row in rows]}
        )
    elif rows:
        show_boxed(session, rows, list(rows[0]))


@command(QUEUES)
@click.argument("kind", type=click.Choice(["all", "classic", "quorum", "stream"]), default="all")
@click.option("--vhost-pattern", default=".*", help="Only in the vhosts that match.")
@click.option("--queue-pattern", default=".*", help="Only the queues that match.")
def rebalance(session: Session, kind: str, **chosen: str) -> None:
    """Spread the leaders of replicated queues evenly over the running nodes."""
    session.banner(f"Re-balancing leaders of {kind} replicated queues ...")
    _show_leaders(session, session.call("rebalance", type=kind, **chosen))


@command(UPGRADE)
def post_upgrade(session: Session) -> None:
    """Rebalance every replicated queue, after the last node of a rolling upgrade."""
    session.banner("Executing post upgrade tasks: re-balancing leaders ...")
    _show_leaders(session, session.call("rebalance"))


@command(UPGRADE)
def drain(session: Session) -> None:
    """Close the node's AMQP ports and clients, and hand its queues' leaderships to other nodes."""
    session.banner(f"Will put node {session.node} into maintenance mode. It will no longer serve clients!")
    counts = session.call("drain")
    lines = [f"Queues handed over: {counts['moved']}. With no other replica in sync: {counts['kept']}."]
    show_value(
        session, {"result": "ok", "node": session.node, **counts}, *(lines if any(counts.values()) else [])
    )


@command(UPGRADE)
def revive(session: Session) -> None:
    """Serve clients again, after drain."""
    session.banner(f"Will put node {session.node} back into regular operating mode.")
    session.call("revive")


@command()
@click.argument("count", type=click.IntRange(1))
def await_online_nodes(session: Session, count: int) -> None:
    """Wait until at least this many nodes of the cluster run."""
    session.banner(f"Will wait for at least {count} nodes to join the cluster of {session.node}.")

    def are_online() -> bool:
        return not session.call("ping")["starting"] and session.call("count_online_nodes") >= count

    try:
        wait_until(session, "await_online_nodes", are_online, AWAIT_NODES_S)
    except Failure as failure:
        if failure.code != Exit.TIMEOUT:
            raise
        raise Failure(
            Exit.SOFTWARE, f"timed out while waiting: fewer than {count} nodes are running"
        ) from None


def _critical(session: Session) -> str:
    return _named(session.call("list_quorum_critical"))


def _require_none(rows: list[Row], problem: str) -> None:
    if rows:
        raise Failure(Exit.UNAVAILABLE, f"{problem}: {_named(rows)}", queues=rows)


def _named(rows: list[Row]) -> str:
    names = [row["readable_name"] for row in rows]
    more = [f"{len(names) - NAMED_MAX} more"] if len(names) > NAMED_MAX else []
    return ", ".join(names[:NAMED_MAX] + more)


@command(UPGRADE, also=["await_online_synchronized_mirror"])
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


@command(DIAGNOSTICS, QUEUES, also=["check_if_node_is_mirror_sync_critical"])
def check_if_node_is_quorum_critical(session: Session) -> None:
    """Fail if stopping this node would stall a replicated queue or the cluster."""
    session.banner(f"Checking if node {session.node} is critical for any replicated queue ...")
    _require_none(session.call("list_quorum_critical"), f"these would stall if {session.node} stopped")
    show_message(session, f"Nothing replicated would stall if {session.node} stopped")


@command(DIAGNOSTICS, QUEUES)
def check_if_new_quorum_queue_replicas_have_finished_initial_sync(session: Session) -> None:
    """Fail while one of this node's replicas is catching up."""
    session.banner(f"Checking if node {session.node} runs promotable replicas of any queues ...")
    _require_none(session.call("list_lagging_replicas"), f"these are not in sync on {session.node}")
    show_message(session, f"Node {session.node} reported no queues with promotable replicas")


@command(DIAGNOSTICS, exits={NotFound: Exit.DATA})
@click.argument("pattern")
@click.option("--across-all-vhosts", is_flag=True, help="In every vhost.")
def check_for_quorum_queues_without_an_elected_leader(
    session: Session, pattern: str, across_all_vhosts: bool
) -> None:
    """Fail if a quorum queue or delayed exchange whose name matches has no leader that can serve."""
    vhost = None if across_all_vhosts else session.vhost
    where = "across all vhosts" if across_all_vhosts else f"in vhost {vhost}"
    session.banner(f"Checking leader replicas of quorum queues matching '{pattern}' {where} ...")
    _require_none(
        session.call("list_leaderless_queues", vhost=vhost, pattern=pattern), "these have no leader"
    )
    show_message(session, f"Node {session.node} reported a responsive leader for each such queue")
