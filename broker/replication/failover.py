"""A link to one queue that finds it wherever it is led, and carries clients through a failover.

It keeps what is unanswered, sends it again in order to the next leader, and subscribes its consumers
there. Acks of an earlier leader's deliveries are dropped, since the new one delivers those again.
A publish that the next leader may have without knowing it is answered as in doubt, and not sent again.
"""

import itertools
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Final, NamedTuple

from msgspec.structs import replace

from broker.amqp.errors import AmqpError, NotFound
from broker.definitions.records import Queue
from broker.ipc.store_protocol import QUEUE_ID_BITS
from broker.native.batch import Batch
from broker.queues import links
from broker.queues.links import (
    NOT_HERE,
    ConsumerSink,
    Counts,
    Notice,
    QueueGone,
    QueueLink,
    QueueRequest,
    Receipt,
)
from broker.scheduling import Future, Scheduler, Timer, resolved, spawn

GIVE_UP_S: Final = 60.0
RETRY_MIN_S: Final = 0.005
RETRY_MAX_S: Final = 0.5


class Whereabouts(NamedTuple):
    link: QueueLink | None  # None while its leader cannot be reached.
    replicated: bool
    worth_waiting_for: bool  # It has another replica, or its node has yet to be found dead.
    leader: str = ""
    is_serviceable: Callable[[str], bool] = lambda node: False  # That node is live, and in sync.
    dies_with_its_node: bool = False


class _Publish:
    """One batch, and the receipt for one attempt at sending it."""

    __slots__ = ("attempt", "is_in_doubt", "messages", "number", "owner", "receipt", "since_s")

    def __init__(self, owner: "FailoverLink", number: int, messages: Batch, receipt: Receipt | None) -> None:
        self.owner, self.number, self.messages, self.receipt = owner, number, messages, receipt
        self.since_s = owner.scheduler.elapsed_s
        self.attempt = 0  # The session that it was last sent in.
        self.is_in_doubt = False

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        self.owner.on_receipt(self, safe, refused_tags)


class _Question(NamedTuple):
    request: QueueRequest
    answer: Future[Counts]
    since_s: float


class _Consumer:
    """The leader knows it by a new id in each session, and counts its deliveries from 0."""

    __slots__ = ("delivered", "earlier", "is_subscribed", "owner", "request", "sink", "stand_in", "unsettled")

    def __init__(
        self, owner: "FailoverLink", request: links.Subscribe | links.Get, sink: ConsumerSink
    ) -> None:
        self.owner, self.request, self.sink = owner, request, sink
        self.stand_in: _StandIn | None = None
        self.is_subscribed = False
        self.delivered = self.earlier = self.unsettled = 0


class _StandIn(NamedTuple):
    id: int
    consumer: _Consumer

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        consumer = self.consumer
        if consumer.stand_in is not self:
            messages.drop()
            return
        consumer.delivered += count
        consumer.unsettled += 0 if consumer.request.no_ack else count
        consumer.sink.deliver(messages, count, size)

    def notify(self, notice: Notice) -> None:
        consumer = self.consumer
        if consumer.stand_in is self:
            if notice == Notice.MOVED:
                return consumer.owner.disconnect()
            if notice == Notice.CANCELLED:
                consumer.owner.forget(consumer)
            consumer.sink.notify(notice)


class FailoverLink(links.MovingLink):
    def __init__(
        self,
        queue: Queue,
        scheduler: Scheduler,
        ids: Iterator[int],
        locate: Callable[[int], Whereabouts | None],
    ) -> None:
        """`locate` gives None for a queue that has been deleted."""
        self._queue, self.scheduler, self._ids, self._locate = queue, scheduler, ids, locate
        self._sender = secrets.randbits(QUEUE_ID_BITS)
        self._link: QueueLink | None = None  # Set while a session is open.
        self._leader = ""  # The node that it leads to.
        self._session = 0  # Its id stands for the queue's in what we enqueue.
        self._connecting = self._resending = False
        self._numbers = itertools.count()
        self._pending: dict[int, _Publish | _Question] = {}  # In the order given.
        self._published = 1  # The next batch's number. To a leader, a count of 0 is an unknown one.
        self._consumers: dict[int, _Consumer] = {}
        self._commits = 0  # Begun in this session, and not ended.
        self._woken: Future[None] | None = None
        self._timer: Timer | None = None

    @property
    def pending_publishes(self) -> int:
        return sum(isinstance(item, _Publish) for item in self._pending.values())

    # The link

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        publish = _Publish(self, self._published, messages.take(), receipt)
        self._published += 1
        self._add(-self._published, publish)

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        if isinstance(request, links.Cancel | links.Release | links.SharePrefetch | links.SetPrefetch):
            return self._change_consumers(request)
        if sink and isinstance(request, links.Subscribe | links.Get):
            self._consumers[request.consumer_id] = _Consumer(self, request, sink)
        question = _Question(request, Future(), self.scheduler.elapsed_s)
        self._add(next(self._numbers), question)
        return question.answer

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        consumer = self._consumers.get(consumer_id)
        if consumer and consumer.stand_in and self._link and end > consumer.earlier:
            first = max(first, consumer.earlier)
            self._link.settle(consumer.stand_in.id, first - consumer.earlier, end - consumer.earlier, outcome)
            consumer.unsettled -= end - first
            self._forget_if_done(consumer)

    def credit(self, consumer_id: int, size: int) -> None:
        if (consumer := self._consumers.get(consumer_id)) and consumer.stand_in and self._link:
            self._link.credit(consumer.stand_in.id, size)

    def grant(self, consumer_id: int, count: int) -> None:
        if (consumer := self._consumers.get(consumer_id)) and consumer.stand_in and self._link:
            self._link.grant(consumer.stand_in.id, count)
        elif consumer:
            consumer.sink.notify(Notice.GRANT_SPENT)

    # Commits

    async def begin_commit(self, deliveries: list[tuple[int, int]], *, holds_leader: bool) -> int | None:
        if self._is_deleted:
            return 0  # Its messages are gone, as their acks would have it.
        for consumer_id, number in deliveries:
            consumer = self._consumers.get(consumer_id)
            if not (consumer and consumer.stand_in and number >= consumer.earlier):
                return None
        session = self._session
        self._commits += 1
        try:
            if holds_leader:
                await self.request(links.HoldLeader(self._queue.id, session, True))
        except (QueueGone, AmqpError):
            self.end_commit(session, holds_leader=False)
            if session == self._session and not self._commits:
                self.disconnect()  # The session has ended, and a link that only gets is not told.
            return 0 if self._is_deleted else None
        return session if session == self._session else None

    @property
    def _is_deleted(self) -> bool:
        return not self._locate(self._queue.id)

    def end_commit(self, begun: int, *, holds_leader: bool) -> bool:
        if not self._link or begun != self._session:
            return self._is_deleted
        self._commits -= 1
        if holds_leader:
            self._link.request(links.HoldLeader(self._queue.id, begun, False))
        if (whereabouts := self._locate(self._queue.id)) and self._has_moved(whereabouts):
            self.disconnect()
        return True

    # Consumers

    def forget(self, consumer: _Consumer) -> None:
        self._consumers.pop(consumer.request.consumer_id, None)

    def _change_consumers(
        self, request: links.Cancel | links.Release | links.SharePrefetch | links.SetPrefetch
    ) -> Future[Counts]:
        """These never fail: without a session there is no consumer at any leader to change."""
        ids = request.consumer_ids if isinstance(request, links.Release) else [request.consumer_id]
        consumers = [self._consumers[one] for one in ids if one in self._consumers]
        stand_ins = [consumer.stand_in.id for consumer in consumers if consumer.stand_in]
        for consumer in consumers:
            if isinstance(request, links.Release):
                self.forget(consumer)
            elif isinstance(request, links.Cancel):
                consumer.is_subscribed = False
            elif isinstance(consumer.request, links.Subscribe) and isinstance(request, links.SetPrefetch):
                consumer.request = replace(consumer.request, prefetch=request.prefetch)
            elif isinstance(consumer.request, links.Subscribe) and isinstance(request, links.SharePrefetch):
                consumer.request = replace(consumer.request, shared_prefetch=request.shared)
        answer = resolved(Counts())
        if self._link and stand_ins:
            forwarded: QueueRequest = (
                links.Release(stand_ins)
                if isinstance(request, links.Release)
                else replace(request, consumer_id=stand_ins[0])
            )
            answer, asked = Future(), self._link.request(forwarded)
            asked.then(lambda: answer.resolve(Counts()))
        answer.then(lambda: self._forget_if_done(*consumers))
        return answer

    def _forget_if_done(self, *consumers: _Consumer) -> None:
        for consumer in consumers:
            if not (consumer.is_subscribed or consumer.unsettled):
                self.forget(consumer)

    def _start(self, consumer: _Consumer) -> Future[Counts]:
        assert self._link
        consumer.stand_in = _StandIn(next(self._ids), consumer)
        if isinstance(consumer.request, links.Get):
            consumer.delivered = 0  # Its channel takes only the last message that it is given.
        consumer.earlier, consumer.unsettled = consumer.delivered, 0
        return self._link.request(
            replace(consumer.request, consumer_id=consumer.stand_in.id), consumer.stand_in
        )

    def _resubscribe(self, consumer: _Consumer) -> None:
        session, answer = self._session, self._start(consumer)

        def on_answer() -> None:
            if session == self._session and isinstance(answer.error, QueueGone):
                self.disconnect()
            elif session == self._session and answer.error:
                self._cancel(consumer)

        answer.then(on_answer)

    def _cancel(self, consumer: _Consumer) -> None:
        self.forget(consumer)
        consumer.sink.notify(Notice.CANCELLED)

    # Sending

    def _add(self, key: int, item: _Publish | _Question) -> None:
        self._pending[key] = item
        if not self._link:
            self._connect_if_needed()
        elif not self._resending:
            self._send(key, item)
        if not self._timer and self._pending:
            self._timer = self.scheduler.later(GIVE_UP_S, self._give_up_on_the_overdue)

    def _send(self, key: int, item: _Publish | _Question) -> None:
        assert self._link
        if isinstance(item, _Publish):
            if item.attempt:  # The last attempt's receipt may still come.
                since_s, item = item.since_s, _Publish(self, item.number, item.messages, item.receipt)
                item.since_s, self._pending[key] = since_s, item
            item.attempt, copies = self._session, Batch()
            item.messages.copy_to(copies)
            return self._link.enqueue(self._session, copies, item)
        consumer = None
        if isinstance(item.request, links.Subscribe | links.Get):
            consumer = self._consumers.get(item.request.consumer_id)
            if not consumer:  # Its channel has closed.
                del self._pending[key]
                return item.answer.resolve(Counts())
        session, answer = (
            self._session,
            self._start(consumer) if consumer else self._link.request(item.request),
        )
        answer.then(lambda: self._on_answer(key, consumer, answer) if session == self._session else None)

    def _on_answer(self, key: int, consumer: _Consumer | None, answer: Future[Counts]) -> None:
        if isinstance(answer.error, QueueGone):
            return self.disconnect()
        question = self._pending.pop(key, None)
        if consumer:
            consumer.is_subscribed = isinstance(consumer.request, links.Subscribe) and not answer.error
            self._forget_if_done(consumer)
        if isinstance(question, _Question):
            question.answer.fail(answer.error) if answer.error else question.answer.resolve(answer.result())

    def on_receipt(self, publish: _Publish, safe: bool, refused_tags: Sequence[int]) -> None:
        key = -publish.number - 1
        if publish.attempt != self._session or self._pending.get(key) is not publish:
            return None
        if not safe:
            whereabouts = self._locate(self._queue.id)
            # What one unreplicated queue may already have is not sent twice.
            if NOT_HERE in refused_tags or not whereabouts or whereabouts.replicated:
                return self.disconnect()
            if whereabouts.dies_with_its_node and not whereabouts.link:
                publish.is_in_doubt = True  # It needs no nack if the queue turns out to be gone.
                return self.disconnect()
        del self._pending[key]
        if publish.receipt:
            publish.receipt.part_done(safe, refused_tags)

    # Sessions

    def review(self) -> None:
        """Call this when the queue's state, or a link, has changed."""
        whereabouts = self._locate(self._queue.id)
        # Nobody tells an idle session that its epoch has ended, and a consumer begun in it would start twice.
        is_idle = not (self._pending or self._consumers or self._commits)
        if self._link and whereabouts and (is_idle or self._has_moved(whereabouts)):
            self.disconnect()
        self._wake()

    def _has_moved(self, whereabouts: Whereabouts) -> bool:
        """A leader that hands over still answers what it was sent, and then ends the session itself."""
        is_handing_over = self._leader != whereabouts.leader and whereabouts.is_serviceable(self._leader)
        is_awaited = is_handing_over and (self._commits or self.pending_publishes)
        return whereabouts.link is not self._link and not is_awaited

    def _wake(self) -> None:
        if woken := self._woken:
            self._woken = None
            woken.resolve(None)

    def disconnect(self) -> None:
        link, self._link, self._session, self._commits = self._link, None, 0, 0
        stand_ins = [consumer.stand_in.id for consumer in self._consumers.values() if consumer.stand_in]
        if link and stand_ins:
            link.request(links.Release(stand_ins))
        asking = {
            getattr(item.request, "consumer_id", 0)
            for item in self._pending.values()
            if isinstance(item, _Question)
        }
        for consumer_id, consumer in list(self._consumers.items()):
            consumer.stand_in = None
            if consumer.is_subscribed and getattr(consumer.request, "cancel_on_failover", False):
                self._cancel(consumer)
            elif consumer.is_subscribed:
                consumer.sink.notify(Notice.GRANT_SPENT)
            elif consumer_id not in asking:
                self.forget(consumer)
        self._connect_if_needed(RETRY_MIN_S)

    def _connect_if_needed(self, delay_s: float = 0.0) -> None:
        if not self._connecting and (self._pending or self._consumers):
            self._connecting = True
            spawn(self._connect(delay_s))

    async def _connect(self, delay_s: float) -> None:
        while not self._link and (self._pending or self._consumers):
            if delay_s:
                self._woken = Future()
                timer = self.scheduler.later(delay_s, self._wake)
                await self._woken
                timer.cancel()
            delay_s = min(max(2 * delay_s, RETRY_MIN_S), RETRY_MAX_S)
            if not (whereabouts := self._locate(self._queue.id)):
                self._end_all(QueueGone(), safe=True)
            elif whereabouts.link:
                await self._attach(whereabouts.link)
            elif not whereabouts.worth_waiting_for:
                self._end_all(self._unreachable(), safe=False)
        self._connecting = False

    async def _attach(self, link: QueueLink) -> None:
        publishes = [item for item in self._pending.values() if isinstance(item, _Publish)]
        first = publishes[0].number if publishes else self._published
        resent_below = max((item.number + 1 for item in publishes if item.attempt), default=0)
        session = links.SESSION_BIT | secrets.randbits(QUEUE_ID_BITS)
        try:
            answer = await link.request(
                links.Attach(self._queue.id, session, self._sender, first, resent_below)
            )
        except (QueueGone, AmqpError):
            return
        if (whereabouts := self._locate(self._queue.id)) and whereabouts.link is link:
            for item in publishes:
                # Where nobody would hear of the doubt, a repeat is better than a loss.
                if item.is_in_doubt or (item.number < answer.messages and item.receipt and item.messages):
                    self._end(-item.number - 1, QueueGone(), safe=False)
            self._link, self._session, self._leader = link, session, whereabouts.leader
            self._resend(link, session, first)

    def _resend(self, link: QueueLink, session: int, next_number: int) -> None:
        # An answer may come at once and cause new work, which must wait for its turn.
        self._resending, sent = True, set[int]()
        for consumer in [one for one in self._consumers.values() if one.is_subscribed]:
            if self._session == session:
                self._resubscribe(consumer)
        while self._session == session and (keys := [key for key in self._pending if key not in sent]):
            sent.update(keys)
            for key in keys:
                if self._session != session or not (item := self._pending.get(key)):
                    continue
                if isinstance(item, _Publish):
                    _fill_gap(link, session, item.number - next_number)
                    next_number = item.number + 1
                self._send(key, item)
        if self._session == session:
            _fill_gap(link, session, self._published - next_number)
        self._resending = False

    def _unreachable(self) -> NotFound:
        return NotFound(f"the node that holds {self._queue} is down or inaccessible")

    def _end(self, key: int, error: Exception, safe: bool) -> None:
        item = self._pending.pop(key, None)
        if isinstance(item, _Question):
            item.answer.fail(error)
        elif item and item.receipt:
            item.receipt.part_done(safe)

    def _end_all(self, error: Exception, *, safe: bool) -> None:
        consumers, self._consumers = self._consumers, {}
        for key in list(self._pending):
            self._end(key, error, safe)
        for consumer in consumers.values():
            if consumer.is_subscribed:
                consumer.sink.notify(Notice.CANCELLED)

    def _give_up_on_the_overdue(self) -> None:
        self._timer, now_s = None, self.scheduler.elapsed_s
        for key in [key for key, item in self._pending.items() if now_s - item.since_s >= GIVE_UP_S]:
            self._end(key, self._unreachable(), safe=False)
        if self._pending and not self._timer:
            oldest_s = next(iter(self._pending.values())).since_s
            self._timer = self.scheduler.later(
                max(1.0, oldest_s + GIVE_UP_S - now_s), self._give_up_on_the_overdue
            )


def _fill_gap(link: QueueLink, session: int, count: int) -> None:
    """The leader numbers batches by counting them, and these were answered already."""
    for _ in range(count):
        link.enqueue(session, Batch(), None)
