"""Where a queue should be, and the changes that a supervisor may make to its state. No I/O."""

import random
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec.structs import replace

from broker.amqp import tables
from broker.calls.queue_states import LOST, QueueState
from broker.capabilities import Capability
from broker.definitions.catalog import VhostCatalog
from broker.definitions.queue_settings import policy_definition
from broker.definitions.records import Queue

QUORUM_GROUP_SIZE: Final = 3
_LOCATOR_KEYS: Final = ("queue-leader-locator", "queue-master-locator")


@dataclass
class Nodes:
    """The members that can hold queues, by id, and what they hold."""

    names: dict[str, str]
    available: Collection[str]  # Live, and not drained.
    leading: Counter[str] = field(default_factory=Counter)
    holding: Counter[str] = field(default_factory=Counter)
    quorum_size: int = QUORUM_GROUP_SIZE  # For a quorum queue that asks for none.
    capabilities: frozenset[Capability] = frozenset()  # Those that every member has.

    def count(self, state: QueueState, change: int) -> None:
        self.leading[state.leader] += change
        for node in state.replicas:
            self.holding[node] += change


def policy_of(vhost: VhostCatalog, queue: Queue) -> dict[str, Any]:
    """An operator policy that sets `ha-mode` overrules the policy's mode and its parameters."""
    return policy_definition(vhost, queue)


def _wanted(queue: Queue, policy: dict[str, Any], nodes: Nodes, held: int = 0) -> tuple[list[str], int]:
    """Which nodes may hold it, and how many of them should. `held` is how many do."""
    allowed, mode, parameters = list(nodes.names), policy.get("ha-mode"), policy.get("ha-params")
    if (needed := queue.kind.replicas_need) and needed not in nodes.capabilities:
        return allowed, max(held, 1)
    if queue.kind.has_majority:
        asked = tables.decode(queue.arguments).get("x-quorum-initial-group-size")
        # A small setting is for new queues, and takes no safety from those that are there.
        default = max(nodes.quorum_size, min(held, QUORUM_GROUP_SIZE))
        return allowed, max(asked.value if asked else default, policy.get("target-group-size", 0))
    if queue.exclusive_to or not mode:
        return allowed, 1
    if mode == "exactly" and isinstance(parameters, int):
        return allowed, max(parameters, 1)
    if mode == "nodes" and isinstance(parameters, list):
        listed = [node for node, name in nodes.names.items() if name in parameters]
        return (listed, len(listed)) if listed else (allowed, 1)
    return allowed, len(allowed)


def _minimum(queue: Queue, policy: dict[str, Any], replicas: int) -> int:
    if queue.kind.has_majority:
        return replicas // 2 + 1
    return max(1, min(replicas, int(policy.get("ha-min-in-sync", 2 if replicas >= 3 else 1))))


def settled(state: QueueState, queue: Queue, policy: dict[str, Any], nodes: Nodes) -> QueueState:
    """With the replicas and minimum that it should have. Nodes that hold it already are kept."""
    allowed, count = _wanted(queue, policy, nodes, len(state.replicas))
    chosen = state.replicas if state.are_replicas_chosen else ()
    if chosen:
        count = max(len(chosen), policy.get("target-group-size", 0))
    allowed.sort(
        key=lambda node: (
            node not in chosen,
            node != state.leader,
            node not in state.in_sync,
            node not in state.replicas,
            node not in nodes.available,
            nodes.holding[node],
        )
    )
    replicas = tuple(sorted(allowed[:count])) or state.replicas
    minimum = _minimum(queue, policy, len(replicas))
    return replace(state, replicas=replicas, minimum=minimum, floor=min(state.floor, minimum))


def lone_state(queue: Queue, node: str) -> QueueState:
    return QueueState(queue.id, node, (node,))


def first_state(queue: Queue, policy: dict[str, Any], nodes: Nodes, here: str, locator: str) -> QueueState:
    """For a queue that is declared through the node `here`. `locator` is that node's setting."""
    if queue.exclusive_to:
        return lone_state(queue, here)
    arguments = tables.decode(queue.arguments)
    asked = [arguments["x-" + key].plain for key in _LOCATOR_KEYS if "x-" + key in arguments]
    locator = [*asked, *(policy[key] for key in _LOCATOR_KEYS if key in policy), locator][0]
    allowed = _wanted(queue, policy, nodes)[0]
    candidates = [node for node in allowed if node in nodes.available] or allowed or [here]
    if locator == "random":
        leader = random.choice(candidates)
    elif locator == "client-local" and here in candidates:
        leader = here
    else:
        leader = min(candidates, key=lambda node: (nodes.leading[node], node != here))
    state = settled(lone_state(queue, leader), queue, policy, nodes)
    return replace(state, floor=state.minimum)


def successors(state: QueueState, available: Collection[str]) -> list[str]:
    """Who can take over with no loss."""
    return [
        node
        for node in state.in_sync
        if node != state.leader and node in available and node in state.replicas
    ]


def handed_over(state: QueueState, leader: str) -> QueueState:
    assert leader in state.in_sync
    return replace(state, leader=leader, epoch=state.epoch + 1)


def promoted_by_force(state: QueueState, leader: str) -> QueueState:
    return replace(state, leader=leader, epoch=state.epoch + 1, in_sync={}, floor=1, is_leader_damaged=False)


def out_of_sync(state: QueueState, node: str) -> QueueState:
    """Without that follower in the in-sync set, if the minimum allows."""
    others = {other: replica for other, replica in state.in_sync.items() if other != node}
    is_needed = node == state.leader or len(others) < state.floor or state.is_leader_damaged
    return state if is_needed else replace(state, in_sync=others)


def without(state: QueueState, node: str) -> QueueState | None:
    """With a forgotten node taken out of everything. None if no other node held the queue.

    If the node had the only in-sync replica, another is promoted by force.
    """
    in_sync = {other: replica for other, replica in state.in_sync.items() if other != node}
    replicas = tuple(other for other in state.replicas if other != node)
    if state.leader == node:
        if not (in_sync or replicas):
            return None
        state = handed_over(state, min(in_sync)) if in_sync else promoted_by_force(state, replicas[0])
    replicas = replicas or (state.leader,)
    minimum = min(state.minimum, len(replicas))
    # The set cannot be asked to stay larger than it is; the floor rises again when it has grown.
    floor = min(state.floor, minimum, len(in_sync) or minimum)
    return replace(state, replicas=replicas, in_sync=in_sync, minimum=minimum, floor=floor)


def rebalanced(states: Iterable[QueueState], nodes: Nodes) -> list[QueueState]:
    """Hand-overs after which no node leads two more of these queues than one that could take one."""
    before = {state.queue_id: state for state in states}
    leaders = {queue_id: state.leader for queue_id, state in before.items()}
    leading = Counter(leaders.values())
    moved = True
    while moved:
        moved = False
        for queue_id, state in before.items():
            now = leaders[queue_id]
            choices = [state.leader, *successors(state, nodes.available)]
            best = min(choices, key=lambda node: (node not in nodes.available, leading[node]))
            if best in nodes.available and (now not in nodes.available or leading[best] + 1 < leading[now]):
                leading[now] -= 1
                leading[best] += 1
                leaders[queue_id], moved = best, True
    return [handed_over(one, leaders[key]) for key, one in before.items() if leaders[key] != one.leader]


def failures_survivable(state: QueueState, live: Collection[str]) -> int:
    """How many more of its nodes can fail before it stops confirming. -1 if it has stopped."""
    if state.in_sync.get(state.leader) == LOST:
        return -1
    members = state.in_sync or (state.leader,)
    needed = len(members) if state.is_leader_damaged else state.floor
    return max(-1, sum(node in live for node in members) - needed)


def why_stalled(state: QueueState, live: Collection[str], name_of: Callable[[str], str]) -> str | None:
    if failures_survivable(state, live) >= 0:
        return None
    if state.in_sync.get(state.leader) == LOST:
        return "every replica that was in sync is wiped; force_promote_queue goes on with one"
    members = state.in_sync or (state.leader,)
    running = sum(node in live for node in members)
    if not running:
        names = ", ".join(sorted(map(name_of, members)))
        return (
            f"no in-sync replica is running; it waits for {names}"
            if state.is_replicated
            else f"{names} is down"
        )
    if state.is_leader_damaged:
        names = ", ".join(sorted(name_of(node) for node in members if node not in live))
        return f"its replica on {name_of(state.leader)} is damaged, and waits to be mended from {names}"
    return f"it needs {state.floor} replicas in sync, and has {running} running"
