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
from broker.cluster.keys import NodeRecord
from broker.cluster.membership.etcd_member import find_binary, listening_address
from broker.cluster.membership.local_member import LocalMember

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


def require_able_to_vote(local: LocalMember, node: NodeRecord) -> None:
    if node.type == "disc" and not local.settings.etcd_endpoints:
        find_binary(local.settings)
        for port in (node.peer_port, node.client_port):
            listening_address(local.settings, port)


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


async def publish(local: LocalMember, *, is_new: bool = False) -> None:
    """Writes this node's record, if it has changed."""
    key = keys.NODES + local.node.node_id

    async def attempt() -> None:
        while True:
            revision, entries = await local.etcd.range(keys.NODES)
            nodes = [keys.decode_node(entry.value) for entry in entries]
            local.learn(nodes)
            if local.node in nodes:
                return
            when = [requests.none_written_after(keys.NODES, revision)]
            if not is_new:
                local.require_listed(nodes)
                when.append(requests.present(key))
            require_distinct(local.node, nodes)
            await local.etcd.transact(when, [requests.put(key, keys.encode(local.node))])

    await local.patiently(attempt)


async def settle(local: LocalMember) -> None:
    if not local.membership.outside_etcd:
        await (take_vote(local) if local.node.type == "disc" else give_up_vote(local))
    await publish(local)


async def move_member(local: LocalMember) -> None:
    async def attempt() -> None:
        ours = member_of(local.node, await local.etcd.members())
        if ours and ours.peer_urls != [local.node.peer_url]:
            await local.etcd.call(requests.move_member(ours.id, local.node.peer_url), Answer)

    if local.node.voter:
        await local.patiently(attempt)


async def take_vote(local: LocalMember) -> None:
    """As a learner first, so that a member which cannot be reached never counts towards the majority."""
    members = await local.patiently(local.etcd.members)
    ours = member_of(local.node, members)
    if ours and not ours.is_learner and local.member.has_data:
        return local.amend_node(voter=True)
    await give_up_vote(local)
    if count_voters([one for one in members if one != ours]) >= VOTERS_MAX:
        return None
    find_binary(local.settings)
    try:
        members = await local.patiently(lambda: _add_learner(local), VOTE_PATIENCE_S)
        # Counted again now that no other node can be on its way in.
        if count_voters(members) >= VOTERS_MAX:
            return await give_up_vote(local)
        ours = member_of(local.node, members)
        names = {one.id: local.node.node_id if one == ours else one.name or f"{one.id:x}" for one in members}
        initial = ",".join(f"{names[one.id]}={url}" for one in members for url in one.peer_urls)
        local.start_member("--initial-cluster-state=existing", f"--initial-cluster={initial}")
        await local.patiently(lambda: _promote(local), VOTE_PATIENCE_S)
    except ClusterError:
        with contextlib.suppress(ClusterError):
            await give_up_vote(local)
        raise
    local.amend_node(voter=True)
    log.info("This node now votes in etcd")
    return None


async def _add_learner(local: LocalMember) -> list[Member]:
    if member_of(local.node, members := await local.etcd.members()):
        return members
    try:
        return (await local.etcd.call(requests.add_learner(local.node.peer_url), answers.Members)).members
    except Refused as error:
        # etcd makes an id from the address and the present second, and never takes a removed id again.
        if "member not found" in str(error):
            raise Unavailable("this node's last member was added and removed a moment ago") from None
        raise


async def _promote(local: LocalMember) -> None:
    if not local.member.is_running:
        raise ClusterError(f"the etcd member cannot run: {local.member.failure}")
    if not (ours := member_of(local.node, await local.etcd.members())):
        raise ClusterError("this node's etcd member was removed while it started")
    if ours.is_learner:
        # An empty log can pass for one that has caught up. A name shows that it has been heard.
        if not ours.name:
            raise Unavailable(f"the other members do not reach this node at {local.node.peer_url}")
        await local.etcd.call(requests.promote_member(ours.id), Answer)


async def give_up_vote(local: LocalMember) -> None:
    await remove_member(local, local.node)
    local.amend_node(voter=False)
    await local.member.erase()


async def remove_member(local: LocalMember, node: NodeRecord) -> None:
    async def attempt() -> None:
        members = await local.etcd.members()
        if not (doomed := member_of(node, members)):
            return
        staying = [one for one in members if one != doomed and not one.is_learner]
        if not staying:
            raise ClusterError(
                f"{node.name} has the cluster's last vote; make another node a disc node first"
            )
        await _move_leadership(local, node, doomed, staying)
        try:
            await local.etcd.call(requests.remove_member(doomed.id), Answer)
        except Refused as error:
            if "not found" not in str(error) and "removed" not in str(error):
                raise
        # A member stores that an entry was committed only with the next one. Killed before that, the
        # last of two would wait for the vote that has gone.
        await local.etcd.transact([], [requests.delete(keys.ROOT)])

    await local.patiently(attempt)


async def _move_leadership(
    local: LocalMember, node: NodeRecord, doomed: Member, staying: list[Member]
) -> None:
    """Spares the others an election. Only the leader takes this request."""
    direct = Etcd([node.client_url], local.etcd.tls)
    for heir in staying if not doomed.is_learner else []:
        with contextlib.suppress(EtcdError):
            if (await direct.call(requests.status(), answers.Status, CONNECT_S)).leader == doomed.id:
                await direct.call(requests.transfer_leadership(heir.id), Answer, CONNECT_S)
                continue
        break
    direct.disconnect()


async def change_type(local: LocalMember, node_type: keys.NodeType) -> None:
    await local.connect()
    nodes = await local.confirm()
    if node_type == "ram":
        if local.node.witness:
            raise ClusterError("a witness cannot be a ram node: it would have nothing to do")
        require_other_disc_node(local, local.node, nodes, "become a ram node")
    before = local.node.type
    local.amend_node(type=node_type)
    try:
        await settle(local)
    except ClusterError:
        local.amend_node(type=before)
        raise


def require_other_disc_node(
    local: LocalMember, node: NodeRecord, nodes: Sequence[NodeRecord], action: str
) -> None:
    others = [one for one in nodes if one.node_id != node.node_id]
    if not any(one.type == "disc" and (one.voter or local.membership.outside_etcd) for one in others):
        raise ClusterError(
            f"{node.name} is the last disc node, so it cannot {action}; make another node a disc node first"
        )
