"""Joining, leaving and recovering a cluster, and its status.

A single node loads this module with the others, so it imports the cluster's code only where it is used.
"""

import contextlib
import os
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal

from broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.calls.operations import Failed
from broker.definitions import node_rules
from broker.operations import node as node_operations
from broker.operations.policies import get_cluster_name
from broker.operations.table import Row, node_operation

if TYPE_CHECKING:
    from broker.cluster.membership.local_member import LocalMember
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
async def _as_member(node: "Supervisor") -> AsyncIterator["LocalMember"]:
    async with node.clustering.command() as local:
        await node.clustering.finish_step()
        if not local.recorded:
            raise Failed(f"{node.environment.node_name} is not in a cluster")
        yield local


def _require_permitted(node: "Supervisor", node_type: str) -> None:
    if node_type == "ram":
        node_rules.require_permitted(node.loaded.settings, "ram_node_type")


@node_operation
async def open_link_port(node: "Supervisor") -> int:
    """For a node on this host that wants to join."""
    return await node.clustering.open_link_port()


@node_operation
async def join_cluster(node: "Supervisor", *, target: str, node_type: Literal["disc", "ram"] = "disc") -> Row:
    from broker.cluster.membership import joining, returning
    from broker.node import formation

    _require_permitted(node, node_type)
    clustering = node.clustering
    with clustering.joining():
        async with clustering.command() as local:
            await clustering.finish_step()
            await local.prove(create_cookie=not local.recorded)
            found = await formation.locate(local, target)
            if local.recorded:
                theirs = (await joining.describe(local, found)).membership
                if not theirs or theirs.cluster_id != local.membership.cluster_id:
                    raise Failed(f"{local.node.name} is in another cluster; run 'leveretctl reset' first")
                await local.connect()
                await local.confirm()
                return {"notes": ["The node is already a member of this cluster"], "warnings": []}
            await clustering.open_link_port()
            notes = await returning.join(local, found, node_type)
            clustering.keep_up()
            notes += [f"Its earlier definitions and messages are in {local.aside}"] * local.aside.exists()
            return {"notes": notes + _vote_notes(local), "warnings": _frailties(local)}


def _vote_notes(local: "LocalMember") -> list[str]:
    is_spare = local.node.type == "disc" and not (local.node.voter or local.membership.outside_etcd)
    return ["The cluster has five voters, so this node is a spare: it votes once one leaves"] * is_spare


def _frailties(local: "LocalMember") -> list[str]:
    voters = [one.name for one in local.membership.nodes if one.voter]
    if len(voters) not in (1, 2):
        return []
    if len(local.membership.nodes) == 2:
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
    from broker.cluster.membership import leaving

    async with node.clustering.command() as local:
        if (
            local.recorded
            and local.recorded.step in ("founding", "forcing", "rejoining", "abandoning")
            and not force
        ):
            await node.clustering.finish_step()
        if local.recorded and not force:
            return {"notes": await leaving.reset(local), "warnings": []}
        others = local.recorded.others if local.recorded else ()
        await leaving.erase(local)
    advice = (
        f"Its cluster still lists it: run 'leveretctl forget_cluster_node {node.environment.node_name}' there"
    )
    return {"notes": [], "warnings": [advice] * bool(others)}


@node_operation
async def change_cluster_node_type(node: "Supervisor", *, node_type: Literal["disc", "ram"]) -> Row:
    from broker.cluster.membership import voting

    _require_permitted(node, node_type)
    async with _as_member(node) as local:
        await voting.change_type(local, node_type)
        return {"notes": _vote_notes(local), "warnings": _frailties(local)}


@node_operation
async def forget_cluster_node(node: "Supervisor", *, target: str, offline: bool = False) -> Row:
    from broker.cluster.membership import leaving, recovery
    from broker.node import formation

    if not offline:
        if not (local := node.local):
            raise Failed(f"{node.environment.node_name} is not in a cluster")
        async with node.clustering.beside_application():
            lost = await leaving.forget(local, formation.full_name(local, target)[0])
            return {"notes": lost, "warnings": _frailties(local)}
    was_forcing = bool((recorded := node.clustering.local.recorded) and recorded.step == "forcing")
    async with _as_member(node) as local:
        name = formation.full_name(local, target)[0]
        is_forced = was_forcing or await recovery.force_without(local, name)
        lost = await leaving.forget(local, name)
        return {"notes": lost, "warnings": [_LEFT_BEHIND] * bool(is_forced and local.membership.others)}


@node_operation
async def force_boot(node: "Supervisor") -> Row:
    """A start that is already waiting heeds it too."""
    if node.application:
        node.require_stopped()
    if not node.has_membership:
        return {"notes": ["A single node waits for no other"], "warnings": []}
    from broker.cluster.membership import recovery

    local = node.clustering.local
    if not recovery.mark_for_force(local):
        return {
            "notes": ["Its next start copies its messages to set-aside/, and goes on with the older etcd"],
            "warnings": ["Changes since etcd's backup are lost, and so are the queues declared since"],
        }
    wait_s = local.settings.force_boot_wait / 1000
    return {
        "notes": [f"Its start goes on alone if no majority forms within {wait_s:g} s"],
        "warnings": [_LEFT_BEHIND],
    }


@node_operation
async def update_cluster_nodes(node: "Supervisor", *, target: str) -> Row:
    from broker.cluster.membership import recovery
    from broker.node import formation

    async with _as_member(node) as local:
        was_behind = await recovery.update_nodes(local, await formation.locate(local, target))
        note = f"It had missed a forced recovery. Its etcd data and messages are in {local.aside}"
        return {"notes": [note] * was_behind, "warnings": []}


@node_operation
async def rename_cluster_node(node: "Supervisor", *, names: list[tuple[str, str]]) -> Row:
    """The node exits, since its sockets and files have the old name. Each node renames only itself."""
    from broker.node import renaming

    async with node.clustering.command() as local:
        await node.clustering.finish_step()
        if not (name := await renaming.rename(local, names)):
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
        "generation": node.local and node.local.membership.generation,
        "cluster_name": node.application and await get_cluster_name(node.application),
        "is_running": node.is_running,
        "cores": len(os.sched_getaffinity(0)),
        "listeners": await node_operations.list_listeners(node.application) if node.application else [],
    }


@node_operation
async def cluster_status(node: "Supervisor") -> Row:
    """A member answers also when it is stopped or has no majority: that is when it is needed most."""
    if local := node.local:
        from broker.node import cluster_report

        problems = [f"{problem}. {remedy}" for _, problem, remedy in node.clustering.describe_strays()]
        return await cluster_report.report(node, local) | {"strays": problems}
    with node.while_running() as application:
        return await node_operations.single_node_status(application)
