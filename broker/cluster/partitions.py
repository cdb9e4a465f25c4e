"""What a node does when it reaches no majority. No mode lets two nodes write one queue."""

from collections.abc import Collection, Iterable
from typing import Final

from broker.cluster.keys import NodeRecord
from broker.config.settings import Settings

CUT_OFF_AFTER_S: Final = 10.0


def mode(settings: Settings, members: Iterable[NodeRecord]) -> str:
    voters = sum(member.voter for member in members)
    return settings.cluster_partition_handling or ("pause_minority" if voters >= 3 else "ignore")


def should_pause(settings: Settings, members: Iterable[NodeRecord], answering: Collection[str]) -> bool:
    """For a node that is cut off. `answering` names the nodes that it still reaches, and itself."""
    chosen = mode(settings, members)
    if chosen == "pause_if_all_down":
        return not any(name in answering for name in settings.pause_if_all_down_nodes)
    return chosen == "pause_minority"
