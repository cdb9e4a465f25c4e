"""Upkeep of every queue's state, by the live node with the lowest id.

Each change is a compare-and-swap, so it does no harm when two nodes think that it is their turn.
"""

import logging
from collections.abc import Iterable
from typing import Any, Final

import trio

from broker.amqp.errors import AmqpError
from broker.calls.queue_states import QueueState
from broker.cluster import placement
from broker.cluster.registry import ClusterRegistry
from broker.cluster.state_writer import StateWriter
from broker.cluster.view import Update, View
from broker.definitions import topology
from broker.definitions.edit import Edit
from broker.definitions.records import Policy, Queue

log = logging.getLogger("leveret.cluster")

GONE_AFTER_S: Final = 10.0
LOOK_INTERVAL_S: Final = 1.0
PAUSE_S: Final = 0.02  # Lets a burst of changes be looked at together.
QUEUES_IN_A_STEP: Final = 500


def dies_with_its_nodes(queue: Queue) -> bool:
    return not (queue.stored or queue.kind.is_hidden)


def holders(state: QueueState) -> set[str]:
    return {state.leader, *state.replicas, *state.in_sync}


class Controller:
    def __init__(self, view: View, registry: ClusterRegistry, writer: StateWriter, node_id: str) -> None:
        self._view, self._registry, self._writer, self._node_id = view, registry, writer, node_id
        self._unchecked: set[int] = set()
        self._down_since_s: dict[str, float] = {}
        self._gone: set[str] = set()
        self._situation: object = None  # When it differs, every queue is checked.

    def note(self, update: Update) -> None:
        if any(isinstance(change.record, Policy) for change in update.changes):
            self._situation = None
        if self._situation:
            self._unchecked.update(state.queue_id for state in update.states)

    async def run(self) -> None:
        while True:
            revision = self._view.revision
            try:
                await self._look()
            except AmqpError as error:
                log.debug("the upkeep of queues is put off: %s", error)
                self._situation = None
                await trio.sleep(LOOK_INTERVAL_S)
            with trio.move_on_after(LOOK_INTERVAL_S):
                await self._view.changed.until(lambda: self._view.revision != revision)  # noqa: B023
            await trio.sleep(PAUSE_S)

    async def _look(self) -> None:
        view, now = self._view, trio.current_time()
        # A node that is not live itself cannot tell who else is merely kept from saying so.
        is_judge = view.has_majority and self._node_id in view.live
        down = view.members.keys() - view.live.keys() if is_judge else set()
        self._down_since_s = {node: self._down_since_s.get(node, now) for node in down}
        self._gone = {node for node, since in self._down_since_s.items() if now - since >= GONE_AFTER_S}
        if not is_judge or self._node_id != min(view.live):
            self._situation, self._unchecked = None, set()
            return
        nodes = view.nodes()
        situation = (nodes.names, nodes.available, nodes.quorum_size, nodes.capabilities, down, self._gone)
        unchecked = list(self._unchecked if situation == self._situation else view.states)
        self._situation, self._unchecked = situation, set()
        for start in range(0, len(unchecked), QUEUES_IN_A_STEP):
            await self._check(unchecked[start : start + QUEUES_IN_A_STEP])
            await trio.lowlevel.checkpoint()

    async def _check(self, ids: list[int]) -> None:
        for state in await self._writer.change(lambda: self._corrections(ids)):
            if state.epoch and not state.in_sync and (queue := self._queue(state.queue_id)):
                log.warning(
                    "%s now goes on from its replica on %s: confirmed messages that it lacks are lost",
                    queue,
                    self._view.name_of(state.leader),
                )
        if self._abandoned(ids):
            for queue in await self._registry.change(lambda edit: self._sweep(edit, ids)):
                log.info("%s is deleted: its node has been down for %.0f s", queue, GONE_AFTER_S)

    def _queue(self, queue_id: int) -> Queue | None:
        return self._registry.catalog.queues_by_id.get(queue_id)

    def _known(self, ids: Iterable[int]) -> list[tuple[Queue, QueueState]]:
        found = ((self._queue(queue_id), self._view.states.get(queue_id)) for queue_id in ids)
        # A queue whose leader is no member belongs to a forget_cluster_node that is under way.
        return [
            (queue, state) for queue, state in found if queue and state and state.leader in self._view.members
        ]

    def _corrections(self, ids: list[int]) -> list[QueueState]:
        nodes, corrected = self._view.nodes(), []
        for queue, state in self._known(ids):
            policy = placement.policy_of(self._registry.catalog.vhosts[queue.vhost], queue)
            wanted = self._led(placement.settled(state, queue, policy, nodes), queue, policy, nodes)
            if wanted != state:
                nodes.count(state, -1)
                nodes.count(wanted, 1)
                corrected.append(wanted)
        return corrected

    def _led(
        self, state: QueueState, queue: Queue, policy: dict[str, Any], nodes: placement.Nodes
    ) -> QueueState:
        view = self._view
        if state.leader in view.live:
            should_leave = state.leader not in state.replicas or state.leader not in nodes.available
            if should_leave and (heirs := placement.successors(state, nodes.available)):
                return placement.handed_over(state, min(heirs, key=nodes.leading.__getitem__))
        awaited = {state.leader, *state.in_sync}
        if state.is_leader_damaged:
            awaited -= view.live.keys()
        if not queue.kind.has_majority and awaited and self._gone >= awaited:
            occasion = (
                "shutdown"
                if (state.leader if state.leader in awaited else min(awaited)) in view.stopped
                else "failure"
            )
            heirs = [node for node in state.replicas if node in view.live]
            heirs = [node for node in heirs if node in state.in_sync] or heirs
            if heirs and policy.get(f"ha-promote-on-{occasion}") == "always":
                return placement.promoted_by_force(state, min(heirs, key=nodes.leading.__getitem__))
        return state

    def _abandoned(self, ids: list[int]) -> list[Queue]:
        known = self._known(ids) if self._gone else []
        return [
            queue for queue, state in known if dies_with_its_nodes(queue) and holders(state) <= self._gone
        ]

    def _sweep(self, edit: Edit, ids: list[int]) -> list[Queue]:
        self._gone = self._gone - self._view.live.keys()
        for queue in (abandoned := self._abandoned(ids)):
            topology.delete_queue(edit, queue.id)
        return abandoned
