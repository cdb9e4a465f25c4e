"""All the queues that one worker owns. It is also the link to them for that worker's own channels."""

import logging
from collections.abc import Iterable, Mapping

from broker.amqp.errors import AmqpError, PreconditionFailed, ResourceError
from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import DELAY, Queue
from broker.native.batch import ALL, Batch
from broker.native.client import REQUEUE
from broker.queues import links
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.delay import DelayQueue
from broker.queues.links import ConsumerSink, Counts, Notice, QueueGone, QueueRequest, Receipt
from broker.queues.queue import MessageQueue
from broker.queues.senders import SenderSession
from broker.scheduling import Future, Timer, spawn

log = logging.getLogger("leveret.queue")


class QueueHost:
    def __init__(self, context: QueueContext) -> None:
        self.context = context
        self.queues: dict[int, MessageQueue] = {}
        self.delays: dict[int, DelayQueue] = {}
        self.consumers: dict[int, Consumer] = {}
        self.past_counters: dict[str, QueueCounters] = {}  # Of deleted queues, by type.
        self._sessions: dict[int, SenderSession] = {}
        self._sessions_by_sender: dict[int, dict[int, int]] = {}  # By queue id.
        self._leaving: set[int] = set()  # Queues on which no commit may begin, since they are to move.
        self._deleting: dict[int, Future[None]] = {}
        self._idle_timers: dict[int, Timer] = {}

    # What the definitions say

    def add(self, record: Queue, settings: QueueSettings) -> None:
        """A queue that has nothing on disk, or one that `recover` will fill."""
        if record.type == DELAY:
            self.delays[record.id] = DelayQueue(self.context, record)
        else:
            self.install(MessageQueue(self.context, record, settings))

    def install(self, queue: MessageQueue) -> None:
        self.queues[queue.record.id] = queue
        self._note_use(queue)
        if self.context.started:
            queue.start()

    def configure(self, queue: MessageQueue, settings: QueueSettings) -> None:
        if settings != queue.settings:
            queue.configure(settings)
            self._note_use(queue)

    async def recover(self, delivered_marks: Mapping[int, int]) -> None:
        opening = [spawn(delay.recover()) for delay in self.delays.values() if delay.record.stored]
        opening += [
            spawn(q.backlog.recover(delivered_marks)) for q in self.queues.values() if q.record.stored
        ]
        for opened in opening:
            await opened

    def start(self) -> None:
        """Expiry and delays may begin now, since every other queue can be reached."""
        self.context.started = True
        for queue in self.queues.values():
            queue.start()
        for delay in self.delays.values():
            delay.start()

    def remove(self, queue_id: int) -> None:
        if delay := self.delays.pop(queue_id, None):
            delay.remove()
        elif queue := self.queues.get(queue_id):
            self._stop(queue, Notice.CANCELLED)
            queue.close(delete=True)
        self._end_sessions(queue_id)

    async def withdraw(self, queue_id: int, *, keep_all: bool = False) -> None:
        """Another leader or another epoch will serve it from the persistent store."""
        if queue := self.queues.get(queue_id):
            self._end_sessions(queue_id)
            in_memory = self._stop(queue, Notice.MOVED)
            if keep_all:
                await queue.storage.keep_all(in_memory, queue.backlog.lane_ends())
                if queue.backlog.deduplication:
                    queue.backlog.deduplication.forget_all()  # The originals need no backup now.
            queue.close(delete=False)

    def _stop(self, queue: MessageQueue, notice: Notice) -> Batch:
        del self.queues[queue.record.id]
        if timer := self._idle_timers.pop(queue.record.id, None):
            timer.cancel()
        self.past_counters.setdefault(queue.record.type, QueueCounters()).add(queue.counters)
        return queue.stop(self._forget, notice)

    def refuse_commits(self, queue_id: int) -> None:
        """Until it is withdrawn."""
        if queue_id in self.queues:
            self._leaving.add(queue_id)

    def has_commits(self, queue_id: int) -> bool:
        sessions = self._sessions_by_sender.get(queue_id, {}).values()
        return any(self._sessions[session].is_committing for session in sessions)

    def _end_sessions(self, queue_id: int) -> None:
        self._leaving.discard(queue_id)
        for session in self._sessions_by_sender.pop(queue_id, {}).values():
            del self._sessions[session]

    # The link

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        queue = self.queues.get(queue_id) or self._sessions.get(queue_id) or self.delays.get(queue_id)
        if queue:
            queue.enqueue(messages, receipt)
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
                self._forget(consumer)

    def credit(self, consumer_id: int, size: int) -> None:
        if consumer := self.consumers.get(consumer_id):
            consumer.window += size
            consumer.queue.offer_turn(consumer)

    def grant(self, consumer_id: int, count: int) -> None:
        if (consumer := self.consumers.get(consumer_id)) and not consumer.cancelled:
            consumer.granted, consumer.awaits_grant = count, False
            consumer.queue.consumers.offer(consumer)
            consumer.queue.serve()
            consumer.granted = 0
            consumer.sink.notify(Notice.GRANT_SPENT)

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
                return self._attach(request)
            case links.HoldLeader():
                session = self._sessions.get(request.session)
                if not session or (request.begins and request.queue_id in self._leaving):
                    raise PreconditionFailed("the queue is changing its leader")
                session.note_commit(request.begins)
            case _:
                if deleting := self._deleting.get(request.queue_id):
                    await deleting
                if not (queue := self.queues.get(request.queue_id)):
                    raise QueueGone
                if queue.backlog.finding_keys:
                    await queue.backlog.finding_keys
                if queue.backlog.uncommitted and not isinstance(request, links.Count | links.Subscribe):
                    await queue.backlog.committed()
                if isinstance(request, links.Purge | links.Delete) and not queue.removed:
                    queue.serve()
                    await queue.dropping.caught_up()
                if queue.removed:
                    raise QueueGone
                return await self._answer_for(queue, request, sink)
        return Counts()

    def _attach(self, request: links.Attach) -> Counts:
        if not (queue := self.queues.get(request.queue_id) or self.delays.get(request.queue_id)):
            raise QueueGone
        by_sender = self._sessions_by_sender.setdefault(request.queue_id, {})
        self._sessions.pop(by_sender.get(request.sender, 0), None)
        by_sender[request.sender] = request.session
        session = self._sessions[request.session] = SenderSession(self.context, queue, request)
        return session.open()

    def sender_counts(self, queue_id: int) -> dict[int, int]:
        """For the first leader of a queue that was not replicated."""
        sessions = self._sessions_by_sender.get(queue_id, {})
        return {sender: self._sessions[session].count for sender, session in sessions.items()}

    async def _answer_for(
        self, queue: MessageQueue, request: QueueRequest, sink: ConsumerSink | None
    ) -> Counts:
        if isinstance(request, links.Subscribe):
            assert sink
            consumer = Consumer(queue, request, sink, self.context.held_max)
            queue.subscribe(consumer)
            self.consumers[consumer.id] = consumer
            self._note_use(queue)
            return Counts()
        if isinstance(request, links.Get):
            assert sink
            getter = Consumer(
                queue, links.Subscribe(request.queue_id, request.consumer_id, request.no_ack), sink
            )
            self.consumers[getter.id] = getter
            self._note_use(queue)
            counts = await queue.get(getter)
            if not getter.held_count:
                self._forget(getter)
            return counts
        counts = queue.counts()
        if isinstance(request, links.Count):
            self._note_use(queue)
        elif isinstance(request, links.Delete):
            if request.if_unused and counts.consumers:
                raise PreconditionFailed(f"{queue.record} in use")
            if request.if_empty and (
                counts.messages or (queue.backlog.parking and queue.backlog.parking.count)
            ):
                raise PreconditionFailed(f"{queue.record} not empty")
            await self._delete(queue)
        elif isinstance(request, links.Purge):
            queue.backlog.purge()
            # A purge is how room is made on a full disk, so it does not fail with the sync.
            if not await queue.storage.sync() and queue.removed:
                raise QueueGone
        elif not await queue.storage.sync():
            raise ResourceError(f"{queue.record} cannot write to disk")
        return counts

    def _set_prefetch(self, request: links.SharePrefetch | links.SetPrefetch) -> None:
        if not (consumer := self.consumers.get(request.consumer_id)) or consumer.no_ack:
            return
        if isinstance(request, links.SetPrefetch):
            consumer.prefetch = request.prefetch or self.context.held_max
        else:
            consumer.shared, consumer.awaits_grant = request.shared, False
        consumer.queue.consumers.rest(consumer)
        consumer.queue.offer_turn(consumer)

    async def _cancel(self, consumer_ids: Iterable[int], *, requeue: bool) -> None:
        left: dict[MessageQueue, None] = {}
        for consumer in filter(None, map(self.consumers.get, consumer_ids)):
            if consumer in consumer.queue.consumers.members:
                consumer.queue.unsubscribe(consumer)
                left[consumer.queue] = None
            consumer.cancelled = True
            self.settle(consumer.id, 0, ALL if requeue else 0, REQUEUE)
        deleting = []
        for queue in left:
            self._note_use(queue)
            if queue.record.auto_delete and not queue.consumers.members:
                deleting.append(self._delete(queue))
        for deleted in deleting:
            await deleted

    def _forget(self, consumer: Consumer) -> None:
        self.consumers.pop(consumer.id, None)
        consumer.queue.holders.pop(consumer.id, None)

    def _delete(self, queue: MessageQueue) -> Future[None]:
        """Requests wait meanwhile, and then find the queue gone."""
        queue_id = queue.record.id
        if not (deleting := self._deleting.get(queue_id)):
            deleting = self._deleting[queue_id] = spawn(self._undeclare(queue), AmqpError)
            deleting.then(lambda: self._deleting.pop(queue_id, None))
        return deleting

    async def _undeclare(self, queue: MessageQueue) -> None:
        """What has died, or should have, goes out first."""
        queue.serve()
        for wait in (queue.dropping.caught_up, queue.dropping.flushed):
            if not queue.removed:
                await wait()
        await self.context.undeclare(queue.record)

    def _note_use(self, queue: MessageQueue) -> None:
        if timer := self._idle_timers.pop(queue.record.id, None):
            timer.cancel()
        if queue.settings.expires and not queue.consumers.members:
            timer = self.context.scheduler.later(queue.settings.expires / 1000, lambda: self._expire(queue))
            self._idle_timers[queue.record.id] = timer

    def _expire(self, queue: MessageQueue) -> None:
        queue.serve()
        letters = queue.dead_letters
        if queue.backlog.finding_keys or queue.dropping.has_letters_to_come or (letters and letters.count):
            retry = self.context.scheduler.later(BOUNDS.retry_ms / 1000, lambda: self._expire(queue))
            self._idle_timers[queue.record.id] = retry
            return
        log.debug("%s was not used for %d ms, and is deleted", queue.record, queue.settings.expires)
        self._note_use(queue)  # To try again, should the delete fail.
        self._delete(queue)

    # Memory

    async def page_out(self, size: int) -> None:
        """Moves about `size` bytes of messages to disk, from the largest queues."""
        sizes: dict[MessageQueue, int] = {}
        in_turns, count = self.context.scheduler.in_turns, BOUNDS.slice_count
        await in_turns(
            list(self.queues.values()), count, lambda queue: sizes.setdefault(queue, queue.memory())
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
