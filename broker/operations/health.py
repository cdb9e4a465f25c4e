"""What health checks ask of a node. None waits for another node, so one that hangs fails no other's probe."""

from typing import Final

import trio

from broker.calls import protocol
from broker.cluster.placement import why_stalled
from broker.definitions import patterns
from broker.ipc.trio_control import gather
from broker.node.application import Application
from broker.operations.cluster.maintenance import count_online_nodes
from broker.operations.cluster.replication import queues_and_states
from broker.operations.scope import vhosts_named
from broker.operations.table import Row, operation

WORKER_PATIENCE_S: Final = 5.0


@operation
async def describe_service(app: Application) -> Row:
    """Why the node serves no clients, if it does not, and how many it has. Anyone may ask, so it is cheap."""
    asked = app.tell(app.workers, protocol.CountOpen())
    with trio.move_on_after(WORKER_PATIENCE_S):
        await gather(asked)
    counts = [answer.result()[0] for answer in asked if answer.done and not answer.error]
    return {
        "problem": "; ".join(sorted(app.suspensions)) or (None if counts else "no worker answers"),
        "connections": sum(counts),
    }


@operation
async def check_metadata_store(app: Application, *, with_data: bool = False) -> str | None:
    """The problem, if there is one. An application runs only once its definitions are loaded."""
    if with_data and not app.registry.catalog.vhosts:
        return "Metadata store has not yet been initialized: it reports to have no virtual hosts"
    return None


@operation
async def list_leaderless_queues(
    app: Application, *, vhost: str | None = None, pattern: str = ".*"
) -> list[Row]:
    """Quorum queues and delayed exchanges whose leader is down, or cannot serve."""
    patterns.check(pattern)
    vhosts = {one.name for one in vhosts_named(app, vhost)}
    if not (member := app.member):
        return []
    view = member.view
    return [
        {"readable_name": str(queue), "name": queue.name, "virtual_host": queue.vhost, "type": queue.type}
        for queue, state in queues_and_states(member)
        if queue.kind.has_majority and queue.vhost in vhosts and patterns.matches(pattern, queue.name)
        if not view.has_majority or state.leader not in view.live or why_stalled(state, view.live, str)
    ]


@operation
async def cluster_size(app: Application) -> Row:
    return {"online": await count_online_nodes(app), "target": app.settings.cluster.target_size_hint or 1}


@operation
async def is_clustered(app: Application) -> bool:
    return app.member is not None
