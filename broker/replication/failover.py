"""A link to one queue that finds it wherever it is led, and carries clients through a failover.

It keeps what is unanswered, and sends it again in order to the next leader, once its consumers have reclaimed
there what they hold. A publish that the next leader may have without knowing it is answered as in doubt, and
not sent again.
"""

import itertools
import secrets
from collections.abc import Callable, Sequence
from functools import partial
from typing import Final, NamedTuple

from broker.amqp.errors import NotFound
from broker.capabilities import Capability
from broker.definitions.records import Queue
from broker.ipc.store_protocol import QUEUE_ID_BITS
from broker.native.batch import Batch
from broker.queues import links
from broker.queues.links import NOT_HERE, ConsumerSink, Counts, QueueGone, QueueLink, QueueRequest, Receipt
from broker.replication.handover import within
from broker.replication.holdings import ConsumerChange, Holdings, Term
from broker.replication.whereabouts import LinkContext, Whereabouts
from broker.scheduling import Future, Timer, spawn

GIVE_UP_S: Final = 60.0
ARRIVAL_MAX_S: Final = 5.0  # How long a closing channel waits for a queue that has no leader.
STRAGGLERS_S: Final = 0.5  # For the last deliveries of a leader whose successor is calling the roll.
RETRY_MIN_S: Final = 0.005
RETRY_MAX_S: Final = 0.5
RETRY_GROWTH: Final = 1.3

_NOTHING: Final = links.Release([])  # Links keep order, so its answer says that all before it has arrived.


class _Publish:
    """One batch, and the receipt for one attempt at sending it."""

    __slots__ = ("attempt", "is_in_doubt", "messages", "number", "on_receipt", "receipt", "since_s")

    def __init__(
        self,
        on_receipt: Callable[["_Publish", bool, Sequence[int]], None],
        number: int,
        messages: Batch,
        receipt: Receipt | None,
        since_s: float,
    ) -> None:
        self.on_receipt, self.number, self.messages = on_receipt, number, messages
        self.receipt, self.since_s = receipt, since_s
        self.attempt = 0  # The session that it was last sent in.
        self.is_in_doubt = False

    def part_done(self, safe: bool, refused_tags: Sequence[int] = ()) -> None:
        self.on_receipt(self, safe, refused_tags)


class _Question(NamedTuple):
    request: QueueRequest
    answer: Future[Counts]
    since_s: float


class FailoverLink(links.MovingLink):
    def __init__(self, queue: Queue, context: LinkContext) -> None:
        self._queue, self._context, self._scheduler = queue, context, context.scheduler
        self._sender = secrets.randbits(QUEUE_ID_BITS)
        self._term: Term | None = None  # Of the open session's leader.
        self._session = 0  # Its id stands for the queue's in what we enqueue.
        self._connecting = self._resending = False
        self._numbers = itertools.count()
        self._pending: dict[int, _Publish | _Question] = {}  # In the order given.
        self._published = 1  # The next batch's number. To a leader, a count of 0 is an unknown one.
        self._holdings = Holdings(queue, context, self._on_term_ended)
        self._roll_call: tuple[int, Future[None]] | None = None  # With the epoch.
        self._woken: Future[None] | None = None
        self._attaching: Future[None] | None = None
        self._delay_s = 0.0
        self._timer: Timer | None = None

    @property
    def pending_publishes(self) -> int:
        return sum(isinstance(item, _Publish) for item in self._pending.values())

    @property
    def is_idle(self) -> bool:
        return not (self._pending or self._holdings)

    def _locate(self) -> Whereabouts | None:
        return self._context.locate(self._queue.id)

    # The link

    def enqueue(self, queue_id: int, messages: Batch, receipt: Receipt | None) -> None:
        publish = _Publish(
            self._on_receipt, self._published, messages.take(), receipt, self._scheduler.elapsed_s
        )
        self._published += 1
        self._add(-self._published, publish)

    def request(self, request: QueueRequest, sink: ConsumerSink | None = None) -> Future[Counts]:
        if isinstance(request, ConsumerChange):
            return spawn(self._change_consumers(request))
        if sink and isinstance(request, links.Subscribe | links.Get):
            self._holdings.add(request, sink)
        return self._ask(request)[1]

    def adopt(self, described: links.Reclaim, sink: ConsumerSink, link: QueueLink) -> ConsumerSink:
        """A consumer from before the cluster, whose queue has yet to move. Returns its sink at `link`."""
        leader = whereabouts.leader if (whereabouts := self._locate()) else ""
        return self._holdings.adopt(described, sink, Term(link, leader, 0, reclaims=True))

    def _ask(self, request: QueueRequest) -> tuple[int, Future[Counts]]:
        key, question = next(self._numbers), _Question(request, Future(), self._scheduler.elapsed_s)
        self._add(key, question)
        return key, question.answer

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        self._holdings.settle(consumer_id, first, end, outcome)

    def credit(self, consumer_id: int, size: int) -> None:
        self._holdings.credit(consumer_id, size)

    def grant(self, consumer_id: int, count: int) -> None:
        self._holdings.grant(consumer_id, count)

    async def _change_consumers(self, request: ConsumerChange) -> Counts:
        """A Release is answered once a leader has all that was sent before it, or none is to be had."""
        await self._holdings.change(request)
        if isinstance(request, links.Release) and (self._pending or not self._holdings.is_with_leader):
            await self._await_arrival()
        return Counts()

    async def _await_arrival(self) -> None:
        whereabouts = self._locate()
        if not (whereabouts and (whereabouts.link or whereabouts.replicated)):
            return
        key, arrived = self._ask(_NOTHING)
        while not arrived.done:
            await within(self._scheduler, ARRIVAL_MAX_S, arrived)
            if not self._term:
                self._end(key, QueueGone(), safe=False)

    # Commits

    async def begin_commit(self, deliveries: list[tuple[int, int]]) -> int | None:
        if not self._holdings.is_with_leader:
            await self._await_arrival()  # Only then is it known what could be reclaimed.
        # A deleted queue's messages are gone, as their acks would have it.
        return self._holdings.losses if self._holdings.has_all(deliveries) or not self._locate() else None

    def end_commit(self, begun: int) -> bool:
        return begun == self._holdings.losses or not self._locate()

    # Sending

    def _add(self, key: int, item: _Publish | _Question) -> None:
        self._pending[key] = item
        if not self._term:
            self._connect_if_needed()
        elif not self._resending:
            self._send(key, item)
        if not self._timer and self._pending:
            self._timer = self._scheduler.later(GIVE_UP_S, self._give_up_on_the_overdue)

    def _send(self, key: int, item: _Publish | _Question) -> None:
        term, session = self._term, self._session
        assert term
        if isinstance(item, _Publish):
            if item.attempt:  # The last attempt's receipt may still come.
                item = self._pending[key] = _Publish(
                    self._on_receipt, item.number, item.messages, item.receipt, item.since_s
                )
            item.attempt, copies = session, Batch()
            item.messages.copy_to(copies)
            if term.reclaims and not item.receipt:
                session |= links.UNCONFIRMED_BIT
            return term.link.enqueue(session, copies, item)
        if not isinstance(item.request, links.Subscribe | links.Get):
            answer = term.link.request(item.request)
            answer.then(lambda: self._on_answer(key, answer) if session == self._session else None)
        elif not self._holdings.is_starting(item.request.consumer_id):
            self._holdings.start(item.request.consumer_id, term, lambda answer: self._on_answer(key, answer))
        return None

    def _on_answer(self, key: int, answer: Future[Counts]) -> None:
        if isinstance(answer.error, QueueGone):
            self.disconnect()
        elif isinstance(question := self._pending.pop(key, None), _Question):
            question.answer.fail(answer.error) if answer.error else question.answer.resolve(answer.result())

    def _on_receipt(self, publish: _Publish, safe: bool, refused_tags: Sequence[int]) -> None:
        key = -publish.number - 1
        if self._pending.get(key) is not publish:
            return None
        whereabouts = None if safe or NOT_HERE in refused_tags else self._locate()
        # What one unreplicated queue may already have is not sent twice, also if the session has just ended.
        publish.is_in_doubt = whereabouts is not None and not whereabouts.replicated
        if publish.attempt != self._session:
            return None
        if not (safe or publish.is_in_doubt):
            return self.disconnect()
        if whereabouts and whereabouts.dies_with_its_node and not whereabouts.link:
            return self.disconnect()  # It needs no nack if the queue turns out to be gone.
        del self._pending[key]
        if whereabouts and not whereabouts.link and publish.messages:  # It was sent as the link broke.
            self._context.note_given_up(self._queue, len(publish.messages))
        if publish.receipt:
            publish.receipt.part_done(safe, refused_tags)

    # Sessions

    def review(self) -> None:
        """Call this when the queue's state, or a link, has changed."""
        holdings = self._holdings
        if (whereabouts := self._locate()) and (term := holdings.term or self._term):
            if whereabouts.link is not term.link and not self._awaits_handover(term, whereabouts):
                holdings.end_term()
                self.disconnect()
            elif self.is_idle:  # Nobody tells an idle session that its epoch has ended.
                self.disconnect()
        self._wake()

    def _awaits_handover(self, term: Term, whereabouts: Whereabouts) -> bool:
        is_told = term is self._holdings.term and term.reclaims
        return whereabouts.is_handed_over_by(term.leader) and (is_told or self.pending_publishes > 0)

    def answer_roll_call(self, epoch: int) -> Future[None]:
        """Resolves once the leader of that epoch knows all that it must."""
        if self._roll_call:
            epoch, answer = max(epoch, self._roll_call[0]), self._roll_call[1]
        else:
            answer = Future()
        self._roll_call, term = (epoch, answer), self._holdings.term
        if term and term.epoch < epoch:
            self._scheduler.later(
                STRAGGLERS_S, lambda: self._holdings.end_term() if self._holdings.term is term else None
            )
        self._answer_roll_call_if_due()
        self._wake()
        return answer

    def _answer_roll_call_if_due(self) -> None:
        if self._roll_call and self._holdings.is_known_to(self._roll_call[0]):
            (_, answer), self._roll_call = self._roll_call, None
            answer.resolve(None)

    def _on_term_ended(self) -> None:
        self.disconnect()
        if attaching := self._attaching:  # Its leader may be waiting for our claims.
            self._attaching = None
            attaching.resolve(None)
        self._answer_roll_call_if_due()

    def _wake(self) -> None:
        self._delay_s = 0.0
        if woken := self._woken:
            self._woken = None
            woken.resolve(None)

    def disconnect(self) -> None:
        """Ends the session. Consumers that can reclaim stay with their leader for as long as that serves."""
        self._term, self._session = None, 0
        if (term := self._holdings.term) and not term.reclaims:
            self._holdings.end_term()
        self._connect_if_needed(RETRY_MIN_S)

    def _connect_if_needed(self, delay_s: float = 0.0) -> None:
        if not self._connecting and (self._pending or self._holdings):
            self._connecting, self._delay_s = True, delay_s
            spawn(self._connect())

    async def _connect(self) -> None:
        while not self._term and (self._pending or self._holdings):
            if self._delay_s:
                woken = self._woken = Future()
                timer = self._scheduler.later(self._delay_s, partial(woken.resolve, None))
                await woken
                timer.cancel()
            self._woken = None
            self._delay_s = min(max(RETRY_GROWTH * self._delay_s, RETRY_MIN_S), RETRY_MAX_S)
            if not (whereabouts := self._locate()):
                self._end_all(QueueGone(), safe=True)
            elif whereabouts.link:
                await self._attach(whereabouts.link, whereabouts.leader)
                self._delay_s = self._delay_s or RETRY_MIN_S
            elif not whereabouts.worth_waiting_for:
                self._end_all(self._unreachable(), safe=False)
        self._connecting = False
        self._answer_roll_call_if_due()

    async def _attach(self, link: QueueLink, leader: str) -> None:
        holdings, reclaims = self._holdings, self._context.capabilities.all_have(Capability.RECLAIM)
        if reclaims and not holdings.is_with_leader:
            await holdings.reclaim(link, leader)
            self._answer_roll_call_if_due()
        if (holdings.term and holdings.term.link is not link) or (reclaims and not holdings.is_with_leader):
            return
        publishes = [item for item in self._pending.values() if isinstance(item, _Publish)]
        first = publishes[0].number if publishes else self._published
        resent_below = max((item.number + 1 for item in publishes if item.attempt), default=0)
        session = links.SESSION_BIT | secrets.randbits(QUEUE_ID_BITS)
        attaching = self._attaching = Future()
        answer = link.request(links.Attach(self._queue.id, session, self._sender, first, resent_below))
        answer.then(lambda: attaching.resolve(None))
        await attaching
        is_current, self._attaching, whereabouts = self._attaching is attaching, None, self._locate()
        if not is_current or answer.error or not whereabouts or whereabouts.link is not link:
            return
        in_doubt_below, epoch = answer.result()
        for item in publishes:
            # Where nobody would hear of the doubt, a repeat is better than a loss.
            if item.is_in_doubt or (item.number < in_doubt_below and item.receipt and item.messages):
                self._end(-item.number - 1, QueueGone(), safe=False)
        self._term, self._session = Term(link, whereabouts.leader, epoch, reclaims), session
        self._resend(self._term, session, first)

    def _resend(self, term: Term, session: int, next_number: int) -> None:
        # An answer may come at once and cause new work, which must wait for its turn.
        self._resending, sent = True, set[int]()
        if not self._holdings.is_with_leader:
            self._holdings.resubscribe(term)
        while self._session == session and (keys := [key for key in self._pending if key not in sent]):
            sent.update(keys)
            for key in keys:
                if self._session != session or not (item := self._pending.get(key)):
                    continue
                if isinstance(item, _Publish):
                    _fill_gap(term.link, session, item.number - next_number)
                    next_number = item.number + 1
                self._send(key, item)
        if self._session == session:
            _fill_gap(term.link, session, self._published - next_number)
        self._resending = False

    # Giving up

    def _unreachable(self) -> NotFound:
        return NotFound(f"the node that holds {self._queue} is down or inaccessible")

    def _end(self, key: int, error: Exception, safe: bool) -> None:
        item = self._pending.pop(key, None)
        if isinstance(item, _Question):
            if isinstance(item.request, links.Subscribe | links.Get):
                self._holdings.change(links.Release([item.request.consumer_id]))
            item.answer.fail(error)
        elif item:
            if isinstance(error, NotFound) and item.messages:
                self._context.note_given_up(self._queue, len(item.messages))
            if item.receipt:
                item.receipt.part_done(safe)

    def _end_all(self, error: Exception, *, safe: bool) -> None:
        keys = list(self._pending)
        self._holdings.cancel_all()
        for key in keys:
            self._end(key, error, safe)

    def _give_up_on_the_overdue(self) -> None:
        self._timer, now_s = None, self._scheduler.elapsed_s
        for key in [key for key, item in self._pending.items() if now_s - item.since_s >= GIVE_UP_S]:
            if not self._waits_for_disk(self._pending.get(key)):
                self._end(key, self._unreachable(), safe=False)
        if self._pending and not self._timer:
            oldest_s = next(iter(self._pending.values())).since_s
            self._timer = self._scheduler.later(
                max(1.0, oldest_s + GIVE_UP_S - now_s), self._give_up_on_the_overdue
            )

    def _waits_for_disk(self, item: _Publish | _Question | None) -> bool:
        """An unreplicated queue keeps these for as long as its disk fails, and their publisher's credit."""
        is_unconfirmed = isinstance(item, _Publish) and not (item.receipt and item.messages)
        return is_unconfirmed and self._term is not None and not self._term.epoch


def _fill_gap(link: QueueLink, session: int, count: int) -> None:
    """The leader numbers batches by counting them, and these were answered already."""
    for _ in range(count):
        link.enqueue(session, Batch(), None)
