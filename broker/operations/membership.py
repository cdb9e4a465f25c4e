"""Joining, leaving and recovering a cluster, and its status.

A single node loads this module with the others, so it imports the cluster's code only where it is used.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.definitions import node_rules
from broker.operations import node as node_operations
from broker.operations.policies import get_cluster_name
from broker.operations.protocol import Failed
from broker.operations.table import Row, node_operation

if TYPE_CHECKING:
    from broker.cluster.seat import Seat
    from broker.node.supervisor import Supervisor

_TWO_NODES = (
    "Two nodes give a second copy, not automatic failover: while {} is down, definitions cannot change and "
    "replicated queues cannot change leaders. A third disc node, or a witness, cures that"
)
_LEFT_BEHIND = (
    "The other nodes must stay stopped until 'leveretctl update_cluster_nodes' has brought each back. "
    "Recent changes, and messages that only they hold, may be lost"
)


@contextlib.asynccontextmanager
async def _as_member(node: "Supervisor") -> AsyncIterator["Seat"]:
    async with node.clustering.command() as seat:
        await node.clustering.finish_step()
        if not seat.recorded:
            raise Failed(f"{node.environment.node_name} is not in a cluster")
        yield seat


def _require_permitted(node: "Supervisor", node_type: str) -> None:
    if node_type == "ram":
        node_rules.require_permitted(node.loaded.settings, "ram_node_type")


@node_operation
async def open_link_port(node: "Supervisor") -> int:
    """For a node on this host that wants to join."""
    return await node.clustering.open_link_port()


@node_operation
async def join_cluster(node: "Supervisor", *, target: str, node_type: Literal["disc", "ram"] = "disc") -> Row:
    from broker.cluster import joining
    from broker.node import formation

    _require_permitted(node, node_type)
    clustering = node.clustering
    with clustering.joining():
        async with clustering.command() as seat:
            await clustering.finish_step()
            await seat.prove(create_cookie=not seat.recorded)
            found = await formation.locate(seat, target)
            if seat.recorded:
                theirs = (await joining.describe(seat, found)).membership
                if not theirs or theirs.cluster_id != seat.membership.cluster_id:
                    raise Failed(f"{seat.node.name} is in another cluster; run 'leveretctl reset' first")
                await seat.connect()
                await seat.confirm()
                return {"notes": ["The node is already a member of this cluster"], "warnings": []}
            await clustering.open_link_port()
            await joining.join(seat, found, node_type)
            clustering.keep_up()
            notes = [f"Its earlier definitions and messages are in {seat.aside}"] * seat.aside.exists()
            return {"notes": notes + _vote_notes(seat), "warnings": _frailties(seat)}


def _vote_notes(seat: "Seat") -> list[str]:
    is_spare = seat.node.type == "disc" and not (seat.node.voter or seat.membership.outside_etcd)
    return ["The cluster has five voters, so this node is a spare: it votes once one leaves"] * is_spare


def _frailties(seat: "Seat") -> list[str]:
    voters = [one.name for one in seat.membership.nodes if one.voter]
    if len(voters) not in (1, 2):
        return []
    if len(seat.membership.nodes) == 2:
        return [_TWO_NODES.format(voters[0] if len(voters) == 1 else "either")]
    return [
        f"The cluster cannot lose {' or '.join(sorted(voters))}; with three disc nodes it could lose any one"
    ]


@node_operation
async def reset(node: "Supervisor", *, force: bool = False) -> Row:
    """With `force`, the cluster is not told."""
    if not node.has_membership:
        await node.reset()
        return {"notes": [], "warnings": []}
    from broker.cluster import leaving

    async with node.clustering.command() as seat:
        if seat.recorded and seat.recorded.step in ("founding", "forcing", "rejoining") and not force:
            await node.clustering.finish_step()
        if seat.recorded and not force:
            return {"notes": await leaving.reset(seat), "warnings": []}
        others = seat.recorded.others if seat.recorded else ()
        await leaving.erase(seat)
    advice = (
        f"Its cluster still lists it: run 'leveretctl forget_cluster_node {node.environment.node_name}' there"
    )
    return {"notes": [], "warnings": [advice] * bool(others)}


@node_operation
async def change_cluster_node_type(node: "Supervisor", *, node_type: Literal["disc", "ram"]) -> Row:
    from broker.cluster import voting

    _require_permitted(node, node_type)
    async with _as_member(node) as seat:
        await voting.change_type(seat, node_type)
        return {"notes": _vote_notes(seat), "warnings": _frailties(seat)}


@node_operation
async def forget_cluster_node(node: "Supervisor", *, target: str, offline: bool = False) -> Row:
    from broker.cluster import leaving, recovery
    from broker.node import formation

    if not offline:
        if not (seat := node.seat):
            raise Failed(f"{node.environment.node_name} is not in a cluster")
        async with node.clustering.beside_application():
            lost = await leaving.forget(seat, formation.full_name(seat, target)[0])
            return {"notes": lost, "warnings": _frailties(seat)}
    was_forcing = bool((recorded := node.clustering.seat.recorded) and recorded.step == "forcing")
    async with _as_member(node) as seat:
        name = formation.full_name(seat, target)[0]
        is_forced = was_forcing or await recovery.force_without(seat, name)
        lost = await leaving.forget(seat, name)
        return {"notes": lost, "warnings": [_LEFT_BEHIND] * bool(is_forced and seat.membership.others)}


@node_operation
async def force_boot(node: "Supervisor") -> Row:
    """A start that is already waiting heeds it too."""
    if node.application:
        node.require_stopped()
    if not node.has_membership:
        return {"notes": ["A single node waits for no other"], "warnings": []}
    from broker.cluster import recovery

    seat = node.clustering.seat
    if not recovery.mark_for_force(seat):
        return {
            "notes": ["Its next start copies its messages to set-aside/, and goes on with the older etcd"],
            "warnings": ["Changes since etcd's backup are lost, and so are the queues declared since"],
        }
    wait_s = seat.settings.force_boot_wait / 1000
    return {
        "notes": [f"Its start goes on alone if no majority forms within {wait_s:g} s"],
        "warnings": [_LEFT_BEHIND],
    }


@node_operation
async def update_cluster_nodes(node: "Supervisor", *, target: str) -> Row:
    from broker.cluster import recovery
    from broker.node import formation

    async with _as_member(node) as seat:
        was_behind = await recovery.update_nodes(seat, await formation.locate(seat, target))
        note = f"It had missed a forced recovery. Its etcd data and messages are in {seat.aside}"
        return {"notes": [note] * was_behind, "warnings": []}


@node_operation
async def rename_cluster_node(node: "Supervisor", *, names: list[tuple[str, str]]) -> Row:
    """The node exits, since its sockets and files have the old name. Each node renames only itself."""
    from broker.node import renaming

    async with node.clustering.command() as seat:
        await node.clustering.finish_step()
        if not (name := await renaming.rename(seat, names)):
            return {"notes": ["This node keeps its name, and learns the others' by itself"], "warnings": []}
        node.ask_to_exit()
    return {"notes": [f"It has stopped. Start it with RABBITMQ_NODENAME={name}"], "warnings": []}


@node_operation
async def describe_node(node: "Supervisor") -> Row:
    """This node's part of `cluster_status`."""
    return {
        "versions": {
            "rabbitmq_name": PRODUCT,
            "rabbitmq_version": RABBITMQ_VERSION,
            "product_version": VERSION,
        },
        "name": node.environment.node_name,
        "generation": node.seat and node.seat.membership.generation,
        "cluster_name": node.application and await get_cluster_name(node.application),
        "is_running": node.is_running,
        "cores": len(os.sched_getaffinity(0)),
        "listeners": await node_operations.list_listeners(node.application) if node.application else [],
    }


@node_operation
async def cluster_status(node: "Supervisor") -> Row:
    """A member answers also when it is stopped or has no majority: that is when it is needed most."""
    if seat := node.seat:
        from broker.node import cluster_report

        return await cluster_report.report(node, seat)
    with node.while_running() as application:
        return await node_operations.single_node_status(application)
