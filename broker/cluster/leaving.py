"""How a node stops being a member: by its own `reset`, or forgotten by the others."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Final

import trio

from broker.cluster import files, keys, voting
from broker.cluster.definitions import forget_node
from broker.cluster.errors import ClusterError, Expelled, NoMajority
from broker.cluster.etcd import requests
from broker.cluster.keys import NodeRecord
from broker.cluster.seat import RETRY_S, Seat

log = logging.getLogger("leveret.cluster")

LEASE_PATIENCE_S: Final = 9.0  # A killed node's lease lasts up to 8 s, if it led etcd.


async def reset(seat: Seat) -> list[str]:
    """Returns what the cluster lost with this node."""
    if seat.membership.step == "erasing":
        return await finish_leaving(seat)
    await seat.connect()
    try:
        nodes = await seat.confirm()
    except Expelled:
        nodes = []
    except ClusterError as error:
        raise ClusterError(
            f"{error}. 'leveretctl force_reset' erases this node without telling its cluster"
        ) from None
    if len(nodes) > 1:
        voting.require_other_disc_node(seat, seat.node, nodes, "leave while other nodes remain")
    seat.amend(step="leaving")
    return await finish_leaving(seat)


async def finish_leaving(seat: Seat) -> list[str]:
    lost = []
    if seat.membership.step == "leaving":
        lost = await withdraw(seat)
    await erase(seat)
    return lost


async def withdraw(seat: Seat) -> list[str]:
    """Takes this node out of etcd, and leaves its own definitions and messages alone."""
    await seat.connect()
    with contextlib.suppress(Expelled):
        await seat.patiently(seat.read_nodes)
        if not seat.membership.others:
            await dissolve(seat)
            return []
        if not seat.membership.outside_etcd:
            await voting.give_up_vote(seat)
        await seat.patiently(lambda: _strike_off(seat, seat.node, []))
        return await finish_departure(seat, seat.node)
    return []


async def step_down(seat: Seat) -> None:
    """For an expelled node. Its member may still count, and the others may need it to remove it."""
    try:
        if seat.member.has_data:
            await voting.give_up_vote(seat)
    except Expelled:  # It must not help an old generation to a majority.
        await seat.member.stop()
    except ClusterError as error:
        log.warning("this node's etcd member could not be removed: %s", error)


async def dissolve(seat: Seat) -> None:
    """Frees an outside etcd for another cluster."""
    if seat.membership.outside_etcd:
        with contextlib.suppress(Expelled):
            await seat.patiently(lambda: seat.etcd.transact([], [requests.delete_prefix(keys.ROOT)]))


async def erase(seat: Seat) -> None:
    if seat.recorded:
        seat.amend(step="erasing")
    await seat.member.erase()
    await trio.to_thread.run_sync(seat.data.erase)
    files.remove(seat.force_boot_marker)
    await seat.history.forget()
    seat.record(None)


def find(name: str, nodes: Sequence[NodeRecord]) -> NodeRecord:
    for node in nodes:
        if node.name == name:
            return node
    raise ClusterError(
        f"the cluster has no node {name}; it has {', '.join(sorted(one.name for one in nodes))}"
    )


async def forget(seat: Seat, name: str) -> list[str]:
    """Returns what was lost."""
    await seat.connect()
    try:
        nodes = await seat.confirm()
    except NoMajority as error:
        raise ClusterError(
            f"{error}. If the missing nodes are gone for good, stop this one and add --offline"
        ) from None
    node = find(name, [*nodes, *await departed(seat)])
    if node.node_id == seat.node.node_id:
        raise ClusterError("a node cannot forget itself; stop it and run 'leveretctl reset'")
    if node in nodes:
        voting.require_other_disc_node(seat, node, nodes, "be forgotten")
        if node.voter:
            await _require_majority_without(seat, node, nodes)
        is_down = [requests.absent(keys.LIVE + node.node_id)]
        deadline = trio.current_time() + LEASE_PATIENCE_S
        while not await seat.patiently(lambda: _strike_off(seat, node, is_down)):
            if trio.current_time() > deadline:
                raise ClusterError(f"{name} is running; stop it first")
            await trio.sleep(2 * RETRY_S)
    lost = await finish_departure(seat, node)
    await seat.confirm()
    return lost


async def _require_majority_without(seat: Seat, node: NodeRecord, nodes: list[NodeRecord]) -> None:
    staying = [one for one in nodes if one.voter and one != node]
    answering = await seat.answering(staying)
    if len(answering) <= len(staying) // 2:
        silent = ", ".join(one.name for one in staying if one not in answering)
        raise ClusterError(f"without {node.name} etcd would have no majority; start or forget {silent} first")


async def _strike_off(seat: Seat, node: NodeRecord, when: list[requests.Compare]) -> bool:
    """From here on its id is refused, and any member can finish the removal."""
    moved = [
        requests.delete(keys.NODES + node.node_id),
        requests.put(keys.DEPARTED + node.node_id, keys.encode(node)),
    ]
    return (await seat.etcd.transact(when, moved)).succeeded


async def departed(seat: Seat) -> list[NodeRecord]:
    found = await seat.patiently(lambda: seat.etcd.range(keys.DEPARTED))
    return [keys.decode_node(entry.value) for entry in found.entries]


async def finish_departure(seat: Seat, node: NodeRecord) -> list[str]:
    if not seat.membership.outside_etcd:
        await voting.remove_member(seat, node)
    lost = await seat.patiently(lambda: forget_node(seat.etcd, node.node_id))
    await seat.patiently(lambda: seat.etcd.transact([], [requests.delete(keys.DEPARTED + node.node_id)]))
    log.warning("%s has left the cluster", node.name)
    for line in lost:
        log.warning("%s", line)
    return lost
