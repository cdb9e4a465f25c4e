"""How a single node becomes a member: by founding a cluster, or by joining one."""

import contextlib
import logging
from typing import Final, NamedTuple, TypeVar

import msgspec
import trio

from broker import capabilities
from broker.cluster import files, keys, membership_file
from broker.cluster.calls import dial
from broker.cluster.definitions import import_definitions
from broker.cluster.errors import ClusterError, NotReady
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.keys import ClusterRecord, NodeType
from broker.cluster.membership import leaving, voting
from broker.cluster.membership.local_member import LocalMember
from broker.cluster.membership_file import Membership
from broker.ipc.control import PeerGone, Request

log = logging.getLogger("leveret.cluster")
R = TypeVar("R")

# Founding imports every definition.
FOUNDING_PATIENCE_S: Final = 300.0
DESCRIBING_PATIENCE_S: Final = 10.0


class Description(msgspec.Struct, frozen=True):
    membership: Membership | None  # None on a single node.
    runs_alone: bool  # It is a single node with data of its own, and will stay one unless asked.


class Describe(Request[Description], frozen=True):
    name: str  # Whom the caller takes the node for.


class Welcome(Request[Membership], frozen=True):
    """A single node founds a cluster before it answers."""

    name: str
    outside_etcd: bool
    capabilities: tuple[str, ...] = ()


class Target(NamedTuple):
    name: str
    host: str
    port: int


async def describe(local: LocalMember, target: Target) -> Description:
    return await _ask(local, target, Describe(target.name), DESCRIBING_PATIENCE_S)


async def _ask(local: LocalMember, target: Target, request: Request[R], patience_s: float) -> R:
    credentials = await local.prove()
    try:
        with trio.move_on_after(patience_s):
            async with dial(target.host, target.port, credentials.client_context) as peer:
                return await peer.ask(request)
    except PeerGone as error:
        raise NotReady(
            f"{error}. {target.name} must be running, and have had the same cookie when it started; "
            "name@host:port names a link port other than 25672"
        ) from None
    raise NotReady(f"{target.name} did not answer within {patience_s:.0f} s")


async def begin_founding(local: LocalMember) -> None:
    """Starts etcd, and claims it. After a failure, call `undo_founding`."""
    node, outside = local.new_node("disc"), bool(local.settings.etcd_endpoints)
    voting.require_able_to_vote(local, node)
    await local.member.erase()
    node = msgspec.structs.replace(node, voter=not outside)
    ours = Membership(
        membership_file.new_id(), membership_file.generation_after(), node, (), outside, "founding"
    )
    local.record(ours)
    await local.connect()
    if not outside:
        local.start_member(
            "--initial-cluster-state=new",
            f"--initial-cluster={node.node_id}={node.peer_url}",
            f"--initial-cluster-token={ours.cluster_id}",
        )
    cluster = keys.encode(
        ClusterRecord(ours.cluster_id, ours.generation, node.name, capabilities=node.capabilities)
    )
    first_keys = [
        requests.put(keys.CLUSTER, cluster),
        requests.put(keys.NODES + node.node_id, keys.encode(node)),
    ]
    unguarded = Etcd(local.etcd.endpoints, local.etcd.tls)

    async def claim() -> None:
        if not outside and not local.member.is_running:
            raise ClusterError(f"the etcd member cannot run: {local.member.failure}")
        await unguarded.transact([requests.absent(keys.CLUSTER)], first_keys)
        if not (found := await unguarded.get(keys.CLUSTER)) or found.value != cluster:
            raise NotReady("the outside etcd already holds a cluster; join one of that cluster's nodes")

    try:
        await local.patiently(claim)
    finally:
        unguarded.disconnect()


async def finish_founding(local: LocalMember) -> None:
    """With the application stopped. The SQLite file stays as it was, so undoing needs nothing of it."""
    await local.patiently(lambda: import_definitions(local.etcd, local.data.definitions, local.node.node_id))
    local.amend(step=None)
    log.info("This node has founded a cluster")


async def undo_founding(local: LocalMember) -> None:
    with contextlib.suppress(OSError):  # A save that failed may have replaced the file all the same.
        membership_file.save(local.data.path, local.recorded)
    if local.recorded and local.recorded.outside_etcd:
        await local.connect()
        try:
            await leaving.dissolve(local)
        except ClusterError as error:
            log.warning("keys under %s may remain in the outside etcd: %s", keys.ROOT, error)
    await local.member.erase()
    local.record(None)


async def join(local: LocalMember, target: Target, node_type: NodeType) -> None:
    """If it fails, the node has its own data as before."""
    if local.settings.witness and node_type == "ram":
        raise ClusterError("a witness cannot be a ram node: it would have nothing to do")
    node, outside = local.new_node(node_type), bool(local.settings.etcd_endpoints)
    voting.require_able_to_vote(local, node)
    theirs = await _ask(local, target, Welcome(target.name, outside, capabilities.OWN), FOUNDING_PATIENCE_S)
    voting.require_distinct(node, theirs.nodes)
    voting.require_able_to_vote(local, node)  # A target on this host may have taken the ports just now.
    await local.member.erase()
    local.record(
        Membership(
            theirs.cluster_id,
            theirs.generation,
            node,
            theirs.nodes,
            outside,
            "joining",
            local.new_aside("join"),
        )
    )
    await finish_joining(local, is_resumed=False)


async def finish_joining(local: LocalMember, *, is_resumed: bool = True) -> None:
    has_asked = is_resumed
    try:
        await local.connect()
        await local.patiently(local.read_nodes)
        has_asked = True
        await voting.publish(local, is_new=True)
        await voting.settle(local)
    except ClusterError:
        if not has_asked:  # etcd knows nothing of this node.
            local.record(None)
            raise
        local.amend(step="withdrawing")
        with contextlib.suppress(ClusterError):
            await finish_withdrawing(local)
        raise
    local.amend(step="moving_in")
    await move_in(local)


async def move_in(local: LocalMember) -> None:
    data = local.data
    own = [
        data.definitions,
        *data.definitions.parent.glob(data.definitions.name + "-*"),
        data.persistent_store,
    ]
    await trio.to_thread.run_sync(files.move_into, local.aside, own)
    await trio.to_thread.run_sync(data.erase)
    local.amend(step=None)
    log.info("This node is now in a cluster with %s", ", ".join(one.name for one in local.membership.others))


async def finish_withdrawing(local: LocalMember) -> None:
    await leaving.withdraw(local)
    await local.member.erase()
    local.record(None)
