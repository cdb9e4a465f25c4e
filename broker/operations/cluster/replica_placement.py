"""Puts the replicas of quorum queues and delayed exchanges on the nodes that an operator chooses.

Only the wish is written. A newcomer catches up by itself, and a leaver stays until the others are in sync.
"""

import logging
from collections.abc import Callable
from typing import Literal

from msgspec.structs import replace

from broker.amqp.errors import PreconditionFailed
from broker.calls.operations import Failed
from broker.calls.queue_states import QueueState
from broker.capabilities import Capability
from broker.cluster import placement
from broker.definitions import patterns
from broker.definitions.records import Queue
from broker.node.application import Application
from broker.operations.cluster.members import node_id
from broker.operations.cluster.replication import find_queue
from broker.operations.table import Row, operation

log = logging.getLogger("leveret.cluster")

Choice = Callable[[set[str]], set[str]]  # From the nodes that hold a queue to those that should.
OK = "ok"


def _quorum_queue(app: Application, vhost: str, name: str, exchange: bool) -> Queue:
    queue = find_queue(app, vhost, name, exchange)
    if not queue.kind.has_majority:
        raise PreconditionFailed(f"{queue} is not a quorum queue; a policy places its replicas")
    return queue


def _obstacle(app: Application, queue: Queue, held: set[str], chosen: set[str]) -> str | None:
    if not chosen:
        return "last_node"
    if app.member and (needed := queue.kind.replicas_need) and not app.member.capabilities.all_have(needed):
        return f"a {queue.kind.noun} stays on its node until every member is upgraded"
    target = placement.policy_of(app.registry.catalog.vhost(queue.vhost), queue).get("target-group-size", 0)
    if len(chosen) < min(len(held), target):
        return f"its policy's target-group-size of {target} would bring the replica back"
    return None


async def _place(app: Application, queues: list[Queue], choose: Choice) -> list[Row]:
    """A row for each queue that was to change."""
    member, rows = app.member, {}

    def rule() -> list[QueueState]:
        changed = []
        for queue in filter(lambda one: one.id in app.registry.catalog.queues_by_id, queues):
            state = member.registry.state_of(queue.id) if member else placement.lone_state(queue, "")
            if not state or (chosen := choose(held := set(state.replicas))) == held:
                continue
            obstacle = _obstacle(app, queue, held, chosen)
            size = len(held if obstacle else chosen)
            rows[queue.id] = {
                "vhost": queue.vhost,
                "name": queue.name,
                "size": size,
                "result": obstacle or OK,
            } | ({"exchange": True} if queue.kind.is_hidden else {})
            if member and not obstacle:
                member.capabilities.require(Capability.CHOSEN_REPLICAS, "choosing a queue's replicas")
                wish = replace(state, replicas=tuple(sorted(chosen)), are_replicas_chosen=True)
                changed.append(placement.settled(wish, queue, {}, nodes))
        return changed

    if member:
        nodes = member.view.nodes()
        await member.writer.change(rule)
    else:
        rule()
    return list(rows.values())


def _running_node(app: Application, name: str) -> str:
    node = node_id(app, name)
    if app.member and node not in app.member.view.live:
        raise Failed(f"{name} is not running")
    return node


def _quorum_queues(app: Application) -> list[Queue]:
    return [queue for queue in app.registry.catalog.queues_by_id.values() if queue.kind.has_majority]


@operation
async def add_replica(app: Application, *, vhost: str, name: str, node: str, exchange: bool = False) -> None:
    queue, new = _quorum_queue(app, vhost, name, exchange), _running_node(app, node)
    if await _place(app, [queue], lambda held: held | {new}):
        log.info("Added a replica of %s on %s", queue, node)


@operation
async def delete_replica(
    app: Application, *, vhost: str, name: str, node: str, exchange: bool = False
) -> None:
    queue, old = _quorum_queue(app, vhost, name, exchange), node_id(app, node)
    for row in await _place(app, [queue], lambda held: held - {old}):
        if row["result"] != OK:
            raise Failed(row["result"])
        log.info("Removed the replica of %s on %s", queue, node)


@operation
async def grow(
    app: Application,
    *,
    node: str,
    strategy: Literal["all", "even"] = "all",
    vhost_pattern: str = ".*",
    queue_pattern: str = ".*",
) -> list[Row]:
    """With "even", only queues that have an even number of replicas get one."""
    for pattern in (vhost_pattern, queue_pattern):
        patterns.check(pattern)
    new = _running_node(app, node)
    queues = [
        queue
        for queue in _quorum_queues(app)
        if patterns.matches(vhost_pattern, queue.vhost) and patterns.matches(queue_pattern, queue.name)
    ]
    rows = await _place(
        app, queues, lambda held: held if strategy == "even" and len(held) % 2 else held | {new}
    )
    log.info("Added replicas of %d queues on %s", len(rows), node)
    return rows


@operation
async def shrink(app: Application, *, node: str) -> list[Row]:
    old = node_id(app, node)
    rows = await _place(app, _quorum_queues(app), lambda held: held - {old})
    kept = sum(row["result"] != OK for row in rows)
    log.info("Removed the replicas of %d queues on %s; %d have to stay", len(rows) - kept, node, kept)
    return rows
