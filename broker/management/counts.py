"""Totals of vhosts and nodes that only the HTTP API follows over time, under its names."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from broker.calls.samples import NodeSample
from broker.management.mirror import Mirror


class VhostCounts(NamedTuple):
    recv_oct: int = 0
    send_oct: int = 0
    disk_reads: int = 0
    disk_writes: int = 0


class NodeCounts(NamedTuple):
    sockets_used: int
    proc_used: int
    # The rest only grow, until a process is restarted.
    connection_created: int
    connection_closed: int
    channel_created: int
    channel_closed: int
    queue_declared: int
    queue_created: int
    queue_deleted: int
    io_sync_count: int
    io_write_bytes: int
    msg_store_write_count: int


def of_vhost(mirror: Mirror, vhost: str | None) -> VhostCounts:
    """None is all of them."""
    counted = mirror.counted if vhost is None else mirror.counted_by_vhost.get(vhost, Counter())
    return VhostCounts(*(counted[name] for name in ("bytes_in", "bytes_out", "disk_reads", "disk_writes")))


def of_node(mirror: Mirror, node: NodeSample) -> NodeCounts:
    fronts, stores = [sample.report.front for sample in mirror.samples(node.name)], node.stores.values()
    return NodeCounts(
        sum(seen.node == node.name for seen in mirror.connections.values()),
        len(node.processes),
        sum(front.connections_opened for front in fronts),
        sum(front.connections_closed for front in fronts),
        sum(front.channels_opened for front in fronts),
        sum(front.channels_closed for front in fronts),
        sum(front.queues_declared for front in fronts),
        node.queues_created,
        node.queues_deleted,
        sum(store.syncs for store in stores),
        sum(store.bytes_written for store in stores),
        sum(store.entries_written for store in stores),
    )


def by_key(mirror: Mirror) -> dict[Hashable, Sequence[int]]:
    """For the history."""
    return {
        **{("vhost counts", vhost): of_vhost(mirror, vhost) for vhost in (None, *mirror.counted_by_vhost)},
        **{("node counts", name): of_node(mirror, node) for name, node in mirror.nodes.items()},
    }
