"""A worker's part in a cluster: which queues it serves or copies, as the states in etcd say."""

import logging
import os
from collections.abc import Callable, Iterable, Mapping
from typing import Final

from broker.amqp.errors import ResourceError
from broker.bounds import BOUNDS
from broker.calls import cluster_protocol
from broker.calls.queue_states import Peer, QueueState, worker_on_node
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.front.context import FrontContext
from broker.ipc.control import ControlChannel
from broker.ipc.store_protocol import RecordSink, ToStore
from broker.native.poller import Poller
from broker.queues.delivered_mark import erase_mark
from broker.queues.served import ServedQueue
from broker.replication import contents, wire
from broker.replication.directory import ClusterDirectory
from broker.replication.handover import Handovers, finish_work, within
from broker.replication.leader import Leader
from broker.replication.mesh import Mesh
from broker.replication.node_link import NodeLink
from broker.replication.pace import Pace
from broker.replication.replica import Replica
from broker.replication.roll_call import RollCalls
from broker.scheduling import Future, spawn

log = logging.getLogger("leveret.mirroring")

HANGING_UP_S: Final = 2.0  # A node that takes longer to read its receipts is left in doubt.


class WorkerCluster:
    """The `ReplicaContext` of this worker's replicas, and its mesh's listener."""

    def __init__(
        self,
        call: cluster_protocol.EnterCluster,
        control: ControlChannel,
        poller: Poller,
        front: FrontContext,
        workers: int,
        settings_of: Callable[[Queue], QueueSettings],
    ) -> None:
        self.node_id, self.scheduler = call.identity.node_id, front.scheduler
        self.pace = Pace(self.scheduler)
        self.store = front.host.context.persistent
        self.store.on_damaged, self.store.on_restarted = self._distrust_replica, self._doubt_replicas
        self._control, self._host, self._settings_of = control, front.host, settings_of
        self._catalog, self._worker, self._workers = front.routes.catalog, front.worker, workers
        self._capabilities = front.host.context.capabilities
        self._mesh = Mesh(poller, self.scheduler, call.identity, self._host, self)
        self._directory = ClusterDirectory(
            self.node_id,
            front.worker,
            workers,
            front.routes,
            self._mesh,
            self.scheduler,
            front.ids,
            self._capabilities,
        )
        self._roll_calls = RollCalls(self._host, self._directory, self._directory.answer_roll_call)
        self._directory.note_states(call.states)
        front.routes.enter_cluster(self._directory)
        self._replicas: dict[int, Replica] = {}
        # Our predecessor may have told their consumers to keep their claims, whose indexes we could use anew.
        self._awaiting_epoch = {one.queue_id for one in call.states if one.is_replicated and not one.epoch}
        self._handovers = Handovers(self._host, lambda queue_id: self._place(queue_id, at_once=True))
        self._proposals: list[QueueState] = []
        self._is_review_due = False
        self._unplaced = 0  # States that have come, and wait for their turn.
        self._started = Future[None]()
        self._started.then(lambda: self.place(self._catalog.queues_by_id.values()))
        self._is_distrusted = False
        self._set_peers(call.peers)
        control.serve(cluster_protocol.SetPeers, lambda call: self._set_peers(call.peers))
        control.serve(cluster_protocol.SetStates, lambda call: spawn(self._set_states(call.states)))
        control.serve(cluster_protocol.AwaitHandovers, lambda _: spawn(self._await_handovers()))
        control.serve(cluster_protocol.RefuseOtherNodes, lambda _: self._refuse_other_nodes())
        control.serve(cluster_protocol.HangUp, lambda _: spawn(self._hang_up()))
        control.serve(cluster_protocol.TakeLink, lambda _: self._take_link(*control.fds))
        control.serve(
            cluster_protocol.DistrustReplicas, lambda _: spawn(self._distrust_replicas(), ResourceError)
        )
        control.serve(cluster_protocol.ReportReplicas, lambda _: self._report_replicas())
        control.serve(cluster_protocol.ReadReplica, lambda call: spawn(self._read_replica(call.queue_id)))

    # What the supervisor says

    def is_ours(self, queue: Queue) -> bool:
        """Whether this worker serves it with no replication."""
        state = self._directory.states.get(queue.id)
        here = state is not None and state.leader == self.node_id and not state.epoch
        is_served = here and queue.id not in self._awaiting_epoch
        return is_served and worker_on_node(queue, self._workers) == self._worker

    def start(self) -> None:
        """Once the queues that `is_ours` names are recovered."""
        self._started.resolve(None)
        self._note_if_reachable()

    def _note_if_reachable(self) -> None:
        """The supervisor passes links on only once the node is live."""
        if self._started.done and self.is_live(self.node_id):
            self._roll_calls.note_reachable()

    def place(self, queues: Iterable[Queue]) -> None:
        for queue in queues:
            self._place(queue.id)
        self._is_distrusted &= not self._started.done

    def _place(self, queue_id: int, *, at_once: bool = False) -> None:
        queue, state = self._catalog.queues_by_id.get(queue_id), self._directory.states.get(queue_id)
        if (
            not (self._started.done and queue and state)
            or worker_on_node(queue, self._workers) != self._worker
        ):
            return
        replica = self._replicas.get(queue_id)
        if replica and not at_once and self._handovers.delay(replica, state):
            return
        if not state.is_held_by(self.node_id):
            self.forget_copy(queue_id)
        elif replica:
            replica.set_state(state)
        elif state.is_replicated or queue_id in self._awaiting_epoch:
            if queue_id in self._awaiting_epoch:
                self._host.context.transient.change(ToStore.DELETE, queue_id)  # What was paged out.
            replica = self._replicas[queue_id] = Replica(self, state)
            if self._is_distrusted:
                replica.distrust()
        elif queue_id not in self._host.hosted:
            self._host.add(queue, self._settings_of(queue))

    def forget_copy(self, queue_id: int) -> None:
        self._host.remove(queue_id)
        if replica := self._replicas.pop(queue_id, None):
            replica.remove()

    def forget(self, queue_id: int) -> None:
        self.forget_copy(queue_id)
        self._directory.forget(queue_id)

    async def _set_states(self, states: list[QueueState]) -> None:
        def follow(state: QueueState) -> None:
            self._unplaced -= 1
            self._place(state.queue_id)
            self._directory.review(state.queue_id)

        self._directory.note_states(states)
        self._unplaced += len(states)
        await self.scheduler.in_turns(states, BOUNDS.slice_count, follow)

    async def _await_handovers(self) -> None:
        while self._unplaced:
            await self.scheduler.next_turn()
        await self._handovers.await_all()

    def _refuse_other_nodes(self) -> None:
        self._mesh.refuse_requests()

    async def _hang_up(self) -> None:
        await self.store.sync()
        await self._host.context.transient.sync()
        await within(self.scheduler, HANGING_UP_S, self._mesh.hang_up())
        await self._visit_replicas(Replica.seal)

    def _set_peers(self, peers: list[Peer]) -> None:
        self._mesh.set_peers(peers)
        self._directory.note_peers()
        self._note_if_reachable()
        self.on_links_changed()

    def _take_link(self, fd: int) -> None:
        if self._started.done:
            self._mesh.take(fd)
        else:
            os.close(fd)  # It dials again.

    async def _distrust_replicas(self) -> None:
        self._is_distrusted = not self._started.done
        for replica in self._replicas.values():
            replica.distrust()
        await self._started
        for replica in list(self._replicas.values()):
            await replica.opened
        if not await self.store.sync():
            raise ResourceError("the persistent store cannot write")

    def _distrust_replica(self, queue_id: int) -> None:
        self._is_distrusted |= not self._started.done
        if replica := self._replicas.get(queue_id):
            log.warning("the replica of queue %x met damage on disk, and is mended from the others", queue_id)
            replica.distrust()

    def _doubt_replicas(self) -> None:
        for replica in list(self._replicas.values()):
            replica.doubt()

    async def _read_replica(self, queue_id: int) -> cluster_protocol.ReplicaContents:
        queue = self._catalog.queues_by_id.get(queue_id)
        priority_max = self._settings_of(queue).max_priority if queue else 0
        return await contents.read(self.store, self.scheduler, queue_id, priority_max)

    def _report_replicas(self) -> Mapping[int, Mapping[str, int]]:
        leaders = (replica.leader for replica in self._replicas.values() if replica.leader)
        return {
            one.queue_id: {node: session.lacks for node, session in one.sessions.items()} for one in leaders
        }

    # What the mesh says

    def on_links_changed(self) -> None:
        self._capabilities.update(self._mesh.capabilities_by_name())
        if not self._is_review_due:
            self._is_review_due = True
            self.scheduler.soon(lambda: spawn(self._review()))

    async def _review(self) -> None:
        self._is_review_due = False
        await self._visit_replicas(Replica.review)
        await self._directory.review_all()

    async def _visit_replicas(self, visit: Callable[[Replica], object]) -> None:
        await self.scheduler.in_turns(list(self._replicas.values()), BOUNDS.slice_count, visit)

    def on_incoming_closed(self, link: NodeLink) -> None:
        spawn(self._visit_replicas(lambda replica: replica.on_link_closed(link)))

    def on_replication(
        self,
        link: NodeLink,
        operation: int,
        queue_id: int,
        subject: int,
        value: int,
        count: int,
        payload: bytes,
    ) -> None:
        content = link.received.take(count) if operation in (wire.APPEND, wire.FOUND) else payload
        if operation == wire.ROLL_CALL:
            self._roll_calls.on_roll_call(link, queue_id, epoch=subject, ticket=value)
        elif operation == wire.PRESENT:
            self._roll_calls.on_present(ticket=subject)
        elif not (replica := self._replicas.get(queue_id)):
            if operation == wire.HELLO:
                link.send(wire.REFUSE, queue_id, subject)
        elif operation == wire.HELLO:
            replica.on_hello(link, session=subject, epoch=value)
        elif operation < wire.INVENTORY:
            replica.on_record(link, operation, subject, value, content)
        elif replica.leader:
            replica.leader.on_record(link.node_id, link, operation, subject, value, content)

    # What replicas ask

    def is_live(self, node: str) -> bool:
        peer = self._mesh.peers.get(node)
        return peer is not None and peer.live

    def wire_to(self, node: str, queue_id: int) -> RecordSink | None:
        peer, queue = self._mesh.peers.get(node), self._catalog.queues_by_id.get(queue_id)
        if not (peer and peer.workers and queue):
            return None
        found = self._mesh.reach((node, worker_on_node(queue, peer.workers)))
        return found[0] if found else None

    def propose(self, state: QueueState) -> None:
        if not self._proposals:
            self.scheduler.soon(self._send_proposals)
        self._proposals.append(state)

    def _send_proposals(self) -> None:
        proposals, self._proposals = self._proposals, []
        self._control.call(cluster_protocol.ProposeStates(proposals))

    def make_durable(self, queue_id: int) -> Future[dict[int, int]]:
        return spawn(self._make_durable(queue_id))

    async def _make_durable(self, queue_id: int) -> dict[int, int]:
        await finish_work(self._host, queue_id)
        counts = self._host.sender_counts(queue_id)
        await self._host.withdraw(queue_id, keep_all=True)
        record, state = self._catalog.queues_by_id.get(queue_id), self._directory.states.get(queue_id)
        if record and state and state.epoch:  # A forced promotion.
            erase_mark(self.store, record, self._settings_of(record).max_priority)
        return counts

    def serve(self, queue_id: int) -> None:
        if (replica := self._replicas.get(queue_id)) and replica.leader:
            spawn(self._serve(replica.leader))

    async def _serve(self, leader: Leader) -> None:
        record = self._catalog.queues_by_id[leader.queue_id]
        queue = self._host.make(record, self._settings_of(record), leader)
        await queue.recover({})
        if (replica := self._replicas.get(leader.queue_id)) and replica.leader is leader:
            self._host.install(queue)
            queue.configure(self._settings_of(record))
            self._roll_calls.begin(leader.queue_id)
            self._directory.review(leader.queue_id)
        else:
            await queue.withdraw(keep_all=False)

    def restate(self, queue_id: int) -> None:
        if isinstance(queue := self._host.hosted.get(queue_id), ServedQueue):
            queue.messages.restate_returns()

    def wake(self, queue_id: int) -> None:
        if queue := self._host.hosted.get(queue_id):
            queue.wake()

    def withdraw(self, queue_id: int) -> None:
        spawn(self._host.withdraw(queue_id))
