"""How a node takes up its place again with another data directory, as after the loss of its disk.

It keeps the member's id, so no queue's state changes and nothing is deleted: replication sees that its
replicas are new ones. Only the record's `installation` changes, which shuts the earlier directory out.
"""

import contextlib
import logging
from typing import Final

import trio
from msgspec.structs import replace

from broker.cluster import files, keys, membership_file
from broker.cluster.definitions import describe_sole_copies
from broker.cluster.errors import ClusterError, Expelled, NameInUse
from broker.cluster.etcd import requests
from broker.cluster.keys import NodeRecord, NodeType
from broker.cluster.membership import joining, leaving, voting
from broker.cluster.membership.local_member import RETRY_S, LocalMember
from broker.cluster.membership_file import Membership

log = logging.getLogger("leveret.cluster")

NOTES_MAX: Final = 100  # The log has the rest.


async def join(local: LocalMember, target: joining.Target, node_type: NodeType) -> list[str]:
    """As `joining.join`, but in place of a member of this name, if there is one. Returns notes."""
    voting.require_able_to_vote(local, local.new_node(node_type))
    theirs = (await joining.describe(local, target)).membership
    if theirs and (earlier := theirs.named(local.environment.node_name)):
        with contextlib.suppress(Expelled):  # It has been forgotten, and the target has yet to hear.
            return await _replace(local, theirs, earlier, node_type)
    await joining.join(local, target, node_type)
    return []


async def _replace(
    local: LocalMember, theirs: Membership, earlier: NodeRecord, node_type: NodeType
) -> list[str]:
    node = replace(local.new_node(node_type), node_id=earlier.node_id, installation=membership_file.new_id())
    if node.witness != earlier.witness:
        raise ClusterError(
            f"the cluster's {node.name} is {'a' if earlier.witness else 'no'} witness; set cluster.witness "
            f"to match, or run 'leveretctl forget_cluster_node {node.name}' on a member"
        )
    voting.require_distinct(node, theirs.nodes)
    await local.member.erase()
    others = tuple(one for one in theirs.nodes if one != earlier)
    local.record(replace(theirs, node=node, others=others, step="returning", aside=local.new_aside("join")))
    return await finish_returning(local)


async def take_back(local: LocalMember) -> None:
    """For the earlier data directory, which may only have been out of reach."""
    node = replace(local.node, installation=membership_file.new_id())
    local.amend(node=node, step="returning", aside="")
    await finish_returning(local)


async def finish_returning(local: LocalMember) -> list[str]:
    is_new = bool(local.membership.aside)
    try:
        await local.connect()
        await _claim(local)
    except ClusterError:
        local.record(None if is_new else replace(local.membership, step=None))
        raise
    if not local.membership.outside_etcd:
        # The member that etcd lists has cast votes and stored entries of which this directory knows nothing.
        await voting.give_up_vote(local)
    await voting.settle(local)
    if not is_new:
        # A queue that was mirrored or moved meanwhile goes on from its other replicas, which lack these.
        aside, store = (
            local.data.path / "set-aside" / local.new_aside("returned"),
            local.data.persistent_store,
        )
        await trio.to_thread.run_sync(files.copy_into, aside, list(store.parent.glob(store.name + "*")))
        local.amend(step=None)
        log.warning(
            "This node has taken its place back from another data directory, and lacks what that held. "
            "Its messages are copied to %s",
            aside,
        )
        return []
    losses = await local.patiently(lambda: describe_sole_copies(local.etcd, local.node.node_id))
    note = f"It has taken the place of the earlier {local.node.name}, whose replicas are copied anew"
    log.warning("This node came without its cluster's data. %s", note)
    for line in losses:
        log.error("%s", line)
    local.amend(step="moving_in")
    await joining.move_in(local)
    unlisted = len(losses) - NOTES_MAX
    return [note, *losses[:NOTES_MAX], *[f"Its log names {unlisted} more"] * (unlisted > 0)]


async def _claim(local: LocalMember) -> None:
    node, key = local.node, keys.NODES + local.node.node_id

    async def attempt() -> bool:
        if not (entry := await local.etcd.get(key)):
            raise Expelled(f"{node.name} was removed from its cluster")
        if (holder := keys.decode_node(entry.value)).installation == node.installation:
            return True
        if await _answers(local, holder):
            return False
        when = [requests.unchanged(key, entry.revision), requests.absent(keys.LIVE + node.node_id)]
        return (await local.etcd.transact(when, [requests.put(key, keys.encode(node))])).succeeded

    deadline = trio.current_time() + leaving.LEASE_PATIENCE_S
    while not await local.patiently(attempt):
        if trio.current_time() > deadline:
            raise NameInUse(f"another node named {node.name} is running in the cluster; stop it first")
        await trio.sleep(2 * RETRY_S)


async def _answers(local: LocalMember, holder: NodeRecord) -> bool:
    """A witness has no lease, and neither has a node after `stop_app`."""
    with contextlib.suppress(ClusterError):
        found = (
            await joining.describe(local, joining.Target(holder.name, holder.host, holder.link_port))
        ).membership
        return found is not None and found.node_id == holder.node_id
    return False
