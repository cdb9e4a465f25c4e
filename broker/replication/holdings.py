"""One worker's consumers of one queue, and what they hold and have settled, as a new leader must be told.

An entry has the same index on every replica, so the indexes are all that is kept. A *term* is the time that
these consumers spend with one leader. While a node of the cluster cannot reclaim, or if an unreplicated queue
is cut off, the end of a term leaves the queue to take back what they held.
"""

from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from broker.amqp.errors import AmqpError
from broker.definitions.records import Queue
from broker.native import claims
from broker.native.batch import Batch
from broker.native.client import ACK, REQUEUE
from broker.queues import links
from broker.queues.links import ConsumerSink, Counts, Notice, QueueGone, QueueLink
from broker.queues.storage import LANE_SHIFT
from broker.replication.settled import CLAIMS_IN_A_REQUEST, Settled
from broker.replication.whereabouts import LinkContext
from broker.scheduling import Future, all_done, resolved

ConsumerChange = links.Cancel | links.Release | links.SharePrefetch | links.SetPrefetch


class Term(NamedTuple):
    link: QueueLink
    leader: str
    epoch: int
    reclaims: bool


class _Consumer:
    """Or a get. Each leader knows it by another id."""

    __slots__ = (
        *("request", "sink", "stand_in", "place", "is_starting", "is_subscribed", "unanswered"),
        *("held", "delivered", "uncredited", "offset", "lost_below"),
    )

    def __init__(self, request: links.Subscribe | links.Get, sink: ConsumerSink) -> None:
        self.request, self.sink = request, sink
        self.stand_in: _StandIn | None = None
        self.place = 0
        self.is_starting = self.is_subscribed = False
        self.unanswered = 1  # Requests, before whose answers it may still be given messages.
        self.held = Batch()  # Tagged with the numbers of its deliveries.
        self.delivered = self.uncredited = 0
        self.offset = 0  # The delivery that is number 0 to its leader.
        self.lost_below = 0  # The queue may have taken earlier deliveries back.


class _StandIn(NamedTuple):
    id: int
    consumer: _Consumer
    acked: Settled
    on_notice: Callable[[_Consumer, Notice], None]

    def deliver(self, messages: Batch, count: int, size: int) -> None:
        consumer = self.consumer
        if consumer.stand_in is not self:
            messages.drop()
            return
        if consumer.request.no_ack:
            claims.note(self.acked.entries, messages, 0)
            self.acked.note(count)
        else:
            claims.note(consumer.held, messages, consumer.delivered)
        consumer.delivered += count
        consumer.uncredited += size
        consumer.sink.deliver(messages, count, size)

    def notify(self, notice: Notice) -> None:
        if self.consumer.stand_in is self:
            self.on_notice(self.consumer, notice)


class Holdings:
    def __init__(self, queue: Queue, context: LinkContext, on_term_ended: Callable[[], None]) -> None:
        self._queue_id, self._scheduler, self._ids = queue.id, context.scheduler, context.ids
        self._is_auto_delete, self._on_term_ended = queue.auto_delete, on_term_ended
        self.term: Term | None = None
        self._id = next(context.ids)
        self._is_reclaiming = False
        self._has_unheard_leaver = False
        self.losses = 0  # How often the queue may have taken something back.
        self._consumers: dict[int, _Consumer] = {}
        self._settled: dict[int, Settled] = {}  # By outcome.
        # Stand-ins at a leader that we have left. If we come back to it, it may still have them.
        self._left: tuple[QueueLink, list[int]] | None = None

    def __bool__(self) -> bool:
        return bool(self._consumers) or self._has_claims

    @property
    def _has_claims(self) -> bool:
        """Whether a new leader has anything to learn."""
        if self._has_unheard_leaver or any(self._settled.values()):
            return True
        return any(one.is_subscribed or one.held for one in self._consumers.values())

    @property
    def is_with_leader(self) -> bool:
        return (self.term is not None and not self._is_reclaiming) or not self._has_claims

    def is_known_to(self, epoch: int) -> bool:
        if self.term and self.term.epoch < epoch:
            return not self  # A message may be on its way to a get.
        return self.is_with_leader

    # What channels do

    def add(self, request: links.Subscribe | links.Get, sink: ConsumerSink) -> None:
        self._consumers[request.consumer_id] = _Consumer(request, sink)

    def adopt(self, described: links.Reclaim, sink: ConsumerSink, term: Term) -> ConsumerSink:
        """One that began with the leader of `term`, and keeps its id there. Returns its sink from now on."""
        consumer_id = described.consumer.consumer_id
        consumer = self._consumers[consumer_id] = _Consumer(described.consumer, sink)
        consumer.place, consumer.is_subscribed, consumer.unanswered = described.place, described.place > 0, 0
        consumer.delivered, consumer.uncredited = described.delivered, described.uncredited
        claims.unpack(consumer.held, described.claims)
        stand_in = consumer.stand_in = _StandIn(consumer_id, consumer, self._settled_as(ACK), self._on_notice)
        if not self.term:
            self._begin(term)
        return stand_in

    def settle(self, consumer_id: int, first: int, end: int, outcome: int) -> None:
        if not (consumer := self._consumers.get(consumer_id)):
            return
        settled = self._settled[outcome] if outcome in self._settled else self._settled_as(outcome)
        if count := consumer.held.take_tags(settled.entries, first, end):
            if (term := self.term) and (stand_in := consumer.stand_in):
                offset = consumer.offset
                term.link.settle(stand_in.id, first - offset if first > offset else 0, end - offset, outcome)
            settled.note(count)
            if not consumer.is_subscribed:
                self._forget_if_done(consumer)

    def _settled_as(self, outcome: int) -> Settled:
        if outcome not in self._settled:
            self._settled[outcome] = Settled(self._scheduler, lambda: self._checkpoint(outcome))
        return self._settled[outcome]

    def _checkpoint(self, outcome: int) -> Future[Counts] | None:
        if not (term := self.term):
            return None
        if not term.reclaims:
            return resolved(Counts())
        return term.link.request(links.Checkpoint(self._queue_id, term.epoch, with_letters=outcome != ACK))

    def credit(self, consumer_id: int, size: int) -> None:
        if consumer := self._consumers.get(consumer_id):
            consumer.uncredited -= size
            if self.term and consumer.stand_in:
                self.term.link.credit(consumer.stand_in.id, size)

    def grant(self, consumer_id: int, count: int) -> None:
        if (consumer := self._consumers.get(consumer_id)) and consumer.stand_in and self.term:
            self.term.link.grant(consumer.stand_in.id, count)
        elif consumer:
            consumer.sink.notify(Notice.GRANT_SPENT)

    def change(self, request: ConsumerChange) -> Future[None]:
        """It never fails: what no leader hears now, the next is told."""
        ids = request.consumer_ids if isinstance(request, links.Release) else [request.consumer_id]
        consumers = [self._consumers[one] for one in ids if one in self._consumers]
        stand_ins = [consumer.stand_in.id for consumer in consumers if consumer.stand_in]
        term, subscribed = self.term, [consumer for consumer in consumers if consumer.is_subscribed]
        for consumer in consumers:
            consumer.unanswered += 1
            if isinstance(request, links.Release):
                self._release(consumer)
            elif isinstance(request, links.Cancel):
                consumer.is_subscribed = False
            elif isinstance(consumer.request, links.Subscribe) and isinstance(request, links.SetPrefetch):
                consumer.request = replace(consumer.request, prefetch=request.prefetch)
            elif isinstance(consumer.request, links.Subscribe) and isinstance(request, links.SharePrefetch):
                consumer.request = replace(consumer.request, shared_prefetch=request.shared)
        asked = []
        if self.term and stand_ins and isinstance(request, links.Release):
            asked.append(self.term.link.request(links.Release(stand_ins)))
        elif self.term and stand_ins:
            asked.append(self.term.link.request(replace(request, consumer_id=stand_ins[0])))
        answer = all_done(asked)
        if subscribed and self._is_auto_delete and isinstance(request, links.Cancel | links.Release):
            answer.then(lambda: self._note_leaver(term))
        answer.then(lambda: self._note_answer(*consumers))
        return answer

    def _note_leaver(self, asked_in: Term | None) -> None:
        """A leader says that it has ended before it answers what came too late."""
        if self.term and self.term is not asked_in and self.term.reclaims:
            self.term.link.request(links.NoteGone(self._queue_id, self.term.epoch))
        elif not self.term:
            self._has_unheard_leaver = True
            self._on_term_ended()

    def _release(self, consumer: _Consumer) -> None:
        if count := len(consumer.held):
            requeued = self._settled_as(REQUEUE)
            consumer.held.move_to(requeued.entries)
            requeued.note(count)
        consumer.stand_in = None
        self._forget(consumer)

    def has_all(self, deliveries: list[tuple[int, int]]) -> bool:
        """Each is a consumer's id and a number of its deliveries."""
        found = ((self._consumers.get(consumer_id), number) for consumer_id, number in deliveries)
        return all(consumer and number >= consumer.lost_below for consumer, number in found)

    # Beginning and ending

    def is_starting(self, consumer_id: int) -> bool:
        """Its request is with the leader of this term."""
        return bool((consumer := self._consumers.get(consumer_id)) and consumer.is_starting)

    def start(self, consumer_id: int, term: Term, on_answer: Callable[[Future[Counts]], None]) -> None:
        """Sends the request that `add` was given. If its term ends first, there is no answer."""
        if not (consumer := self._consumers.get(consumer_id)):  # Its channel has closed.
            return on_answer(resolved(Counts()))
        if consumer.delivered:  # A get, whose answer was all that was lost.
            self._note_answer(consumer)
            return on_answer(resolved(Counts()))
        if not self.term:
            self._begin(term)
        if not self.term:
            return None
        stand_in, term, consumer.is_starting = self._new_stand_in(consumer), self.term, True
        answer = term.link.request(replace(consumer.request, consumer_id=stand_in.id), stand_in)

        def on_done() -> None:
            if self.term is not term:
                return
            consumer.is_starting = False
            if isinstance(answer.error, QueueGone):
                consumer.stand_in = None
            elif answer.error or isinstance(consumer.request, links.Get):
                self._note_answer(consumer)
            else:
                consumer.is_subscribed, consumer.place = True, answer.result().messages
                self._note_answer(consumer)
            on_answer(answer)

        return answer.then(on_done)

    def _new_stand_in(self, consumer: _Consumer) -> _StandIn:
        consumer.stand_in = _StandIn(next(self._ids), consumer, self._settled_as(ACK), self._on_notice)
        return consumer.stand_in

    def _on_notice(self, consumer: _Consumer, notice: Notice) -> None:
        if notice == Notice.CANCELLED:
            self._cancel(consumer)
        elif notice != Notice.MOVED:
            consumer.sink.notify(notice)
        elif self.term and not self.term.reclaims:
            self.end_term()

    def _cancel(self, consumer: _Consumer) -> None:
        self._forget(consumer)
        consumer.sink.notify(Notice.CANCELLED)

    def _note_answer(self, *consumers: _Consumer) -> None:
        for consumer in consumers:
            consumer.unanswered -= 1
            self._forget_if_done(consumer)

    def _forget_if_done(self, consumer: _Consumer) -> None:
        if not (consumer.is_subscribed or consumer.unanswered or consumer.held):
            self._forget(consumer)

    def _forget(self, consumer: _Consumer) -> None:
        self._consumers.pop(consumer.request.consumer_id, None)

    def cancel_all(self) -> None:
        """There will be no leader."""
        consumers, self._consumers, self.term, self._left = self._consumers, {}, None, None
        self._has_unheard_leaver = False
        self._lose_claims()
        for consumer in consumers.values():
            consumer.stand_in = None
            if consumer.is_subscribed:
                consumer.sink.notify(Notice.CANCELLED)

    # Terms

    def _begin(self, term: Term) -> None:
        left, self._left = self._left, None
        if left and left[0] is term.link:
            term.link.request(links.Release(left[1]))
        self.term = term
        if term.reclaims:
            ended = term.link.request(links.AwaitEnd(self._queue_id, term.epoch, self._id))
            ended.then(lambda: self.end_term(is_planned=not ended.error) if self.term is term else None)

    def end_term(self, *, is_planned: bool = False) -> None:
        if not (term := self.term):
            return
        self.term, consumers = None, list(self._consumers.values())
        stand_ins = [consumer.stand_in.id for consumer in consumers if consumer.stand_in]
        for consumer in consumers:
            consumer.stand_in, consumer.is_starting = None, False
        # An unreplicated queue that starts again uses the indexes of what it has lost once more.
        if term.reclaims and (term.epoch or is_planned):
            self._left = (term.link, stand_ins)
        else:
            self._lose_claims()
            if stand_ins:
                term.link.request(links.Release(stand_ins))
        for consumer in consumers:
            request = consumer.request
            if consumer.is_subscribed and isinstance(request, links.Subscribe) and request.cancel_on_failover:
                self.losses += 1
                self._release(consumer)
                consumer.sink.notify(Notice.CANCELLED)
            elif consumer.is_subscribed:
                consumer.sink.notify(Notice.GRANT_SPENT)
        self._on_term_ended()

    def _lose_claims(self) -> None:
        self.losses += 1
        for settled in self._settled.values():
            settled.clear()
        for consumer in list(self._consumers.values()):
            consumer.held.drop()
            consumer.lost_below = consumer.delivered
            self._forget_if_done(consumer)

    def resubscribe(self, term: Term) -> None:
        """As a new consumer, which is all that an older leader knows."""
        self._has_unheard_leaver = False
        self._lose_claims()
        self._begin(term)
        for consumer in [one for one in self._consumers.values() if one.is_subscribed]:
            if self.term is term:
                self._resubscribe(term, consumer)

    def _resubscribe(self, term: Term, consumer: _Consumer) -> None:
        consumer.offset, stand_in = consumer.delivered, self._new_stand_in(consumer)
        answer = term.link.request(replace(consumer.request, consumer_id=stand_in.id), stand_in)

        def on_done() -> None:
            if self.term is term and isinstance(answer.error, QueueGone):
                self.end_term()
            elif self.term is term and answer.error:
                self._cancel(consumer)
            elif self.term is term:
                consumer.place = answer.result().messages

        answer.then(on_done)

    async def reclaim(self, link: QueueLink, leader: str) -> None:
        """Begins a term, unless the queue is not there. Returns once its leader knows all."""
        held = [consumer.held for consumer in self._consumers.values()]
        settled = [entries for one in self._settled.values() for entries in one.batches()]
        try:
            recalled = await link.request(
                links.Recall(self._queue_id, claims.ends(held + settled, LANE_SHIFT))
            )
        except (QueueGone, AmqpError):
            return
        term, answers = Term(link, leader, recalled.messages, reclaims=True), []
        if not term.epoch:
            self._lose_claims()
        self._is_reclaiming = True
        self._begin(term)
        # What a consumer holds comes first, since another may have given that very message back earlier.
        for consumer in list(self._consumers.values()):
            if self.term is term and (consumer.is_subscribed or consumer.held):
                answers += self._reclaim(term, consumer)
        for outcome, one in list(self._settled.items()):
            for packed in one.pack(more_returns=outcome == REQUEUE) if self.term is term else ():
                answers.append(link.request(links.Resettle(self._queue_id, term.epoch, outcome, packed)))
        if self._has_unheard_leaver and self.term is term:
            self._has_unheard_leaver = False
            self._note_leaver(None)
        await all_done(answers)
        self._is_reclaiming = False
        self.losses += any(not answer.error and answer.result().consumers for answer in answers)

    def _reclaim(self, term: Term, consumer: _Consumer) -> list[Future[Counts]]:
        stand_in, request, delivered = self._new_stand_in(consumer), consumer.request, consumer.delivered
        consumer.offset = 0
        if isinstance(request, links.Get):
            request = links.Subscribe(request.queue_id, request.consumer_id, request.no_ack)
        subscribe = replace(request, consumer_id=stand_in.id)
        whole = links.Reclaim(
            self._queue_id,
            term.epoch,
            subscribe,
            delivered,
            consumer.uncredited,
            place=(consumer.place or links.NO_PLACE) if consumer.is_subscribed else 0,
        )
        *first, last = claims.pack(consumer.held, CLAIMS_IN_A_REQUEST) or [b""]
        pieces = [
            *(replace(whole, claims=packed, is_last=False) for packed in first),
            replace(whole, claims=last),
        ]
        answers = [term.link.request(piece, stand_in) for piece in pieces]

        def on_done() -> None:
            if consumer.stand_in is not stand_in or any(answer.error for answer in answers):
                return
            if any(answer.result().consumers for answer in answers):
                consumer.lost_below = delivered
            consumer.place = answers[-1].result().messages
            if consumer.is_subscribed and not consumer.place:  # Another has it in exclusive use.
                consumer.is_subscribed = False
                self._forget_if_done(consumer)
                consumer.sink.notify(Notice.CANCELLED)

        all_done(answers).then(on_done)
        return answers
