"""Forced recovery, and the way back for the nodes that it left out."""

import contextlib
import logging
import os
from typing import Final

import trio
from msgspec.structs import replace

from broker.cluster import files, joining, keys, leaving, membership
from broker.cluster.errors import ClusterError, NoMajority
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import Unavailable
from broker.cluster.membership import generation_number
from broker.cluster.seat import Seat

log = logging.getLogger("leveret.cluster")

RECOVERY_PATIENCE_S: Final = 120.0
MAJORITY_PATIENCE_S: Final = 6.0  # For this node's member to start, and two elections.


def require_forcible(seat: Seat) -> None:
    if seat.membership.outside_etcd:
        raise ClusterError("this cluster lives in an outside etcd; recover that with its own tools")
    if not (seat.node.voter and seat.member.has_data):
        raise ClusterError(
            f"{seat.node.name} has no copy of the cluster's definitions; recover from a disc node that votes"
        )


def mark_for_force(seat: Seat) -> bool:
    """False if what the next start will override is not a lost majority, but an etcd that went back."""
    if seat.history.accept():
        return False
    require_forcible(seat)
    files.replace(seat.force_boot_marker, b"")
    return True


async def resume_history(seat: Seat) -> None:
    """Before the store opens, which drops the messages of every queue that etcd does not know."""
    history, store = seat.history, seat.data.persistent_store
    is_forced = not history.is_binding
    if is_forced and store.exists() and await seat.patiently(lambda: history.went_back(seat.etcd.submit)):
        aside = seat.data.path / "set-aside" / seat.new_aside("restore")
        kept = [*store.parent.glob(store.name + "*"), history.path]
        await trio.to_thread.run_sync(files.copy_into, aside, kept)
        log.error(
            "etcd lacks changes that this node had seen, and the node goes on without them. Its messages are "
            "copied to %s, and those of queues that etcd no longer knows are kept only there",
            aside,
        )
    await history.resume()


async def force_without(seat: Seat, name: str) -> bool:
    """For `forget_cluster_node --offline`. False if it is the only voter already."""
    require_forcible(seat)
    await seat.connect()
    with contextlib.suppress(NoMajority):
        await seat.confirm(MAJORITY_PATIENCE_S)
        if any(node.voter for node in seat.membership.others):
            raise ClusterError(
                "a majority answers, so nothing needs force; leave out --offline on a running node"
            )
        return False
    if leaving.find(name, seat.membership.nodes) == seat.node:
        raise ClusterError("a node cannot forget itself")
    await force(seat)
    return True


async def force(seat: Seat) -> None:
    """Makes this node the only voter, in a new generation."""
    require_forcible(seat)
    generation = membership.generation_after(seat.membership.generation)
    seat.amend(step="forcing", generation=generation, aside=seat.new_aside("forced"))
    await finish_forcing(seat)


async def finish_forcing(seat: Seat) -> None:
    await seat.member.stop()
    if not (copy := seat.aside / "etcd").exists():
        await trio.to_thread.run_sync(files.copy_into, copy, [seat.member.directory / "member"])
    credentials = await seat.prove()
    # No other node may read from it until it shows the new generation.
    socket_file = seat.member.start_alone(seat.settings, seat.node, credentials.ca_file, credentials.key_file)
    directory = os.open(socket_file.parent, os.O_PATH)  # The whole path may be too long for a socket.
    alone = Etcd([f"unix:/proc/self/fd/{directory}/{socket_file.name}"])
    try:
        await seat.patiently(lambda: _begin_generation(seat, alone), RECOVERY_PATIENCE_S)
    finally:
        alone.disconnect()
        os.close(directory)
        await seat.member.stop()
    seat.amend(step=None)
    log.warning("The cluster was recovered by force. etcd's earlier data is kept in %s", seat.aside)
    await seat.connect()


async def _begin_generation(seat: Seat, alone: Etcd) -> None:
    if len(await alone.members()) > 1:
        raise Unavailable("the other members are still listed")
    found = await alone.get(keys.CLUSTER)
    if not found or (cluster := keys.decode_cluster(found.value)).cluster_id != seat.membership.cluster_id:
        raise ClusterError(f"{seat.member.directory} does not hold this node's cluster")
    for entry in (await alone.range(keys.LIVE)).entries:
        await alone.revoke_lease(entry.lease)
    nodes = [keys.decode_node(entry.value) for entry in (await alone.range(keys.NODES)).entries]
    seat.learn(replace(node, voter=False) for node in nodes)
    for node in seat.membership.nodes:
        await alone.transact([], [requests.put(keys.NODES + node.node_id, keys.encode(node))])
    cluster = replace(cluster, generation=seat.membership.generation)
    await alone.transact([], [requests.put(keys.CLUSTER, keys.encode(cluster))])
    if not seat.member.has_snapshot:
        raise Unavailable("etcd has not written a snapshot")


async def update_nodes(seat: Seat, target: joining.Target) -> bool:
    """True if this node was of another generation, and has set its data aside."""
    ours, theirs = seat.membership, (await joining.describe(seat, target)).membership
    if not theirs or theirs.cluster_id != ours.cluster_id:
        raise ClusterError(f"{target.name} is not in this node's cluster")
    if generation_number(theirs.generation) < generation_number(ours.generation):
        raise ClusterError(f"{target.name} is the one that was left behind; run this command there")
    seat.require_listed(theirs.nodes)
    if theirs.generation == ours.generation:
        seat.learn(theirs.nodes)
        return False
    seat.record(
        replace(
            ours,
            generation=theirs.generation,
            node=replace(ours.node, voter=False),
            others=tuple(node for node in theirs.nodes if node.node_id != ours.node_id),
            step="rejoining",
            aside=seat.new_aside("generation"),
        )
    )
    await finish_rejoining(seat)
    # Its vote is left to upkeep: if the node's process is down, one taken now would be missed at once.
    return True


async def finish_rejoining(seat: Seat) -> None:
    await seat.member.stop()
    await trio.to_thread.run_sync(files.move_into, seat.aside, [seat.member.directory])
    await joining.move_in(seat)
