"""Joining, leaving and recovering a cluster."""

from typing import Any, Final

import click

from broker.cli.framework import DIAGNOSTICS, Exits, command
from broker.cli.output import show_boxed, show_message, show_value
from broker.cli.session import Exit, Failure, NodeDown, Session
from broker.cluster.errors import ClusterError, NoMajority

EXITS: Final[Exits] = {ClusterError: Exit.SOFTWARE, NoMajority: Exit.UNAVAILABLE}


def change_node(session: Session, operation: str, *, also_when_down: bool = True, **arguments: Any) -> None:
    """A node that cannot start is the one that needs these commands, so most do without its process."""
    try:
        outcome = session.call(operation, **arguments)
    except NodeDown as down:
        if not (also_when_down and down.is_absent):
            raise
        from broker.cli import offline

        if (outcome := offline.perform(session.node, operation, arguments)) is None:
            raise
    for note in outcome["notes"]:
        session.say(note) if session.is_plain else session.warn(note)
    for warning in outcome["warnings"]:
        session.warn(warning)


@command(also=["cluster"], exits=EXITS)
@click.argument("target", metavar="NODE[:PORT]")
@click.option("--ram/--disc", help="A ram node keeps no copy of the definitions, and does not vote.")
def join_cluster(session: Session, target: str, ram: bool) -> None:
    """Join the cluster of NODE, and set this node's own data aside. A running node restarts."""
    session.banner(f"Clustering node {session.node} with {target}")
    arguments = {"target": target, "node_type": "ram" if ram else "disc"}
    if not session.call("ping")["running"]:
        return change_node(session, "join_cluster", also_when_down=False, **arguments)
    # No client is disconnected for a misspelt name, or for a script that is run again.
    other = Session(
        target, timeout_s=session.timeout_s, longnames=session.longnames, erlang_cookie=session.erlang_cookie
    )
    if other.node == session.node:
        raise Failure(Exit.SOFTWARE, "a node cannot join itself")
    theirs = other.call("cluster_status")
    if "etcd" in session.call("cluster_status"):
        if session.node not in theirs["running_nodes"]:
            raise Failure(
                Exit.SOFTWARE, f"{session.node} is in another cluster; run 'leveretctl reset' first"
            )
        return show_message(session, "The node is already a member of this cluster")
    session.call("stop_app")
    try:
        change_node(session, "join_cluster", also_when_down=False, **arguments)
    finally:
        session.call("start_app")


@command(exits=EXITS)
def reset(session: Session) -> None:
    """Leave the cluster, and erase every definition and message. It needs stop_app first."""
    session.banner(f"Resetting node {session.node} ...")
    change_node(session, "reset")


@command(exits=EXITS)
def force_reset(session: Session) -> None:
    """Erase every definition and message without telling the cluster. It needs stop_app first."""
    session.banner(f"Forcefully resetting node {session.node} ...")
    change_node(session, "reset", force=True)


@command(exits=EXITS)
@click.argument("node_type", type=click.Choice(["disc", "disk", "ram"]))
def change_cluster_node_type(session: Session, node_type: str) -> None:
    """Make this node a disc node, which votes, or a ram node. It needs stop_app first."""
    node_type = node_type.replace("disk", "disc")
    session.banner(f"Turning {session.node} into a {node_type} node")
    # A vote that is taken for a node that is down would be missed at once.
    change_node(session, "change_cluster_node_type", also_when_down=node_type == "ram", node_type=node_type)


@command(exits=EXITS)
@click.argument("target", metavar="NODE")
@click.option("--offline", is_flag=True, help="Without a majority: recover by force from this stopped node.")
def forget_cluster_node(session: Session, target: str, offline: bool) -> None:
    """Remove a stopped node from the cluster, with the queues that only it holds."""
    session.banner(f"Removing node {target} from the cluster")
    change_node(session, "forget_cluster_node", also_when_down=offline, target=target, offline=offline)


@command(exits=EXITS)
def force_boot(session: Session) -> None:
    """Let the next start go on without a majority, or with an etcd restored from an older backup."""
    session.banner(f"Marking node {session.node} for a forced boot ...")
    change_node(session, "force_boot")


@command(exits=EXITS)
@click.argument("target", metavar="NODE[:PORT]")
def update_cluster_nodes(session: Session, target: str) -> None:
    """Learn the members from NODE, or come back after a forced recovery. It needs stop_app first."""
    session.banner(f"Will seed {session.node} from {target} on next start")
    change_node(session, "update_cluster_nodes", target=target)


@command(exits=EXITS)
@click.argument("names", nargs=-1, required=True, metavar="OLD NEW [OLD NEW]...")
def rename_cluster_node(session: Session, names: tuple[str, ...]) -> None:
    """Rename this node and its data directory, and end its process. It needs stop_app first."""
    if len(names) % 2:
        raise click.UsageError("give an old and a new name for each node")
    pairs = list(zip(names[::2], names[1::2], strict=True))
    session.banner("Renaming cluster nodes: " + ", ".join(f"{old} -> {new}" for old, new in pairs))
    change_node(session, "rename_cluster_node", names=pairs)


@command(DIAGNOSTICS)
def discover_peers(session: Session) -> None:
    """List the nodes that the configuration names for forming a cluster."""
    session.banner("Discovering peers nodes ...")
    peers = session.call("discover_peers")
    show_value(session, peers, *(peers or ["No peers discovered"]))


@command(DIAGNOSTICS)
def metadata_store_status(session: Session) -> None:
    """Show which nodes vote on the definitions, and which of them leads."""
    session.banner(f"Status of metadata store on node {session.node} ...")
    status = session.call("cluster_status")
    alone = {"voters": [session.node], "answering": [session.node], "leader": session.node, "outside": []}
    etcd = status.get("etcd", alone)
    if etcd["outside"]:
        raise Failure(
            Exit.UNAVAILABLE, f"the definitions are in an outside etcd: {', '.join(etcd['outside'])}"
        )
    states = dict.fromkeys(etcd["answering"], "follower") | {etcd["leader"]: "leader"}
    rows = [
        {"Node Name": name, "Raft State": states.get(name, "noproc"), "Membership": "voter"}
        for name in etcd["voters"]
    ]
    show_boxed(session, rows, ("Node Name", "Raft State", "Membership"))


def consensus_sections(status: dict[str, Any]) -> dict[str, list[str]]:
    """The parts of `cluster_status` that only a cluster has."""
    if not (etcd := status.get("etcd")):
        return {}
    lines = [f"Majority: {'yes' if etcd['has_majority'] else 'NO'}"]
    if etcd["outside"]:
        lines.append(f"Outside etcd: {', '.join(etcd['outside'])}")
    else:
        lines.append(f"Further failures it can survive: {etcd['failures_survivable']}")
    for name in etcd["voters"]:
        is_silent = etcd["has_majority"] and name not in etcd["answering"]
        lines.append(
            f"Voter: {name}{' (witness)' * (name in status['witnesses'])}{', not answering' * is_silent}"
        )
    stalled = [
        one.get("what", "queue").capitalize() + " '{name}' in vhost '{vhost}': {reason}".format_map(one)
        for one in status["stalled_queues"]
    ]
    found = {"etcd": lines, "Stalled Queues": stalled if etcd["has_majority"] else ["(unknown)"]}
    return found | ({"Nodes That Run Apart": status["strays"]} if status.get("strays") else {})
