"""Where each queue is, as etcd has it, and who the other nodes are."""

from typing import Final

import msgspec

from broker.definitions.records import Queue
from broker.ipc.store_protocol import QUEUE_ID_BITS

# A connection to a node's link port begins, in the clear, with this and a big-endian 16-bit number:
# the worker that it is for, or SUPERVISOR. Mutual TLS follows.
LINK_MAGIC: Final = b"LVRT\x00\x01"
SUPERVISOR: Final = 0xFFFF
# A replica keeps its identity in the persistent store, under its queue's id with this bit set.
IDENTITY_BIT: Final = 1 << QUEUE_ID_BITS
# In place of a replica id: the last member of the in-sync set has been wiped.
LOST: Final = -1
BOOT_BITS: Final = 15  # Of the number that tells one run of a member from all others. It is never 0.


class QueueState(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """Changed only by compare-and-swap on `revision`. Nodes are named by their ids.

    Supervisors set `replicas`, `minimum` and `sync_paused`. Workers hold elections and keep the
    in-sync set. A supervisor may also hand over (an in-sync `leader`, and `epoch` + 1), take a
    forgotten node out of everything (and lower `floor` to match `minimum`), and force a promotion
    (any `leader`, `epoch` + 1, `in_sync` empty and `floor` 1).
    """

    queue_id: int
    leader: str
    replicas: tuple[str, ...]  # Where it should be.
    minimum: int = 1  # How small the in-sync set should be allowed to get.
    floor: int = 1  # The minimum in force: `minimum` at creation, and later once the set has reached it.
    epoch: int = 0
    # Replica ids by node. Empty until the leader first replicates; what it has then is the queue.
    in_sync: dict[str, int] = {}
    sync_paused: bool = False
    is_leader_damaged: bool = False  # It serves nothing until the other members have mended it.
    are_replicas_chosen: bool = False  # By an operator, so only a policy's target-group-size adds to them.
    revision: int = 0  # etcd's mod_revision. It is not part of the stored value.

    @property
    def is_replicated(self) -> bool:
        return self.epoch > 0 or self.replicas != (self.leader,)

    def is_held_by(self, node: str) -> bool:
        return node == self.leader or node in self.replicas or node in self.in_sync


def worker_on_node(queue: Queue, workers: int) -> int:
    if queue.exclusive_to and queue.owner is not None:
        return queue.owner
    return (queue.id + queue.worker_shift) % workers


class Peer(msgspec.Struct, frozen=True):
    node_id: str
    host: str  # Numeric, since a worker cannot wait for a name server. Empty until the node has answered.
    port: int  # Its link port.
    workers: int  # 0 for a witness.
    live: bool  # It holds a lease.
    name: str
    capabilities: tuple[str, ...]
    began_alone: bool = False  # It has run since before it founded the cluster.


class Identity(msgspec.Struct, frozen=True):
    """This node. The files are PEM, and its certificate serves both as client and as server."""

    cluster_id: str
    generation: str
    node_id: str
    ca_file: str
    certificate_file: str
    key_file: str
