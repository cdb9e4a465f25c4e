"""The kinds of queue. A rule that differs between them reads this table, and never tests for a name."""

from typing import Final, NamedTuple

from broker.capabilities import Capability

# These are stored, and shown as a queue's type.
CLASSIC: Final = "classic"
QUORUM: Final = "quorum"
DELAY: Final = "delay"


class QueueKind(NamedTuple):
    name: str
    # What the broker makes it for, if no client can declare, bind or list it. It has its owner's name and
    # lasts as long, and no policy applies to it.
    owner: str | None = None
    noun: str = "queue"  # In messages to users.

    # Declaring
    must_be_lasting: bool = False  # Durable, named by its client, and neither exclusive nor auto-delete.
    relaxed_from: str | None = None  # The kind as which applications may be allowed to go on declaring it.
    apply_to: str | None = None  # The policies that are for this kind alone.
    own_policy_keys: tuple[str, ...] = ()  # Any key that no kind names suits all.
    policy_beats_argument: tuple[str, ...] = ()
    defaults: tuple[tuple[str, int], ...] = ()  # By policy key.

    # Serving
    commits_first: bool = False  # Even on one node it keeps every message, and delivers none until then.
    has_two_priorities: bool = False  # They take turns. Otherwise it has those it asks for, strictly.
    counts_returns: bool = False
    active_consumer_yields: bool = False  # To one of a higher priority.

    # In a cluster
    has_majority: bool = False  # A group of replicas, most of them in sync. Otherwise as its policy says.
    replicas_need: Capability | None = None  # Until every member has that, it stays on one node.
    memory_heading: str = "queue_procs"  # In RabbitMQ's breakdown.

    @property
    def is_hidden(self) -> bool:
        return self.owner is not None


_TABLE: Final = (
    QueueKind(
        CLASSIC,
        apply_to="classic_queues",
        own_policy_keys=(
            *("queue-mode", "queue-master-locator", "ha-mode", "ha-params", "ha-min-in-sync"),
            *("ha-sync-mode", "ha-sync-batch-size", "ha-promote-on-shutdown", "ha-promote-on-failure"),
        ),
    ),
    QueueKind(
        QUORUM,
        must_be_lasting=True,
        relaxed_from=CLASSIC,
        apply_to="quorum_queues",
        own_policy_keys=(
            *("delivery-limit", "dead-letter-strategy", "target-group-size"),
            *("max-in-memory-length", "max-in-memory-bytes"),
        ),
        policy_beats_argument=("overflow",),
        defaults=(("delivery-limit", 20),),
        commits_first=True,
        has_two_priorities=True,
        counts_returns=True,
        active_consumer_yields=True,
        has_majority=True,
        memory_heading="quorum_queue_procs",
    ),
    # Where a delayed exchange keeps its messages.
    QueueKind(
        DELAY,
        owner="exchange",
        noun="delayed exchange",
        has_majority=True,
        replicas_need=Capability.REPLICATED_DELAY,
    ),
)
KINDS: Final = {kind.name: kind for kind in _TABLE}
QUEUE_TYPES: Final = tuple(kind.name for kind in _TABLE if not kind.is_hidden)  # Those that clients declare.
