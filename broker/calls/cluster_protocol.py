"""The calls between a supervisor and its children that only a cluster needs.

In a cluster a worker gets no Host. It hosts a queue once it has both the record and the state. On each
node a queue belongs to the worker that `worker_on_node` names.
"""

import msgspec

from broker.calls.queue_states import Identity, Peer, QueueState
from broker.ipc.control import Request

# To workers


class EnterCluster(Request[None], frozen=True):
    """Goes ahead of Load, or to a worker that already serves when its node founds a cluster."""

    identity: Identity
    peers: list[Peer]
    states: list[QueueState]


class AdoptClients(Request[None], frozen=True):
    """Follows EnterCluster on a node that has just founded one. Answered once the worker's clients would
    follow a queue that moved, and nothing that they sent by the earlier way is still under way."""


class SetPeers(Request[None], frozen=True):
    """Every member, this node too, whenever one changes."""

    peers: list[Peer]


class SetStates(Request[None], frozen=True):
    """To every worker, in the order of revisions. A new queue's state goes ahead of its Apply."""

    states: list[QueueState]


class TakeLink(Request[None], frozen=True):
    """Brings a socket from the link port, read exactly up to the worker's number."""


class AwaitHandovers(Request[None], frozen=True):
    """Answered once the queues whose leader has changed on purpose have gone to it."""


class RefuseOtherNodes(Request[None], frozen=True):
    """The node stops. What they send from now on is not stored, so they can send it again later."""


class HangUp(Request[None], frozen=True):
    """Answered once other nodes have the receipts for all that was stored."""


class DistrustReplicas(Request[None], frozen=True):
    """The persistent store found damage when it opened, so any replica may lack entries.

    Answered once each has that on disk."""


class ReportReplicas(Request[dict[int, dict[str, int]]], frozen=True):
    """For each queue that the worker leads: how many messages each connected follower still lacks."""


class ReplicaContents(msgspec.Struct, frozen=True):
    messages: int
    newest_ms: int  # When the last of them was enqueued, or 0.


class ReadReplica(Request[ReplicaContents], frozen=True):
    queue_id: int


# To the persistent store


class ForgetDamage(Request[None], frozen=True):
    """Every replica knows of the damage that it found when it opened. Until now each start reports it."""


# To the supervisor


class ProposeStates(Request[None], frozen=True):
    """A compare-and-swap of each on its `revision`. Outcomes come by SetStates; the worker repeats
    a proposal until the revision moves, so one that fails or times out needs no retry."""

    states: list[QueueState]
