"""Brings etcd into line with what this node means to be: its vote, its name and its addresses.

Each function starts from what it finds, so it can be cut short anywhere and called again.
"""

import contextlib
import logging
from collections.abc import Sequence
from typing import Final

from broker.cluster import keys
from broker.cluster.errors import ClusterError
from broker.cluster.etcd import answers, requests
from broker.cluster.etcd.answers import Answer, Member
from broker.cluster.etcd.client import CONNECT_S, Etcd
from broker.cluster.etcd.errors import EtcdError, Refused, Unavailable
from broker.cluster.etcd.member import find_binary
from broker.cluster.keys import NodeRecord
from broker.cluster.seat import Seat

log = logging.getLogger("leveret.cluster")

VOTERS_MAX: Final = 5  # More only slow every write. Further disc nodes are spares.
VOTE_PATIENCE_S: Final = 60.0  # etcd takes one newcomer at a time, and waits 5 s after each.


def member_of(node: NodeRecord, members: Sequence[Member]) -> Member | None:
    """A member has no name until it has started."""
    found = (
        one
        for one in members
        if one.name == node.node_id or (not one.name and node.peer_url in one.peer_urls)
    )
    return next(found, None)


def count_voters(members: Sequence[Member]) -> int:
    return sum(not one.is_learner for one in members)


def require_distinct(node: NodeRecord, nodes: Sequence[NodeRecord]) -> None:
    for other in nodes:
        if other.node_id == node.node_id:
            continue
        if other.name == node.name:
            cause = f"the cluster already has a node named {node.name}"
        elif (other.host, other.link_port) == (node.host, node.link_port):
            cause = f"{other.name} already has port {node.link_port} of {node.host}"
        else:
            continue
        raise ClusterError(
            f"{cause}; if that node is gone, run 'leveretctl forget_cluster_node {other.name}' on a member"
        )


async def publish(seat: Seat, *, is_new: bool = False) -> None:
    """Writes this node's record, if it has changed."""
    key = keys.NODES + seat.node.node_id

    async def attempt() -> None:
        while True:
            revision, entries = await seat.etcd.range(keys.NODES)
            nodes = [keys.decode_node(entry.value) for entry in entries]
            seat.learn(nodes)
            if seat.node in nodes:
                return
            when = [requests.none_written_after(keys.NODES, revision)]
            if not is_new:
                seat.require_listed(nodes)
                when.append(requests.present(key))
            require_distinct(seat.node, nodes)
            await seat.etcd.transact(when, [requests.put(key, keys.encode(seat.node))])

    await seat.patiently(attempt)


async def settle(seat: Seat) -> None:
    if not seat.membership.outside_etcd:
        await (take_vote(seat) if seat.node.type == "disc" else give_up_vote(seat))
    await publish(seat)


async def move_member(seat: Seat) -> None:
    async def attempt() -> None:
        ours = member_of(seat.node, await seat.etcd.members())
        if ours and ours.peer_urls != [seat.node.peer_url]:
            await seat.etcd.call(requests.move_member(ours.id, seat.node.peer_url), Answer)

    if seat.node.voter:
        await seat.patiently(attempt)


async def take_vote(seat: Seat) -> None:
    """As a learner first, so that a member which cannot be reached never counts towards the majority."""
    members = await seat.patiently(seat.etcd.members)
    ours = member_of(seat.node, members)
    if ours and not ours.is_learner and seat.member.has_data:
        return seat.amend_node(voter=True)
    await give_up_vote(seat)
    if count_voters([one for one in members if one != ours]) >= VOTERS_MAX:
        return None
    find_binary(seat.settings)
    try:
        members = await seat.patiently(lambda: _add_learner(seat), VOTE_PATIENCE_S)
        # Counted again now that no other node can be on its way in.
        if count_voters(members) >= VOTERS_MAX:
            return await give_up_vote(seat)
        ours = member_of(seat.node, members)
        names = {one.id: seat.node.node_id if one == ours else one.name or f"{one.id:x}" for one in members}
        initial = ",".join(f"{names[one.id]}={url}" for one in members for url in one.peer_urls)
        seat.start_member("--initial-cluster-state=existing", f"--initial-cluster={initial}")
        await seat.patiently(lambda: _promote(seat), VOTE_PATIENCE_S)
    except ClusterError:
        with contextlib.suppress(ClusterError):
            await give_up_vote(seat)
        raise
    seat.amend_node(voter=True)
    log.info("This node now votes in etcd")
    return None


async def _add_learner(seat: Seat) -> list[Member]:
    if member_of(seat.node, members := await seat.etcd.members()):
        return members
    try:
        return (await seat.etcd.call(requests.add_learner(seat.node.peer_url), answers.Members)).members
    except Refused as error:
        # etcd makes an id from the address and the present second, and never takes a removed id again.
        if "member not found" in str(error):
            raise Unavailable("this node's last member was added and removed a moment ago") from None
        raise


async def _promote(seat: Seat) -> None:
    if not seat.member.is_running:
        raise ClusterError(f"the etcd member cannot run: {seat.member.failure}")
    if not (ours := member_of(seat.node, await seat.etcd.members())):
        raise ClusterError("this node's etcd member was removed while it started")
    if ours.is_learner:
        # An empty log can pass for one that has caught up. A name shows that it has been heard.
        if not ours.name:
            raise Unavailable(f"the other members do not reach this node at {seat.node.peer_url}")
        await seat.etcd.call(requests.promote_member(ours.id), Answer)


async def give_up_vote(seat: Seat) -> None:
    await remove_member(seat, seat.node)
    seat.amend_node(voter=False)
    await seat.member.erase()


async def remove_member(seat: Seat, node: NodeRecord) -> None:
    async def attempt() -> None:
        members = await seat.etcd.members()
        if not (doomed := member_of(node, members)):
            return
        staying = [one for one in members if one != doomed and not one.is_learner]
        if not staying:
            raise ClusterError(
                f"{node.name} has the cluster's last vote; make another node a disc node first"
            )
        await _move_leadership(seat, node, doomed, staying)
        try:
            await seat.etcd.call(requests.remove_member(doomed.id), Answer)
        except Refused as error:
            if "not found" not in str(error) and "removed" not in str(error):
                raise
        # A member stores that an entry was committed only with the next one. Killed before that, the
        # last of two would wait for the vote that has gone.
        await seat.etcd.transact([], [requests.delete(keys.ROOT)])

    await seat.patiently(attempt)


async def _move_leadership(seat: Seat, node: NodeRecord, doomed: Member, staying: list[Member]) -> None:
    """Spares the others an election. Only the leader takes this request."""
    direct = Etcd([node.client_url], seat.etcd.tls)
    for heir in staying if not doomed.is_learner else []:
        with contextlib.suppress(EtcdError):
            if (await direct.call(requests.status(), answers.Status, CONNECT_S)).leader == doomed.id:
                await direct.call(requests.transfer_leadership(heir.id), Answer, CONNECT_S)
                continue
        break
    direct.disconnect()


async def change_type(seat: Seat, node_type: keys.NodeType) -> None:
    await seat.connect()
    nodes = await seat.confirm()
    if node_type == "ram":
        if seat.node.witness:
            raise ClusterError("a witness cannot be a ram node: it would have nothing to do")
        require_other_disc_node(seat, seat.node, nodes, "become a ram node")
    before = seat.node.type
    seat.amend_node(type=node_type)
    try:
        await settle(seat)
    except ClusterError:
        seat.amend_node(type=before)
        raise


def require_other_disc_node(seat: Seat, node: NodeRecord, nodes: Sequence[NodeRecord], action: str) -> None:
    others = [one for one in nodes if one.node_id != node.node_id]
    if not any(one.type == "disc" and (one.voter or seat.membership.outside_etcd) for one in others):
        raise ClusterError(
            f"{node.name} is the last disc node, so it cannot {action}; make another node a disc node first"
        )
