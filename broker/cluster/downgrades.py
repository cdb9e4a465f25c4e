"""A node may go back to an older version until the last member is upgraded, and not afterwards."""

import contextlib
import logging
from collections.abc import Iterable

from msgspec.structs import replace

from broker.cluster import keys
from broker.cluster.etcd import requests
from broker.cluster.etcd.client import Etcd
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.keys import NodeRecord
from broker.cluster.view import View

log = logging.getLogger("leveret.cluster")


def shared_by(nodes: Iterable[NodeRecord]) -> set[str]:
    return set.intersection(*(set(node.capabilities) for node in nodes))


async def forbid(etcd: Etcd) -> set[str]:
    """Returns the capabilities without which no node starts from now on. Raises EtcdError."""
    while True:
        revision, entries = await etcd.range(keys.NODES)
        shared = shared_by(keys.decode_node(entry.value) for entry in entries)
        entry = await etcd.get(keys.CLUSTER)
        if not entry or shared <= set((cluster := keys.decode_cluster(entry.value)).capabilities):
            return shared
        required = tuple(sorted(shared.union(cluster.capabilities)))
        raised = keys.encode(replace(cluster, schema_version=keys.SCHEMA_VERSION, capabilities=required))
        when = [
            requests.unchanged(keys.CLUSTER, entry.revision),
            requests.none_written_after(keys.NODES, revision),
        ]
        if (await etcd.transact(when, [requests.put(keys.CLUSTER, raised)])).succeeded:
            log.info("Every member is upgraded, and an older version cannot start in this cluster any more")


async def correct_record(view: View, node_id: str, heard: Iterable[str]) -> None:
    """The first release leaves a later one's capabilities in its record. A failure waits for a ping."""
    if not (member := view.members.get(node_id)) or set(member.capabilities) <= set(heard):
        return
    key = keys.NODES + node_id
    with contextlib.suppress(EtcdError):
        if (entry := await view.etcd.get(key)) and keys.decode_node(entry.value) == member:
            corrected = keys.encode(replace(member, capabilities=tuple(heard)))
            outcome = await view.etcd.transact(
                [requests.unchanged(key, entry.revision)], [requests.put(key, corrected)]
            )
            if outcome.succeeded:
                log.warning("Node %s runs an older version than it did", member.name)
