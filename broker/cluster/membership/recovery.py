"""Forced recovery, and the way back for the nodes that it left out."""

import contextlib
import logging
import os
from typing import Final

import trio
from msgspec.structs import replace

from broker.cluster import files, keys, membership_file
from broker.cluster.errors import ClusterError, NoMajority
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.membership import joining, leaving
from broker.cluster.membership.local_member import LocalMember
from broker.cluster.membership_file import generation_number

log = logging.getLogger("leveret.cluster")

RECOVERY_PATIENCE_S: Final = 120.0
MAJORITY_PATIENCE_S: Final = 6.0  # For this node's member to start, and two elections.


def require_forcible(local: LocalMember) -> None:
    if local.membership.outside_etcd:
        raise ClusterError("this cluster lives in an outside etcd; recover that with its own tools")
    if not (local.node.voter and local.member.has_data):
        raise ClusterError(
            f"{local.node.name} has no copy of the cluster's definitions; recover from a disc node that votes"
        )


def mark_for_force(local: LocalMember) -> bool:
    """False if what the next start will override is not a lost majority, but an etcd that went back."""
    if local.history.accept():
        return False
    require_forcible(local)
    files.replace(local.force_boot_marker, b"")
    return True


async def resume_history(local: LocalMember) -> None:
    """Before the store opens: older states may make a replica follow one that lacks its messages."""
    history, store = local.history, local.data.persistent_store
    is_forced = not history.is_binding
    if is_forced and store.exists() and await local.patiently(lambda: history.went_back(local.etcd.submit)):
        aside = local.data.path / "set-aside" / local.new_aside("restore")
        kept = [*store.parent.glob(store.name + "*"), history.path]
        await trio.to_thread.run_sync(files.copy_into, aside, kept)
        log.error(
            "etcd lacks changes that this node had seen, and the node goes on without them. Its messages are "
            "copied to %s",
            aside,
        )
    await history.resume()


async def force_without(local: LocalMember, name: str) -> bool:
    """For `forget_cluster_node --offline`. False if it is the only voter already."""
    require_forcible(local)
    await local.connect()
    with contextlib.suppress(NoMajority):
        await local.confirm(MAJORITY_PATIENCE_S)
        if any(node.voter for node in local.membership.others):
            raise ClusterError(
                "a majority answers, so nothing needs force; leave out --offline on a running node"
            )
        return False
    if leaving.find(name, local.membership.nodes) == local.node:
        raise ClusterError("a node cannot forget itself")
    await force(local)
    return True


async def force(local: LocalMember) -> None:
    """Makes this node the only voter, in a new generation."""
    require_forcible(local)
    generation = membership_file.generation_after(local.membership.generation)
    local.amend(step="forcing", generation=generation, aside=local.new_aside("forced"))
    await finish_forcing(local)


async def finish_forcing(local: LocalMember) -> None:
    await local.member.stop()
    if not (copy := local.aside / "etcd").exists():
        await trio.to_thread.run_sync(files.copy_into, copy, [local.member.directory / "member"])
    credentials = await local.prove()
    # No other node may read from it until it shows the new generation.
    socket_file = local.member.start_alone(
        local.settings, local.node, credentials.ca_file, credentials.key_file
    )
    directory = os.open(socket_file.parent, os.O_PATH)  # The whole path may be too long for a socket.
    alone = Etcd([f"unix:/proc/self/fd/{directory}/{socket_file.name}"])
    try:
        await local.patiently(lambda: _begin_generation(local, alone), RECOVERY_PATIENCE_S)
    finally:
        alone.disconnect()
        os.close(directory)
        await local.member.stop()
    local.amend(step=None)
    log.warning("The cluster was recovered by force. etcd's earlier data is kept in %s", local.aside)
    await local.connect()


async def _begin_generation(local: LocalMember, alone: Etcd) -> None:
    if len(await alone.members()) > 1:
        raise Unavailable("the other members are still listed")
    found = await alone.get(keys.CLUSTER)
    if not found or (cluster := keys.decode_cluster(found.value)).cluster_id != local.membership.cluster_id:
        raise ClusterError(f"{local.member.directory} does not hold this node's cluster")
    for entry in (await alone.range(keys.LIVE)).entries:
        await alone.revoke_lease(entry.lease)
    nodes = [keys.decode_node(entry.value) for entry in (await alone.range(keys.NODES)).entries]
    local.learn(replace(node, voter=False) for node in nodes)
    for node in local.membership.nodes:
        await alone.transact([], [requests.put(keys.NODES + node.node_id, keys.encode(node))])
    cluster = replace(cluster, generation=local.membership.generation)
    await alone.transact([], [requests.put(keys.CLUSTER, keys.encode(cluster))])
    if not local.member.has_snapshot:
        raise Unavailable("etcd has not written a snapshot")


async def update_nodes(local: LocalMember, target: joining.Target) -> bool:
    """True if this node was of another generation, and has set its data aside."""
    ours, theirs = local.membership, (await joining.describe(local, target)).membership
    if not theirs or theirs.cluster_id != ours.cluster_id:
        raise ClusterError(f"{target.name} is not in this node's cluster")
    if generation_number(theirs.generation) < generation_number(ours.generation):
        raise ClusterError(f"{target.name} is the one that was left behind; run this command there")
    local.require_listed(theirs.nodes)
    if theirs.generation == ours.generation:
        local.learn(theirs.nodes)
        return False
    local.record(
        replace(
            ours,
            generation=theirs.generation,
            node=replace(ours.node, voter=False),
            others=tuple(node for node in theirs.nodes if node.node_id != ours.node_id),
            step="rejoining",
            aside=local.new_aside("generation"),
        )
    )
    await finish_rejoining(local)
    # Its vote is left to upkeep: if the node's process is down, one taken now would be missed at once.
    return True


async def finish_rejoining(local: LocalMember) -> None:
    await local.member.stop()
    await trio.to_thread.run_sync(files.move_into, local.aside, [local.member.directory])
    await joining.move_in(local)
