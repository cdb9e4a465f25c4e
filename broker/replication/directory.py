"""Where each queue of a cluster is, as one worker's channels need to know."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Final

from broker.bounds import BOUNDS
from broker.calls.queue_states import QueueState, worker_on_node
from broker.capabilities import Capabilities
from broker.definitions.records import Queue
from broker.front.routes import Routes
from broker.ipc.store_protocol import RecordSink
from broker.native.batch import Batch
from broker.queues.links import CallRoll, ConsumerSink, Counts, QueueGone, QueueLink, QueueRequest, Receipt
from broker.replication.failover import FailoverLink
from broker.replication.mesh import Mesh
from broker.replication.whereabouts import LinkContext, Whereabouts
from broker.routing.replies import REPLY_ID_BIT
from broker.scheduling import Future, Scheduler, resolved

_WORKER_NUMBERS: Final = 100
_NODE_NUMBERS: Final = 9_999_999


def _reply_owner(node: str, worker: int) -> int:
    return (zlib.crc32(node.encode()) % _NODE_NUMBERS + 1) * _WORKER_NUMBERS + worker


class ClusterDirectory:
    """A `Locator`, and the `Workers` of a roll call."""

    def __init__(
        self,
        node: str,
        worker: int,
        workers: int,
        routes: Routes,
        mesh: Mesh,
        scheduler: Scheduler,
        ids: Iterator[int],
        capabilities: Capabilities,
    ) -> None:
        self._node, self._worker, self._workers = node, worker, workers
        self._routes, self._mesh, self._scheduler = routes, mesh, scheduler
        self._link_context = LinkContext(scheduler, ids, capabilities, self._locate)
        self.states: dict[int, QueueState] = {}
        self.reply_owner = _reply_owner(node, worker)
        self._founder = node  # Whose workers the plain numbers in reply addresses mean.
        self._failover_links: dict[int, FailoverLink] = {}

    def note_states(self, states: Iterable[QueueState]) -> None:
        self.states.update((state.queue_id, state) for state in states)

    def link_to(self, queue: Queue) -> QueueLink:
        if queue.id & REPLY_ID_BIT:
            if (worker := queue.owner) is not None and worker < _WORKER_NUMBERS:
                return self._reply_link(self._founder, worker)
            return self._routes.links[queue.owner]
        if not (link := self._failover_links.get(queue.id)):
            link = FailoverLink(queue, self._link_context)
            if queue.id in self._routes.catalog.queues_by_id:
                self._failover_links[queue.id] = link
        return link

    def pending_publishes(self) -> int:
        """Batches that no leader has answered yet, and that only this worker could send again."""
        return sum(link.pending_publishes for link in self._failover_links.values())

    def worker_of(self, queue: Queue) -> int | None:
        state = self.states.get(queue.id)
        return worker_on_node(queue, self._workers) if state and state.leader == self._node else None

    def link_at(self, node: str, worker: int) -> QueueLink | None:
        if node == self._node:
            return self._routes.links.get(worker)
        found = self._mesh.reach((node, worker))
        return found[1] if found else None

    def first_attempt(self, node: str, worker: int) -> Future[None]:
        """Until it resolves, `link_at` may give None only because that worker was never dialled."""
        return resolved(None) if node == self._node else self._mesh.first_attempt((node, worker))

    def _worker_at(self, node: str, queue: Queue) -> int | None:
        peer = self._mesh.peers.get(node)
        workers = self._workers if node == self._node else peer.workers if peer else 0
        return worker_on_node(queue, workers) if workers else None

    def _locate(self, queue_id: int) -> Whereabouts | None:
        if not (queue := self._routes.catalog.queues_by_id.get(queue_id)):
            return None
        if not (state := self.states.get(queue_id)):
            return Whereabouts(None, False, True)
        user = self._failover_links.get(queue_id)
        if is_in_use := not (user and user.is_idle):
            self._dial_replicas(queue, state)
        link, is_dialling = None, False
        if (worker := self._worker_at(state.leader, queue)) is not None:
            if state.leader == self._node:
                link = self._routes.links.get(worker)
            elif found := self._mesh.outgoing.get((state.leader, worker)):
                link = found[1]
            elif is_in_use:
                is_dialling = not self.first_attempt(state.leader, worker).done
        # An exclusive queue is about to be deleted if its node is down, and publishes to it need no nack.
        is_exclusive = bool(queue.exclusive_to)
        return Whereabouts(
            link,
            state.is_replicated,
            state.is_replicated or is_exclusive or is_dialling or self._is_live(state.leader),
            state.leader,
            lambda node: node in state.in_sync and self._is_live(node),
            is_exclusive,
        )

    def _dial_replicas(self, queue: Queue, state: QueueState) -> None:
        """Each may lead next. With the link up, a failover waits for no dialling."""
        for node in {state.leader, *state.replicas, *state.in_sync} - {self._node}:
            if (worker := self._worker_at(node, queue)) is not None:
                self._mesh.reach((node, worker))

    def _is_live(self, node: str) -> bool:
        peer = self._mesh.peers.get(node)
        return peer is not None and peer.live

    def own_workers(self) -> list[QueueLink]:
        return list(filter(None, map(self._routes.links.get, range(self._workers))))

    def callers(self) -> list[RecordSink]:
        return [link for link in self._mesh.incoming if self._is_live(link.node_id)]

    def answer_roll_call(self, call: CallRoll) -> Future[None]:
        link = self._failover_links.get(call.queue_id)
        return link.answer_roll_call(call.epoch) if link else resolved(None)

    def note_peers(self) -> None:
        for node, peer in self._mesh.peers.items():
            for worker in range(self._workers if node == self._node else peer.workers):
                self._reply_link(node, worker)
            # It goes on using the addresses that it gave out as a single node.
            if peer.began_alone:
                self._founder = node
                if node == self._node:
                    self.reply_owner = self._worker
                for worker in range(self._workers, peer.workers):  # An address counts only if it has a link.
                    self._routes.links.setdefault(worker, self._reply_link(node, worker))

    def _reply_link(self, node: str, worker: int) -> QueueLink:
        return self._routes.links.setdefault(_reply_owner(node, worker), _ReplyLink(self, node, worker))

    def review(self, queue_id: int) -> None:
        if link := self._failover_links.get(queue_id):
            link.review()

    async def review_all(self) -> None:
        await self._scheduler.in_turns(list(self._failover_links), BOUNDS.slice_count, self.review)

    def forget(self, queue_id: int) -> None:
        """Its link lives on in whoever still has something to hear from it."""
        self.states.pop(queue_id, None)
        if link := self._failover_links.pop(queue_id, None):
            link.review()


class _ReplyLink:
    """To the direct reply-to queues of one worker. A reply that cannot get there has nobody to read it."""

    def __init__(self, directory: ClusterDirectory, node: str, worker: int) -> None:
        self._directory, self._place = directory, (node, worker)

    def _use(
        self, use: Callable[[QueueLink], object], otherwise: Callable[[], object] = lambda: None
    ) -> None:
        """Calls keep their order while the link is first dialled."""

        def call() -> None:
            link = self._directory.link_at(*self._place)
            use(link) if link else otherwise()

        self._directory.first_attempt(*self._place).then(call)

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        taken = messages.take()
        self._use(
            lambda link: link.enqueue(queue_id, taken, receipt),
            lambda: receipt.part_done(False) if receipt else None,
        )

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        answer: Future[Counts] = Future()

        def ask(link: QueueLink) -> None:
            asked = link.request(request, sink)
            asked.then(lambda: answer.fail(asked.error) if asked.error else answer.resolve(asked.result()))

        self._use(ask, lambda: answer.fail(QueueGone()))
        return answer

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        self._use(lambda link: link.settle(consumer_id, first, end, outcome))

    def credit(self, consumer_id: int, size: int) -> None:
        self._use(lambda link: link.credit(consumer_id, size))

    def grant(self, consumer_id: int, count: int) -> None:
        self._use(lambda link: link.grant(consumer_id, count))
