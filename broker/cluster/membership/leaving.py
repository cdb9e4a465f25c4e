"""How a node stops being a member: by its own `reset`, or forgotten by the others."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Final

import trio

from broker.cluster import files, keys
from broker.cluster.definitions import forget_node
from broker.cluster.errors import ClusterError, Expelled, NoMajority, Replaced
from broker.cluster.etcd import requests
from broker.cluster.keys import NodeRecord
from broker.cluster.membership import voting
from broker.cluster.membership.local_member import RETRY_S, LocalMember

log = logging.getLogger("leveret.cluster")

LEASE_PATIENCE_S: Final = 9.0  # A killed node's lease lasts up to 8 s, if it led etcd.


async def reset(local: LocalMember) -> list[str]:
    """Returns what the cluster lost with this node."""
    if local.membership.step == "erasing":
        return await finish_leaving(local)
    await local.connect()
    try:
        nodes = await local.confirm()
    except Expelled:
        nodes = []
    except ClusterError as error:
        raise ClusterError(
            f"{error}. 'leveretctl force_reset' erases this node without telling its cluster"
        ) from None
    if len(nodes) > 1:
        voting.require_other_disc_node(local, local.node, nodes, "leave while other nodes remain")
    local.amend(step="leaving")
    return await finish_leaving(local)


async def finish_leaving(local: LocalMember) -> list[str]:
    lost = []
    if local.membership.step == "leaving":
        lost = await withdraw(local)
    await erase(local)
    return lost


async def withdraw(local: LocalMember) -> list[str]:
    """Takes this node out of etcd, and leaves its own definitions and messages alone."""
    await local.connect()
    with contextlib.suppress(Expelled):
        local.require_not_replaced(await local.patiently(local.read_nodes))
        if not local.membership.others:
            await dissolve(local)
            return []
        if not local.membership.outside_etcd:
            await voting.give_up_vote(local)
        await local.patiently(lambda: _strike_off(local, local.node, []))
        return await finish_departure(local, local.node)
    return []


async def step_down(local: LocalMember, cause: Expelled) -> None:
    """For an expelled node. Its member may still count, and the others may need it to remove it."""
    try:
        if isinstance(cause, Replaced):  # The vote under its id is the other's.
            await local.member.stop()
        elif local.member.has_data:
            await voting.give_up_vote(local)
    except Expelled:  # It must not help an old generation to a majority.
        await local.member.stop()
    except ClusterError as error:
        log.warning("this node's etcd member could not be removed: %s", error)


async def dissolve(local: LocalMember) -> None:
    """Frees an outside etcd for another cluster."""
    if local.membership.outside_etcd:
        with contextlib.suppress(Expelled):
            await local.patiently(lambda: local.etcd.transact([], [requests.delete_prefix(keys.ROOT)]))


async def erase(local: LocalMember) -> None:
    if local.recorded:
        local.amend(step="erasing")
    await local.member.erase()
    await trio.to_thread.run_sync(local.data.erase)
    files.remove(local.force_boot_marker)
    await local.history.forget()
    local.record(None)


async def abandon(local: LocalMember) -> None:
    """Sets a cluster that has no other member aside, and leaves the node blank."""
    local.amend(step="abandoning", aside=local.new_aside("second-cluster"))
    await finish_abandoning(local)


async def finish_abandoning(local: LocalMember) -> None:
    await local.member.stop()
    own = [local.member.directory, local.data.persistent_store]
    await trio.to_thread.run_sync(files.move_into, local.aside, own)
    await erase(local)


def find(name: str, nodes: Sequence[NodeRecord]) -> NodeRecord:
    for node in nodes:
        if node.name == name:
            return node
    raise ClusterError(
        f"the cluster has no node {name}; it has {', '.join(sorted(one.name for one in nodes))}"
    )


async def forget(local: LocalMember, name: str) -> list[str]:
    """Returns what was lost."""
    await local.connect()
    try:
        nodes = await local.confirm()
    except NoMajority as error:
        raise ClusterError(
            f"{error}. If the missing nodes are gone for good, stop this one and add --offline"
        ) from None
    node = find(name, [*nodes, *await departed(local)])
    if node.node_id == local.node.node_id:
        raise ClusterError("a node cannot forget itself; stop it and run 'leveretctl reset'")
    if node in nodes:
        voting.require_other_disc_node(local, node, nodes, "be forgotten")
        if node.voter:
            await _require_majority_without(local, node, nodes)
        is_down = [requests.absent(keys.LIVE + node.node_id)]
        deadline = trio.current_time() + LEASE_PATIENCE_S
        while not await local.patiently(lambda: _strike_off(local, node, is_down)):
            if trio.current_time() > deadline:
                raise ClusterError(f"{name} is running; stop it first")
            await trio.sleep(2 * RETRY_S)
    lost = await finish_departure(local, node)
    await local.confirm()
    return lost


async def _require_majority_without(local: LocalMember, node: NodeRecord, nodes: list[NodeRecord]) -> None:
    staying = [one for one in nodes if one.voter and one != node]
    answering = await local.answering(staying)
    if len(answering) <= len(staying) // 2:
        silent = ", ".join(one.name for one in staying if one not in answering)
        raise ClusterError(f"without {node.name} etcd would have no majority; start or forget {silent} first")


async def _strike_off(local: LocalMember, node: NodeRecord, when: list[requests.Compare]) -> bool:
    """From here on its id is refused, and any member can finish the removal."""
    moved = [
        requests.delete(keys.NODES + node.node_id),
        requests.put(keys.DEPARTED + node.node_id, keys.encode(node)),
    ]
    return (await local.etcd.transact(when, moved)).succeeded


async def departed(local: LocalMember) -> list[NodeRecord]:
    found = await local.patiently(lambda: local.etcd.range(keys.DEPARTED))
    return [keys.decode_node(entry.value) for entry in found.entries]


async def finish_departure(local: LocalMember, node: NodeRecord) -> list[str]:
    if not local.membership.outside_etcd:
        await voting.remove_member(local, node)
    lost = await local.patiently(lambda: forget_node(local.etcd, node.node_id))
    await local.patiently(lambda: local.etcd.transact([], [requests.delete(keys.DEPARTED + node.node_id)]))
    log.warning("%s has left the cluster", node.name)
    for line in lost:
        log.warning("%s", line)
    return lost
