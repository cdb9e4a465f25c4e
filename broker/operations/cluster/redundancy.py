"""How close the cluster and its replicated queues are to stalling, for a monitor."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Final

from broker.calls.queue_states import QueueState
from broker.calls.samples import QueueBehind, Redundancy
from broker.cluster import placement
from broker.node.application import Application
from broker.operations.cluster.replication import lags, queues_and_states

if TYPE_CHECKING:
    from broker.node.cluster_service import ClusterService

BEHIND_MAX: Final = 1000


async def sample_redundancy(app: Application, member: "ClusterService") -> Redundancy:
    view, live = member.view, set(member.view.live)
    if not view.has_majority:  # What this node knows of the others is out of date.
        return Redundancy(False, None, 0, [])
    replicated = [
        (queue, state, placement.failures_survivable(state, live))
        for queue, state in queues_and_states(member)
        if len(state.replicas) > 1
    ]
    lagging = [
        (queue, state, spare) for queue, state, spare in replicated if spare >= 0 and _behind(state, live)
    ]
    lag = await lags(app) if lagging else {}
    behind = [
        QueueBehind(
            queue.vhost,
            queue.name,
            view.name_of(state.leader),
            {view.name_of(node): lag.get(queue.id, {}).get(node) for node in _behind(state, live)},
            state.sync_paused,
            spare,
            queue.type,
        )
        for queue, state, spare in lagging[:BEHIND_MAX]
    ]
    stalled = [
        (queue.type, queue.vhost, queue.name, cause)
        for queue, state in queues_and_states(member)
        if queue.kind.is_hidden and (cause := placement.why_stalled(state, live, view.name_of))
    ]
    at_minimum = sum(spare == 0 for *_, spare in replicated)
    return Redundancy(True, await member.spare_voters(), at_minimum, behind, stalled)


def _behind(state: QueueState, live: Collection[str]) -> list[str]:
    return [
        node for node in state.replicas if node in live and node != state.leader and node not in state.in_sync
    ]
