"""A queue's consumers and gets: who is given what, and what they settle."""

from typing import Final

from broker.amqp.errors import AccessRefused
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import Queue
from broker.native.batch import NEVER, REDELIVERED, Batch
from broker.native.client import ACK, REQUEUE
from broker.queues.backlog import Backlog
from broker.queues.consumers import Consumer, Consumers
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.delivered_mark import DeliveredMark
from broker.queues.dropping import Dropping
from broker.queues.lane import Lane
from broker.queues.links import Counts, Notice
from broker.queues.storage import EPOCH_SHIFT, QueueStorage, Replication, by_lane
from broker.queues.utilisation import Utilisation
from broker.scheduling import Future

# Up to this many waiting messages are dealt to competing consumers one by one, and more in equal runs.
DEALT_SINGLY_MAX: Final = 128
RETURNS_HEADER: Final = b"x-delivery-count"

# No call keeps anything in these, and none that uses one calls another that does. An exception could
# leave something behind, which is why any in a queue ends the worker.
_outgoing: Final = Batch()
_leaving: Final = Batch()


class _Waker:
    """How its parts reach a queue."""

    __slots__ = ("_queue",)

    def __init__(self, queue: "Dispatcher") -> None:
        self._queue: Dispatcher | None = queue

    def __call__(self) -> None:
        if self._queue:
            self._queue.wake()

    def clear(self) -> None:
        self._queue = None


class Dispatcher:
    """Half of a `MessageQueue`. It is a base class, since a part would cost each message more calls."""

    __slots__ = (
        *("record", "settings", "backlog", "storage", "consumers", "holders", "counters", "dropping"),
        *("awaited_claims", "_context", "_getters", "_awake", "_waker", "_counts_returns"),
        *("_passed_in_turn", "_utilisation", "_is_serving", "_mark", "_last_place"),
    )

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        replication: Replication | None = None,
    ) -> None:
        self._context = context
        self.record, self.settings = record, settings
        wake = self._waker = _Waker(self)
        self.storage = QueueStorage(context, record, replication)
        self.backlog = Backlog(context, record, self.storage, settings.max_priority, wake)
        self._mark = DeliveredMark(context, self.backlog)
        self._last_place = self.storage.epoch << EPOCH_SHIFT
        self.awaited_claims: Future[None] | None = None  # A new leader serves nothing meanwhile.
        self.consumers = Consumers(settings.single_active_consumer, record.kind.active_consumer_yields)
        self.holders: dict[int, Consumer] = {}  # Consumers, also cancelled ones that still hold messages.
        self.counters = QueueCounters()
        self.dropping = Dropping(context, record, self.backlog, self.counters, wake)
        self._is_serving = False  # From `start` until `stop`.
        self._utilisation: Utilisation | None = None  # Until its consumers are first all busy.
        self._getters: list[tuple[Consumer, Future[Counts]]] = []
        self._awake = False
        self._passed_in_turn = -1
        self._counts_returns = record.kind.counts_returns

    def wake(self) -> None:
        """Has it served once at the end of the turn, however much the turn brings."""
        if not self._awake:
            self._awake = True
            self._context.scheduler.soon(self.serve)

    # Giving them out

    def serve(self) -> None:
        self._awake = False
        backlog, dropping = self.backlog, self.dropping
        if not self._is_serving or backlog.finding_keys or self.awaited_claims:
            return
        if (replication := self.storage.replication) and replication.stalled:
            return  # Another leader may be delivering the same messages.
        if dropping.is_overdue:
            dropping.drop_overflow()
        if self.consumers.rotation and not dropping.is_overdue:
            self._dispatch()
        if dropping.drops_head and not dropping.is_overdue:
            dropping.drop_overflow(is_wanted=bool(self.consumers.rotation))
        if backlog.may_expire:
            self._expire()
        if self._getters:
            self._serve_getters()
            if backlog.may_expire:
                self._expire()  # Another message is first now.
        if not self.storage.single_lane:
            backlog.trim()
        mark = self._mark
        if mark.is_set or (self.storage.in_use and not (mark.is_watching or backlog.known_empty)):
            mark.review()
        if dropping.is_awaited:
            dropping.review()
        if self._utilisation or (self.consumers.members and not self.consumers.rotation):
            self._note_stall()

    def _note_stall(self) -> None:
        consumers, backlog = self.consumers, self.backlog
        stalled = not (
            consumers.rotation or backlog.known_empty or not consumers.members or not backlog.count
        )
        if stalled or self._utilisation:
            self._utilisation = self._utilisation or Utilisation()
            self._utilisation.note(stalled, self._context.scheduler.elapsed_s)

    def utilisation(self) -> float:
        if not self.consumers.members:
            return 0.0
        self._note_stall()
        return (
            round(self._utilisation.read(self._context.scheduler.elapsed_s), 3) if self._utilisation else 1.0
        )

    def _expire(self) -> None:
        if not self.dropping.expire() and self.backlog.ttl_ms == NEVER and not self._has_messages():
            self.backlog.may_expire = False

    def _has_messages(self) -> bool:
        if self.backlog.count or self.backlog.uncommitted:
            return True
        return any(holder.held_count for holder in self.holders.values())

    def _dispatch(self) -> None:
        consumers, backlog = self.consumers, self.backlog
        while (rotation := consumers.rotation) and not backlog.known_empty:
            consumer = rotation[0]
            if not consumer.has_room():
                consumers.rest(consumer)
                continue
            if not (run := self.dropping.next_live_run() if backlog.may_expire else backlog.next_run()):
                return
            lane, source, count = run
            is_last_run = (
                source is lane.fresh and self.storage.single_lane and not (lane.spills or backlog.may_expire)
            )
            if len(rotation) > 1:
                count = max(1, count // len(rotation)) if count > DEALT_SINGLY_MAX else 1
            room = consumer.prefetch - consumer.held_count
            if consumer.shared:
                if not consumer.granted:
                    consumer.awaits_grant = True
                    consumers.rest(consumer)
                    consumer.sink.notify(Notice.WANTS_GRANT)
                    continue
                room = min(room, consumer.granted)
            if count > room:
                count = room
            if count > 1:
                count = source.count_within(count, consumer.window)
            if self._mark.is_set and source is lane.fresh and not (count := self._mark.allow(lane, count)):
                return
            backlog.known_empty = is_last_run and count == run[2]
            self._hand_over_run(consumer, lane, source, count)
            if consumer.has_room():
                rotation.rotate(-1)
            else:
                consumers.rest(consumer)

    def _pass_through(self, message: Batch) -> bool:
        """Gives a lone message to the consumer that waits for it. Any more in this turn make a batch."""
        rotation, turn = self.consumers.rotation, self._context.scheduler.turn
        if not rotation or turn == self._passed_in_turn or self._mark.is_set:
            return False
        consumer = rotation[0]
        if consumer.shared or not consumer.has_room() or not self.backlog.admit_passing(message):
            return False
        self._passed_in_turn = turn
        rotation.rotate(-1)  # Even if it is full now, since its ack often comes before the next message.
        self._hand_over(consumer, message, 1)
        return True

    def _hand_over_run(self, consumer: Consumer, lane: Lane, source: Batch, count: int) -> None:
        if source is lane.returned:
            self.counters.redelivered += count
        if not self.storage.single_lane:
            self.backlog.note_taken(lane, count)
        self._hand_over(consumer, source, count)
        if lane.spills:
            self.backlog.read_ahead(lane)

    def _hand_over(self, consumer: Consumer, source: Batch, count: int) -> None:
        backlog, counters = self.backlog, self.counters
        if not consumer.no_ack:
            size = source.lend(_outgoing, consumer.held, count, consumer.delivered)
            consumer.held_count += count
            counters.delivered += count
        else:
            if self.storage.in_use or backlog.deduplication:
                source.copy_to(_leaving, 0, count)
                backlog.retire(_leaving)
            size = source.move_to(_outgoing, count)
            counters.delivered_no_ack += count
        consumer.delivered += count
        consumer.window -= size
        if consumer.shared:
            consumer.granted -= count
        if self._counts_returns and _outgoing.entry().flags & REDELIVERED:
            _outgoing.note_returns(RETURNS_HEADER)
        consumer.sink.deliver(_outgoing, count, size)

    def get(self, getter: Consumer) -> Future[Counts]:
        answer: Future[Counts] = Future()
        self.holders[getter.id] = getter
        self._getters.append((getter, answer))
        self.serve()
        return answer

    def _serve_getters(self) -> None:
        while self._getters and not self.dropping.is_overdue:
            getter, answer = self._getters[0]
            if not getter.cancelled:
                if run := self.dropping.next_live_run():
                    lane, source, _ = run
                    if self._mark.is_set and source is lane.fresh and not self._mark.allow(lane, 1):
                        return
                    self._hand_over_run(getter, lane, source, 1)
                    self.counters.note_get(getter.no_ack)
                elif self.backlog.count:
                    return  # The next is being read.
                else:
                    self.counters.got_nothing += 1
            del self._getters[0]
            getter.cancelled = True
            answer.resolve(Counts(self.backlog.count))

    # Consumers

    def hold(self, consumer: Consumer, entries: Batch) -> None:
        """What an earlier leader delivered to it."""
        self.holders[consumer.id] = consumer
        consumer.hold(entries)

    def subscribe(self, consumer: Consumer, place: int = 0) -> None:
        """With no place, at the end of the line."""
        members = self.consumers.members
        if consumer.exclusive and self.settings.single_active_consumer:
            raise AccessRefused(f"{self.record} has a single active consumer, and takes no exclusive one")
        if members and (consumer.exclusive or next(iter(members)).exclusive):
            raise AccessRefused(f"{self.record} in exclusive use")
        self.holders[consumer.id] = consumer
        self._last_place += 1
        self.consumers.add(consumer, place or self._last_place)
        self.backlog.consumed = True
        self.wake()

    def unsubscribe(self, consumer: Consumer) -> bool:
        if is_member := consumer in self.consumers.members:
            self.consumers.remove(consumer)
            self.backlog.consumed = bool(self.consumers.members)
            self.wake()
        return is_member

    def forget(self, consumer: Consumer) -> None:
        self.holders.pop(consumer.id, None)

    def serve_now(self, consumer: Consumer) -> None:
        self.consumers.offer(consumer)
        self.serve()

    def review_room(self, consumer: Consumer) -> None:
        self.consumers.rest(consumer)
        self.offer_turn(consumer)

    def offer_turn(self, consumer: Consumer) -> None:
        self.consumers.offer(consumer)
        self.wake()

    def settle(self, consumer: Consumer, first: int, end: int, outcome: int) -> None:
        if outcome == ACK and not (self.storage.in_use or self.backlog.deduplication):
            count = consumer.held.take_tags(None, first, end)
        else:
            count = consumer.held.take_tags(_leaving, first, end)
            if outcome == ACK:
                self.backlog.retire(_leaving)
            elif outcome == REQUEUE:
                self.requeue(_leaving.take())
            else:
                self.dropping.discard(_leaving.take(), "rejected")
        consumer.held_count -= count
        if outcome == ACK:
            self.counters.acknowledged += count
        if not consumer.in_rotation or outcome != ACK:
            self.consumers.offer(consumer)
            if not self.backlog.known_empty:
                self.wake()

    def requeue(self, entries: Batch, returns: int = 1) -> None:
        entries.mark(REDELIVERED, returns=returns)
        if (limit := self.settings.delivery_limit) is not None:
            spent = Batch()
            entries.move_returned(spent, min(limit + 1, 0xFFFF))
            self.dropping.discard(spent, "delivery_limit")
        for number, part in by_lane(entries):
            if self._counts_returns:
                self.storage.record_returns(number, part)
            self.backlog.take_back(number, part)
