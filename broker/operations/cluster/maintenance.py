"""Taking a node out of service and back, as a rolling upgrade does."""

from typing import Final

from broker.calls.operations import Failed
from broker.cluster import placement
from broker.node.application import DRAINED, Application
from broker.operations.cluster.replication import named_queue, queues_and_states
from broker.operations.table import Row, operation
from broker.process.errors import StartError

SUSPENDED: Final = "Listeners were suspended"


@operation
async def suspend_listeners(app: Application) -> None:
    """Lasts until `resume_listeners`, `revive` or the next start."""
    await app.suspend(SUSPENDED, close_connections=False)


@operation
async def resume_listeners(app: Application) -> None:
    await _resume(app, SUSPENDED)
    if app.suspensions:
        advice = "; 'leveretctl revive' ends that" * (DRAINED in app.suspensions)
        raise Failed(f"the AMQP ports stay closed: {'; '.join(sorted(app.suspensions))}{advice}")


async def _resume(app: Application, reason: str) -> None:
    try:
        await app.resume(reason)
    except StartError as error:
        raise Failed(str(error)) from None


@operation
async def drain(app: Application) -> Row:
    """Lasts until `revive` or the next start. Returns how many leaderships moved, and how many could not."""
    await app.suspend(DRAINED)
    if not (member := app.member):
        return {"moved": 0, "kept": 0}
    led = [queue.id for queue, state in queues_and_states(member) if state.leader == member.node_id]
    await member.hand_over()
    kept = sum(state.leader == member.node_id for state in filter(None, map(member.view.states.get, led)))
    return {"moved": len(led) - kept, "kept": kept}


@operation
async def revive(app: Application) -> None:
    await _resume(app, SUSPENDED)
    await _resume(app, DRAINED)
    if app.member:
        app.member.liveness.amend(draining=False)
        await app.member.publish_liveness()


@operation
async def count_online_nodes(app: Application) -> int:
    """Those whose application runs. A witness has none."""
    if not (member := app.member):
        return 1
    return len(member.view.live) if member.view.has_majority else 1 + len(member.links.callers())


@operation
async def list_quorum_critical(app: Application) -> list[Row]:
    """What would stop if this node did. Queues with one replica are left out: they always would."""
    if not (member := app.member):
        return []
    rest = member.view.live.keys() - {member.node_id}
    rows = [
        named_queue(queue)
        for queue, state in queues_and_states(member)
        if len(state.replicas) > 1 and state.is_held_by(member.node_id)
        if placement.failures_survivable(state, rest) < 0
    ]
    if await member.is_needed_for_a_majority():
        rows.append(
            {"readable_name": "the majority of etcd", "name": "etcd", "virtual_host": "", "type": "etcd"}
        )
    return rows


@operation
async def list_lagging_replicas(app: Application) -> list[Row]:
    """The queues whose replica on this node is not in sync."""
    if not (member := app.member):
        return []
    return [
        named_queue(queue)
        for queue, state in queues_and_states(member)
        if member.node_id in state.replicas and member.node_id not in (state.leader, *state.in_sync)
    ]
