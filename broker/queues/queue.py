"""One queue: what it takes, who gets it, and when it lets go."""

from collections.abc import Callable
from typing import Final

from broker.amqp.errors import AccessRefused
from broker.amqp.properties import with_headers
from broker.definitions.queue_settings import QueueSettings
from broker.definitions.records import QUORUM, Queue
from broker.native.batch import ALL, NEVER, PERSISTENT, REDELIVERED, Batch
from broker.native.client import ACK, REQUEUE
from broker.queues.backlog import Backlog
from broker.queues.consumers import Consumer, Consumers
from broker.queues.context import QueueContext
from broker.queues.counters import QueueCounters
from broker.queues.dead_letters import DeadLetters
from broker.queues.lane import Lane
from broker.queues.links import Counts, Notice, QueueGone, Receipt
from broker.queues.storage import QueueStorage, Replication, by_lane
from broker.queues.utilisation import Utilisation
from broker.scheduling import Future, Timer

# Up to this many waiting messages are dealt to competing consumers one by one, and more in equal runs.
DEALT_SINGLY_MAX: Final = 128
DROPPED_AT_ONCE_MAX: Final = 4096
OUTSIDE_ANY_LOG: Final = 1 << 63

# No call keeps anything in these, and none that uses one calls another that does.
_outgoing: Final = Batch()
_leaving: Final = Batch()


class MessageQueue:
    __slots__ = (
        *("record", "settings", "backlog", "storage", "consumers", "holders", "counters", "removed"),
        *("dead_letters", "_context", "_getters", "_awake", "_limited", "_timer", "_timer_ms"),
        *("_counts_returns", "_passed_in_turn", "_utilisation"),
    )

    def __init__(
        self,
        context: QueueContext,
        record: Queue,
        settings: QueueSettings,
        replication: Replication | None = None,
    ) -> None:
        self._context = context
        self.record = record
        self.storage = QueueStorage(context, record, replication)
        self.backlog = Backlog(context, record, self.storage, settings.max_priority, self.wake)
        self.consumers = Consumers(settings.single_active_consumer, record.type == QUORUM)
        self.holders: dict[int, Consumer] = {}  # Consumers, also cancelled ones that still hold messages.
        self.counters = QueueCounters()
        self.dead_letters: DeadLetters | None = None
        self.removed = False
        self._utilisation: Utilisation | None = None  # Until its consumers are first all busy.
        self._getters: list[tuple[Consumer, Future[Counts]]] = []
        self._awake = False
        self._passed_in_turn = -1
        self._timer: Timer | None = None
        self._timer_ms = NEVER
        self._counts_returns = record.type == QUORUM
        self.configure(settings)

    def configure(self, settings: QueueSettings) -> None:
        self.settings = settings
        self._limited = settings.max_length is not None or settings.max_length_bytes is not None
        self.backlog.configure(settings)
        self.wake()

    def wake(self) -> None:
        """Has it served once at the end of the turn, however much the turn brings."""
        if not self._awake:
            self._awake = True
            self._context.scheduler.soon(self.serve)

    def counts(self) -> Counts:
        self.serve()
        count, length_max = self.backlog.count, self.settings.max_length
        if length_max is not None and self.settings.overflow == "drop-head" and self._may_discard():
            count = min(count, length_max)  # The rest go as soon as they are read from disk.
        return Counts(count, len(self.consumers.members))

    # Taking messages

    def enqueue(self, messages: Batch, receipt: Receipt | None, repeated: bool = False) -> None:
        """`repeated` ones may have been delivered by an earlier leader."""
        backlog, context = self.backlog, self._context
        if (context.persistent.failing or context.transient.failing) and backlog.is_blocked_by_disk(messages):
            if not receipt:
                messages.move_flagged(Batch(), PERSISTENT)  # The rest may be another publisher's.
            if receipt or backlog.is_blocked_by_disk(messages):
                messages.drop()
                return receipt.part_done(False) if receipt else None
        if backlog.deduplication:
            backlog.deduplication.drop_repeats(messages)
        refused_tags: list[int] | tuple[()] = ()
        if self._limited and self.settings.overflow != "drop-head":
            refused_tags = self._add_what_fits(messages, repeated)
        elif count := messages.count():
            self.counters.published += count
            if count == 1 and backlog.known_empty and not repeated and self._pass_through(messages):
                return self.storage.confirm(receipt) if receipt else None
            backlog.add(messages, count, repeated)
        if not self._awake:
            self.wake()
        return self.storage.confirm(receipt, refused_tags) if receipt else None

    def _pass_through(self, message: Batch) -> bool:
        """Gives a lone message to the consumer that waits for it. Any more in this turn make a batch."""
        rotation, turn = self.consumers.rotation, self._context.scheduler.turn
        if not rotation or turn == self._passed_in_turn:
            return False
        consumer = rotation[0]
        if consumer.shared or not consumer.has_room() or not self.backlog.admit_passing(message):
            return False
        self._passed_in_turn = turn
        rotation.rotate(-1)  # Even if it is full now, since its ack often comes before the next message.
        self._hand_over(consumer, message, 1)
        return True

    def _add_what_fits(self, messages: Batch, repeated: bool) -> list[int]:
        refused = Batch()
        while messages:
            if not (count := self._room_for(messages)):
                self._dispatch()
                count = self._room_for(messages)
            if count:
                self.counters.published += count
                self.backlog.add(messages.take(count), count, repeated)
            else:
                # Behind one that is too large, a smaller one may still fit.
                messages.move_to(refused, ALL if self.settings.max_length_bytes is None else 1)
        tags = [refused.entry(position).tag for position in range(len(refused))]
        if refused and self.settings.overflow == "reject-publish-dlx":
            refused.stamp(OUTSIDE_ANY_LOG, 0, 0)
            self.discard(refused, "maxlen")
        return tags

    def _room_for(self, messages: Batch) -> int:
        count = len(messages)
        if (length_max := self.settings.max_length) is not None:
            count = min(count, length_max - self.backlog.count - sum(map(len, self.backlog.uncommitted)))
        if (size_max := self.settings.max_length_bytes) is not None:
            room = size_max - self.backlog.body_size - sum(one.body_size for one in self.backlog.uncommitted)
            if messages.body_size > room:
                count = min(count, messages.count_covering(max(0, room + 1)) - 1)
        return max(0, count)

    # Giving them out

    def serve(self) -> None:
        self._awake = False
        if self.removed or not self._context.started:
            return
        if (replication := self.storage.replication) and replication.stalled:
            return  # Another leader may be delivering the same messages.
        if self.consumers.rotation:
            self._dispatch()
        if self._limited and self.settings.overflow == "drop-head":
            self._drop_overflow()
        if self.backlog.may_expire:
            self._expire()
        if self._getters:
            self._serve_getters()
            if self.backlog.may_expire:
                self._expire()  # Another message is first now.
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

    def _next_run(self) -> tuple[Lane, Batch, int] | None:
        """Where the next messages are and how many may go now. None if there are none in memory."""
        backlog = self.backlog
        while True:
            lane, count = (backlog.lanes[0], ALL) if self.storage.single_lane else backlog.next_lane()
            if lane is None:
                return None
            source = lane.returned
            if not (available := len(source)):
                source = lane.fresh
                available = len(source)
            if not available or (source is lane.returned and not source.count_within(1, ALL)):
                if available or lane.spills:
                    lane.load()
                return None
            if not backlog.may_expire:
                return lane, source, available if available < count else count
            now_ms, count = self._context.scheduler.unix_ms, min(count, DROPPED_AT_ONCE_MAX)
            if live := source.count_by_expiry(count, now_ms, backlog.ttl_ms, expired=False):
                return lane, source, live
            if not self._drop_expired(source, now_ms):
                return None

    def _dispatch(self) -> None:
        consumers, backlog = self.consumers, self.backlog
        while (rotation := consumers.rotation) and not backlog.known_empty:
            consumer = rotation[0]
            if not consumer.has_room():
                consumers.rest(consumer)
                continue
            if not (run := self._next_run()):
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
            backlog.known_empty = is_last_run and count == run[2]
            self._hand_over_run(consumer, lane, source, count)
            if consumer.has_room():
                rotation.rotate(-1)
            else:
                consumers.rest(consumer)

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
            _add_delivery_counts(_outgoing)
        consumer.sink.deliver(_outgoing, count, size)

    def get(self, getter: Consumer) -> Future[Counts]:
        answer: Future[Counts] = Future()
        self.holders[getter.id] = getter
        self._getters.append((getter, answer))
        self.serve()
        return answer

    def _serve_getters(self) -> None:
        while self._getters and not (
            self._limited and self.settings.overflow == "drop-head" and self._excess()
        ):
            getter, answer = self._getters[0]
            if not getter.cancelled:
                if run := self._next_run():
                    self._hand_over_run(getter, run[0], run[1], 1)
                    self.counters.note_get(getter.no_ack)
                elif self.backlog.count:
                    return  # The next is being read.
                else:
                    self.counters.got_nothing += 1
            del self._getters[0]
            getter.cancelled = True
            answer.resolve(Counts(self.backlog.count))

    # Consumers

    def subscribe(self, consumer: Consumer) -> None:
        members = self.consumers.members
        if consumer.exclusive and self.settings.single_active_consumer:
            raise AccessRefused(f"{self.record} has a single active consumer, and takes no exclusive one")
        if members and (consumer.exclusive or next(iter(members)).exclusive):
            raise AccessRefused(f"{self.record} in exclusive use")
        self.holders[consumer.id] = consumer
        self.consumers.add(consumer)
        self.backlog.consumed = True
        self.wake()

    def unsubscribe(self, consumer: Consumer) -> None:
        self.consumers.remove(consumer)
        self.backlog.consumed = bool(self.consumers.members)
        self.wake()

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
                self._requeue(_leaving.take())
            else:
                self.discard(_leaving.take(), "rejected")
        consumer.held_count -= count
        if outcome == ACK:
            self.counters.acknowledged += count
        if not consumer.in_rotation or outcome != ACK:
            self.consumers.offer(consumer)
            if not self.backlog.known_empty:
                self.wake()

    def _requeue(self, entries: Batch) -> None:
        entries.mark(REDELIVERED, returns=1)
        if (limit := self.settings.delivery_limit) is not None:
            spent = Batch()
            entries.move_returned(spent, min(limit + 1, 0xFFFF))
            self.discard(spent, "delivery_limit")
        for number, part in by_lane(entries):
            if self._counts_returns:
                self.storage.record_returns(number, part)
            self.backlog.take_back(number, part)

    # Letting go

    def retire(self, entries: Batch) -> None:
        self.backlog.retire(entries)

    def discard(self, entries: Batch, reason: str) -> None:
        """Empties `entries`, through the dead-letter exchange if there is one."""
        if not (count := len(entries)):
            return None
        self.counters.discarded += count
        if self.settings.dead_letter_exchange is None:
            self._context.dead_lettered[reason, self.record.type, "disabled"] += count
            return self.backlog.retire(entries)
        self._context.dead_lettered[reason, self.record.type, self.settings.dead_letter_strategy] += count
        self.dead_letters = self.dead_letters or DeadLetters(self._context, self)
        self.dead_letters.add(entries, reason)

    def _may_discard(self) -> bool:
        return not (self.dead_letters and self.dead_letters.congested)

    def _excess(self) -> tuple[int, int] | None:
        """By how many messages and bytes it is over its limits, if it is."""
        length_max, size_max = self.settings.max_length, self.settings.max_length_bytes
        count = 0 if length_max is None else max(0, self.backlog.count - length_max)
        size = 0 if size_max is None else max(0, self.backlog.body_size - size_max)
        return (count, size) if count or size else None

    def _drop_overflow(self) -> None:
        while self._may_discard() and (excess := self._excess()) and (run := self._next_run()):
            _, source, available = run
            if excess == self._excess():  # Finding the run may have expired some.
                count = min(available, max(excess[0], source.count_covering(excess[1])))
                self.discard(source.take(count), "maxlen")

    def _drop_expired(self, source: Batch, now_ms: int) -> int:
        if not self._may_discard():
            return 0
        count = source.count_by_expiry(DROPPED_AT_ONCE_MAX, now_ms, self.backlog.ttl_ms, expired=True)
        self.discard(source.take(count), "expired")
        return count

    def _expire(self) -> None:
        backlog, now_ms = self.backlog, self._context.scheduler.unix_ms
        soonest_ms = NEVER
        for lane in backlog.lanes:
            dropped = 0
            # Consumers have had their chance, so what is due in this very millisecond goes too.
            while (deadline_ms := lane.first_deadline_ms(backlog.ttl_ms)) <= now_ms and (
                count := self._drop_expired(lane.returned or lane.fresh, now_ms + 1)
            ):
                dropped += count
            if deadline_ms > now_ms:
                soonest_ms = min(soonest_ms, deadline_ms)
            elif self._may_discard():
                # The first is on disk. Reading it, or the end of the congestion, wakes us again.
                lane.load(ALL if dropped or deadline_ms else 1)
        if soonest_ms < self._timer_ms:
            self._set_timer(soonest_ms, (soonest_ms - now_ms) / 1000)
        elif backlog.ttl_ms == NEVER and self._timer is None and not self._has_messages():
            backlog.may_expire = False

    def _has_messages(self) -> bool:
        return bool(self.backlog.count) or any(holder.held_count for holder in self.holders.values())

    def _set_timer(self, deadline_ms: int, delay_s: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer_ms = deadline_ms
        self._timer = self._context.scheduler.later(delay_s, self._on_timer)

    def _on_timer(self) -> None:
        self._timer, self._timer_ms = None, NEVER
        self.wake()

    def batches(self) -> list[Batch]:
        """All its ready and unacknowledged entries that are not only on disk."""
        ready = [batch for lane in self.backlog.lanes for batch in (lane.fresh, lane.returned)]
        return list(filter(None, ready + [holder.held for holder in self.holders.values()]))

    def memory(self) -> int:
        """The size of its messages that are in memory, though other queues may share their bodies."""
        return sum(batch.measure_resident().size for batch in self.batches())

    def page_out(self) -> None:
        if self._context.transient.failing:
            return
        self.backlog.page_out()
        for holder in self.holders.values():
            self.storage.page_out(holder.held)

    def stop(self, on_consumer_gone: Callable[[Consumer], None], notice: Notice) -> Batch:
        """Serves no more. Returns what it had in memory."""
        self.removed = True
        if self._timer:
            self._timer.cancel()
        in_memory = Batch()
        batches = [batch for lane in self.backlog.lanes for batch in (lane.returned, lane.fresh)]
        batches += [entries for _, entries in self.dead_letters.waiting] if self.dead_letters else []
        for batch in batches + [holder.held for holder in self.holders.values()]:
            batch.move_to(in_memory)
        self.backlog.uncommitted.clear()
        for holder in list(self.holders.values()):
            on_consumer_gone(holder)
        for consumer in self.consumers.members:
            consumer.sink.notify(notice)
        for _, answer in self._getters:
            answer.fail(QueueGone())
        return in_memory


def _add_delivery_counts(entries: Batch) -> None:
    for position in range(len(entries)):
        if returns := entries.entry(position).returns:
            exchange, key, properties, _ = entries.envelope(position)
            entries.rewrite(position, exchange, key, with_headers(properties, {"x-delivery-count": returns}))
