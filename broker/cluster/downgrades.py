"""Keeps a member's record true when an older version is started in its place.

A node publishes its own capabilities, but one that knows nothing of them leaves its record as it was.
"""

import contextlib
import logging
from collections.abc import Iterable

from msgspec.structs import replace

from broker.cluster import keys
from broker.cluster.etcd import requests
from broker.cluster.etcd.errors import EtcdError
from broker.cluster.view import View

log = logging.getLogger("leveret.cluster")


async def correct_record(view: View, node_id: str, heard: Iterable[str]) -> None:
    """Takes out what the running node does not claim. A failure is left to its next ping."""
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
