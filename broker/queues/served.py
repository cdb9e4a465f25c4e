"""A classic or quorum queue as its host sees it: the requests that it answers, and when it deletes itself."""

import logging
from collections.abc import Mapping
from functools import partial

from broker.amqp.errors import AmqpError, PreconditionFailed, ResourceError
from broker.bounds import BOUNDS
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import Batch
from broker.queues import links, reclaiming, reporting
from broker.queues.consumers import Consumer
from broker.queues.context import QueueContext
from broker.queues.dropping import is_limited
from broker.queues.links import ConsumerSink, Counts, Notice, QueueGone, QueueRequest
from broker.queues.queue import MessageQueue
from broker.queues.report import QueueReport, QueueSample
from broker.queues.storage import Replication
from broker.scheduling import Future, Timer, spawn

log = logging.getLogger("leveret.queue")


def forget_consumer(consumers: dict[int, Consumer], consumer: Consumer) -> None:
    consumers.pop(consumer.id, None)
    consumer.queue.forget(consumer)


class ServedQueue:
    """A `HostedQueue`."""

    __slots__ = (
        *("messages", "record", "storage", "counters", "enqueue"),
        *("_context", "_consumers", "_deleting", "_idle_timer", "_sampled_index", "_endings"),
    )

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        replication: Replication | None,
        consumers: dict[int, Consumer],
    ) -> None:
        self._context, self._consumers, self.record = context, consumers, record
        queue = self.messages = MessageQueue(context, record, settings, replication)
        self.storage, self.counters = queue.storage, queue.counters
        self.enqueue = queue.enqueue  # A method here would cost each publish one more call.
        self._deleting: Future[None] | None = None
        self._idle_timer: Timer | None = None
        self._sampled_index = 0
        self._endings: dict[int, Future[None]] | None = None  # By waiter.

    async def recover(self, delivered_marks: Mapping[int, int]) -> None:
        await self.messages.recover(delivered_marks)

    def start(self) -> None:
        self._note_use()
        self.messages.start()

    def configure(self, settings: QueueSettings) -> None:
        if settings != self.messages.settings:
            self.messages.configure(settings)
            self._note_use()

    def wake(self) -> None:
        self.messages.wake()

    # Requests

    async def answer(self, request: QueueRequest, sink: ConsumerSink | None) -> Counts:
        if isinstance(request, links.ClaimRequest):
            return await self._answer_claim(request, sink)
        if isinstance(request, links.Subscribe | links.Get):
            assert sink
            return await self._start(request, sink)
        await self._await_turn(request)
        return await self._act(request)

    async def _await_turn(self, request: QueueRequest) -> None:
        queue, backlog = self.messages, self.messages.backlog
        if queue.awaited_claims:
            await queue.awaited_claims
        if self._deleting:
            await self._deleting
        if backlog.finding_keys and not queue.removed:
            await backlog.finding_keys
        if backlog.uncommitted and not isinstance(request, links.Count | links.Subscribe):
            await backlog.committed()
        if isinstance(request, links.Purge | links.Delete) and not queue.removed:
            queue.serve()
            await queue.dropping.caught_up()
        if queue.removed:
            raise QueueGone

    async def _start(self, request: links.Subscribe | links.Get, sink: ConsumerSink) -> Counts:
        """The consumer is filed at once, so that a release finds it while its request waits."""
        queue = self.messages
        if isinstance(request, links.Get):
            wanted = links.Subscribe(request.queue_id, request.consumer_id, request.no_ack)
            consumer = Consumer(queue, wanted, sink)
        else:
            consumer = Consumer(queue, request, sink, self._context.held_max)
        self._consumers[consumer.id] = consumer
        try:
            await self._await_turn(request)
            if consumer.cancelled:
                return Counts()
            if isinstance(request, links.Get):
                self._note_use()
                return await queue.get(consumer)
            queue.subscribe(consumer)
            self._note_use()
            return Counts(consumer.place)
        finally:
            if not (consumer.place or consumer.held_count):
                forget_consumer(self._consumers, consumer)

    async def _act(self, request: QueueRequest) -> Counts:
        """Returns the counts from before."""
        queue, counts = self.messages, self.messages.counts()
        if isinstance(request, links.Count):
            self._note_use()
            # A get would wait for what is being committed, and its publisher may have had close-ok.
            counts = counts._replace(messages=queue.dropping.ready_count(with_uncommitted=True))
        elif isinstance(request, links.Delete):
            parking = queue.backlog.parking
            if request.if_unused and counts.consumers:
                raise PreconditionFailed(f"{self.record} in use")
            if request.if_empty and (counts.messages or (parking and parking.count)):
                raise PreconditionFailed(f"{self.record} not empty")
            await self._delete()
        elif isinstance(request, links.Purge):
            queue.backlog.purge()
            # A purge is how room is made on a full disk, so it does not fail with the sync.
            if not await self.storage.sync() and queue.removed:
                raise QueueGone
        else:
            await self._sync()
        return counts

    async def _sync(self) -> None:
        if not await self.storage.sync():
            raise QueueGone if self.messages.removed else ResourceError(f"{self.record} cannot write to disk")

    # Consumers that outlast their leader

    async def await_publishing(self) -> None:
        """Whether a message fits, or is a repeat, depends on what is reclaimed. Raises QueueGone."""
        queue = self.messages
        if queue.awaited_claims and (is_limited(queue.settings) or queue.settings.message_deduplication):
            await queue.awaited_claims
        if self.messages.removed:
            raise QueueGone

    async def _answer_claim(self, request: links.ClaimRequest, sink: ConsumerSink | None) -> Counts:
        queue = self.messages
        if isinstance(request, links.Recall):
            await queue.backlog.recall(request.ends if self.storage.epoch else [])
        elif request.epoch != self.storage.epoch:
            raise QueueGone
        elif isinstance(request, links.Reclaim):
            assert sink
            return self._reclaim(request, sink)
        elif isinstance(request, links.Resettle):
            return reclaiming.resettle(queue, request)
        elif isinstance(request, links.AwaitEnd):
            await self._await_end(request.waiter)
            return Counts()
        elif isinstance(request, links.NoteGone):
            self.note_consumer_gone()
            return Counts()
        else:
            await self._checkpoint(request)
        if queue.removed:
            raise QueueGone
        return Counts(self.storage.epoch)

    def _await_end(self, waiter: int) -> Future[None]:
        endings = self._endings = self._endings or {}
        earlier, endings[waiter] = endings.get(waiter), Future()
        if earlier:
            earlier.fail(QueueGone())
        return endings[waiter]

    def _reclaim(self, request: links.Reclaim, sink: ConsumerSink) -> Counts:
        if not (consumer := self._consumers.get(request.consumer.consumer_id)):
            consumer = Consumer(self.messages, request.consumer, sink, self._context.held_max)
            consumer.resume(request.delivered, request.uncredited)
            self._consumers[consumer.id] = consumer
        counts = reclaiming.reclaim(self.messages, consumer, request)
        if counts.messages:
            self._note_use()
        elif request.is_last:
            consumer.cancel()
            if not consumer.held_count:
                forget_consumer(self._consumers, consumer)
        return counts

    async def _checkpoint(self, request: links.Checkpoint) -> None:
        """An unreplicated queue gets a successor only by writing down all that it knows."""
        if request.with_letters:
            await self.messages.dropping.flushed()
        if self.storage.replication and not self.messages.removed:
            await self._sync()

    # Deleting itself

    def note_consumer_gone(self) -> Future[None] | None:
        self._note_use()
        return spawn(self._delete_if_unused(), AmqpError) if self.record.auto_delete else None

    async def _delete_if_unused(self) -> None:
        queue = self.messages
        if queue.awaited_claims:  # Other consumers may be about to come back.
            await queue.awaited_claims
        if not (queue.consumers.members or queue.removed):
            await self._delete()

    def _delete(self) -> Future[None]:
        """Requests wait meanwhile, and then find the queue gone."""
        if not (deleting := self._deleting):
            deleting = self._deleting = spawn(self._undeclare(), AmqpError)
            deleting.then(self._end_deleting)
        return deleting

    def _end_deleting(self) -> None:
        self._deleting = None

    async def _undeclare(self) -> None:
        """What has died, or should have, goes out first."""
        queue = self.messages
        queue.serve()
        for wait in (queue.dropping.caught_up, queue.dropping.flushed):
            if not queue.removed:
                await wait()
        await self._context.undeclare(self.record)

    def _note_use(self) -> None:
        queue = self.messages
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        if queue.settings.expires and not (queue.consumers.members or queue.removed):
            self._idle_timer = self._context.scheduler.later(queue.settings.expires / 1000, self._expire)

    def _expire(self) -> None:
        queue = self.messages
        queue.serve()
        letters = queue.dead_letters
        is_starting = queue.backlog.finding_keys or queue.awaited_claims
        if is_starting or queue.dropping.has_letters_to_come or (letters and letters.count):
            self._idle_timer = self._context.scheduler.later(BOUNDS.retry_ms / 1000, self._expire)
            return
        log.debug("%s was not used for %d ms, and is deleted", self.record, queue.settings.expires)
        self._note_use()  # To try again, should the delete fail.
        self._delete()

    # Reports and memory

    def report(self) -> QueueReport:
        return reporting.report_queue(self.messages)

    def sample(self, last: QueueSample | None) -> QueueSample | None:
        queue = self.messages
        before, self._sampled_index = self._sampled_index, queue.backlog.lanes[0].next_index
        is_same = last and before == self._sampled_index and not reporting.may_differ(queue, last.report)
        return None if is_same or queue.removed else reporting.sample_queue(queue)

    def memory(self) -> int:
        return self.messages.memory()

    def page_out(self) -> None:
        self.messages.page_out()

    # The end

    def delivered_marks(self) -> Mapping[int, int]:
        return self.messages.backlog.delivered_marks()

    def pause_forwarding(self) -> None:
        if not self.messages.removed and (letters := self.messages.dead_letters):
            letters.pause()

    @property
    def is_forwarding(self) -> bool:
        letters = self.messages.dead_letters
        return bool(letters and letters.has_shipments) and not self.messages.removed

    async def withdraw(self, *, keep_all: bool) -> None:
        in_memory, backlog = self._stop(Notice.MOVED), self.messages.backlog
        if keep_all:
            await self.storage.keep_all(in_memory, backlog.lane_ends())
            if backlog.deduplication:
                backlog.deduplication.forget_all()  # The originals need no backup now.
        self.messages.close(delete=False)

    def remove(self) -> None:
        self._stop(Notice.CANCELLED)
        self.messages.close(delete=True)

    def _stop(self, notice: Notice) -> Batch:
        if self._idle_timer:
            self._idle_timer.cancel()
            self._idle_timer = None
        in_memory = self.messages.stop(partial(forget_consumer, self._consumers), notice)
        for ending in list(self._endings.values()) if self._endings else ():
            ending.resolve(None)
        return in_memory
