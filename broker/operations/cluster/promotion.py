"""Letting a stalled queue go on from a replica that may lack messages."""

import logging
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Final

import trio

from broker.amqp.errors import NotFound, PreconditionFailed
from broker.calls.cluster_protocol import ReadReplica, ReplicaContents
from broker.calls.queue_states import LOST, QueueState, worker_on_node
from broker.cluster import placement
from broker.definitions.records import Queue
from broker.node.application import Application
from broker.operations.cluster.replication import find_queue
from broker.operations.table import operation

log = logging.getLogger("leveret.cluster")

READING_S: Final = 5.0


@operation
async def force_promote_queue(app: Application, *, vhost: str, name: str, exchange: bool = False) -> str:
    """Makes this node's replica the queue. Returns what that gives up, if anything."""
    queue = find_queue(app, vhost, name, exchange)
    if not (member := app.member):
        raise PreconditionFailed(f"{queue} is running, and needs no promotion")
    view, here, loss = member.view, member.node_id, ""
    contents = await _read_replica(app, queue)

    def rule() -> list[QueueState]:
        nonlocal loss
        if not (state := member.registry.state_of(queue.id)):
            raise NotFound(f"{queue} has just been deleted")
        complete = view.live.keys() & {state.leader, *state.in_sync}
        complete -= {node for node, replica in state.in_sync.items() if replica == LOST}
        if not placement.why_stalled(state, view.live, view.name_of):
            raise PreconditionFailed(f"{queue} is running, and needs no promotion")
        if complete and here not in complete:
            raise PreconditionFailed(f"{queue} is in sync on {view.name_of(min(complete))}; promote it there")
        if not state.is_held_by(here):
            holders = ", ".join(sorted(map(view.name_of, state.replicas)))
            raise PreconditionFailed(f"this node has no replica of {queue}, which is on {holders}")
        is_whole = here in complete and not state.is_leader_damaged
        loss = "" if is_whole else _describe_loss(state, here, contents, view.name_of)
        return [placement.promoted_by_force(state, here)]

    await member.writer.change(rule)
    log.warning("This node's replica of %s was promoted by force: %s", queue, loss or "nothing is lost")
    return loss


async def _read_replica(app: Application, queue: Queue) -> ReplicaContents | None:
    owner = app.workers[worker_on_node(queue, len(app.workers))]
    with trio.move_on_after(READING_S):
        return next(iter(await app.ask([owner], ReadReplica(queue.id))), None)
    return None


def _describe_loss(
    state: QueueState, here: str, contents: ReplicaContents | None, name_of: Callable[[str], str]
) -> str:
    is_wiped = state.in_sync.get(state.leader) == LOST
    is_damaged = here in state.in_sync and not is_wiped
    text = f"the replica {'is damaged' if is_damaged else 'was not in sync'}"
    if contents:
        text += f", and holds {contents.messages:,} message{'s' * (contents.messages != 1)}"
    if contents and contents.newest_ms:
        text += f", the newest from {datetime.fromtimestamp(contents.newest_ms / 1000, UTC):%F %T} UTC"
    if is_wiped:
        text += f". Any other confirmed message was lost with the disk of {name_of(state.leader)}"
    else:
        others = ", ".join(sorted(map(name_of, {state.leader, *state.in_sync} - {here})))
        text += f". Any other confirmed message is lost, and is deleted on {others} at the next start there"
    return text + ". Messages that were acknowledged may come again"
