"""What a node can do that an older one cannot, and whether its whole cluster can.

Old and new nodes run together during an upgrade. A record, a call or a field that an older node would
misread is used only once every member has the capability for it.
"""

import enum
from collections.abc import Iterable, Mapping
from typing import Final

from broker.amqp.errors import PreconditionFailed


class Capability(enum.StrEnum):
    """The values pass between nodes and lie in etcd, so none is ever changed or reused."""

    CAPABILITIES = "capabilities"  # It says which it has. The first release does not.
    CHOSEN_REPLICAS = "chosen-replicas"  # It keeps a quorum queue on the nodes that an operator chose.
    PARKED_LETTERS = "parked-letters"  # Its queues know the lanes in which dead letters wait.
    BLIND_KEYS = "blind-keys"  # It hides a stored message's BCC header from consumers.
    QUORUM_SIZE = "quorum-size"  # It gives quorum queues as many replicas as the settings say.
    RECLAIM = "reclaim"  # Its consumers keep their deliveries when a queue's leader changes.
    REPLICATED_DELAY = "replicated-delay"  # It keeps replicas of what a delayed exchange holds.


OWN: Final = tuple(sorted(map(str, Capability)))


class Capabilities:
    """Of all members, also those that are down. A single node has them all."""

    def __init__(self) -> None:
        self._lacking: dict[Capability, list[str]] = {}

    def update(self, by_node_name: Mapping[str, Iterable[str]]) -> None:
        self._lacking = {
            capability: sorted(name for name, theirs in by_node_name.items() if capability not in theirs)
            for capability in Capability
        }

    def all_have(self, capability: Capability) -> bool:
        """Ask at each use: the answer changes when the last node is upgraded."""
        return not self._lacking.get(capability)

    def require(self, capability: Capability, what: str) -> None:
        if nodes := self._lacking.get(capability):
            raise PreconditionFailed(f"{what} needs a newer version on {', '.join(nodes)}; upgrade first")
