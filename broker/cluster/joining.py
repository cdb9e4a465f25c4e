"""How a single node becomes a member: by founding a cluster, or by joining one."""

import contextlib
import logging
from typing import Final, NamedTuple, TypeVar

import msgspec
import trio

from broker import capabilities
from broker.cluster import files, keys, leaving, membership, voting
from broker.cluster.calls import dial
from broker.cluster.definitions import import_definitions
from broker.cluster.errors import ClusterError, NotReady
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.member import find_binary, listening_address
from broker.cluster.keys import ClusterRecord, NodeRecord, NodeType
from broker.cluster.membership import Membership
from broker.cluster.seat import Seat
from broker.ipc.control import PeerGone, Request

log = logging.getLogger("leveret.cluster")
R = TypeVar("R")

# Founding imports every definition, and restarts the target's application.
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


async def describe(seat: Seat, target: Target) -> Description:
    return await _ask(seat, target, Describe(target.name), DESCRIBING_PATIENCE_S)


async def _ask(seat: Seat, target: Target, request: Request[R], patience_s: float) -> R:
    credentials = await seat.prove()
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


def _require_able_to_vote(seat: Seat, node: NodeRecord) -> None:
    if node.type == "disc" and not seat.settings.etcd_endpoints:
        find_binary(seat.settings)
        for port in (node.peer_port, node.client_port):
            listening_address(seat.settings, port)


async def begin_founding(seat: Seat) -> None:
    """The part that leaves the application running. After a failure, call `undo_founding`."""
    node, outside = seat.new_node("disc"), bool(seat.settings.etcd_endpoints)
    _require_able_to_vote(seat, node)
    await seat.member.erase()
    node = msgspec.structs.replace(node, voter=not outside)
    ours = Membership(membership.new_id(), membership.generation_after(), node, (), outside, "founding")
    seat.record(ours)
    await seat.connect()
    if not outside:
        seat.start_member(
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
    unguarded = Etcd(seat.etcd.endpoints, seat.etcd.tls)

    async def claim() -> None:
        if not outside and not seat.member.is_running:
            raise ClusterError(f"the etcd member cannot run: {seat.member.failure}")
        await unguarded.transact([requests.absent(keys.CLUSTER)], first_keys)
        if not (found := await unguarded.get(keys.CLUSTER)) or found.value != cluster:
            raise ClusterError("the outside etcd already holds a cluster; join one of that cluster's nodes")

    try:
        await seat.patiently(claim)
    finally:
        unguarded.disconnect()


async def finish_founding(seat: Seat) -> None:
    """With the application stopped. The SQLite file stays as it was, so undoing needs nothing of it."""
    await seat.patiently(lambda: import_definitions(seat.etcd, seat.data.definitions, seat.node.node_id))
    seat.amend(step=None)
    log.info("This node has founded a cluster")


async def undo_founding(seat: Seat) -> None:
    if seat.recorded and seat.recorded.outside_etcd:
        await seat.connect()
        try:
            await leaving.dissolve(seat)
        except ClusterError as error:
            log.warning("keys under %s may remain in the outside etcd: %s", keys.ROOT, error)
    await seat.member.erase()
    seat.record(None)


async def join(seat: Seat, target: Target, node_type: NodeType) -> None:
    """If it fails, the node has its own data as before."""
    if seat.settings.witness and node_type == "ram":
        raise ClusterError("a witness cannot be a ram node: it would have nothing to do")
    node, outside = seat.new_node(node_type), bool(seat.settings.etcd_endpoints)
    _require_able_to_vote(seat, node)
    theirs = await _ask(seat, target, Welcome(target.name, outside, capabilities.OWN), FOUNDING_PATIENCE_S)
    voting.require_distinct(node, theirs.nodes)
    _require_able_to_vote(seat, node)  # A target on this host may have taken the ports just now.
    await seat.member.erase()
    seat.record(
        Membership(
            theirs.cluster_id,
            theirs.generation,
            node,
            theirs.nodes,
            outside,
            "joining",
            seat.new_aside("join"),
        )
    )
    await finish_joining(seat, is_resumed=False)


async def finish_joining(seat: Seat, *, is_resumed: bool = True) -> None:
    has_asked = is_resumed
    try:
        await seat.connect()
        await seat.patiently(seat.read_nodes)
        has_asked = True
        await voting.publish(seat, is_new=True)
        await voting.settle(seat)
    except ClusterError:
        if not has_asked:  # etcd knows nothing of this node.
            seat.record(None)
            raise
        seat.amend(step="withdrawing")
        with contextlib.suppress(ClusterError):
            await finish_withdrawing(seat)
        raise
    seat.amend(step="moving_in")
    await move_in(seat)


async def move_in(seat: Seat) -> None:
    data = seat.data
    own = [
        data.definitions,
        *data.definitions.parent.glob(data.definitions.name + "-*"),
        data.persistent_store,
    ]
    await trio.to_thread.run_sync(files.move_into, seat.aside, own)
    await trio.to_thread.run_sync(data.erase)
    seat.amend(step=None)
    log.info("This node is now in a cluster with %s", ", ".join(one.name for one in seat.membership.others))


async def finish_withdrawing(seat: Seat) -> None:
    await leaving.withdraw(seat)
    await seat.member.erase()
    seat.record(None)
