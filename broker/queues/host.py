"""All the queues that one worker owns. It is also the link to them for that worker's own channels."""

from collections.abc import Callable, Iterable, Mapping
from typing import Final

from broker.amqp.errors import AmqpError
from broker.bounds import BOUNDS
from broker.definitions.kinds import CLASSIC, DELAY, QUORUM
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import ALL, Batch
from broker.native.client import REQUEUE
from broker.queues import links, reclaiming
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.delay import DelayQueue
from broker.queues.hosted import HostedQueue, QueueClass
from broker.queues.links import ConsumerSink, Counts, QueueGone, QueueRequest, Receipt
from broker.queues.senders import SenderSession
from broker.queues.served import ServedQueue, forget_consumer
from broker.queues.storage import Replication
from broker.scheduling import Future, resolved, spawn

_CLASSES: Final[dict[str, QueueClass]] = {CLASSIC: ServedQueue, QUORUM: ServedQueue, DELAY: DelayQueue}


class QueueHost:
    def __init__(self, context: QueueContext) -> None:
        self.context = context
        self.hosted: dict[int, HostedQueue] = {}
        self.consumers: dict[int, Consumer] = {}
        self.past_counters: dict[str, QueueCounters] = {}  # Of deleted queues, by type.
        self._sessions: dict[int, SenderSession] = {}
        self._sessions_by_sender: dict[int, dict[int, int]] = {}  # By queue id.
        self._answer_roll_call: Callable[[links.CallRoll], Future[None]] = lambda call: resolved(None)

    def answer_roll_calls(self, answer: Callable[[links.CallRoll], Future[None]]) -> None:
        """For this worker's own consumers, of queues wherever they are."""
        self._answer_roll_call = answer

    # What the definitions say

    def make(
        self, record: Queue, settings: QueueSettings, replication: Replication | None = None
    ) -> HostedQueue:
        """It serves nothing until it is installed."""
        return _CLASSES[record.type](self.context, record, settings, replication, self.consumers)

    def add(self, record: Queue, settings: QueueSettings) -> None:
        """A queue that has nothing on disk, or one that `recover` will fill."""
        self.install(self.make(record, settings))

    def install(self, queue: HostedQueue) -> None:
        self.hosted[queue.record.id] = queue
        if self.context.started:
            queue.start()

    async def recover(self, delivered_marks: Mapping[int, int]) -> None:
        stored = (queue for queue in self.hosted.values() if queue.record.stored)
        for opened in [spawn(queue.recover(delivered_marks)) for queue in stored]:
            await opened

    def start(self) -> None:
        """Expiry and delays may begin now, since every other queue can be reached."""
        self.context.start()
        for queue in self.hosted.values():
            queue.start()

    def remove(self, queue_id: int) -> None:
        if queue := self._take_out(queue_id):
            queue.remove()

    async def withdraw(self, queue_id: int, *, keep_all: bool = False) -> None:
        """Another leader or another epoch will serve it from the persistent store."""
        if queue := self._take_out(queue_id):
            await queue.withdraw(keep_all=keep_all)

    def _take_out(self, queue_id: int) -> HostedQueue | None:
        self._end_sessions(queue_id)
        if (queue := self.hosted.pop(queue_id, None)) and not queue.record.kind.is_hidden:
            self.past_counters.setdefault(queue.record.type, QueueCounters()).add(queue.counters)
        return queue

    def delivered_marks(self) -> dict[int, int]:
        """For `recover` after a clean stop."""
        stored = (queue for queue in self.hosted.values() if queue.record.stored)
        return {log: mark for queue in stored for log, mark in queue.delivered_marks().items()}

    def _end_sessions(self, queue_id: int) -> None:
        for session in self._sessions_by_sender.pop(queue_id, {}).values():
            del self._sessions[session]

    # The link

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        queue = self.hosted.get(queue_id) or self._sessions.get(queue_id)
        if queue:
            queue.enqueue(messages, receipt)
            return
        if session := self._sessions.get(queue_id & ~links.UNCONFIRMED_BIT):
            session.enqueue_unconfirmed(messages, receipt)
            return
        messages.drop()
        if receipt and queue_id & links.SESSION_BIT:
            receipt.part_done(False, [links.NOT_HERE])
        elif receipt:
            receipt.part_done(True)  # As if they had come just before the delete.

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        if consumer := self.consumers.get(consumer_id):
            consumer.queue.settle(consumer, first, end, outcome)
            if consumer.cancelled and not consumer.held_count:
                forget_consumer(self.consumers, consumer)

    def redirect(self, consumer_id: int, sink: ConsumerSink) -> None:
        self.consumers[consumer_id].redirect(sink)

    def credit(self, consumer_id: int, size: int) -> None:
        if consumer := self.consumers.get(consumer_id):
            consumer.credit(size)

    def grant(self, consumer_id: int, count: int) -> None:
        if (consumer := self.consumers.get(consumer_id)) and not consumer.cancelled:
            consumer.grant(count)

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        return spawn(self._answer(request, sink), (AmqpError, QueueGone))

    async def _answer(self, request: QueueRequest, sink: ConsumerSink | None) -> Counts:
        match request:
            case links.Cancel():
                await self._cancel([request.consumer_id], requeue=False)
            case links.Release():
                await self._cancel(request.consumer_ids, requeue=True)
            case links.SharePrefetch() | links.SetPrefetch():
                self._set_prefetch(request)
            case links.Attach():
                return await self._attach(request)
            case links.Describe():
                if sink and (consumer := self.consumers.get(request.subject)):
                    reclaiming.describe(consumer, sink)
            case links.CallRoll():
                await self._answer_roll_call(request)
            case _:
                return await self._find(request.queue_id).answer(request, sink)
        return Counts()

    def _find(self, queue_id: int) -> HostedQueue:
        if not (queue := self.hosted.get(queue_id)):
            raise QueueGone
        return queue

    async def _attach(self, request: links.Attach) -> Counts:
        queue = self._find(request.queue_id)
        if isinstance(queue, ServedQueue):
            await queue.await_publishing()
        by_sender = self._sessions_by_sender.setdefault(request.queue_id, {})
        self._sessions.pop(by_sender.get(request.sender, 0), None)
        by_sender[request.sender] = request.session
        session = self._sessions[request.session] = SenderSession(self.context, queue, request)
        return session.open()

    def sender_counts(self, queue_id: int) -> dict[int, int]:
        """For the first leader of a queue that was not replicated."""
        sessions = self._sessions_by_sender.get(queue_id, {})
        return {sender: self._sessions[session].count for sender, session in sessions.items()}

    def _set_prefetch(self, request: links.SharePrefetch | links.SetPrefetch) -> None:
        if not (consumer := self.consumers.get(request.consumer_id)) or consumer.no_ack:
            return
        if isinstance(request, links.SetPrefetch):
            consumer.set_prefetch(request.prefetch or self.context.held_max)
        else:
            consumer.share_prefetch(request.shared)

    async def _cancel(self, consumer_ids: Iterable[int], *, requeue: bool) -> None:
        left: dict[int, None] = {}  # Queue ids.
        for consumer in filter(None, map(self.consumers.get, consumer_ids)):
            if consumer.cancel():
                left[consumer.queue.record.id] = None
            self.settle(consumer.id, 0, ALL if requeue else 0, REQUEUE)
        deleting = [queue.note_consumer_gone() for queue in map(self.hosted.get, left) if queue]
        for deleted in filter(None, deleting):
            await deleted

    # Memory

    async def page_out(self, size: int) -> None:
        """Moves about `size` bytes of messages to disk, from the largest queues."""
        sizes: dict[HostedQueue, int] = {}
        in_turns, count = self.context.scheduler.in_turns, BOUNDS.slice_count
        await in_turns(
            list(self.hosted.values()), count, lambda queue: sizes.setdefault(queue, queue.memory())
        )
        scheduler, transient = self.context.scheduler, self.context.transient
        in_this_turn = 0
        for queue in sorted(filter(sizes.get, sizes), key=sizes.__getitem__, reverse=True):
            if size <= 0:
                return
            if in_this_turn >= BOUNDS.read_size:
                # Until the store has them, they are in memory a second time.
                written: Future[bool] = Future()
                transient.when_safe(transient.sequence, written.resolve)
                await written
                await scheduler.next_turn()
                in_this_turn = 0
            queue.page_out()
            size -= sizes[queue]
            in_this_turn += max(sizes[queue], BOUNDS.read_size // count)
