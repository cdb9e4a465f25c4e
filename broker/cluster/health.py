"""Which queues have stopped and why, and which voters still vote."""

import contextlib
import ssl
from collections.abc import Iterable
from typing import NamedTuple

import trio

from broker.bounds import BOUNDS
from broker.cluster import keys, layout, placement
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.keys import NodeRecord
from broker.cluster.layout import Live
from broker.cluster.view import PROBE_TIMEOUT_S
from broker.definitions.kinds import KINDS
from broker.definitions.records import Queue
from broker.scheduling import slices


class Health(NamedTuple):
    live: dict[str, Live]  # By node id.
    stalled: list[dict[str, str]]  # vhost, name, reason; and for a hidden queue, what it is


async def read_health(etcd: Etcd) -> Health:
    """It needs no running application. Raises EtcdError."""
    names = {
        node.node_id: node.name
        for node in (keys.decode_node(entry.value) for entry in (await etcd.range(keys.NODES)).entries)
    }
    live = {
        entry.key.removeprefix(keys.LIVE): layout.decode_live(entry.value)
        for entry in (await etcd.range(keys.LIVE)).entries
    }
    reasons: dict[int, str] = {}
    for some in slices((await etcd.range(keys.STATES)).entries, BOUNDS.slice_count):
        for state in map(layout.decode_state, some):
            if reason := placement.why_stalled(state, live, lambda node: names.get(node, node)):
                reasons[state.queue_id] = reason
        await trio.lowlevel.checkpoint()
    folders = {kind.name if kind.is_hidden else "queue" for kind in KINDS.values()} if reasons else ()
    entries = [one for name in folders for one in (await etcd.range(f"{keys.DEFINITIONS}{name}/")).entries]
    stalled = []
    for some in slices(entries, BOUNDS.slice_count):
        stalled += [
            {"vhost": queue.vhost, "name": queue.name, "reason": reasons[queue.id]}
            | ({"what": queue.kind.noun} if queue.kind.is_hidden else {})
            for queue in (layout.decode_record(entry.value) for entry in some)
            if isinstance(queue, Queue) and queue.id in reasons
        ]
        await trio.lowlevel.checkpoint()
    return Health(live, sorted(stalled, key=lambda row: (row["vhost"], row["name"])))


async def find_voting(voters: Iterable[NodeRecord], tls: ssl.SSLContext) -> set[str]:
    """A node votes also while its application is stopped, so its lease does not tell."""
    voting = set()

    async def probe(voter: NodeRecord) -> None:
        etcd = Etcd([voter.client_url], tls)
        try:
            with contextlib.suppress(EtcdError):
                if await etcd.get(keys.NODES + voter.node_id):  # A second cluster may have its address.
                    voting.add(voter.node_id)
        finally:
            etcd.disconnect()

    with trio.move_on_after(PROBE_TIMEOUT_S):
        async with trio.open_nursery() as nursery:
            for voter in voters:
                nursery.start_soon(probe, voter)
    return voting
