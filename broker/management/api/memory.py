"""A node's memory under the headings that RabbitMQ has for it, which monitors expect."""

from collections import Counter
from typing import Final

from broker.calls import protocol
from broker.calls.samples import NodeSample
from broker.definitions.kinds import KINDS
from broker.management.api.call import Row
from broker.management.mirror import Mirror

STRATEGY: Final = "rss"
_OF_ROLE: Final = {
    "supervisor": "metadata_store",
    protocol.ACCEPTOR: "connection_other",
    protocol.MANAGEMENT: "mgmt_db",
    protocol.PERSISTENT_STORE: "msg_index",
    protocol.TRANSIENT_STORE: "msg_index",
}
_WORKERS: Final = "other_proc"
# Parts of Erlang, and kinds of process that there are none of. Typed clients need every one.
_UNUSED: Final = (
    *("allocated_unused", "atom", "binary", "code", "metadata_store_ets", "metrics", "mnesia", "other_ets"),
    *("other_system", "plugins", "quorum_ets", "quorum_queue_dlx_procs", "reserved_unallocated"),
    *(f"connection_{part}" for part in ("channels", "readers", "writers")),
    *(f"stream_queue{part}_procs" for part in ("", "_coordinator", "_replica_reader")),
)


def _parts(mirror: Mirror, node: NodeSample) -> dict[str, int]:
    """They add up to all of it."""
    parts, queues = Counter[str](), Counter[str]()
    for process in node.processes:
        parts[_OF_ROLE.get(process.role, _WORKERS)] += process.memory
    for seen in mirror.queues.values():
        if seen.node == node.name:
            queues[KINDS[seen.sample.type].memory_heading] += seen.sample.report.memory
    for heading in dict.fromkeys(kind.memory_heading for kind in KINDS.values()):
        # Processes are measured less often than queues, and a body may be in several.
        parts[heading] = min(queues[heading], parts[_WORKERS])
        parts[_WORKERS] -= parts[heading]
    return dict.fromkeys((*_UNUSED, *_OF_ROLE.values()), 0) | parts


def in_bytes(mirror: Mirror, node: NodeSample) -> Row:
    total = dict.fromkeys(("rss", "allocated", "erlang"), node.memory)
    return {**_parts(mirror, node), "strategy": STRATEGY, "total": total}


def in_percent(mirror: Mirror, node: NodeSample) -> Row:
    """What is not nothing is at least 1."""
    parts = _parts(mirror, node).items()
    return {"total": 100} | {name: size and max(1, round(100 * size / node.memory)) for name, size in parts}
