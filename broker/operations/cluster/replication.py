"""Where queues' replicas are, and what an operator can do about them."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from msgspec.structs import replace

from broker.amqp.errors import NotFound
from broker.calls.cluster_protocol import ReportReplicas
from broker.calls.operations import Failed
from broker.calls.queue_states import QueueState, worker_on_node
from broker.cluster import placement
from broker.cluster.placement import why_stalled
from broker.definitions import patterns
from broker.definitions.records import Queue
from broker.node.application import Application
from broker.operations.across import ask_all_workers
from broker.operations.table import Row, operation

if TYPE_CHECKING:
    from broker.node.cluster_service import ClusterService

log = logging.getLogger("leveret.cluster")


def queue_pid(node: str, queue: Queue) -> str:
    return f"<{node}.0.{queue.id}.0>"


def named_queue(queue: Queue) -> Row:
    """As a failed health check lists it."""
    return {"readable_name": str(queue), "name": queue.name, "virtual_host": queue.vhost, "type": queue.type}


def worker_of(app: Application, queue: Queue) -> int | None:
    """On the node that leads it. None while that node is down."""
    if not (member := app.member) or not (state := member.registry.state_of(queue.id)):
        return queue.owner
    live = member.view.live.get(state.leader)
    return worker_on_node(queue, live.workers) if live else None


def placement_row(app: Application, queue: Queue) -> Row:
    """RabbitMQ's fields for quorum queues and for mirrored ones, and a few of our own."""
    member = app.member
    name_of: Callable[[str], str]
    if member and (state := member.registry.state_of(queue.id)):
        name_of, live = member.view.name_of, set(member.view.live)
    else:
        state, name_of = placement.lone_state(queue, app.environment.node_name), str
        live = {state.leader}
    leader, others = name_of(state.leader), set(state.replicas) - {state.leader}
    followers = sorted(map(name_of, others & live))
    in_sync = sorted(map(name_of, live & {state.leader, *state.in_sync}))
    synchronised = [name for name in followers if name in in_sync]
    return {
        "node": leader,
        "pid": queue_pid(leader, queue),
        "leader": leader,
        "members": sorted(map(name_of, {state.leader, *others})),
        "online": sorted(map(name_of, live & {state.leader, *others})),
        "in_sync": in_sync,
        "minimum_in_sync": state.floor,
        "failures_survivable": max(0, placement.failures_survivable(state, live)),
        "stalled": why_stalled(state, live, name_of),
        "slave_nodes": followers,
        "synchronised_slave_nodes": synchronised,
        "slave_pids": [queue_pid(name, queue) for name in followers],
        "synchronised_slave_pids": [queue_pid(name, queue) for name in synchronised],
    }


def queues_and_states(member: "ClusterService") -> Iterator[tuple[Queue, QueueState]]:
    for queue_id, state in member.view.states.items():
        if queue := member.registry.catalog.queues_by_id.get(queue_id):
            yield queue, state


def find_queue(app: Application, vhost: str, name: str, exchange: bool) -> Queue:
    """With `exchange`, the one in which that delayed exchange keeps its messages."""
    found = app.registry.catalog.vhost(vhost)
    return found.delay(name) if exchange else found.queue(name)


def _state(member: "ClusterService", queue: Queue) -> QueueState:
    if not (state := member.registry.state_of(queue.id)):
        raise NotFound(f"{queue} has just been deleted")
    return state


async def lags(app: Application) -> dict[int, dict[str, int]]:
    """By queue and node id: how many messages each connected follower still lacks."""
    return {key: lag for _, some in await ask_all_workers(app, ReportReplicas()) for key, lag in some.items()}


@operation
async def list_replicas(app: Application, *, vhost: str, name: str, exchange: bool = False) -> list[Row]:
    queue = find_queue(app, vhost, name, exchange)
    if not (member := app.member):
        return [
            {"node": app.environment.node_name, "role": "leader", "status": "in sync", "messages_behind": 0}
        ]
    lag, state, rows = (await lags(app)).get(queue.id, {}), _state(member, queue), []
    for node in (
        state.leader,
        *sorted({*state.replicas, *state.in_sync} - {state.leader}, key=member.view.name_of),
    ):
        is_in_sync = node == state.leader or node in state.in_sync
        if node not in member.view.live:
            status = "down, in sync" if is_in_sync else "down"
        else:
            status = "in sync" if is_in_sync else "paused" if state.sync_paused else "catching up"
        rows.append(
            {
                "node": member.view.name_of(node),
                "role": "leader" if node == state.leader else "follower",
                "status": status,
                "messages_behind": 0 if is_in_sync else lag.get(node),
            }
        )
    return rows


async def _pause(member: "ClusterService", queue: Queue, paused: bool) -> None:
    def rule() -> list[QueueState]:
        state = _state(member, queue)
        return [replace(state, sync_paused=paused)] if state.revision and state.sync_paused != paused else []

    await member.writer.change(rule)


@operation
async def sync_queue(app: Application, *, vhost: str, name: str, exchange: bool = False) -> None:
    """Returns once every running replica is in sync."""
    queue = find_queue(app, vhost, name, exchange)
    if not (member := app.member):
        return
    view = member.view
    await _pause(member, queue, False)
    while True:
        state, nodes = _state(member, queue), view.nodes()
        policy = placement.policy_of(app.registry.catalog.vhost(vhost), queue)
        # A policy that has just been set may not have reached the state yet.
        is_settled = (
            not state.revision or placement.settled(state, queue, policy, nodes).replicas == state.replicas
        )
        if not any(node in view.live for node in (state.leader, *state.in_sync)):
            raise Failed(f"{queue} cannot be synchronised: {why_stalled(state, view.live, view.name_of)}")
        if is_settled and view.live.keys() & set(state.replicas) <= {state.leader, *state.in_sync}:
            return
        if state.sync_paused:
            raise Failed(f"the synchronisation of {queue} was cancelled")
        if not view.has_majority:
            raise Failed(f"{queue} cannot be synchronised while this node reaches no majority")
        await view.changed.wait()


@operation
async def cancel_sync_queue(app: Application, *, vhost: str, name: str, exchange: bool = False) -> None:
    """Replicas that are behind stay so until `sync_queue`."""
    queue = find_queue(app, vhost, name, exchange)
    if app.member:
        await _pause(app.member, queue, True)


@operation
async def rebalance(
    app: Application, *, type: str = "all", vhost_pattern: str = ".*", queue_pattern: str = ".*"
) -> list[Row]:
    """Spreads the leaders of replicated queues evenly. Returns how many each node then leads."""
    for pattern in (vhost_pattern, queue_pattern):
        patterns.check(pattern)

    def is_chosen(queue: Queue) -> bool:
        return (
            type in ("all", queue.type)
            and patterns.matches(vhost_pattern, queue.vhost)
            and patterns.matches(queue_pattern, queue.name)
        )

    if not (member := app.member):
        queues = app.registry.catalog.queues_by_id.values()
        counts = Counter(queue.type for queue in queues if queue.kind.has_majority and is_chosen(queue))
        return [{"node": app.environment.node_name, "leaders": counts.total(), "by_type": dict(counts)}]
    chosen = {
        queue.id: queue.type
        for queue, state in queues_and_states(member)
        if len(state.replicas) > 1 and is_chosen(queue)
    }

    def states() -> list[QueueState]:
        return list(filter(None, map(member.view.states.get, chosen)))

    await member.writer.change(lambda: placement.rebalanced(states(), member.view.nodes()))
    led: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for state in states():
        led[state.leader][chosen[state.queue_id]] += 1
    return [
        {"node": name, "leaders": led[node].total(), "by_type": dict(led[node])}
        for node, name in sorted(member.view.nodes().names.items(), key=lambda pair: pair[1])
    ]
